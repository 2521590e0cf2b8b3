"""The three kinds of micro-kernel. Each class is the interface of its kind, and also its portable implementation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Builder, Expr
from ....ir import Array

# This loads one vector's weights for a k-iteration, given the number of a part.
Weights = Callable[[int], Expr]
# These are the numbers of a row and of a vector, and the data and weights whose product their accumulator takes.
Operands = tuple[int, int, Expr, Expr]


def opaque(vector: Expr) -> Expr:
    """Return the same vector at no cost, so that LLVM can't rewrite what makes it together with what uses it."""
    bits = np.dtype(tir.element_dtype(vector)).itemsize * 8 * tir.lanes_of(vector)
    floats = tir.reinterpret(vector, tir.vector_dtype("float32", bits // 32))
    fenced = tir.llvm_intrinsic(tir.dtype_of(floats), "llvm.arithmetic.fence", floats)
    return tir.reinterpret(fenced, tir.dtype_of(vector))


def even_and_odd(vector: Expr) -> tuple[Expr, Expr]:
    """Return the even and the odd bytes of `vector`, each extended to int16 with its sign."""
    pairs = tir.reinterpret(vector, tir.vector_dtype("int16", tir.lanes_of(vector) // 2))
    return (pairs << tir.like(8, pairs)) >> tir.like(8, pairs), pairs >> tir.like(8, pairs)


def in_every_lane(elements: Expr, lanes: int) -> Expr:
    """Repeat a short vector of 32 bits in each of `lanes` lanes."""
    dtype = tir.vector_dtype(tir.element_dtype(elements), tir.lanes_of(elements) * lanes)
    return tir.reinterpret(tir.splat(tir.reinterpret(elements, "int32"), lanes), dtype)


def weights_of_up_to(bits: int) -> tuple[str, ...]:
    return tuple(f"int{width}" for width in range(1, bits + 1))


@dataclass(frozen=True)
class MicroKernel:
    """A micro-kernel adds products to one vector of accumulators. It is found by the types that it multiplies."""

    lanes: int

    activations: ClassVar[tuple[str, ...]] = ("int8",)
    weights: ClassVar[tuple[str, ...]] = ("int8",)


class MatmulKernel(MicroKernel):
    """It computes one k-iteration of a matrix product. The portable one widens and multiplies, in any dtype.

    A k-iteration takes `depth` consecutive elements from each of `rows` rows of data, and as many weights for each of
    `columns` output channels. The accumulators are ordered by row, then column.
    """

    packed_dtype: ClassVar[str] = ""  # The weights are widened to this when they are packed.
    depth: ClassVar[int] = 1
    rows: ClassVar[int] = 1
    parts: ClassVar[int] = 1  # A k-iteration calls `multiply_add` so often, each time with part of the weights.
    cycles: ClassVar[float] = 0.5  # A k-iteration takes these, when enough accumulators hide the latency.
    data_cycles: ClassVar[float] = 0.0  # Preparing a row's data adds these to a k-iteration.
    latency: ClassVar[int] = 4
    scratch_registers: ClassVar[int] = 1
    most_vectors: ClassVar[int] = 4  # A row of a tile has at most so many vectors of accumulators.
    spills_if_unrolled: ClassVar[bool] = False  # LLVM would unroll a short layer, and copy its weights to the stack.
    slowdown: ClassVar[float] = 1.0  # Whole layers were measured to take so many times what `cycles` predicts.

    @property
    def columns(self) -> int:
        return self.lanes // self.rows

    @property
    def products_per_cycle(self) -> float:
        return self.lanes * self.depth / self.cycles / self.slowdown

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Split weights of shape (..., depth) into those that can't saturate, and a sparse remainder."""
        return weights, None

    def arrange_weights(self, weights: Array) -> Array:
        """Put weights of shape (..., columns, depth) in the order that a k-iteration reads them."""
        return weights

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        """Load the data of one k-iteration, from the position of each row."""
        elements = tir.load(buffer, positions[0], self.depth)
        return tir.splat(elements, self.lanes) if self.depth == 1 else in_every_lane(elements, self.lanes)

    def load_weights(self, buffer: Buffer, position: Expr, count: int) -> Expr:
        return tir.load(buffer, position, count)

    def packed_weights(self, buffer: Buffer, start: Expr, vectors: int) -> list[Weights]:
        """Return the weights of one k-iteration, whose vectors lie one after another."""
        count = self.columns * self.depth // self.parts

        def vector_at(position: Expr) -> Weights:
            return lambda part: self.load_weights(buffer, position + part * count, count)

        return [vector_at(start + vector * self.parts * count) for vector in range(vectors)]

    def operands(self, b: Builder, rows: Iterable[Expr], vectors: Sequence[Weights]) -> Iterator[Operands]:
        """Yield those of each `multiply_add` in a k-iteration. The weights stay in registers while the rows pass."""
        held = [b.let(load(0)) for load in vectors]
        for row, data in enumerate(map(b.let, rows)):
            for vector, weights in enumerate(held):
                yield row, vector, data, weights

    def most_rows(self, registers: int, vectors: int) -> int:
        """Return the height of a tile whose accumulators fit in the registers, beside what `operands` holds there."""
        return (registers - self.scratch_registers - vectors) // vectors * self.rows

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        dtype = tir.element_dtype(accumulator)
        return tir.cast(data, dtype) * tir.cast(weights, dtype) + accumulator

    def accumulate(
        self,
        b: Builder,
        accumulators: Buffer,
        data: Buffer,
        positions: Sequence[Expr],
        vectors: Sequence[Weights],
        slots: Sequence[int] | None = None,
    ) -> None:
        """Write one k-iteration of a register tile, whose rows are at `positions` of `data`.

        `slots` has the first accumulator for every `rows` rows. By default they follow one another.
        """
        # A micro-kernel of two rows repeats the last when their number is odd.
        padded, starts = [*positions, positions[-1]], range(0, len(positions), self.rows)
        loaded = (self.load_data(data, padded[start : start + self.rows]) for start in starts)
        for row, vector, *operands in self.operands(b, loaded, vectors):
            slot = (row * len(vectors) if slots is None else slots[row]) + vector
            b.store(accumulators, slot, self.multiply_add(tir.load(accumulators, slot), *operands), 1)


class DepthwiseKernel(MicroKernel):
    """It multiplies lane by lane, with a channel in each lane, and takes `depth` rows of a window at once."""

    depth: ClassVar[int] = 1
    vectors: ClassVar[int] = 1  # It takes so many vectors of channels as one, and is given their `lanes`.
    cycles_per_tap: ClassVar[float] = 1.0  # Each tap loads a vector of data and one of weights.

    def widen_weights(self, weights: Array) -> Array:
        """Turn weights of shape (..., depth) into one element for each lane."""
        return weights[..., 0].astype("int32")

    def multiply_add(self, accumulator: Expr, rows: Sequence[Expr], weights: Expr) -> Expr:
        """`rows` has up to `depth` vectors of data."""
        return MatmulKernel(self.lanes).multiply_add(accumulator, rows[0], weights)


class GroupKernel(MicroKernel):
    """It adds a pair of four-way dot products to each lane, for a dense layer that is quantized in groups.

    The data is from -127 to 127. The weights are unpacked to bytes. Those of under 8 bits are unsigned, and the others
    are int8 with `int8_bias` added.
    """

    int8_bias: ClassVar[int] = 0
    registers_per_row: ClassVar[int] = 4  # Each row of a tile takes these, for its accumulators and its products.

    def load_data(self, buffer: Buffer, position: Expr) -> list[Expr]:
        """Load the four bytes of each dot product of the pair, in every lane."""
        return [in_every_lane(tir.load(buffer, position + start, 4), self.lanes) for start in (0, 4)]

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for pair in zip(weights, data, strict=True):
            (low, high), (even, odd) = map(even_and_odd, pair)
            both = tir.reinterpret(low * even + high * odd, tir.dtype_of(accumulator))
            accumulator += ((both << tir.like(16, both)) >> tir.like(16, both)) + (both >> tir.like(16, both))
        return accumulator

    def multiply_small(self, unsigned: Expr, signed: Expr) -> Expr:
        """Multiply int32 lanes whose values fit in 16 bits."""
        return unsigned * signed
