"""A cost model of the CPU chooses a direct product's register tile, with no tuning run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....ir.dims import ceil_div
from ..isa import MatmulKernel
from ..machine import Machine

_LOADS_PER_CYCLE = 2
CACHE_BYTES_PER_CYCLE = 28  # The second-level cache sustains this.
EPILOGUE_CYCLES = 3  # Each vector of accumulators takes these.
_TILE_CYCLES = 30  # It takes these to find a tile's addresses and to leave its loops.
_MOST_ROWS = 14
# With AVX-512, weights that stay in the first-level cache are read again for free. More accumulators than these then
# gain nothing, and push the epilogue's constants out of the registers.
_NEAR_BYTES, _ENOUGH_ACCUMULATORS, _SPILL_CYCLES = 32 << 10, 16, 8


@dataclass(frozen=True)
class Problem:
    positions: Sequence[int]  # These axes share the weights, and the last two can be tiled.
    repeats: int  # There are so many such products.
    channels: int
    iterations: int  # Each output takes so many k-iterations.
    row_bytes: int  # Each position has so much data.
    vector_bytes: int  # One vector takes so much of the weights in a k-iteration.
    whole_row_fraction: float = 1  # A tile that is just one whole row needs this fraction of the k-iterations.

    def weight_bytes(self, micro: MatmulKernel) -> int:
        return self.iterations * self.vector_bytes * ceil_div(self.channels, micro.columns)


@dataclass(frozen=True)
class Tiling:
    """A register tile has `height` by `width` positions, each with `channels` accumulators in `vectors` vectors."""

    height: int
    width: int
    vectors: int
    channels: int


def _tiles(problem: Problem, most_rows: int) -> Iterator[tuple[int, int]]:
    *_, height, width = (1, *problem.positions)
    yield from ((1, count) for count in range(1, min(width, most_rows) + 1))
    yield from ((count, width) for count in range(2, min(height, most_rows // width) + 1))


def _count(problem: Problem, height: int, width: int) -> int:
    *outer, rows, columns = (1, *problem.positions)
    return math.prod(outer) * ceil_div(rows, height) * ceil_div(columns, width)


def cycles(problem: Problem, micro: MatmulKernel, machine: Machine, height: int, width: int, vectors: int) -> float:
    """Return what the whole product takes with that register tile."""
    are_near = micro.lanes == 16 and problem.channels % 32 == 0 and problem.weight_bytes(micro) <= _NEAR_BYTES
    rows = ceil_div(height * width, micro.rows)
    iteration = max(
        rows * (vectors * micro.cycles + micro.data_cycles),
        micro.latency,
        (height * width + vectors) / _LOADS_PER_CYCLE,
        0 if are_near else vectors * problem.vector_bytes / CACHE_BYTES_PER_CYCLE,
    )
    # Loads that fit beside the arithmetic still delay it a little.
    iteration += 0.1 * (rows + 2 * vectors)
    epilogue = rows * (vectors * EPILOGUE_CYCLES + 2 * vectors.bit_count())
    epilogue += are_near * max(rows * vectors - _ENOUGH_ACCUMULATORS, 0) * _SPILL_CYCLES
    tiles = problem.repeats * _count(problem, height, width) * ceil_div(problem.channels, vectors * micro.columns)
    count = problem.iterations * (problem.whole_row_fraction if (height, width) == (1, problem.positions[-1]) else 1)
    return ceil_div(tiles, machine.threads) * (count * iteration + epilogue + _TILE_CYCLES)


def choose_tiling(problem: Problem, micro: MatmulKernel, machine: Machine, most_rows: int = _MOST_ROWS) -> Tiling:
    candidates = [
        (*tile, vectors)
        for vectors in range(1, min(micro.most_vectors, ceil_div(problem.channels, micro.columns)) + 1)
        for tile in _tiles(problem, min(micro.most_rows(machine.registers, vectors), most_rows))
    ]
    height, width, vectors = min(candidates, key=lambda candidate: cycles(problem, micro, machine, *candidate))
    return Tiling(height, width, vectors, min(problem.channels, vectors * micro.columns))
