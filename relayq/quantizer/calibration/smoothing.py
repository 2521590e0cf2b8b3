"""Chooses smoothing scales for per-token quantization, as SmoothQuant does (Xiao et al., 2023).

A few outlier channels would otherwise set every token's scale. The weights that read the tensor absorb the scales.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...config import QConfig
from ...ir import Array, ops
from .geometry import importance
from .observers import Ranges

# The part of the imbalance between channels that moves from the data to the weights.
_STRENGTH = 0.5
# Where weights have fewer bits than the data, those of outlier channels get finer scales, as in AWQ (Lin et al., 2023).
_STRENGTH_FOR_WEIGHTS = 0.3
_MIN_SPREAD = 2.0  # of the scales, that repays a multiply


def _at_least_median(sizes: Array) -> Array:
    """Raise small channels to the median. One that grew on new data would otherwise set the token's scale."""
    return np.maximum(sizes, np.median(sizes[sizes > 0]))


def smoothing_scales(ranges: Ranges, layers: Sequence[ops.Layer], config: QConfig) -> Array | None:
    if not (np.isfinite(ranges.squares).all() and ranges.squares.any()):
        return None
    data, weights = (_at_least_median(np.sqrt(x)) for x in (ranges.squares, importance(layers, len(ranges.squares))))
    scales = data**_STRENGTH / weights ** (1 - _STRENGTH)
    if config.weight_group_size and config.nbit_weight < config.nbit_input and not config.rotate_groups:
        scales = data**_STRENGTH_FOR_WEIGHTS
    return scales / scales.max() if scales.max() > _MIN_SPREAD * scales.min() else None
