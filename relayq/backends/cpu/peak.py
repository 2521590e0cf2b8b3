"""A kernel of nothing but multiply-adds on registers, to measure the most that a CPU can do."""

from __future__ import annotations

from typing import Any

from ...compat import tir
from .isa import MicroKernel
from .machine import Machine

_STEPS = 100_000
SCRATCH_BYTES = 1 << 16


def compile_peak(machine: Machine, is_integer: bool) -> tuple[Any, int]:
    """A function of `SCRATCH_BYTES` of zeros, and the multiply-adds that it does."""
    micro = machine.integer if is_integer else MicroKernel(machine.lanes)
    dtypes = (micro.data_dtype, micro.weight_dtype, "int32") if is_integer else ("float32",) * 3
    rows, columns = (6, 4) if machine.registers > 16 else (5, 2)
    b = tir.Builder()
    data, weights, results = map(b.pointer_argument, dtypes)
    size, slots = micro.columns * micro.depth // micro.parts, rows * columns
    with b.loop(machine.threads, "parallel") as thread:
        sums = b.local(tir.vector_dtype(dtypes[2], micro.lanes), slots)
        for slot in range(slots):
            b.store(sums, slot, tir.constant(0, dtypes[2], micro.lanes), 1)
        with b.loop(_STEPS) as step:
            # The operands move within the first-level cache, or LLVM would compute the products only once.
            start = b.let((step & tir.index(15)) * size)
            vectors = [b.let(tir.load(weights, start + 16 * size * vector, size)) for vector in range(columns)]
            for row in range(rows):
                operand = b.let(micro.load_data(data, [start + (2 * row + part) * micro.depth for part in (0, 1)]))
                for slot, vector in enumerate(vectors, row * columns):
                    b.store(sums, slot, micro.multiply_add(tir.load(sums, slot), operand, vector), 1)
        total = sum((tir.load(sums, slot) for slot in range(1, slots)), tir.load(sums, 0))
        b.store(results, thread * micro.lanes, total)
    entry = tir.Builder()
    scratch = entry.tensor_argument("scratch", [SCRATCH_BYTES], "uint8")
    entry.call_kernel("relayq_peak", [tir.address(scratch, offset) for offset in (0, 4096, 8192)])
    module = tir.compile_functions({"peak": entry.entry()}, {"relayq_peak": b.kernel()}, {}, machine.target)
    return (
        lambda block: module["peak"](block)
    ), machine.threads * _STEPS * slots * micro.lanes * micro.depth // micro.parts
