"""What the x86 micro-kernels share."""

from __future__ import annotations

from ....compat import tir
from ....compat.tir import Expr
from ....graph import Array
from .base import MicroKernel


class X86(MicroKernel):
    data_dtype = "uint8"
    depth = 4

    def intrinsic(self, dtype: str, name: str, *args: Expr) -> Expr:
        """`name` is the AVX2 spelling."""
        wide = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}.get(name, name)
        narrow = f"{name}.128" if name.startswith("pack") else name
        full_name = {4: f"sse2.{narrow}", 8: f"avx2.{name}", 16: f"avx512.{wide}.512"}[self.lanes]
        lanes = 32 * self.lanes // int(dtype.lstrip("uint"))
        return tir.llvm_intrinsic(tir.vector_dtype(dtype, lanes), f"llvm.x86.{full_name}", *args)

    def narrow(self, value: Expr) -> Expr:
        """Packing takes one instruction a vector, where LLVM's truncation takes three."""
        lanes, count = self.lanes, tir.lanes_of(value) // self.lanes
        if tir.lanes_of(value) not in (2 * lanes, 4 * lanes):
            return super().narrow(value)
        parts = [tir.shuffle([value], range(start, start + lanes)) for start in range(0, count * lanes, lanes)]
        halves = [self.intrinsic("int16", "packssdw", *parts[pair : pair + 2]) for pair in range(0, count, 2)]
        packed = self.intrinsic("uint8", "packuswb", halves[0], halves[-1])
        # Packing interleaves its operands in each 128 bits.
        words = tir.reinterpret(packed, tir.vector_dtype("int32", lanes))
        ordered = tir.shuffle([words], [4 * block + part for part in range(count) for block in range(lanes // 4)])
        return tir.reinterpret(ordered, tir.vector_dtype("uint8", count * lanes))

    def widen_weights(self, weights: Array) -> Array:
        """A 16-bit weight, then a zero."""
        return weights.astype("int32") & 0xFFFF

    def multiply_add_lanes(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        words = tir.vector_dtype("int16", 2 * self.lanes)
        operands = (tir.reinterpret(operand, words) for operand in (tir.cast(data, "int32"), weights))
        return self.multiply_add_words(sums, *operands)

    def multiply_add_words(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        return sums + self.intrinsic("int32", "pmadd.wd", data, weights)
