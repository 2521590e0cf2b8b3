"""Constant weights are reordered so that a direct product reads them front to back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....ir import Array
from ....ir.dims import ceil_div
from ..isa import MatmulKernel
from .driver import channels_of_blocks
from .tiling import Tiling


@dataclass(frozen=True)
class ExtraIterations:
    """These k-iterations multiply the weights that would have saturated. They are listed by (block, vector)."""

    starts: Array
    numbers: Array  # Each takes the data of the ordinary k-iteration with this number.
    weights: Array


def pack_weights(
    weights: Array, micro: MatmulKernel, tiling: Tiling, may_split: bool = True
) -> tuple[Array, ExtraIterations | None]:
    """`weights` is (group, channel, run, element), where each run of data is contiguous.

    The result is (block, k-iteration, vector, column, depth), with zeros where a run or a block ends early.
    """
    groups, channels, runs, length = weights.shape
    own, run = channels_of_blocks(channels, tiling.channels), ceil_div(length, micro.depth)
    padded = np.zeros((groups, len(own), tiling.vectors * micro.columns, runs, run * micro.depth), weights.dtype)
    padded[:, :, : tiling.channels, :, :length] = weights[:, own]
    # The axes become (block, vector, k-iteration, column, depth).
    blocks = padded.reshape(-1, tiling.vectors, micro.columns, runs * run, micro.depth).swapaxes(2, 3)
    main, remainder = micro.split_weights(blocks) if may_split else (blocks, None)
    extra = None
    if remainder is not None and (needed := np.asarray(remainder.any((3, 4)))).any():
        counts = np.concatenate([[0], needed.sum(2).ravel()])
        extra = ExtraIterations(
            counts.cumsum(dtype="int32"), needed.nonzero()[2], micro.arrange_weights(remainder[needed])
        )
    return np.ascontiguousarray(micro.arrange_weights(main).swapaxes(1, 2)), extra
