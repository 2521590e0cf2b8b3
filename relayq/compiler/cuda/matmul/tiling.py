"""Chooses how a product is shared among blocks. The costs are estimates, which no measurement has tuned."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....ir.dims import ceil_div
from ..machine import Gpu
from ..writer import COUNTERS, WARP
from .warps import SLAB, WARP_CHANNELS, MultiplyAdd

_SHARED_BYTES, _MOST_SLOTS = 48 << 10, 4
_BYTES_PER_CYCLE = 32  # from the second-level cache into one processor
_LATENCY = 600  # of that cache, in cycles
_RESULTS_PER_CYCLE = 4  # of an epilogue, on one processor
SPLITS = (1, 2, 3, 4, 6, 8, 16)


@dataclass(frozen=True)
class Block:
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
    block: Block
    splits: int  # the blocks that share each sum


@dataclass(frozen=True)
class Problem:
    """`repeats` products, each of `rows` by `channels` sums that take `steps` slabs."""

    rows: int
    channels: int
    repeats: int
    steps: int
    micro: MultiplyAdd
    device: Gpu

    @property
    def _word_bytes(self) -> int:
        return np.dtype(self.micro.word).itemsize

    def _slab_bytes(self, block: Block) -> int:
        return (block.rows + block.channels) * SLAB * self._word_bytes

    def _tiles(self, block: Block) -> int:
        return self.repeats * ceil_div(self.rows, block.rows) * ceil_div(self.channels, block.channels)

    def ahead(self, block: Block) -> int:
        """The slabs that are on their way while one is multiplied."""
        return min(_MOST_SLOTS, _SHARED_BYTES // self._slab_bytes(block)) - 1 if self.device.copies_async else 1

    def cycles(self, tiling: Tiling) -> float:
        """Large blocks fetch less for each product; small ones, and split sums, fill more processors."""
        block, results = tiling.block, tiling.block.rows * tiling.block.channels
        waves = ceil_div(self._tiles(block) * tiling.splits, self.device.processors)
        multiplying = results * SLAB * self.micro.depth / self.micro.products_per_cycle
        step = max(waves * (multiplying + self._slab_bytes(block) / _BYTES_PER_CYCLE), _LATENCY / self.ahead(block))
        joining = 3 * _LATENCY + (waves + tiling.splits) * results * self._word_bytes / _BYTES_PER_CYCLE
        finishing = ceil_div(self._tiles(block), self.device.processors) * results / _RESULTS_PER_CYCLE
        return ceil_div(self.steps, tiling.splits) * step + joining * (tiling.splits > 1) + finishing

    def choices(self) -> list[Tiling]:
        """The quickest comes first."""

        def fits(block: Block) -> bool:
            return 2 * self._slab_bytes(block) <= _SHARED_BYTES and block.tiles * self._word_bytes <= 16

        def may_split(block: Block, splits: int) -> bool:
            is_narrow = self._tiles(block) * splits <= min(2 * self.device.processors, COUNTERS)
            return splits == 1 or (self._word_bytes == 4 and splits <= self.steps and is_narrow)

        tilings = [Tiling(block, n) for block in filter(fits, BLOCKS) for n in SPLITS if may_split(block, n)]
        return sorted(tilings, key=self.cycles)
