"""The interface of a micro-kernel, and the portable one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Builder, Expr
from ....ir import Array

# Loads one vector's weights for a step, given the number of a part.
Weights = Callable[[int], Expr]
# The numbers of a row and of a vector, and the data and weights whose product their sums take.
Operands = tuple[int, int, Expr, Expr]


def opaque(vector: Expr) -> Expr:
    """The same vector, at no cost, but LLVM can't rewrite what makes it together with what uses it."""
    bits = np.dtype(tir.element_dtype(vector)).itemsize * 8 * tir.lanes_of(vector)
    floats = tir.reinterpret(vector, tir.vector_dtype("float32", bits // 32))
    fenced = tir.llvm_intrinsic(tir.dtype_of(floats), "llvm.arithmetic.fence", floats)
    return tir.reinterpret(fenced, tir.dtype_of(vector))


def even_and_odd(vector: Expr) -> tuple[Expr, Expr]:
    """Its bytes, as signed 16-bit lanes."""
    words = tir.reinterpret(vector, tir.vector_dtype("int16", tir.lanes_of(vector) // 2))
    return (words << tir.like(8, words)) >> tir.like(8, words), words >> tir.like(8, words)


@dataclass(frozen=True)
class MicroKernel:
    """One step of a matrix product, on one vector of sums. This one widens and multiplies, in any dtype.

    A step takes `depth` consecutive elements from each of `rows` rows of data, and as many weights for each of
    `columns` output channels. The sums are ordered by row, then column. CONTRIBUTING.md says how to add one.
    """

    lanes: int  # 32-bit lanes in a vector

    name: ClassVar[str] = "portable"
    architectures: ClassVar[tuple[str, ...]] = ()  # in LLVM's words
    features: ClassVar[tuple[str, ...]] = ()  # that it needs, likewise
    widest: ClassVar[int] = 4  # the `lanes` of its own vectors
    registers: ClassVar[int] = 16  # of those
    data_dtype: ClassVar[str] = "int8"
    weight_dtype: ClassVar[str] = "int8"  # once they are packed
    depth: ClassVar[int] = 1
    rows: ClassVar[int] = 1
    parts: ClassVar[int] = 1  # of a step, each a `multiply_add` with its share of the weights
    lane_depth: ClassVar[int] = 1  # the rows of a depthwise window that `multiply_add_lanes` takes
    cycles: ClassVar[float] = 0.5  # per step, when enough independent sums hide the latency
    data_cycles: ClassVar[float] = 0.0  # that preparing a row's data adds to a step
    latency: ClassVar[int] = 4
    scratch_registers: ClassVar[int] = 1
    most_vectors: ClassVar[int] = 4  # of sums, for each row of a tile
    slowdown: ClassVar[float] = 1.0  # of whole layers, as measured, beyond `cycles`
    word_cycles: ClassVar[float | None] = None  # per `multiply_add_words`, where that has been measured
    quad_bias: ClassVar[int] = 0  # that `multiply_add_quads` wants added to weights of 8 bits

    @property
    def columns(self) -> int:
        return self.lanes // self.rows

    @property
    def products_per_cycle(self) -> float:
        """Of the kernels that a CPU can run, the one with the most is chosen."""
        return self.lanes * self.depth / self.cycles / self.slowdown

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Weights of shape (..., depth) as what one step multiplies exactly, and a sparse remainder."""
        return weights, None

    def arrange_weights(self, weights: Array) -> Array:
        """Weights of shape (..., columns, depth), in the order that a step reads them."""
        return weights

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        """The data of one step, from the position of each row."""
        if self.depth == 1:
            return tir.splat(tir.load(buffer, positions[0]), self.lanes)
        word = tir.reinterpret(tir.load(buffer, positions[0], self.depth), "int32")
        return tir.reinterpret(tir.splat(word, self.lanes), tir.vector_dtype(self.data_dtype, 4 * self.lanes))

    def packed_weights(self, buffer: Buffer, start: Expr, vectors: int) -> list[Weights]:
        """Those of one step, whose vectors lie one after another."""
        size = self.columns * self.depth

        def vector_at(position: Expr) -> Weights:
            return lambda part: tir.load(buffer, position + part * size // self.parts, size // self.parts)

        return [vector_at(start + vector * size) for vector in range(vectors)]

    def operands(self, b: Builder, rows: Iterable[Expr], vectors: Sequence[Weights]) -> Iterator[Operands]:
        """Of each `multiply_add` in one step of a tile. The weights stay in registers while the rows pass by."""
        held = [b.let(load(0)) for load in vectors]
        for row, data in enumerate(map(b.let, rows)):
            for vector, weights in enumerate(held):
                yield row, vector, data, weights

    def most_rows(self, registers: int, vectors: int) -> int:
        """Of a tile whose sums fit in the registers, beside what `operands` holds there."""
        return (registers - self.scratch_registers - vectors) // vectors * self.rows

    def multiply_add(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        dtype = tir.element_dtype(sums)
        return tir.cast(data, dtype) * tir.cast(weights, dtype) + sums

    def multiply_add_lanes(self, sums: Expr, data: Sequence[Expr], weights: Expr) -> Expr:
        """Lane by lane, for depthwise layers: up to `lane_depth` 8-bit vectors, and weights from `widen_weights`."""
        return MicroKernel.multiply_add(self, sums, data[0], weights)

    def multiply_add_words(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        """Two int16 products for each lane."""
        raise NotImplementedError

    def multiply_add_quads(self, sums: Expr, weights: Sequence[Expr], data: Sequence[Expr], bits: int) -> Expr:
        """For grouped layers: two steps, each of four products for a lane.

        The data is from -127 to 127. Weights of under 8 `bits` are unsigned, and others are int8 plus `quad_bias`.
        """
        for pair in zip(weights, data, strict=True):
            (low, high), (even, odd) = map(even_and_odd, pair)
            both = tir.reinterpret(low * even + high * odd, tir.dtype_of(sums))
            sums += ((both << tir.like(16, both)) >> tir.like(16, both)) + (both >> tir.like(16, both))
        return sums

    def multiply_small(self, unsigned: Expr, signed: Expr) -> Expr:
        """int32 lanes whose values fit in 16 bits."""
        return unsigned * signed

    def widen_weights(self, weights: Array) -> Array:
        """Weights of shape (..., lane_depth), as one element for each lane."""
        return weights[..., 0].astype("int32")

    def narrow(self, value: Expr) -> Expr:
        """int32 lanes, known to be within 0 to 255, as uint8."""
        return tir.cast(value, "uint8")
