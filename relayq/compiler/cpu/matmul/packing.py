"""Reorders constant weights so that a kernel reads them front to back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....ir import Array
from ....ir.dims import ceil_div
from ..isa import MicroKernel
from .tiling import Tiling


@dataclass(frozen=True)
class ExtraSteps:
    """The steps that a micro-kernel needs beyond one for each position, listed by (block, vector)."""

    starts: Array
    steps: Array  # the number of the step whose data each multiplies
    weights: Array


def pack_weights(
    weights: Array, micro: MicroKernel, tiling: Tiling, may_split: bool = True
) -> tuple[Array, ExtraSteps | None]:
    """`weights` is (group, channel, run, element), where each run of data is contiguous.

    The result is (block, step, vector, column, depth), with zeros where a run or a block ends early.
    """
    groups, channels, runs, length = weights.shape
    starts = np.minimum(np.arange(0, channels, tiling.channels), channels - tiling.channels)
    steps = ceil_div(length, micro.depth)
    padded = np.zeros((groups, len(starts), tiling.vectors * micro.columns, runs, steps * micro.depth), weights.dtype)
    padded[:, :, : tiling.channels, :, :length] = weights[:, starts[:, None] + np.arange(tiling.channels)]
    # (block, vector, step, column, depth)
    blocks = padded.reshape(-1, tiling.vectors, micro.columns, runs * steps, micro.depth).swapaxes(2, 3)
    main, remainder = micro.split_weights(blocks) if may_split else (blocks, None)
    extra = None
    if remainder is not None and (needed := np.asarray(remainder.any((3, 4)))).any():
        counts = np.concatenate([[0], needed.sum(2).ravel()])
        extra = ExtraSteps(
            counts.cumsum(dtype="int32"),
            needed.nonzero()[2],
            micro.arrange_weights(remainder[needed]),
        )
    return np.ascontiguousarray(micro.arrange_weights(main).swapaxes(1, 2)), extra
