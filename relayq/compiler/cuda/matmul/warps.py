"""The micro-kernels of a GPU: one k-iteration of a warp's matrix product, for each kind of instruction.

A k-iteration reads a k-tile of `TILE_WORDS` words from each of `16 * tiles` rows of data and 32 rows of weights, in
shared memory. Lane `4 * g + t` holds the accumulators of rows `g + 8 * i` and of channels `8 * t + c`, at `8 * i + c`.
On tensor cores a warp may have a second such strip of 32 channels, whose accumulators follow those of the first.

No instruction multiplies int16 by int8 on the tensor cores, so such data has two planes: its signed high bytes, and its
unsigned low bytes. Each plane has int32 accumulators of its own, which the epilogue joins. A k-iteration then reads two
k-tiles of data for one of weights, and takes the planes apart in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.gpu import KernelBuilder
from ....compat.tir import Buffer, Expr
from ....ir import Array
from .. import intrinsics
from ..writer import Writer, widest_access

VECTOR_WORDS, TILE_WORDS = 4, 16
TILE_VECTORS = TILE_WORDS // VECTOR_WORDS
WARP_CHANNELS, LANE_CHANNELS = 32, 8
LOW_PLANE = 1
SWIZZLE_ROWS = 32  # after which the swizzle repeats
_PAIRS = LANE_CHANNELS // 2
_HIGH_BYTES, _LOW_BYTES = 0x7531, 0x6420


def swizzled(row: Expr, vector: Expr) -> Expr:
    """Returns a vector's place in a k-tile. Neither neighbouring rows nor each eighth one then meet in a bank."""
    return row * TILE_WORDS + (vector ^ (((row >> 1) ^ (row >> 3)) & 3)) * VECTOR_WORDS


@dataclass(frozen=True)
class SharedTiles:
    """Tells a lane where the k-tiles of this k-iteration are in shared memory."""

    data: Sequence[Buffer]  # one k-tile, or two of int16
    weights: Buffer
    data_start: Expr
    weights_start: Expr
    first_row: Expr  # the warp's
    first_channel: Expr
    lane: Expr
    strips: int

    def data_position(self, b: KernelBuilder, row: Expr, vector: Expr) -> Expr:
        return b.let(self.data_start + swizzled(b.let(self.first_row + row), vector))

    def weights_position(self, b: KernelBuilder, channel: Expr, vector: Expr) -> Expr:
        return b.let(self.weights_start + swizzled(b.let(self.first_channel + channel), vector))


@dataclass(frozen=True)
class MultiplyAdd:
    """The micro-kernel for any dtype. Each lane multiplies for itself, with one element to a word."""

    word: str  # the dtype of shared memory and of the accumulators
    planes: int = 1  # 2 for int16 data
    depth: ClassVar[int] = 1  # the weights in a word
    products_per_cycle: ClassVar[int] = 64  # on one multiprocessor

    @property
    def tile_depth(self) -> int:
        """The products that one k-iteration adds to each result."""
        return TILE_WORDS * self.depth

    def arrange_weights(self, rows: Array) -> Array:
        """Pads (channel, element) weights to whole k-tiles, and puts them in the order that `split` gives the data."""
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % self.tile_depth)])
        by_tile = padded.reshape(len(rows), -1, self.planes, TILE_WORDS, self.depth // self.planes)
        return by_tile.swapaxes(2, 3).reshape(padded.shape)

    def split(self, b: KernelBuilder, words: Sequence[Buffer], slot: Expr) -> list[Expr]:
        """Returns a word of each plane, from the word at `slot` of each k-tile of data."""
        loaded = [tir.load(x, slot) for x in words]
        if self.planes == 1:
            return loaded
        return [intrinsics.permute_bytes(b, loaded[0], loaded[1], picks) for picks in (_HIGH_BYTES, _LOW_BYTES)]

    def joined(self, accumulators: Sequence[Expr], dtype: str) -> Expr:
        """Returns one result from its accumulator in each plane."""
        if self.planes == 1:
            return accumulators[0]
        high, low = (tir.cast(x, dtype) for x in accumulators)
        return high * tir.like(256, high) + low

    def multiply_add(self, b: KernelBuilder, total: Expr, data: Expr, weight: Expr, plane: int = 0) -> Expr:
        return data * weight + total

    def multiply_tiles(self, writer: Writer, accumulators: Sequence[Buffer], shared: SharedTiles, tiles: int) -> None:
        """Adds one k-iteration to the `accumulators` of each plane."""
        b, g, t, width = writer.b, shared.lane >> 2, shared.lane & 3, widest_access(self.word, VECTOR_WORDS)
        with b.loop(TILE_VECTORS) as vector:
            rows = [b.local(self.word, 2 * tiles * VECTOR_WORDS) for _ in shared.data]
            column = b.local(self.word, VECTOR_WORDS)
            with b.loop(2 * tiles, "unrolled") as i:
                position = shared.data_position(b, g + 8 * i, vector)
                for registers, source in zip(rows, shared.data, strict=True):
                    writer.copy(registers, i * VECTOR_WORDS, source, position, VECTOR_WORDS, width)
            with b.loop(LANE_CHANNELS, "unrolled") as c:
                position = shared.weights_position(b, LANE_CHANNELS * t + c, vector)
                writer.copy(column, 0, shared.weights, position, VECTOR_WORDS, width)
                with writer.loops([VECTOR_WORDS, 2 * tiles], "unrolled") as (k, i):
                    slot, weight = LANE_CHANNELS * i + c, tir.load(column, k)
                    for plane, data in enumerate(self.split(b, rows, i * VECTOR_WORDS + k)):
                        total = self.multiply_add(b, tir.load(accumulators[plane], slot), data, weight, plane)
                        b.store(accumulators[plane], slot, total)


class Dp4a(MultiplyAdd):
    """The micro-kernel for int8 weights from sm_61, where one instruction is a four-way dot product of bytes."""

    depth = 4
    products_per_cycle = 256

    def multiply_add(self, b: KernelBuilder, total: Expr, data: Expr, weight: Expr, plane: int = 0) -> Expr:
        return intrinsics.dp4a(b, total, data, weight, is_unsigned=plane == LOW_PLANE)


class TensorCores(Dp4a):
    """The micro-kernel for int8 weights from sm_80, where each `mma` takes half a k-tile."""

    products_per_cycle = 2048

    def _columns(self, b: KernelBuilder, shared: SharedTiles) -> list[Buffer]:
        """Loads the weights of each pair of a lane's channels, in each strip."""
        lane, columns = shared.lane, []
        for strip, pair in itertools.product(range(shared.strips), range(_PAIRS)):
            # Column g of the instruction's tile goes to lane t = g / 2, which owns channels 8 * t onward.
            channel = LANE_CHANNELS * ((lane & 7) >> 1) + 2 * pair + (lane & 1)
            source = tir.address(shared.weights, shared.weights_position(b, channel, lane >> 3))
            columns.append(b.local(self.word, VECTOR_WORDS))
            intrinsics.load_matrices(b, tir.address(columns[-1], 0), source, strip * WARP_CHANNELS * TILE_WORDS)
        return columns

    def _rows(self, b: KernelBuilder, shared: SharedTiles, tile: int, half: int) -> list[Sequence[Expr]]:
        """Loads half the k-tile of 16 rows, and returns the fragments of each plane."""
        # Sixteen rows on, the swizzle has swapped the halves. So two addresses and constants reach every tile.
        position = shared.data_position(b, shared.lane & 15, 2 * (half ^ (tile & 1)) + (shared.lane >> 4))
        rows = [b.local(self.word, VECTOR_WORDS) for _ in shared.data]
        for registers, source in zip(rows, shared.data, strict=True):
            intrinsics.load_matrices(
                b, tir.address(registers, 0), tir.address(source, position), 16 * tile * TILE_WORDS
            )
        return list(zip(*(self.split(b, rows, k) for k in range(VECTOR_WORDS)), strict=True))

    def multiply_tiles(self, writer: Writer, accumulators: Sequence[Buffer], shared: SharedTiles, tiles: int) -> None:
        b, columns = writer.b, self._columns(writer.b, shared)
        for half, tile in itertools.product(range(2), range(tiles)):
            for plane, data in enumerate(self._rows(b, shared, tile, half)):
                for number, column in enumerate(columns):
                    strip, pair = divmod(number, _PAIRS)
                    slots = (LANE_CHANNELS * (2 * (strip * tiles + tile) + i) + 2 * pair for i in (0, 1))
                    upper, lower = (tir.address(accumulators[plane], slot) for slot in slots)
                    weights = [tir.load(column, 2 * half + k) for k in (0, 1)]
                    intrinsics.mma(b, upper, lower, data, weights, is_unsigned=plane == LOW_PLANE)
