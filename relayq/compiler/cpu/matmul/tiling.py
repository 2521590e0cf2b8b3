"""Chooses a matrix product's register tile and loop order from a model of the CPU, with no tuning run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....ir import Dim, dims
from ....ir.dims import ceil_div
from ..isa import MicroKernel
from ..machine import Machine

_LOADS_PER_CYCLE = 2
_CACHE_BYTES_PER_CYCLE = 28  # from the second-level cache, sustained
_EPILOGUE_CYCLES = 3  # for each vector of sums
_TILE_CYCLES = 30  # to find a tile's addresses and leave its loops
_MOST_ROWS = 14
# With AVX-512, weights that stay in the first-level cache are read again for free. More sums than these then gain
# nothing, and push the epilogue's constants out of the registers.
_NEAR_BYTES, _ENOUGH_SUMS, _SPILL_CYCLES = 32 << 10, 16, 8


@dataclass(frozen=True)
class Problem:
    positions: Sequence[int]  # the extents of the axes that share the weights; the last two can be tiled
    repeats: int  # how many such products there are
    channels: int
    steps: int  # of the micro-kernel, for each output
    row_bytes: int  # of data, for each position
    vector_bytes: int  # of weights, for one step of one vector
    whole_row_share: float = 1  # of the steps, that a tile needs if it is just one whole row

    def weight_bytes(self, micro: MicroKernel) -> int:
        return self.steps * self.vector_bytes * ceil_div(self.channels, micro.columns)


@dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    vectors: int
    channels: int  # in a block
    chunk: int  # the tiles that use a block of weights before the next block


def _tiles(problem: Problem, most_rows: int) -> Iterator[tuple[int, int]]:
    *_, height, width = (1, *problem.positions)
    yield from ((1, count) for count in range(1, min(width, most_rows) + 1))
    yield from ((count, width) for count in range(2, min(height, most_rows // width) + 1))


def _count(problem: Problem, height: int, width: int) -> int:
    *outer, rows, columns = (1, *problem.positions)
    return math.prod(outer) * ceil_div(rows, height) * ceil_div(columns, width)


def tiles_per_chunk(problem: Problem, micro: MicroKernel, machine: Machine, positions: Dim, tiles: Dim) -> Dim:
    weight_bytes, data_bytes = problem.weight_bytes(micro), positions * problem.row_bytes
    # Each thread keeps its rows from layer to layer, and all the weights stay in its cache.
    are_resident = dims.one_if_less(weight_bytes, 2 * data_bytes) * (weight_bytes <= machine.cache_bytes // 3)
    # Or each block of weights is fetched once for as much data as the cache holds.
    return dims.choose(are_resident, 1, ceil_div(tiles, ceil_div(data_bytes, machine.cache_bytes // 2)))


def choose_tiling(problem: Problem, micro: MicroKernel, machine: Machine, most_rows: int = _MOST_ROWS) -> Tiling:
    are_near = micro.lanes == 16 and problem.channels % 32 == 0 and problem.weight_bytes(micro) <= _NEAR_BYTES

    def cycles(height: int, width: int, vectors: int) -> float:
        rows = ceil_div(height * width, micro.rows)
        step = max(
            rows * (vectors * micro.cycles + micro.data_cycles),
            micro.latency,
            (height * width + vectors) / _LOADS_PER_CYCLE,
            0 if are_near else vectors * problem.vector_bytes / _CACHE_BYTES_PER_CYCLE,
        )
        # Loads that fit beside the arithmetic still delay it a little.
        step += 0.1 * (rows + 2 * vectors)
        epilogue = rows * (vectors * _EPILOGUE_CYCLES + 2 * vectors.bit_count())
        epilogue += are_near * max(rows * vectors - _ENOUGH_SUMS, 0) * _SPILL_CYCLES
        tiles = problem.repeats * _count(problem, height, width) * ceil_div(problem.channels, vectors * micro.columns)
        steps = problem.steps * (problem.whole_row_share if (height, width) == (1, problem.positions[-1]) else 1)
        return ceil_div(tiles, machine.threads) * (steps * step + epilogue + _TILE_CYCLES)

    candidates = [
        (*tile, vectors)
        for vectors in range(1, min(micro.most_vectors, ceil_div(problem.channels, micro.columns)) + 1)
        for tile in _tiles(problem, min(micro.most_rows(machine.registers, vectors), most_rows))
    ]
    height, width, vectors = min(candidates, key=lambda candidate: cycles(*candidate))
    chunk = tiles_per_chunk(problem, micro, machine, math.prod(problem.positions), _count(problem, height, width))
    return Tiling(height, width, vectors, min(problem.channels, vectors * micro.columns), dims.estimate(chunk))
