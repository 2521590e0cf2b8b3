"""VNNI: vpdpbusd adds four byte products to each 32-bit lane, exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Array
from .x86 import X86


class Avx512Vnni(X86):
    name = "avx512-vnni"
    features: ClassVar[tuple[str, ...]] = ("avx512vnni", "avx512bw")
    widest, registers = 16, 32
    lane_depth = 1
    word_cycles: ClassVar[float | None] = 0.5

    def _dot(self, instruction: str, sums: Expr, data: Expr, weights: Expr) -> Expr:
        name, dtype = f"llvm.x86.avx512.{instruction}.{32 * self.lanes}", tir.vector_dtype("int32", self.lanes)
        return tir.llvm_intrinsic(dtype, name, sums, tir.vnni_operand(data), tir.vnni_operand(weights))

    def multiply_add(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        return self._dot("vpdpbusd", sums, data, weights)

    def multiply_add_words(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        return self._dot("vpdpwssd", sums, data, weights)

    def widen_weights(self, weights: Array) -> Array:
        """A weight, then three zeros."""
        return weights[..., 0].astype("int32") & 0xFF

    def multiply_add_lanes(self, sums: Expr, data: Sequence[Expr], weights: Expr) -> Expr:
        unsigned = tir.reinterpret(tir.cast(data[0], "int32"), tir.vector_dtype("uint8", 4 * self.lanes))
        return self.multiply_add(sums, unsigned, tir.reinterpret(weights, tir.vector_dtype("int8", 4 * self.lanes)))


class AvxVnni(Avx512Vnni):
    name = "avx-vnni"
    features = ("avxvnni",)
    widest, registers = 8, 16
    latency = 5
    word_cycles = None
