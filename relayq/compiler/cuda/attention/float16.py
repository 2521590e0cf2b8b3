"""Writes attention on the tensor cores, which multiply float16s into float32. The softmax is all in float32.

Each query, key and value is scaled by a power of two of its own before it is rounded, so none leaves float16's range.
A value's scale moves into its weights, and each query's weights are in turn scaled by the largest of them so far.
Every operand is the sum of two float16s, or planes. With one, an error in a large score would be magnified, and later
layers would round many of their inputs otherwise than the reference does.

A warp takes 16 queries, and a block shares each tile of keys and values. Lane `4 * g + t` has queries `g` and `g + 8`.
Of their scores it has keys `2 * t` and `2 * t + 1` of every 8, and of their results channels `4 * t` on of every 16.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from ....compat import tir
from ....compat.gpu import KernelBuilder
from ....compat.tir import Buffer, Expr
from ....ir import dims
from ....ir.dims import ceil_div
from ...fusion import Kernel
from ...passes.attention import Attention
from .. import intrinsics
from ..writer import WARP, Writer, float32, int32, run_length
from .heads import LOWEST, Head, Vectors, widest

WIDEST = 128  # Wider heads would spill.
_SIDE = 16  # of the squares that two `mma`s take: a warp's queries, and a step of channels or of keys
_RUN, _QUAD = 4, 4  # the elements that a lane reads together, and the lanes that share a query
_PLANES = 2
_TOP = 2.0**14  # to which a largest magnitude is scaled, or to less than twice that
_TINY = 2.0**-110  # the smallest scale, which leaves its reciprocal room
_EXPONENT_BITS, _FLOAT16_BITS = 0x7F800000, -(1 << 13)  # of a float32


def _across(writer: Writer, combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr], lanes: int) -> Expr:
    """Reduces the values of `lanes` neighbours, in place, since TVM's analyzer would expand a chain."""
    b = writer.b
    b.store(total := b.local("float32", 1), 0, functools.reduce(combine, values))
    for level in range(lanes.bit_length() - 1):
        b.store(total, 0, combine(own := tir.load(total, 0), intrinsics.from_partner(b, own, 1 << level)))
    return b.let(tir.load(total, 0))


def _larger(x: Expr, y: Expr) -> Expr:
    """A NaN is never the larger one. It spoils the sums instead."""
    return tir.tir.call_pure_extern("float32", "fmaxf", x, y)


def _planes(b: KernelBuilder, floats: Buffer, count: int, factor: Expr) -> list[Buffer]:
    """Scales `count` floats, and returns their high and their low parts, as pairs of float16s."""
    high, low = (b.local("int32", count // 2) for _ in range(_PLANES))
    with b.loop(count // 2, "unrolled") as word:
        pair = [b.let(tir.load(floats, 2 * word + n) * factor) for n in (0, 1)]
        parts = [b.let(intrinsics.bits_of(x, _FLOAT16_BITS)) for x in pair]
        b.store(high, word, intrinsics.float16_pair(b, *parts))
        b.store(low, word, intrinsics.float16_pair(b, *(x - part for x, part in zip(pair, parts, strict=True))))
    return [high, low]


class _Vector:
    """Holds a query, key or value in the registers of `lanes` neighbours, which take runs of it in turn."""

    def __init__(self, vectors: Vectors, lanes: int, lane: Expr) -> None:
        self._vectors, self.writer, self.width = vectors, vectors.writer, vectors.width
        self.lanes, self.lane = lanes, lane
        self.steps, self.turns = ceil_div(self.width, _SIDE), ceil_div(self.width, _RUN * lanes)
        self._floats = self.writer.filled("float32", self.turns * _RUN)

    def fetch(self, at: Sequence[Expr]) -> None:
        writer, b, count = self.writer, self.writer.b, run_length(self.width, _RUN)
        with writer.loops([self.turns, _RUN // count], "unrolled") as (turn, piece):
            start = b.let((turn * self.lanes + self.lane) * _RUN + piece * count)
            with writer.below(start, self.width, self.lanes * _RUN):
                run = self._vectors.load(at, start, count)
                with b.loop(count, "unrolled") as n:
                    b.store(self._floats, turn * _RUN + piece * count + n, run(n))

    def rounded(self) -> tuple[list[Buffer], Expr]:
        """Returns two words of float16s for each turn in each plane, and their scale."""
        b, floats = self.writer.b, [tir.load(self._floats, n) for n in range(self.turns * _RUN)]
        peak = _across(self.writer, _larger, [float32(_TINY * _TOP), *map(tir.tir.abs, floats)], self.lanes)
        scale = b.let(intrinsics.bits_of(peak, _EXPONENT_BITS) * float32(1 / _TOP))
        return _planes(b, self._floats, len(floats), intrinsics.quick_reciprocal(b, scale)), scale


class _Tile:
    """Brings a tile of keys or values through registers into shared memory, as float16s and a scale for each.

    In each step of 16 channels, the first words of the four runs come before their second words. That is the order in
    which lanes hold a query, and it gives a lane four neighbouring channels of a result.
    """

    def __init__(self, vectors: Vectors, keys: int) -> None:
        self.writer, self.b = writer, b = vectors.writer, vectors.writer.b
        self.own_key, lane = writer.unravel(b.thread, [keys, lanes := writer.threads // keys])
        self.vector = _Vector(vectors, lanes, lane)
        # The four spare words keep the rows of an `ldmatrix` in different banks.
        self.pitch = self.vector.turns * lanes * 2 + 4
        self.planes = [b.local("int32", keys * self.pitch, "shared") for _ in range(_PLANES)]
        self.scales = b.local("float32", keys, "shared")

    def share(self) -> None:
        b, vector = self.b, self.vector
        planes, scale = vector.rounded()
        first = b.let(self.own_key * self.pitch + (vector.lane >> 2) * (_SIDE // 2) + (vector.lane & 3))
        with self.writer.loops([vector.turns, 2], "unrolled") as (turn, half):
            for shared, words in zip(self.planes, planes, strict=True):
                b.store(shared, first + turn * vector.lanes * 2 + half * _QUAD, tir.load(words, 2 * turn + half))
        with b.when(vector.lane < 1):
            b.store(self.scales, self.own_key, scale)

    def square(self, lane: Expr, first_key: int, step: int, transposes: bool, plane: int) -> list[list[Expr]]:
        """Loads 16 keys by 16 channels, as the right operands of two `mma`s: for 8 keys each, or for 8 channels."""
        b, words, (low, high) = self.b, self.b.local("int32", 4), ((lane >> 3) & 1, lane >> 4)
        key_half, channel_half = (low, high) if transposes else (high, low)
        row = tir.address(self.planes[plane], ((lane & 7) + 8 * key_half) * self.pitch + 4 * channel_half)
        intrinsics.load_matrices(b, tir.address(words, 0), row, first_key * self.pitch + step * _SIDE // 2, transposes)
        return [[tir.load(words, first), tir.load(words, first + 1)] for first in (0, 2)]

    def own_scales(self, member: Expr, count: int) -> Buffer:
        """Loads the scales of the `count` keys whose scores that member of a quad has."""
        scales = self.b.local("float32", count)
        with self.b.loop(count // 2, "unrolled") as pair:
            self.writer.copy(scales, 2 * pair, self.scales, 8 * pair + 2 * member, 2, 2)
        return scales


class Float16Attention:
    def __init__(self, writer: Writer, kernel: Kernel, node: Attention) -> None:
        self.writer, self.b, self.kernel = writer, writer.b, kernel
        *heads, queries, _ = (dims.estimate(dim, 1) for dim in node.shape)
        # Larger blocks round each key less often, but may leave multiprocessors idle. Wide heads need their registers.
        is_wide, fills = widest(node) > 64, math.prod(heads) * (queries // (8 * _SIDE)) >= writer.device.processors
        warps = 8 if is_wide or fills else 4
        writer.threads, self.keys = warps * WARP, 64 if fills and not is_wide else 32
        self.head = head = Head(writer, kernel, node, warps * _SIDE)
        warp, self.lane = writer.unravel(self.b.thread, [warps, WARP])
        self.member, self.rows = self.lane & 3, [self.b.let(warp * _SIDE + (self.lane >> 2) + n) for n in (0, 8)]
        self.key, self.value = _Tile(head.key, self.keys), _Tile(head.value, self.keys)
        self.own_keys, self.own_channels = self.keys // _QUAD, self.value.vector.steps * _RUN
        self.maxima, self.totals = writer.filled("float32", 2, LOWEST), writer.filled("float32", 2)
        # A query's sums of weighted values are its accumulators times its peak, over `_TOP`.
        self.peaks = writer.filled("float32", 2)
        self.accumulators = [writer.filled("float32", self.own_channels) for _ in self.rows]

    def _fetch(self, first_key: Expr) -> None:
        with self.b.when(first_key < self.writer.size(self.head.keys)):
            for tile in (self.key, self.value):
                tile.vector.fetch(self.head.key_at(first_key + tile.own_key))

    def _multiply(
        self,
        sums: Sequence[Buffer],
        slot: int,
        rows: Sequence[Sequence[Buffer]],
        word: int,
        square: Callable[[int], list[list[Expr]]],
    ) -> None:
        """Multiplies two words of each row's planes by those of a square. The two low planes' product is too small."""
        for plane in range(_PLANES):
            for row_plane, (half, right) in itertools.product(range(_PLANES - plane), enumerate(square(plane))):
                left = [tir.load(planes[row_plane], word + n) for n in (0, 1) for planes in rows]
                upper, lower = (tir.address(x, slot + 2 * half) for x in sums)
                intrinsics.mma_float16(self.b, upper, lower, left, right)

    def _products(self, queries: Sequence[Sequence[Buffer]]) -> list[Buffer]:
        """Returns this lane's dot products for each of its queries, before their scales."""
        products = [self.writer.filled("float32", self.own_keys) for _ in queries]
        for step, first in itertools.product(range(self.key.vector.steps), range(0, self.keys, _SIDE)):
            square = functools.partial(self.key.square, self.lane, first, step, False)
            self._multiply(products, first // _QUAD, queries, 2 * step, square)
        return products

    def _exp(self, x: Expr) -> Expr:
        return intrinsics.quick_exp2(self.b, x * float32(math.log2(math.e)))

    def _weights(self, row: int, scores: Buffer, value_scales: Buffer) -> list[Buffer]:
        """Takes a step of a query's softmax, and returns the planes of its weights."""
        b, own = self.b, [tir.load(scores, n) for n in range(self.own_keys)]
        maximum = _across(self.writer, _larger, [tir.load(self.maxima, row), *own], _QUAD)
        decay = self._exp(tir.load(self.maxima, row) - maximum)
        b.store(self.maxima, row, maximum)
        b.store(self.totals, row, tir.load(self.totals, row) * decay)
        with b.loop(self.own_keys, "unrolled") as n:
            weight = self._exp(tir.load(scores, n) - maximum)
            b.store(self.totals, row, tir.load(self.totals, row) + weight)
            b.store(scores, n, weight * tir.load(value_scales, n))
        old_peak = b.let(tir.load(self.peaks, row) * decay)
        b.store(self.peaks, row, peak := _across(self.writer, _larger, [float32(_TINY), old_peak, *own], _QUAD))
        reciprocal = intrinsics.quick_reciprocal(b, peak)
        shrink, factor = b.let(old_peak * reciprocal), b.let(reciprocal * float32(_TOP))
        with b.loop(self.own_channels, "unrolled") as n:
            b.store(self.accumulators[row], n, tir.load(self.accumulators[row], n) * shrink)
        return _planes(b, scores, self.own_keys, factor)

    def _add_values(self, weights: Sequence[Sequence[Buffer]]) -> None:
        for first, step in itertools.product(range(0, self.keys, _SIDE), range(self.value.vector.steps)):
            square = functools.partial(self.value.square, self.lane, first, step, True)
            self._multiply(self.accumulators, _RUN * step, weights, first // 8, square)

    def _finish(self, row: int) -> None:
        b, writer, head, width = self.b, self.writer, self.head, self.value.vector.width
        total = _across(writer, tir.tir.Add, [tir.load(self.totals, row)], _QUAD)
        factor = b.let(tir.load(self.peaks, row) * float32(1 / _TOP) / total)
        query, count = b.let(head.first_row + self.rows[row]), run_length(width, _RUN)
        with (
            b.when(query < writer.size(head.queries)),
            writer.loops([self.value.vector.steps, _RUN // count], "unrolled") as (step, piece),
            writer.below(channel := b.let(step * _SIDE + self.member * _RUN + piece * count), width, _SIDE),
        ):

            def result(n: Expr) -> Expr:
                return head.guarded(total, tir.load(self.accumulators[row], step * _RUN + piece * count + n) * factor)

            head.result.finish(self.kernel, [*head.own, query, channel], count, result)

    def write(self) -> None:
        b, head = self.b, self.head
        places, vectors = (
            list(map(head.query_at, self.rows)),
            [_Vector(head.query, _QUAD, self.member) for _ in self.rows],
        )
        for vector, at in zip(vectors, places, strict=True):
            vector.fetch(at)
        self._fetch(int32(0))
        queries, query_scales = zip(*(x.rounded() for x in vectors), strict=True)
        with self.writer.loops([ceil_div(head.keys, self.keys)]) as [turn]:
            first_key = b.let(int32(turn * self.keys))
            self.key.share()
            self.value.share()
            b.barrier()
            scores, key_scales = self._products(queries), self.key.own_scales(self.member, self.own_keys)
            with b.loop(self.own_keys, "unrolled") as n:
                key = b.let(first_key + 8 * (n >> 1) + (n & 1) + 2 * self.member)
                for own, at, scale in zip(scores, places, query_scales, strict=True):
                    product = tir.load(own, n) * (scale * tir.load(key_scales, n))
                    b.store(own, n, head.score(at, key, product, self.keys))
            value_scales = self.value.own_scales(self.member, self.own_keys)
            weights = [self._weights(row, own, value_scales) for row, own in enumerate(scores)]
            # The next tile is on its way while the values are multiplied. Before that, a mask needs the registers.
            self._fetch(first_key + self.keys)
            self._add_values(weights)
            b.barrier()
        for row in range(len(self.rows)):
            self._finish(row)
