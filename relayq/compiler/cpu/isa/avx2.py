"""AVX2, and AVX-512 without VNNI, multiply bytes with vpmaddubsw, on weights split so that it can't saturate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Array
from .micro_kernels import MatmulKernel, weights_of_up_to
from .x86 import Pmaddwd, PmaddwdDepthwise, X86Groups, add_pairs, intrinsic, x86_set

# vpmaddubsw adds two products into 16 bits, and 255 * 128 is the most that fits.
_PAIR_LIMIT = 128


def _add_dot_products(accumulator: Expr, *operands: tuple[Expr, Expr]) -> Expr:
    """Add a four-way dot product of unsigned and signed bytes for each of `operands`, which are summed in int16."""
    first, *others = (intrinsic("int16", "pmadd.ub.sw", *pair) for pair in operands)
    return add_pairs(accumulator, sum(others, first), tir.like(1, first))


class Pmaddubsw(MatmulKernel):
    activations = ("uint8",)
    depth = 4
    cycles: ClassVar[float] = 1.0
    latency = 2
    scratch_registers = 3
    slowdown: ClassVar[float] = 1.6

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Where a pair of weights could saturate, its second waits for an extra k-iteration. Few pairs do."""
        pairs = weights.reshape(*weights.shape[:-1], 2, 2)
        waits = np.abs(pairs.sum(-1, dtype="int16")) > _PAIR_LIMIT
        remainder = np.zeros_like(pairs)
        remainder[..., 1] = pairs[..., 1] * waits
        return (pairs - remainder).reshape(weights.shape), remainder.reshape(weights.shape)

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return _add_dot_products(accumulator, (data, weights))


class NarrowGroups(X86Groups):
    """The weights are the unsigned operand, and so narrow that four products fit in int16."""

    weights = weights_of_up_to(6)

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        return _add_dot_products(accumulator, *zip(weights, data, strict=True))


class UnsignedGroups(X86Groups):
    """The weights are the unsigned operand, and two products fit in int16."""

    weights = weights_of_up_to(7)

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for pair in zip(weights, data, strict=True):
            accumulator = _add_dot_products(accumulator, pair)
        return accumulator


class SignedGroups(X86Groups):
    """The weights' magnitudes are the unsigned operand, and the data takes their signs, so that nothing saturates."""

    def _with_sign(self, data: Expr, weights: Expr) -> Expr:
        if self.lanes == 8:
            return intrinsic("int8", "psign.b", data, weights)
        return tir.tir.Select(weights < tir.like(0, weights), tir.like(0, data) - data, data)

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for own, spread in zip(weights, data, strict=True):
            signed = tir.reinterpret(own, tir.dtype_of(spread))
            magnitude = tir.llvm_intrinsic(tir.dtype_of(signed), "llvm.abs", signed, tir.constant(0, "bool"))
            accumulator = _add_dot_products(accumulator, (magnitude, self._with_sign(spread, signed)))
        return accumulator


class Pmaddubsw512(Pmaddubsw):
    """Two ports take vectors this wide, where three take AVX2's. A weight is twice as likely to cost a k-iteration."""

    cycles, slowdown = 1.5, 1.3


class Pmaddwd512(Pmaddwd):
    cycles, slowdown = 1.0, 1.0


_SHARED = PmaddwdDepthwise, NarrowGroups, UnsignedGroups, SignedGroups
AVX2 = x86_set("avx2", features=("avx2",), micro_kernels=(Pmaddubsw, Pmaddwd, *_SHARED), lanes=8)
AVX512 = x86_set(
    "avx512", features=("avx512bw",), micro_kernels=(Pmaddubsw512, Pmaddwd512, *_SHARED), lanes=16, registers=32
)
