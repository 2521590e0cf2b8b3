"""One step of a warp's matrix product, for each kind of instruction.

A step takes a slab of `SLAB` words from each of `16 * tiles` rows of data and 32 rows of weights, in shared
memory. Lane `4 * g + t` holds the sums of rows `g + 8 * i` and of channels `8 * t` to `8 * t + 7`, as `8 * i + c`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ....compat import tir
from ....compat.tir import Buffer, Expr
from .. import intrinsics
from ..writer import Writer, widest_access

QUAD, SLAB = 4, 16  # in words
WARP_CHANNELS, LANE_CHANNELS = 32, 8


def slab_position(row: Expr, quad: Expr) -> Expr:
    """Rows order their quads differently, so that neither neighbours nor each eighth row meet in a bank."""
    return row * SLAB + (quad ^ (((row >> 1) ^ (row >> 3)) & 3)) * QUAD


@dataclass(frozen=True)
class Slabs:
    """Where a lane finds its operands."""

    data: Buffer
    weights: Buffer
    data_start: Expr
    weights_start: Expr
    first_row: Expr  # the warp's
    first_channel: Expr
    lane: Expr

    def of_row(self, writer: Writer, row: Expr, quad: Expr) -> tuple[Buffer, Expr]:
        return self.data, writer.b.let(self.data_start + slab_position(writer.b.let(self.first_row + row), quad))

    def of_channel(self, writer: Writer, channel: Expr, quad: Expr) -> tuple[Buffer, Expr]:
        position = slab_position(writer.b.let(self.first_channel + channel), quad)
        return self.weights, writer.b.let(self.weights_start + position)


@dataclass(frozen=True)
class MultiplyAdd:
    """Each lane multiplies for itself, one element to a word."""

    word: str  # the dtype of shared memory and of the sums
    depth: ClassVar[int] = 1
    products_per_cycle: ClassVar[int] = 64  # on one processor

    def multiply_add(self, total: Expr, data: Expr, weight: Expr) -> Expr:
        return data * weight + total

    def step(self, writer: Writer, sums: Buffer, slabs: Slabs, tiles: int) -> None:
        b, g, t, width = writer.b, slabs.lane >> 2, slabs.lane & 3, widest_access(self.word, QUAD)
        with b.loop(SLAB // QUAD) as quad:
            rows, column = b.local(self.word, 2 * tiles * QUAD), b.local(self.word, QUAD)
            with b.loop(2 * tiles, "unrolled") as i:
                writer.copy(rows, i * QUAD, *slabs.of_row(writer, g + 8 * i, quad), QUAD, width)
            with b.loop(LANE_CHANNELS, "unrolled") as c:
                writer.copy(column, 0, *slabs.of_channel(writer, LANE_CHANNELS * t + c, quad), QUAD, width)
                with writer.loops([QUAD, 2 * tiles], "unrolled") as (k, i):
                    slot, operands = LANE_CHANNELS * i + c, (tir.load(rows, i * QUAD + k), tir.load(column, k))
                    b.store(sums, slot, self.multiply_add(tir.load(sums, slot), *operands))


class Dp4a(MultiplyAdd):
    """sm_61 and later: four int8 to a word."""

    depth = 4
    products_per_cycle = 256

    def multiply_add(self, total: Expr, data: Expr, weight: Expr) -> Expr:
        return tir.tir.call_pure_extern("int32", "__dp4a", data, weight, total)


class TensorCores(Dp4a):
    """sm_80 and later. Each instruction takes half a slab."""

    products_per_cycle = 2048

    def step(self, writer: Writer, sums: Buffer, slabs: Slabs, tiles: int) -> None:
        b, lane, pairs = writer.b, slabs.lane, LANE_CHANNELS // 2
        columns, rows = b.local(self.word, pairs * QUAD), b.local(self.word, QUAD)
        with b.loop(pairs, "unrolled") as pair:
            # Column g of the instruction's tile goes to lane t = g / 2, which owns channels 8 * t onward.
            channel = LANE_CHANNELS * ((lane & 7) >> 1) + 2 * pair + (lane & 1)
            source = tir.address(*slabs.of_channel(writer, channel, lane >> 3))
            intrinsics.load_matrices(b, tir.address(columns, pair * QUAD), source)
        with writer.loops([2, tiles], "unrolled") as (half, tile):
            source = tir.address(*slabs.of_row(writer, 16 * tile + (lane & 15), 2 * half + (lane >> 4)))
            intrinsics.load_matrices(b, tir.address(rows, 0), source)
            with b.loop(pairs, "unrolled") as pair:
                upper, lower = (tir.address(sums, LANE_CHANNELS * (2 * tile + i) + 2 * pair) for i in (0, 1))
                weights = [tir.load(columns, pair * QUAD + 2 * half + k) for k in (0, 1)]
                intrinsics.mma(b, upper, lower, [tir.load(rows, k) for k in range(QUAD)], weights)
