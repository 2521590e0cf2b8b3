"""Estimates a layer's cycles at each precision from the kernels' own costs, without compiling it."""

from __future__ import annotations

import functools
import math

import numpy as np

from ...ir import dims, ops
from ...ir.dims import ceil_div
from .isa import PORTABLE, DepthwiseKernel, MatmulKernel
from .isa.vnni import AVX_VNNI
from .machine import Machine
from .matmul.tiling import CACHE_BYTES_PER_CYCLE, EPILOGUE_CYCLES, Problem, choose_tiling, cycles

# One core with AVX-VNNI. Its int8 leads its float by more than AVX2's does and by less than AMX's, so a choice that is
# made for it is not far off on either. It has no Winograd kernel, and no LLVM target, since nothing is compiled for it.
REFERENCE = Machine(None, frozenset({"avx", "avx2", "fma", "avxvnni"}), (AVX_VNNI, PORTABLE), AVX_VNNI.registers, 1)
# Dynamic quantization writes floats, and reads them for their least, for their greatest, and to round them.
_DYNAMIC_PASSES = 4


@functools.lru_cache(1024)
def _least_cycles(problem: Problem, micro: MatmulKernel, machine: Machine) -> float:
    tiling = choose_tiling(problem, micro, machine)
    return micro.slowdown * cycles(problem, micro, machine, tiling.height, tiling.width, tiling.vectors)


def _product_cycles(layer: ops.Layer, shape: list[int], depth: int, dtype: str, machine: Machine) -> float:
    is_float, groups = dtype == "float32", layer.groups if isinstance(layer, ops.Conv) else 1
    channels = shape[layer.channel_axis]
    micro = MatmulKernel(machine.lanes_for(dtype)) if is_float else machine.micro_kernel(MatmulKernel, dtype, "int8")
    problem = Problem(
        (math.prod(shape) // channels,),
        groups,
        channels // groups,
        ceil_div(depth, micro.depth),
        depth * np.dtype(dtype).itemsize,
        micro.columns * micro.depth * (4 if is_float else 1),
    )
    # The weights are fetched while earlier ones are multiplied.
    fetching = groups * problem.weight_bytes(micro) / machine.far_bytes_per_cycle
    return max(_least_cycles(problem, micro, machine), fetching)


def _depthwise_cycles(results: int, taps: int, dtype: str, machine: Machine) -> float:
    micro = machine.micro_kernel(DepthwiseKernel, dtype, "int8")
    return results / machine.lanes * (taps * micro.cycles_per_tap + EPILOGUE_CYCLES)


def layer_cycles(layer: ops.Layer, precision: str, is_dynamic: bool, size: int, machine: Machine = REFERENCE) -> float:
    """Return the cycles of a layer, and of storing its input as `precision`: int8, int16 or float32.

    `size` stands for each dynamic dimension.
    """
    shape, data_shape = ([max(dims.estimate(dim, size), 1) for dim in x.shape] for x in (layer, layer.inputs[0]))
    results, elements, depth = math.prod(shape), math.prod(data_shape), max(dims.estimate(layer.depth, size), 1)
    dtype = machine.isa.byte_dtype if precision == "int8" else precision
    total = 2 * elements * np.dtype(dtype).itemsize / CACHE_BYTES_PER_CYCLE
    if ops.is_depthwise(layer):
        total += _depthwise_cycles(results, depth, dtype, machine)
    else:
        total += _product_cycles(layer, shape, depth, dtype, machine)
    if precision != "float32":
        total += elements / machine.lanes * EPILOGUE_CYCLES
    if is_dynamic:
        # A range needs the whole tensor, so depth-first tiling can't keep a large one in the cache.
        rate = CACHE_BYTES_PER_CYCLE if 4 * elements <= machine.cache_bytes else machine.far_bytes_per_cycle
        total += _DYNAMIC_PASSES * 4 * elements / rate + results / machine.lanes
    return total
