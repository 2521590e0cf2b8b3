"""Chooses the dynamic layers that a runtime with no dynamic quantization can afford to give one calibrated scale.

The symmetric ONNX form does that to each layer whose record has an `input_range`, and leaves the others in float.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...formats.metadata import OpRecord
from ...ir import Array, ops
from ..calibration import geometry
from ..calibration.calibrator import Calibrator
from ..calibration.equalize import CLIPPED_TOGETHER
from ..calibration.observers import Ranges
from . import floor
from .sqnr import noise_of

# Together they may add this part of the noise that the floor allows.
_PART_OF_THE_FLOOR = 1 / 3


def _own_noise(layer: ops.Layer, ranges: Ranges, smoothing: Array) -> float:
    """Estimate the noise in the layer's result. Each half of the samples tells how much the other's range clips."""
    ends = np.stack([ranges.low, ranges.high]) / smoothing
    # The export centers each channel of a dense layer's input.
    center = 0 if isinstance(layer, ops.Conv) else (ends[0].min(0) + ends[1].max(0)) / 2
    peaks = np.abs(ends - center).max(0)  # (half, channel)
    excess = np.maximum(peaks - peaks.max(1, keepdims=True)[::-1], 0) * ranges.rows.all()
    errors = ranges.rows.sum() * (peaks.max() / 127) ** 2 / 12 + CLIPPED_TOGETHER * np.square(excess).sum(0)
    gains = geometry.channel_gains(layer)
    return float(np.sum(gains * smoothing**2 * errors) / (np.sum(gains * ranges.squares) or 1))


def within_the_floor(records: Sequence[OpRecord], calibrator: Calibrator) -> list[OpRecord]:
    """Drop the `input_range` of the noisiest layers, until the others are affordable."""
    if not (calibrator.statistics and floor.applies(calibrator.config)):
        return list(records)
    layers, noises = {x.name: x for x in geometry.with_matrices(calibrator.graph.nodes)}, {}
    for record in (x for x in records if x.input_range is not None):
        layer = layers[record.name]
        ranges = calibrator.statistics._get(Ranges, calibrator.sites.of(layer.inputs[0], [layer]).name)
        gain = 1 if record.sensitivity is None else record.sensitivity
        noises[record.name] = gain * _own_noise(layer, ranges, record.inputs[0].static_scale)
    order, budget = (
        sorted(noises, key=noises.__getitem__),
        _PART_OF_THE_FLOOR * noise_of(floor.db_for(calibrator.config)),
    )
    totals = itertools.accumulate(noises[name] for name in order)
    in_float = {name for name, total in zip(order, totals, strict=True) if total > budget}
    return [replace(x, input_range=None) if x.name in in_float else x for x in records]
