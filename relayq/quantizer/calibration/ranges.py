"""Chooses, from its histogram, how much of a tensor's range its quantized type covers."""

from __future__ import annotations

import numpy as np

from ...config import QConfig
from ...ir import Array
from .observers import BINS, Histogram

Range = tuple[float, float]
_CANDIDATES = 80


def _percentile(histogram: Histogram, extent: Range, percent: float) -> Range:
    cumulative, half_bin = histogram.counts[0].cumsum() / histogram.counts[0].sum(), histogram.limit / BINS
    tail = 1 - percent / 100
    low, high = histogram.centers[[np.argmax(cumulative > tail), np.argmax(cumulative >= 1 - tail - 1e-12)]]
    return min(max(low - half_bin, extent[0]), 0), max(min(high + half_bin, extent[1]), 0)


def _squared_error(centers: Array, counts: Array, low: float, high: float, intervals: int) -> float:
    excess = centers - np.clip(centers, low, high)
    return float(counts @ np.where(excess == 0, ((high - low) / intervals) ** 2 / 12, excess**2))


def _divergence(centers: Array, counts: Array, low: float, high: float, intervals: int) -> float:
    """Return the KL divergence of the quantized distribution, spread evenly over each bin, from the clipped one."""
    inside = (low <= centers) & (centers <= high)
    if inside.sum() <= intervals:
        return np.inf  # with no more bins than quantized values, rounding would seem to lose nothing
    kept = counts[inside].copy()
    kept[0] += counts[centers < low].sum()
    kept[-1] += counts[centers > high].sum()
    quantized, used = np.round((centers[inside] - low) / (high - low) * intervals).astype(int), kept > 0
    rounded = (np.bincount(quantized, counts[inside]) / np.maximum(np.bincount(quantized, used), 1))[quantized][used]
    if not rounded.any():
        return np.inf
    p, q = kept[used] / kept.sum(), np.maximum(rounded / rounded.sum(), 1e-4 / kept.sum())
    return float(p @ np.log(p / q))


def clipped(extent: Range, fraction: float) -> Range:
    """Return the part of `extent` whose magnitudes are within that fraction of its largest."""
    limit = fraction * max(map(abs, extent))
    return max(extent[0], -limit), min(extent[1], limit)


def choose_range(histogram: Histogram, extent: Range, config: QConfig) -> Range:
    """`extent` is the least and the greatest value seen, and holds zero."""
    if config.calibrate_mode == "percentile":
        return _percentile(histogram, extent, config.percentile)
    cost = _divergence if config.calibrate_mode == "kl_divergence" else _squared_error
    counts, intervals = histogram.counts[int(config.calibrate_mode == "output_error")], (1 << config.nbit_input) - 1
    centers, (low, high) = histogram.centers, extent
    fractions = np.geomspace(1, 1 / 32, _CANDIDATES)
    high = min(high * fractions, key=lambda end: cost(centers, counts, low, end, intervals))
    low = min(low * fractions, key=lambda end: cost(centers, counts, end, high, intervals)) if low else low
    return float(low), float(high)
