"""A kernel of nothing but multiply-adds on registers measures the most that a CPU can do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...compat import Tensor, tir
from ...runtime import host
from .accumulators import new_accumulators
from .isa import MatmulKernel, amx
from .machine import Machine
from .matmul.tiling import Problem, choose_tiling

_ITERATIONS = 100_000
SCRATCH_BYTES = 1 << 16


def _with_amx(b: tir.Builder, machine: Machine) -> int:
    data, weights, _ = map(b.pointer_argument, ("uint8", "int8", "int32"))
    shapes = dict.fromkeys(range(8), (amx.MOST_ROWS, amx.ROW_BYTES))
    with b.loop(machine.threads, "parallel"), amx.configured(b, shapes, granted := amx.request(b)), b.when(granted):
        for register, buffer in enumerate((data, data, weights, weights), 4):
            amx.load(b, register, buffer, 0, amx.ROW_BYTES)
        with b.loop(_ITERATIONS // 4):
            for accumulator in range(4):
                amx.multiply_add(b, accumulator, 4 + accumulator // 2, 6 + accumulator % 2)
    return _ITERATIONS * amx.MOST_ROWS**2 * amx.ROW_BYTES


def _with_vectors(b: tir.Builder, machine: Machine, is_integer: bool) -> int:
    micro = machine.isa.byte_kernel if is_integer else MatmulKernel(machine.lanes_for("float32"))
    dtypes = (machine.isa.byte_dtype, micro.packed_dtype or "int8", "int32") if is_integer else ("float32",) * 3
    # The best of layers would get this tile.
    tiling = choose_tiling(Problem([840], 1, 24 * micro.lanes, _ITERATIONS, 1, 1), micro, replace(machine, threads=1))
    rows, vectors = tiling.width // micro.rows * micro.rows, tiling.vectors
    data, weights, results = map(b.pointer_argument, dtypes)
    size, slots = micro.columns * micro.depth * vectors, rows // micro.rows * vectors
    with b.loop(machine.threads, "parallel") as thread:
        accumulators = new_accumulators(b, dtypes[2], micro.lanes, slots)
        with b.loop(_ITERATIONS) as iteration:
            # The operands move within the first-level cache, or LLVM would compute the products only once.
            turn = b.let(iteration & tir.index(15))
            positions = [(turn * 32 + row) * micro.depth for row in range(rows)]
            micro.accumulate(b, accumulators, data, positions, micro.packed_weights(weights, turn * size, vectors))
        total = sum((tir.load(accumulators, slot) for slot in range(1, slots)), tir.load(accumulators, 0))
        b.store(results, thread * micro.lanes, total)
    return _ITERATIONS * slots * micro.lanes * micro.depth


def compile_peak(machine: Machine, is_integer: bool) -> tuple[Callable[[Tensor], None], int]:
    """Return a function of `SCRATCH_BYTES` of zeros, and the multiply-adds that it does."""
    b, entry = tir.Builder(), tir.Builder()
    has_amx = is_integer and machine.has_amx and host.may_use(host.AMX_INT8)
    macs = _with_amx(b, machine) if has_amx else _with_vectors(b, machine, is_integer)
    scratch = entry.tensor_argument("scratch", [SCRATCH_BYTES], "uint8")
    entry.call_kernel("relayq_peak", [tir.address(scratch, offset) for offset in (0, 4096, 8192)])
    module = tir.compile_functions({"peak": entry.entry()}, {"relayq_peak": b.kernel()}, {}, machine.target)
    return (lambda block: module["peak"](block)), machine.threads * macs
