"""Gives each channel of an activation its own scale, which the weights that read it absorb for free.

This is what cross-layer equalization and SmoothQuant do, for any producer. A narrow channel gains precision, its
weights lose some, and it may clip on new data; the choice weighs the three by their effect on the readers' results.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ...config import QConfig, for_layer
from ...ir import Array, ops
from .geometry import channel_gains, grouped_weights, tap_peaks
from .observers import Ranges
from .ranges import Range

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_MARGINS = (1.0, 1.25, 1.5, 2.0)
_MIN_FRACTION = 1e-4
_ELEMENTS_AT_ONCE = 1 << 16
# The short side of a range may be stretched to these fractions of the long one, if that leaves this much noise at most.
_STRETCHES, _STRETCHED_NOISE = (1 / 16, 1 / 8, 1 / 4, 1 / 2), 0.7
# The fraction of the weights' rounding noise that compensation leaves.
_COMPENSATED_NOISE = 0.3
# A value beyond the range seldom comes alone: its neighbours are near it.
CLIPPED_TOGETHER = 2


def _usage(low: Array, high: Array, extent: Range) -> Array:
    """Return the fraction of the tensor's range that each channel needs, around their common zero point."""
    least = (extent[1] - extent[0]) / 255
    return np.maximum(low / min(extent[0], -least), high / max(extent[1], least))


def _expected(usage: Array) -> Array:
    """A channel that was always zero may wake on new data."""
    typical = np.median(usage[usage > 0]) if usage.any() else 1
    return np.maximum(np.where(usage > 0, usage, typical), _MIN_FRACTION)


class Reader:
    def __init__(self, layer: ops.Layer, energy: Array, config: QConfig) -> None:
        self.peaks = tap_peaks(layer)
        self.gain = channel_gains(layer)
        self.signal = self.gain @ energy or 1
        self.energy = energy * grouped_weights(layer).shape[3]
        self.per_tensor = config.weight_scale != "channel"
        self.weight_noise = 4.0 ** (1 - config.nbit_weight) / 12
        self.weight_noise *= _COMPENSATED_NOISE if config.weight_rounding == "compensated" else 1

    def noise(self, fractions: Array, input_noise: Array) -> Array:
        """Return the noise, relative to the layer's result, for each row of (choice, channel) arrays."""
        by_group = fractions.reshape(len(fractions), len(self.peaks), 1, -1).astype("float32")
        # Small layers take all choices at once, and large ones as many as stay in the cache.
        step = max(_ELEMENTS_AT_ONCE // self.peaks.size, 1)
        parts = [(self.peaks * by_group[n : n + step]).max(3) for n in range(0, len(by_group), step)]
        spans = np.concatenate(parts, dtype="float64")
        spans = np.broadcast_to(spans.max((1, 2), keepdims=True), spans.shape) if self.per_tensor else spans
        inputs = (self.energy / fractions**2).reshape(*spans.shape[:2], -1).sum(2)
        weight_noise = (np.square(spans).sum(2) * inputs).sum(1)
        return ((input_noise * self.gain).sum(1) + self.weight_noise * weight_noise) / self.signal


def _extents(ranges: Ranges, extent: Range, gain: Array) -> list[Range]:
    """Return `extent`, and one with its zero point nearer the middle, if the channels gain much from that.

    After a swish, every channel reaches the same small negative value. With a zero point at the very end of the
    type, no channel could then have a finer scale than the widest.
    """
    (low, high), reach = extent, max(map(abs, extent))

    def noise(candidate: Range) -> float:
        usage = np.minimum(_usage(ranges.low.min(0), ranges.high.max(0), candidate), 1)
        return float(gain @ np.square(usage * (candidate[1] - candidate[0])))

    best = min(((min(low, -x * reach), max(high, x * reach)) for x in _STRETCHES), key=noise)
    return [extent, best] if noise(best) < _STRETCHED_NOISE * noise(extent) else [extent]


def channel_scales(
    ranges: Ranges, extent: Range, layers: Sequence[ops.Layer], config: QConfig
) -> tuple[Range, Array | None]:
    """Return a range that holds `extent`, and each channel's fraction of it, or None if one scale serves best."""
    if not ranges.rows.all():
        return extent, None
    readers = [Reader(layer, ranges.squares / ranges.rows.sum(), for_layer(config, layer.name)) for layer in layers]
    intervals = (1 << for_layer(config, layers[0].name).nbit_input) - 1
    extents = _extents(ranges, extent, np.sum([reader.gain / reader.signal for reader in readers], 0))
    choices = [(0, 0.0, 1.0), *itertools.product(range(len(extents)), _STRENGTHS, _MARGINS)]
    numbers, strengths, margins = map(np.array, zip(*choices, strict=True))
    usages = np.array([np.minimum(_usage(ranges.low, ranges.high, x), 1) for x in extents])
    # Each half of the samples gives a row, and both give the last.
    expected = np.array([[_expected(row) for row in (*halves, halves.max(0))] for halves in usages])
    rows = np.minimum(margins[:, None, None] * expected[numbers] ** strengths[:, None, None], 1)
    fractions, (low, high) = rows[:, 2], np.array(extents)[numbers].T[:, :, None]
    excess = np.maximum(usages[numbers, ::-1] - rows[:, :2], 0) * np.maximum(-low, high)[:, None]
    clipping = CLIPPED_TOGETHER * np.square(excess).sum(1) / ranges.rows.sum()
    rounding = (fractions * (high - low) / intervals) ** 2 / 12
    noises = np.sum([reader.noise(fractions, rounding + clipping) for reader in readers], 0)
    best = min(range(len(choices)), key=noises.__getitem__)
    return extents[numbers[best]], fractions[best].copy() if strengths[best] else None
