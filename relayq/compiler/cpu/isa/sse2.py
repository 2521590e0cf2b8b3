"""Every x86-64 CPU has SSE2, whose pmaddwd multiplies operands that are widened to int16.

It serves every CPU before AVX2. SSSE3's pmaddubsw would take as many multiplies, and can saturate.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compat import tir
from ....compat.tir import Buffer, Expr
from .micro_kernels import even_and_odd, weights_of_up_to
from .rotating import Rotating
from .x86 import Pmaddwd, PmaddwdDepthwise, X86Groups, add_pairs, x86_set


class RotatingPmaddwd(Rotating):
    activations = ("uint8", "int16")
    packed_dtype = "int16"
    parts = 4
    cycles = 2.0
    data_cycles = 1.0
    scratch_registers = 5
    slowdown = 1.4

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        return tir.cast(tir.load(buffer, positions[0], self.depth), "int16")

    def rotated(self, data: Expr, part: int) -> Expr:
        picks = [column ^ part ^ (part - 1) for column in range(4)]
        return tir.reinterpret(tir.shuffle([tir.reinterpret(data, "int32x4")], picks), "int16x8")

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return add_pairs(accumulator, data, weights)


class PmaddwdGroups(X86Groups):
    weights = weights_of_up_to(8)

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for own, spread in zip(weights, data, strict=True):
            for pair in zip(even_and_odd(own), even_and_odd(spread), strict=True):
                accumulator = add_pairs(accumulator, *pair)
        return accumulator


SSE2 = x86_set("sse2", features=("sse2",), micro_kernels=(RotatingPmaddwd, Pmaddwd, PmaddwdDepthwise, PmaddwdGroups))
