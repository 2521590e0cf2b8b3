"""AVX2, and AVX-512 without VNNI: vpmaddubsw, on weights split so that it can't saturate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Array
from .x86 import X86

# vpmaddubsw adds two products into 16 bits, and 255 * 128 is the most that fits.
_PAIR_LIMIT = 128


class Avx2(X86):
    name = "avx2"
    features: ClassVar[tuple[str, ...]] = ("avx2",)
    widest = 8
    cycles = 1.0
    latency = 2
    scratch_registers = 3
    slowdown = 1.6
    word_cycles: ClassVar[float | None] = 0.65

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Where a pair of weights could saturate, its second waits for an extra step. Few pairs do."""
        pairs = weights.reshape(*weights.shape[:-1], 2, 2)
        waits = np.abs(pairs.sum(-1, dtype="int16")) > _PAIR_LIMIT
        remainder = np.zeros_like(pairs)
        remainder[..., 1] = pairs[..., 1] * waits
        return (pairs - remainder).reshape(weights.shape), remainder.reshape(weights.shape)

    def multiply_add(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        pairs = self.intrinsic("int16", "pmadd.ub.sw", data, weights)
        return self.multiply_add_words(sums, pairs, tir.like(1, pairs))

    def _with_sign(self, data: Expr, weights: Expr) -> Expr:
        return self.intrinsic("int8", "psign.b", data, weights)

    def multiply_add_quads(self, sums: Expr, weights: Sequence[Expr], data: Sequence[Expr], bits: int) -> Expr:
        """Here the weights are the unsigned operand. Those of 8 bits give the data their sign, so none saturates."""
        if bits <= 6:  # Four products then fit in 16 bits.
            first, second = (self.intrinsic("int16", "pmadd.ub.sw", *pair) for pair in zip(weights, data, strict=True))
            return self.multiply_add_words(sums, first + second, tir.like(1, first))
        if bits < 8:
            return self.multiply_add(self.multiply_add(sums, weights[0], data[0]), weights[1], data[1])
        for own, spread in zip(weights, data, strict=True):
            signed = tir.reinterpret(own, tir.dtype_of(spread))
            magnitude = tir.llvm_intrinsic(tir.dtype_of(signed), "llvm.abs", signed, tir.constant(0, "bool"))
            sums = self.multiply_add(sums, magnitude, self._with_sign(spread, signed))
        return sums


class Avx512(Avx2):
    name = "avx512"
    features = ("avx512bw",)
    widest, registers = 16, 32
    # Two ports take vectors this wide, where three take AVX2's. A weight is then twice as likely to cost an extra step.
    cycles, word_cycles, slowdown = 1.5, 1.0, 1.3

    def _with_sign(self, data: Expr, weights: Expr) -> Expr:
        return tir.tir.Select(weights < tir.like(0, weights), tir.like(0, data) - data, data)
