"""Transformed weights take eight times the bytes, which a small image can't repay fetching. Here they stay plain."""

from __future__ import annotations

import functools

from .....compat import tir
from .....compat.tir import Buffer, Expr
from .....ir import Array
from .....runtime.program import Packing
from ..driver import Block, Tile
from .product import Groups, Inputs, WinogradMatmul, in_blocks
from .schedule import CHUNK

_TAPS = 3


def _arranged(block: int, weights: Array) -> Array:
    """Reorder (output, input, *taps) as (block, pair of inputs, tap, output, 2)."""
    return in_blocks(block, weights).swapaxes(1, 2).copy()


class WinogradOnPlainWeights(WinogradMatmul):
    """It transforms the weights for one row of points and one chunk of inputs at a time, and multiplies by those."""

    def _stored_weights(self) -> Buffer:
        source, arrange = self.node.inputs[1], functools.partial(_arranged, self.width)
        packed = arrange(source.value)
        return self.weights_from(packed, Packing(source, arrange), packed[0].nbytes)

    def _transform_weights(self, row: int, start: Expr, transformed: Buffer) -> None:
        """Fill `transformed`, which is (point, pair of inputs, output, 2), from the chunk of weights at `start`."""
        b, form, lanes = self.b, self.form, self.width
        with b.loop(CHUNK // 2) as pair, b.loop(2, "unrolled") as half:

            def tap(number: int) -> Expr:
                place = start + ((pair * _TAPS**2 + number) * 2 + half) * lanes
                return tir.cast(tir.load(self.weights, place, lanes), "int16")

            columns = [b.let(form.of_taps(row, [tap(n * _TAPS + x) for n in range(_TAPS)])) for x in range(_TAPS)]
            for point in range(form.points):
                b.store(transformed, (point * CHUNK + 2 * pair + half) * lanes, form.of_taps(point, columns))

    def _multiply_block(self, tile: Tile, block: Block, groups: Groups) -> None:
        b, side, chunks, pairs = self.b, self.form.points, self.inputs // CHUNK, CHUNK // 2
        transformed, size = b.local("int16", side * CHUNK * self.width), _TAPS**2 * self.inputs * self.width
        count = b.let(self.points * chunks * groups.total * pairs)
        step = b.hidden(tir.as_index((size + count - 1) // count))
        with b.loop(side) as row, b.loop(chunks) as chunk:
            start = b.let(block.number * size + chunk * (size // chunks))
            for own in range(side):
                with b.when(tir.tir.EQ(row, tir.index(own))):
                    self._transform_weights(own, start, transformed)
            with b.loop(side) as column, b.loop(groups.total) as group:
                done = b.let((((row * chunks + chunk) * side + column) * groups.total + group) * pairs)
                later = self._later(tile, block, done, count)

                def prefetch(pair: Expr) -> None:
                    later(pair)
                    b.prefetch(self.weights, (block.number + 1) * size + (done + pair) * step)

                inputs = Inputs(b.let(chunk * CHUNK), CHUNK, transformed, column * CHUNK * self.width, prefetch)
                self._multiply_group(block, b.let(row * side + column), group, groups, inputs)
