"""VNNI's vpdpbusd adds a four-way dot product of bytes to each lane, and vpdpwssd adds two int16 products, exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Array
from .micro_kernels import DepthwiseKernel, MatmulKernel, opaque, weights_of_up_to
from .x86 import Pmaddwd, PmaddwdDepthwise, X86Groups, x86_set


def _dot(instruction: str, accumulator: Expr, *operands: Expr) -> Expr:
    name = f"llvm.x86.avx512.{instruction}.{32 * tir.lanes_of(accumulator)}"
    return tir.llvm_intrinsic(tir.dtype_of(accumulator), name, accumulator, *map(tir.vnni_operand, operands))


def _add_pairs(accumulator: Expr, data: Expr, weights: Expr) -> Expr:
    return _dot("vpdpwssd", accumulator, data, weights)


class Vpdpbusd(MatmulKernel):
    activations = ("uint8",)
    depth = 4
    spills_if_unrolled = True

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return _dot("vpdpbusd", accumulator, data, weights)


class Vpdpwssd(Pmaddwd):
    cycles, slowdown, scratch_registers = 0.5, 1.0, 1
    latency: ClassVar[int] = 4

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return _add_pairs(accumulator, data, weights)


class VpdpbusdDepthwise(DepthwiseKernel):
    activations = ("uint8",)
    depth: ClassVar[int] = 4

    def widen_weights(self, weights: Array) -> Array:
        """A lane holds four bytes, of which those beyond `depth` are zeros."""
        padding = [*[(0, 0)] * (weights.ndim - 1), (0, 4 - self.depth)]
        return np.ascontiguousarray(np.pad(weights, padding), "int8").view("<i4")[..., 0]

    def multiply_add(self, accumulator: Expr, rows: Sequence[Expr], weights: Expr) -> Expr:
        lanes = self.lanes
        if len(rows) == 1:
            data = tir.reinterpret(tir.cast(rows[0], "int32"), tir.vector_dtype("uint8", 4 * lanes))
        else:
            # The rows are loaded side by side, and one permute interleaves them. A spare place has zero weights.
            joined = opaque(tir.shuffle([*rows, *[rows[0]] * (4 - len(rows))], range(4 * lanes)))
            data = tir.shuffle([joined], [row * lanes + lane for lane in range(lanes) for row in range(4)])
        return _dot("vpdpbusd", accumulator, data, tir.reinterpret(weights, tir.vector_dtype("int8", 4 * lanes)))


class VpdpwssdDepthwise(PmaddwdDepthwise):
    activations = ("int16",)
    add_pairs = staticmethod(_add_pairs)


class VpdpbusdGroups(X86Groups):
    """The weights are the unsigned operand."""

    weights, int8_bias = weights_of_up_to(8), 128

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for pair in zip(weights, data, strict=True):
            accumulator = _dot("vpdpbusd", accumulator, *pair)
        return accumulator


class Vpdpbusd256(Vpdpbusd):
    latency = 5


class Vpdpwssd256(Vpdpwssd):
    """It takes no int16 weights, since the kernels that have them, Winograd's and attention's, are not tuned for it."""

    weights, latency = ("int8",), 5


class VpdpbusdDepthwise256(VpdpbusdDepthwise):
    depth = 1


_SHARED = VpdpwssdDepthwise, VpdpbusdGroups
AVX512_VNNI = x86_set(
    "avx512-vnni",
    features=("avx512vnni", "avx512bw"),
    micro_kernels=(Vpdpbusd, Vpdpwssd, VpdpbusdDepthwise, *_SHARED),
    lanes=16,
    registers=32,
)
AVX_VNNI = x86_set(
    "avx-vnni", features=("avxvnni",), micro_kernels=(Vpdpbusd256, Vpdpwssd256, VpdpbusdDepthwise256, *_SHARED), lanes=8
)
