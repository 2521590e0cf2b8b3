"""Chooses how a product is shared among blocks. The costs are estimates, which no measurement has tuned."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....compat.gpu import STATIC_SHARED_BYTES
from ....ir.dims import ceil_div
from ..machine import Gpu
from ..writer import COUNTERS, WARP
from .warps import TILE_WORDS, WARP_CHANNELS, MultiplyAdd, TensorCores

_ENOUGH_SLOTS, _MOST_SLOTS = 3, 4
_REGISTERS, _OTHER_REGISTERS = 1 << 16, 80  # of a processor, and of a thread beside its accumulators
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
    strips: int = 1  # of 32 channels, in each warp

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def channels(self) -> int:
        return WARP_CHANNELS * self.strips * self.channel_warps

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.channel_warps


# A warp with two strips loads a third less for each product. Only the tensor cores' kernel has the registers for it.
BLOCKS = [
    *(Block(2, 4, 4, strips=2), Block(2, 2, 4, strips=2), Block(4, 1, 4, strips=2)),
    *(Block(2, 4, 4), Block(2, 2, 4), Block(4, 1, 2), Block(2, 2, 2), Block(2, 2, 1), Block(2, 1, 1)),
]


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
    layers: int = 1  # whose accumulators a thread holds at once. `iterations` counts those of all.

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

    def _accumulators(self, block: Block) -> int:
        """Returns the registers that they take in a thread."""
        return self.layers * self._accumulator_bytes * block.rows * block.channels // (4 * block.threads)

    def ahead(self, block: Block) -> int:
        """Returns the number of k-iterations whose operands are in flight while one is multiplied.

        Static shared memory leaves room for a second block on any GPU, so more is taken only where that is too little.
        """
        static, most = (size // self._slot_bytes(block) for size in (STATIC_SHARED_BYTES, self.device.shared_bytes))
        return min(_MOST_SLOTS, static if static >= _ENOUGH_SLOTS else most) - 1 if self.device.copies_async else 1

    def cycles(self, tiling: Tiling) -> float:
        """Estimates the time. Large blocks fetch less for each product; small ones and split-K fill more of the GPU."""
        block, results = tiling.block, tiling.block.rows * tiling.block.channels
        waves = ceil_div(self._tiles(block) * tiling.splits, self.device.processors)
        multiplying = results * self.micro.tile_depth * self.micro.planes / self.micro.products_per_cycle
        fetching = self._slot_bytes(block) / _BYTES_PER_CYCLE
        iteration = max(waves * (multiplying + fetching), _LATENCY / self.ahead(block))
        joining = 3 * _LATENCY + (waves + tiling.splits) * results * self._accumulator_bytes / _BYTES_PER_CYCLE
        finishing = ceil_div(self._tiles(block), self.device.processors) * results / _RESULTS_PER_CYCLE
        # A block waits for its first operands and for its epilogue's, which only other blocks beside it can hide.
        residents = max(_REGISTERS // (block.threads * (self._accumulators(block) + _OTHER_REGISTERS)), 1)
        waiting = ceil_div(waves, residents) * 2 * _LATENCY
        return (
            ceil_div(self.iterations, tiling.splits) * iteration + joining * (tiling.splits > 1) + finishing + waiting
        )

    def choices(self) -> list[Tiling]:
        """Returns the tilings that fit a multiprocessor, with the quickest first."""
        is_wide = isinstance(self.micro, TensorCores) and self.micro.planes == 1

        def fits(block: Block) -> bool:
            """More accumulators could make a thread spill."""
            has_room = 2 * self._slot_bytes(block) <= self.device.shared_bytes
            return has_room and self._accumulators(block) <= (128 if is_wide else 64)

        def may_split(block: Block, splits: int) -> bool:
            is_narrow = self._tiles(block) * splits <= min(2 * self.device.processors, COUNTERS)
            return splits == 1 or (
                self._word_bytes == 4 and self.layers == 1 and splits <= self.iterations and is_narrow
            )

        tilings = [Tiling(block, n) for block in filter(fits, BLOCKS) for n in SPLITS if may_split(block, n)]
        return sorted(tilings, key=self.cycles)
