"""Chooses how a product is shared among blocks. The costs are estimates, which no measurement has tuned."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....ir.dims import ceil_div
from ..machine import Gpu
from ..writer import COUNTERS, WARP
from .warps import TILE_WORDS, WARP_CHANNELS, MultiplyAdd

_SHARED_BYTES, _MOST_SLOTS = 48 << 10, 4
_BYTES_PER_CYCLE = 32  # from the second-level cache into one processor
_LATENCY = 600  # of that cache, in cycles
_RESULTS_PER_CYCLE = 4  # of an epilogue, on one processor
SPLITS = (1, 2, 3, 4, 6, 8, 16)


@dataclass(frozen=True)
class Block:
    """The shape of a thread block, which computes one tile of the results."""

    row_warps: int
    channel_warps: int
    tiles: int  # of 16 rows, in each warp

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def channels(self) -> int:
        return WARP_CHANNELS * self.channel_warps

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.channel_warps


BLOCKS = [Block(2, 4, 4), Block(2, 2, 4), Block(4, 1, 2), Block(2, 2, 2), Block(2, 2, 1), Block(2, 1, 1)]


@dataclass(frozen=True)
class Tiling:
    """A block shape, and the factor of its split-K."""

    block: Block
    splits: int  # the blocks that share the k-iterations of each tile


@dataclass(frozen=True)
class Problem:
    """Models `repeats` products, each of `rows` by `channels` results that take `iterations` k-iterations."""

    rows: int
    channels: int
    repeats: int
    iterations: int
    micro: MultiplyAdd
    device: Gpu

    @property
    def _word_bytes(self) -> int:
        return np.dtype(self.micro.word).itemsize

    @property
    def _accumulator_bytes(self) -> int:
        return self.micro.planes * self._word_bytes

    def _slot_bytes(self, block: Block) -> int:
        """Returns the shared memory that one k-iteration reads."""
        return (self.micro.planes * block.rows + block.channels) * TILE_WORDS * self._word_bytes

    def _tiles(self, block: Block) -> int:
        return self.repeats * ceil_div(self.rows, block.rows) * ceil_div(self.channels, block.channels)

    def ahead(self, block: Block) -> int:
        """Returns the number of k-iterations whose operands are in flight while one is multiplied."""
        return min(_MOST_SLOTS, _SHARED_BYTES // self._slot_bytes(block)) - 1 if self.device.copies_async else 1

    def cycles(self, tiling: Tiling) -> float:
        """Estimates the time. Large blocks fetch less for each product; small ones and split-K fill more of the GPU."""
        block, results = tiling.block, tiling.block.rows * tiling.block.channels
        waves = ceil_div(self._tiles(block) * tiling.splits, self.device.processors)
        multiplying = results * self.micro.tile_depth * self.micro.planes / self.micro.products_per_cycle
        fetching = self._slot_bytes(block) / _BYTES_PER_CYCLE
        iteration = max(waves * (multiplying + fetching), _LATENCY / self.ahead(block))
        joining = 3 * _LATENCY + (waves + tiling.splits) * results * self._accumulator_bytes / _BYTES_PER_CYCLE
        finishing = ceil_div(self._tiles(block), self.device.processors) * results / _RESULTS_PER_CYCLE
        return ceil_div(self.iterations, tiling.splits) * iteration + joining * (tiling.splits > 1) + finishing

    def choices(self) -> list[Tiling]:
        """Returns the tilings that fit a multiprocessor, with the quickest first."""

        def fits(block: Block) -> bool:
            """Over 64 registers of accumulators could make a thread spill."""
            return 2 * self._slot_bytes(block) <= _SHARED_BYTES and block.tiles * self._accumulator_bytes <= 16

        def may_split(block: Block, splits: int) -> bool:
            is_narrow = self._tiles(block) * splits <= min(2 * self.device.processors, COUNTERS)
            return splits == 1 or (self._word_bytes == 4 and splits <= self.iterations and is_narrow)

        tilings = [Tiling(block, n) for block in filter(fits, BLOCKS) for n in SPLITS if may_split(block, n)]
        return sorted(tilings, key=self.cycles)
