"""Accumulators are vectors that stay in registers. This makes them, keeps them from overflowing, and hands them on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...compat import dtype_of, tir
from ...compat.tir import Buffer, Builder, Expr
from ...ir import Array, ops
from ...ir.dims import ceil_div
from ..fusion import Kernel
from . import vector_math
from .writer import Writer

# These count the instructions for each vector.
_FUNCTION_LENGTH, _LONGEST_UNROLLED = 16, 20
# With int16 data, a sum fits in int32 if its weights' magnitudes add up to at most this.
_INT32_WEIGHT_LIMIT = (1 << 16) - 1


def new_accumulators(b: Builder, dtype: str, lanes: int, count: int = 1, op: str = "sum") -> Buffer:
    """Return `count` vectors that hold the identity of `op`, which is "sum", "max" or "min"."""
    accumulators = b.local(tir.vector_dtype(dtype, lanes), count)
    with b.loop(count, "unrolled") as slot:
        b.store(accumulators, slot, tir.constant(ops.identity(op, dtype), dtype, lanes), 1)
    return accumulators


def across_lanes(b: Builder, combine: Callable[[Expr, Expr], Expr], accumulator: Buffer) -> Expr:
    """Reduce the lanes of one accumulator to a scalar."""
    value = tir.load(accumulator, 0)
    while (half := tir.lanes_of(value) // 2) > 0:
        value = b.let(combine(tir.shuffle([value], range(half)), tir.shuffle([value], range(half, 2 * half))))
    return value


def longest_int32_run(weights: Array, depth: int = 1) -> int | None:
    """Return how many k-iterations of `depth` products can't overflow int32 on any int16 data, or None if all can't.

    `weights` is (..., run, element). The count holds for each part of that length, from the start of each run.
    """
    magnitudes = np.abs(weights, dtype="int16")
    if magnitudes.sum((-2, -1), dtype="int64").max() <= _INT32_WEIGHT_LIMIT:
        return None
    length = ceil_div(elements := weights.shape[-1], depth)
    while np.add.reduceat(magnitudes, range(0, elements, length * depth), -1, "int64").max() > _INT32_WEIGHT_LIMIT:
        length = ceil_div(length, 2)
    return length


def has_long_epilogue(kernel: Kernel) -> bool:
    """Tell whether it would push accumulators out of the registers, and so hides their trip through the stack."""
    length = sum(_FUNCTION_LENGTH if node.op in vector_math.FUNCTIONS else 1 for node in kernel.inlined)
    return length > _LONGEST_UNROLLED


def for_epilogue(writer: Writer, kernel: Kernel, accumulators: Buffer, count: int) -> tuple[Buffer, str]:
    """Return where the epilogue finds `count` accumulators, and whether its loop is "unrolled" or "serial"."""
    # With AVX-512, no epilogue was measured to be slower in a loop.
    if not has_long_epilogue(kernel) and writer.machine.lanes < 16 and not writer.machine.compiles_quickly:
        return accumulators, "unrolled"
    on_stack = writer.b.local(dtype_of(tir.load(accumulators, 0)), count)
    with writer.b.loop(count, "unrolled") as slot:
        writer.b.store(on_stack, slot, tir.load(accumulators, slot), 1)
    return on_stack, "serial"
