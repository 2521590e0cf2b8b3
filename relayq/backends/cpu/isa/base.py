"""The interface of a micro-kernel, and the portable one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....graph import Array


@dataclass(frozen=True)
class MicroKernel:
    """One step of a matrix product, on one vector of sums. This one widens and multiplies, in any dtype.

    A step takes `depth` consecutive elements from each of `rows` rows of data, and as many weights for each of
    `columns` output channels. The sums are ordered by row, then column. To add an instruction set, override
    what differs, and list the class in `isa/__init__.py`.
    """

    lanes: int  # 32-bit lanes in a vector

    name: ClassVar[str] = "portable"
    features: ClassVar[tuple[str, ...]] = ()  # what it needs, in LLVM's words
    data_dtype: ClassVar[str] = "int8"
    weight_dtype: ClassVar[str] = "int8"  # once they are packed
    parts: ClassVar[int] = 1  # of a step, each with its share of the weights
    depth: ClassVar[int] = 1
    rows: ClassVar[int] = 1
    cycles: ClassVar[float] = 0.5  # per step, when enough independent sums hide the latency
    latency: ClassVar[int] = 4
    scratch_registers: ClassVar[int] = 1
    slowdown: ClassVar[float] = 1.0  # of whole layers, as measured, beyond `cycles`
    word_cycles: ClassVar[float | None] = None  # per `multiply_add_words`, where that has been measured

    @property
    def columns(self) -> int:
        return self.lanes // self.rows

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Weights of shape (..., depth) as what one step multiplies exactly, and a sparse remainder."""
        return weights, None

    def arrange_weights(self, weights: Array) -> Array:
        """Weights of shape (..., columns, depth), in the order that a step reads them."""
        return weights

    def next_part(self, data: Expr) -> Expr:
        """The data of a step's next part, from that of the one before."""
        raise NotImplementedError

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        """The data of one step, from the position of each row."""
        if self.depth == 1:
            return tir.splat(tir.load(buffer, positions[0]), self.lanes)
        word = tir.reinterpret(tir.load(buffer, positions[0], self.depth), "int32")
        return tir.reinterpret(tir.splat(word, self.lanes), tir.vector_dtype(self.data_dtype, 4 * self.lanes))

    def multiply_add(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        dtype = tir.element_dtype(sums)
        return tir.cast(data, dtype) * tir.cast(weights, dtype) + sums

    def multiply_add_lanes(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        """Lane by lane, for depthwise layers: `data` is 8-bit, and `weights` come from `widen_weights`."""
        return MicroKernel.multiply_add(self, sums, data, weights)

    def multiply_add_words(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        """Two int16 products for each lane."""
        raise NotImplementedError

    def widen_weights(self, weights: Array) -> Array:
        return weights.astype("int32")

    def narrow(self, value: Expr) -> Expr:
        """int32 lanes, known to be within 0 to 255, as uint8."""
        return tir.cast(value, "uint8")
