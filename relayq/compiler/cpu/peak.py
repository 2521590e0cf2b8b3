"""A kernel of nothing but multiply-adds on registers, to measure the most that a CPU can do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...compat import Tensor, tir
from ...runtime import host
from .amx import instructions as amx
from .isa import MicroKernel
from .machine import Machine
from .matmul.tiling import Problem, choose_tiling

_STEPS = 100_000
SCRATCH_BYTES = 1 << 16


def _on_tiles(b: tir.Builder, machine: Machine) -> int:
    data, weights, _ = map(b.pointer_argument, ("uint8", "int8", "int32"))
    shapes = dict.fromkeys(range(8), (amx.MOST_ROWS, amx.ROW_BYTES))
    with b.loop(machine.threads, "parallel"), amx.configured(b, shapes, granted := amx.request(b)), b.when(granted):
        for tile, buffer in enumerate((data, data, weights, weights), 4):
            amx.load(b, tile, buffer, 0, amx.ROW_BYTES)
        with b.loop(_STEPS // 4):
            for sums in range(4):
                amx.multiply_add(b, sums, 4 + sums // 2, 6 + sums % 2)
    return _STEPS * amx.MOST_ROWS**2 * amx.ROW_BYTES


def _on_vectors(b: tir.Builder, machine: Machine, is_integer: bool) -> int:
    micro = machine.integer if is_integer else MicroKernel(machine.lanes_for("float32"))
    dtypes = (micro.data_dtype, micro.weight_dtype, "int32") if is_integer else ("float32",) * 3
    # The tile that the best of layers would get.
    tiling = choose_tiling(Problem([840], 1, 24 * micro.lanes, _STEPS, 1, 1), micro, replace(machine, threads=1))
    rows, columns = tiling.width // micro.rows, tiling.vectors
    data, weights, results = map(b.pointer_argument, dtypes)
    size, slots = micro.columns * micro.depth * columns, rows * columns
    with b.loop(machine.threads, "parallel") as thread:
        sums = b.local(tir.vector_dtype(dtypes[2], micro.lanes), slots)
        for slot in range(slots):
            b.store(sums, slot, tir.constant(0, dtypes[2], micro.lanes), 1)
        with b.loop(_STEPS) as step:
            # The operands move within the first-level cache, or LLVM would compute the products only once.
            turn = b.let(step & tir.index(15))
            positions = [(turn * 32 + row) * micro.depth for row in range(2 * rows)]
            loaded = (micro.load_data(data, positions[2 * row : 2 * row + 2]) for row in range(rows))
            for row, vector, *pair in micro.operands(b, loaded, micro.packed_weights(weights, turn * size, columns)):
                slot = row * columns + vector
                b.store(sums, slot, micro.multiply_add(tir.load(sums, slot), *pair), 1)
        total = sum((tir.load(sums, slot) for slot in range(1, slots)), tir.load(sums, 0))
        b.store(results, thread * micro.lanes, total)
    return _STEPS * slots * micro.lanes * micro.depth


def compile_peak(machine: Machine, is_integer: bool) -> tuple[Callable[[Tensor], None], int]:
    """A function of `SCRATCH_BYTES` of zeros, and the multiply-adds that it does."""
    b, entry = tir.Builder(), tir.Builder()
    has_tiles = is_integer and machine.has_tiles and host.may_use(host.AMX_INT8)
    macs = _on_tiles(b, machine) if has_tiles else _on_vectors(b, machine, is_integer)
    scratch = entry.tensor_argument("scratch", [SCRATCH_BYTES], "uint8")
    entry.call_kernel("relayq_peak", [tir.address(scratch, offset) for offset in (0, 4096, 8192)])
    module = tir.compile_functions({"peak": entry.entry()}, {"relayq_peak": b.kernel()}, {}, machine.target)
    return (lambda block: module["peak"](block)), machine.threads * macs
