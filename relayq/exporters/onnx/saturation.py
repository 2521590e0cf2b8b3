"""Narrows weights so that no runtime's integer sums saturate.

Without VNNI, ONNX Runtime and OpenVINO multiply with x86's `pmaddubsw`. It adds the products of two neighbouring
input channels in 16 bits, which hold 255 times 128. So two such weights may sum to at most 128.
"""

from __future__ import annotations

import numpy as np

from ...ir import Array, ops

_LARGEST_PAIR = 128
# Rounding moves each weight of a pair by less than one.
_BEFORE_ROUNDING = _LARGEST_PAIR - 1


def _largest_pairs(weights: Array) -> Array:
    """For each output of (output, input, tap) weights."""
    _, inputs, taps = weights.shape
    wide, stride = weights.astype("int16"), 1 if inputs % 2 and taps > 1 else 2
    largest = np.abs(wide[:, :-1:stride] + wide[:, 1::stride]).max((1, 2), initial=0)
    if stride == 2:
        return largest
    # With an odd number of inputs, a tap's last pairs with another tap's first, and kernels order the taps differently.
    first, last = wide[:, 0], wide[:, -1]
    return np.max([largest, first.max(1) + last.max(1), -first.min(1) - last.min(1)], 0)


def _balanced(rounded: Array, exact: Array) -> Array:
    """Rounds the nearest ties the other way, until the errors along the last axis cancel."""
    errors = rounded - exact
    excess = np.rint(errors.sum(-1, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), -1, "stable"), -1)
    return rounded - np.sign(excess) * (ranks < np.abs(excess))


def narrowed(layer: ops.Layer) -> tuple[Array, Array]:
    """The layer's int8 weights, and the factor that each output's were scaled by. Most factors are 0.8 to 1."""
    original = layer.inputs[1].value
    weights = original.reshape(*original.shape[:2], -1).copy()
    # Depthwise kernels widen their operands first.
    if isinstance(layer, ops.Conv) and layer.groups == len(weights) > 1 == weights.shape[1]:
        return original, np.ones(len(weights))
    pairs = _largest_pairs(weights)
    ratios = np.where(pairs > _LARGEST_PAIR, _BEFORE_ROUNDING / np.maximum(pairs, 1), 1)
    if (is_narrowed := ratios < 1).any():
        exact = weights[is_narrowed] * ratios[is_narrowed, None, None].astype("float32")
        # Neighbouring pixels are alike, and most inputs have a mean, so errors that sum to zero do less harm.
        by_tap = _balanced(np.rint(exact), exact)
        weights[is_narrowed] = _balanced(*(x.reshape(len(x), -1) for x in (by_tap, exact))).reshape(exact.shape)
    return weights.reshape(original.shape), ratios
