"""Chooses a scale and a zero point for each group of a dense layer's weights."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from ...ir import Array

# Of a group's lowest and highest weight. Clipping one costs it less than a finer scale gains the rest.
_REACHES = (1.02, 0.93, 0.84)
_MAX_BITS_WITH_ZERO_POINTS = 4
# Where a group's largest weight may land, beyond the lowest integer. The best of several has less error by chance too.
_OVERSHOOTS = (-0.6, -0.2, 0.2, 0.6, 1.0)
_ROWS_IN_CACHE = 1 << 16  # weights


@dataclass(frozen=True)
class GroupScales:
    """Holds scales and zero points, as (output, group, 1), for quantized values from `low` to `high`."""

    scales: Array
    zero_points: Array
    low: int
    high: int

    def quantized(self, groups: Array) -> Array:
        return np.clip(np.rint(groups / self.scales) + self.zero_points, self.low, self.high)

    def errors(self, groups: Array) -> Array:
        return (self.quantized(groups) - self.zero_points) * self.scales - groups


def in_groups(weights: Array, size: int) -> Array:
    """Reshape (..., element) to (..., group, element), with zeros where the last group ends early."""
    padded = np.pad(weights, [*[(0, 0)] * (weights.ndim - 1), (0, -weights.shape[-1] % size)])
    return padded.reshape(*weights.shape[:-1], -1, size)


def _to_bfloat16(scales: Array) -> Array:
    """Round scales up to bfloat16, which is what a kernel then stores. No result is zero."""
    bits = np.maximum(scales, np.finfo("float32").tiny).astype("float32").view("uint32")
    return ((bits + 0xFFFF) & 0xFFFF0000).view("float32")


def _spanning(least: Array, most: Array, bits: int) -> GroupScales:
    high = (1 << bits - 1) - 1
    if bits > _MAX_BITS_WITH_ZERO_POINTS:
        return GroupScales(_to_bfloat16(np.maximum(most, -least) / high), np.zeros_like(most), -high, high)
    scales = _to_bfloat16((most - least) / (2 * high + 1))
    return GroupScales(scales, np.clip(np.rint(-least / scales), 0, 2 * high + 1) - (high + 1), -high - 1, high)


def _exact(groups: Array, bits: int) -> GroupScales | None:
    gaps = np.diff(np.sort(np.pad(groups, [(0, 0), (0, 0), (0, 1)]), 2))
    span, low = gaps.sum(2, keepdims=True), -(1 << bits - 1)
    smallest = np.where(gaps > span / (4 << bits), gaps, np.where(span > 0, span, 1)).min(2, keepdims=True)
    scales, zero_points, is_found = np.ones_like(span), np.zeros_like(span), span == 0
    # A group may have no two weights whose quantized values are adjacent.
    for parts in range(1, min(1 << bits, 16)):
        count = np.maximum(np.rint(parts * span / smallest), 1)
        scale = np.where(span > 0, span / count, 1)
        params = GroupScales(scale, low - np.rint(groups.min(2, keepdims=True, initial=0) / scale), low, -low - 1)
        fits = ~is_found & (np.abs(params.errors(groups)).max(2, keepdims=True) <= 1e-5 * span)
        scales, zero_points = np.where(fits, scale, scales), np.where(fits, params.zero_points, zero_points)
        if (is_found := is_found | fits).all():
            return GroupScales(scales, zero_points, low, -low - 1)
    return None


def exact_scales(weights: Array, size: int, bits: int) -> GroupScales | None:
    """Return parameters that represent the weights exactly, if any do, as for ONNX Runtime's MatMulNBits."""
    is_likely = bits <= _MAX_BITS_WITH_ZERO_POINTS and _exact(in_groups(weights[:2], size), bits)
    return _exact(in_groups(weights, size), bits) if is_likely else None


def _fitted(params: GroupScales, groups: Array, importance: Array) -> tuple[GroupScales, Array]:
    """Refit the scales to the quantized values by least squares, and return the result with its errors."""
    quantized = params.quantized(groups) - params.zero_points
    weighted = quantized * importance
    along, squares = (np.einsum("oge,oge->og", weighted, x)[..., None] for x in (groups, quantized))
    scales = _to_bfloat16(np.divide(along, squares, out=params.scales.copy(), where=squares > 0))
    fitted = replace(params, scales=scales)
    return fitted, np.einsum("oge,ge->og", np.square(fitted.errors(groups)), importance)


def _searched(groups: Array, importance: Array, bits: int) -> GroupScales:
    least, most = groups.min(2, keepdims=True, initial=0), groups.max(2, keepdims=True, initial=0)
    if bits > _MAX_BITS_WITH_ZERO_POINTS:
        return _spanning(least, most, bits)
    starts = (_spanning(least * below, most * above, bits) for below, above in itertools.product(_REACHES, _REACHES))
    tried, errors = zip(*(_fitted(params, groups, importance) for params in starts), strict=True)
    best = np.argmin(errors, 0)[..., None]
    scales, zero_points = (
        np.choose(best, arrays) for arrays in zip(*((x.scales, x.zero_points) for x in tried), strict=True)
    )
    return GroupScales(scales, zero_points, tried[0].low, tried[0].high)


def _signed(groups: Array, bits: int) -> Array:
    half, (least, most) = 1 << bits - 1, (groups.min(2, keepdims=True), groups.max(2, keepdims=True))
    peaks, signs = np.maximum(most, -least), np.where(most > -least, np.float32(-1), np.float32(1))
    tried = [signs * _to_bfloat16(peaks / (half + overshoot)) for overshoot in _OVERSHOOTS]
    errors = (np.rint(groups / scales).clip(-half, half - 1) * scales - groups for scales in tried)
    # Relative to the peak, so that float32 holds their squares.
    relative = (x / np.abs(tried[0]) for x in errors)
    return np.choose(np.argmin([np.einsum("oge,oge->og", x, x) for x in relative], 0)[..., None], tried)


def signed_scales(groups: Array, bits: int) -> GroupScales:
    """Return scales whose signs put each group's largest weight on the side that has one more integer."""
    rows, half = max(_ROWS_IN_CACHE // groups[0].size, 1), 1 << bits - 1
    scales = np.concatenate([_signed(groups[start : start + rows], bits) for start in range(0, len(groups), rows)])
    return GroupScales(scales, np.zeros_like(scales), -half, half - 1)


def choose_scales(groups: Array, importance: Array, bits: int) -> GroupScales:
    """Return the parameters with the least error, where each element of the input counts by its `importance`."""
    rows = max(_ROWS_IN_CACHE // groups[0].size, 1)
    parts = [_searched(groups[start : start + rows], importance, bits) for start in range(0, len(groups), rows)]
    scales, zero_points = np.concatenate([x.scales for x in parts]), np.concatenate([x.zero_points for x in parts])
    return GroupScales(scales, zero_points, parts[0].low, parts[0].high)
