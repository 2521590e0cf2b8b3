"""Attention between 8-bit layers on AMX's tiles, whose bfloat16 products leave the softmax as most of the work."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from ....compat import tir
from ....compat.tir import Buffer, Expr, like
from ....ir import Dim
from ...passes.attention import Attention
from ..amx import instructions as tiles
from ..amx.instructions import DATA, MOST_ROWS, ROW_BYTES, SUMS, WEIGHTS
from ..machine import Machine
from ..reduction import accumulator, across_lanes
from ..vector_math import rough_exp
from ..writer import at_most
from .floats import BLOCK, InFloats

_WORDS = ROW_BYTES // 4  # in a row of a tile
_PLACES = list(itertools.product(range(2), range(2)))


def fits_tiles(node: Attention, machine: Machine) -> bool:
    return machine.has_tiles and node.inputs[0].dims[-1] % (2 * _WORDS) == 0 and node.dims[-1] >= 2 * _WORDS


class OnTiles(InFloats):
    """In the softmax's terms and in the values, a word pairs key n of a tile with key n + 16."""

    values: Buffer  # (part, word, element)

    def _elements_in_a_word(self) -> int:
        return 2

    def _scratch(self) -> dict[str, tuple[str, Dim]]:
        return super()._scratch() | {"values": ("float32", self.parts * self.tiles * _WORDS * self.part)}

    def _paired(self, low: Expr, high: Expr) -> Expr:
        """A bfloat16 is the high half of a float."""
        dtype = tir.vector_dtype("uint32", tir.lanes_of(low))
        low, high = (
            self.b.let(tir.reinterpret(x, dtype) + tir.constant(0x8000, "uint32", tir.lanes_of(x))) for x in (low, high)
        )
        return tir.reinterpret(
            (low >> like(16, low)) | (high & like(0xFFFF0000, high)), tir.vector_dtype("float32", tir.lanes_of(low))
        )

    def _as_words(self, x: Expr) -> Expr:
        """Of a query or a key, whose neighbours pair up."""
        x = self.b.let(x)
        return self._paired(*(tir.shuffle([x], range(half, tir.lanes_of(x), 2)) for half in range(2)))

    def _pack_head(self, head: list[Expr]) -> None:
        b, writer, last = self.b, self.writer, self.writer.size(self.length) - 1
        super()._pack_head(head)
        with writer.loops([self.parts, self.tiles, _WORDS]) as (part, tile, word):
            keys = (b.let(at_most(tile * self.tile + half * _WORDS + word, last)) for half in range(2))
            rows = [InFloats._value_words(self, head, key, part)[0] for key in keys]
            b.store(
                self.values, ((part * writer.size(self.tiles) + tile) * _WORDS + word) * self.part, self._paired(*rows)
            )

    def _multiply(
        self, steps: Dim, left: Buffer, pitch: Expr, right: Buffer, start: Expr, store: Callable[..., None]
    ) -> None:
        """A block's rows of `left` by 32 columns, whose words are at `start` of `right`."""
        b = self.b
        for row, column in _PLACES:
            tiles.zero(b, SUMS[row][column])
        with self.writer.loops([steps]) as [step]:
            for row, column in _PLACES:
                if not column:
                    tiles.load(b, DATA[row], left, row * MOST_ROWS * pitch + step * _WORDS, 4 * pitch)
                if not row:
                    tiles.load(b, WEIGHTS[column], right, start + (2 * step * _WORDS + column) * _WORDS, 2 * ROW_BYTES)
                tiles.multiply_add_halves(b, SUMS[row][column], DATA[row], WEIGHTS[column])
        for row, column in _PLACES:
            store(SUMS[row][column], row * MOST_ROWS, column * _WORDS)

    def _products(self, groups: Expr) -> None:
        pitch = self.writer.size(self.pitch)
        with self.writer.loops([self.tiles]) as [tile]:

            def store(sums: int, row: int, key: int) -> None:
                tiles.store(self.b, sums, self.weights, row * pitch + tile * self.tile + key, 4 * pitch)

            self._multiply(
                self.depth // _WORDS, self.queries, self.depth, self.keys, tile * self.depth * self.tile, store
            )

    def _score_widths(self) -> Iterator[int]:
        return self.writer.widths(self.length, self.tile)

    def _softmax(self, peak: Expr, row: Expr, start: Expr) -> Expr:
        b, tile = self.b, self.tile
        total = accumulator(b, "sum", "float32", tile)
        with self.writer.loops([self.tiles]) as [step]:
            term = b.let(rough_exp(b, tir.load(self.scores, step * tile, tile) - tir.splat(peak, tile)))
            b.store(total, 0, term + tir.load(total, 0), 1)
            halves = (tir.shuffle([term], range(first, first + _WORDS)) for first in (0, _WORDS))
            b.store(self.weights, start + step * _WORDS, self._paired(*halves))
        return across_lanes(b, tir.tir.Add, total)

    def _mix(self, head: list[Expr], count: Expr, groups: Expr) -> None:
        size = self.writer.size
        with self.writer.loops([self.parts]) as [part]:

            def store(sums: int, row: int, element: int) -> None:
                tiles.store(self.b, sums, self.mixed, (part * BLOCK + row) * self.part + element, 4 * self.part)

            start = part * size(self.tiles) * (_WORDS * self.part)
            self._multiply(self.tiles, self.weights, size(self.pitch), self.values, start, store)

    @contextlib.contextmanager
    def _with_scratch(self) -> Iterator[None]:
        with super()._with_scratch(), tiles.configured(self.b, dict.fromkeys(range(8), (MOST_ROWS, ROW_BYTES)), True):
            yield
