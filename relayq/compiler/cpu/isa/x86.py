"""Every x86 instruction set has pmaddwd, which adds two int16 products to each lane. These kernels build on it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array
from .instruction_set import InstructionSet, truncate_to_bytes
from .micro_kernels import DepthwiseKernel, GroupKernel, MatmulKernel, opaque

_CURRENT_ROUNDING = 4


def intrinsic(dtype: str, name: str, *args: Expr) -> Expr:
    """Call the instruction that AVX2 calls `name`, at the width of its operands. The result has lanes of `dtype`."""
    size = np.dtype(tir.element_dtype(args[0])).itemsize * tir.lanes_of(args[0])
    wide = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}.get(name, name)
    narrow = f"{name}.128" if name.startswith("pack") else name
    full_name = {16: f"sse2.{narrow}", 32: f"avx2.{name}", 64: f"avx512.{wide}.512"}[size]
    return tir.llvm_intrinsic(tir.vector_dtype(dtype, size // np.dtype(dtype).itemsize), f"llvm.x86.{full_name}", *args)


def add_pairs(accumulator: Expr, data: Expr, weights: Expr) -> Expr:
    """Add two int16 products to each lane."""
    # Without the fence, LLVM would regroup a chain of adds into a tree, whose branches spill.
    return opaque(accumulator + intrinsic("int32", "pmadd.wd", data, weights))


def _registers(value: Expr, lanes: int) -> list[Expr]:
    """Split a value that fills two or four registers, as packing needs. For any other, the list is empty."""
    count = tir.lanes_of(value) * (tir.lanes_of(value) in (2 * lanes, 4 * lanes))
    return [tir.shuffle([value], range(start, start + lanes)) for start in range(0, count, lanes)]


def _packed(parts: Sequence[Expr]) -> Expr:
    """Packing saturates, and takes one instruction for each vector, where LLVM's truncation takes three."""
    count, lanes = len(parts), tir.lanes_of(parts[0])
    narrower = [intrinsic("int16", "packssdw", *parts[pair : pair + 2]) for pair in range(0, count, 2)]
    packed = tir.reinterpret(intrinsic("uint8", "packuswb", narrower[0], narrower[-1]), tir.dtype_of(parts[0]))
    # Packing interleaves its operands in each 128 bits.
    ordered = tir.shuffle([packed], [4 * block + part for part in range(count) for block in range(lanes // 4)])
    return tir.reinterpret(ordered, tir.vector_dtype("uint8", count * lanes))


def _pack_to_bytes(value: Expr, lanes: int) -> Expr:
    return _packed(parts) if (parts := _registers(value, lanes)) else truncate_to_bytes(value, lanes)


def _truncated(floats: Expr) -> Expr:
    """NaN and floats beyond int32 become the lowest int32. LLVM's own conversion leaves those undefined."""
    dtype = tir.vector_dtype("int32", lanes := tir.lanes_of(floats))
    if lanes < 16:
        return tir.llvm_intrinsic(dtype, f"llvm.x86.{'sse2.cvttps2dq' if lanes == 4 else 'avx.cvtt.ps2dq.256'}", floats)
    unmasked = tir.constant(0, "int32", lanes), tir.constant(-1, "int16"), tir.constant(_CURRENT_ROUNDING, "int32")
    return tir.llvm_intrinsic(dtype, "llvm.x86.avx512.mask.cvttps2dq.512", floats, *unmasked)


def _saturate(value: Expr, dtype: str, lanes: int, is_bounded: bool) -> Expr | None:
    if not is_bounded:
        # A NaN must stay one.
        value = tir.tir.Select(tir.like(255, value) < value, tir.like(255, value), value)
    parts = _registers(value, lanes)
    return _packed(list(map(_truncated, parts))) if parts and dtype == "uint8" else None


x86_set = functools.partial(
    InstructionSet, architectures=("x86_64", "i386"), byte_dtype="uint8", to_bytes=_pack_to_bytes, saturate=_saturate
)


class Pmaddwd(MatmulKernel):
    """Weights of 8 bits stay bytes in memory, and are widened as they are loaded."""

    activations = ("int16",)
    weights: ClassVar[tuple[str, ...]] = ("int8", "int16")
    depth = 2
    cycles: ClassVar[float] = 0.65
    latency: ClassVar[int] = 2
    scratch_registers: ClassVar[int] = 2
    slowdown: ClassVar[float] = 1.5

    def load_weights(self, buffer: Buffer, position: Expr, count: int) -> Expr:
        return tir.cast(tir.load(buffer, position, count), "int16")

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return add_pairs(accumulator, data, weights)


class PmaddwdDepthwise(DepthwiseKernel):
    activations: ClassVar[tuple[str, ...]] = ("uint8", "int16")
    depth = 2
    add_pairs = staticmethod(add_pairs)

    def widen_weights(self, weights: Array) -> Array:
        """A lane holds two int16 weights."""
        return np.ascontiguousarray(weights, "<i2").view("<i4")[..., 0]

    def multiply_add(self, accumulator: Expr, rows: Sequence[Expr], weights: Expr) -> Expr:
        dtype = tir.vector_dtype("int16", 2 * self.lanes)
        if len(rows) == 1:
            pairs = tir.reinterpret(tir.cast(rows[0], "int32"), dtype)
        else:
            interleaved = [lane + row * self.lanes for lane in range(self.lanes) for row in (0, 1)]
            pairs = tir.cast(tir.shuffle(rows, interleaved), "int16")
        return self.add_pairs(accumulator, pairs, tir.reinterpret(weights, dtype))


class X86Groups(GroupKernel):
    def multiply_small(self, unsigned: Expr, signed: Expr) -> Expr:
        pairs = (tir.reinterpret(x, tir.vector_dtype("int16", 2 * self.lanes)) for x in (unsigned, signed))
        return intrinsic("int32", "pmadd.wd", *pairs)
