"""Keeps running statistics of a tensor or layer. Their size doesn't depend on the data, and they merge exactly."""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ...ir import Array

BINS = 8192
CLIPPED_FRACTIONS = (0.7, 0.5)  # They are part of the file format.


@dataclass
class Ranges:
    """Holds ranges by channel, for two halves of the samples, so that one half can test the other's range."""

    low: Array  # (half, channel)
    high: Array
    squares: Array  # (channel,)
    rows: Array  # (half,)

    def merged(self, other: Ranges) -> Ranges:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Ranges(low, high, self.squares + other.squares, self.rows + other.rows)

    @property
    def extent(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())


@dataclass
class Histogram:
    """Counts the nonzero values from -limit to limit. The limit is a power of two, so bins merge in pairs."""

    limit: Array
    counts: Array  # (2, BINS): plain, and weighted by how much each channel matters to the layers that read it

    @staticmethod
    def of(rows: Array, peak: float, importance: Array) -> Histogram:
        limit = 2.0 ** max(math.frexp(peak)[1], -100)
        bins = (np.floor(rows * np.float32(BINS / 2 / limit)) + BINS // 2).astype("int64").ravel()
        nonzero = rows != 0
        counts = [np.bincount(bins, weights.ravel(), BINS) for weights in (nonzero, nonzero * importance)]
        return Histogram(np.array(limit), np.array(counts))

    def _widened(self, limit: float) -> Array:
        bins = np.floor((np.arange(BINS) - BINS // 2) * (self.limit / limit)).astype("int64") + BINS // 2
        return np.array([np.bincount(bins, counts, BINS) for counts in self.counts])

    def merged(self, other: Histogram) -> Histogram:
        limit = float(max(self.limit, other.limit))
        return Histogram(np.array(limit), self._widened(limit) + other._widened(limit))

    @property
    def centers(self) -> Array:
        return (np.arange(BINS) - (BINS - 1) / 2) * (2 * self.limit / BINS)


@dataclass
class Moments:
    """Holds the moments of a layer's input vectors, cut into blocks whose mutual correlation is ignored."""

    sums: Array  # (block, element)
    products: Array  # (block, element, element)
    rows: Array

    def merged(self, other: Moments) -> Moments:
        return Moments(self.sums + other.sums, self.products + other.products, self.rows + other.rows)


@dataclass
class Visits:
    """Counts the samples that took a branch."""

    samples: Array

    def merged(self, other: Visits) -> Visits:
        return Visits(self.samples + other.samples)


@dataclass
class Sensitivity:
    """The noise of a layer's 8-bit input, over the signal: at the model's outputs, and in the layer's own result."""

    sums: Array  # of those two, over the samples
    samples: Array

    @staticmethod
    def of(at_outputs: float, own: float, samples: int) -> Sensitivity:
        return Sensitivity(np.array([at_outputs, own]) * samples, np.array(samples))

    def merged(self, other: Sensitivity) -> Sensitivity:
        return Sensitivity(self.sums + other.sums, self.samples + other.samples)

    @property
    def own_noise(self) -> float:
        return float(self.sums[1] / self.samples)

    @property
    def gain(self) -> float:
        """The factor by which noise in the layer's result shows in the outputs."""
        return float(self.sums[0] / self.sums[1])


@dataclass
class Alternatives:
    """The noise in a layer's own result with each other range of its input, summed over samples."""

    calibrated: Array
    dynamic: Array
    clipped: Array  # for each of `CLIPPED_FRACTIONS`

    def merged(self, other: Alternatives) -> Alternatives:
        return Alternatives(
            self.calibrated + other.calibrated, self.dynamic + other.dynamic, self.clipped + other.clipped
        )

    @property
    def best_fraction(self) -> float:
        return CLIPPED_FRACTIONS[int(self.clipped.argmin())]


Observation: TypeAlias = Ranges | Histogram | Moments | Visits | Sensitivity | Alternatives
KINDS: dict[str, type[Observation]] = {kind.__name__.lower(): kind for kind in typing.get_args(Observation)}


def merged(a: Observation, b: Observation) -> Observation:
    assert type(a) is type(b)
    return a.merged(b)  # type: ignore[arg-type]
