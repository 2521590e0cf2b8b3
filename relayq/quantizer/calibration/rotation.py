"""Gives a dense layer's weights, and the moments of its input, as they are once that is smoothed and rotated."""

from __future__ import annotations

import numpy as np

from ...ir import Array
from ...ir.quantized.rotation import hadamard, signs
from . import geometry
from .group_scales import in_groups
from .observers import Moments


def _rotated(x: Array, size: int) -> Array:
    """Rotate along the last axis, which is padded to whole groups."""
    matrix = signs(size)[:, None] * hadamard(size)
    return (in_groups(x, size).reshape(-1, size) @ matrix).reshape(*x.shape[:-1], -1)


def rotated_weights(weights: Array, smoothing: Array, size: int) -> Array:
    return _rotated(weights * (smoothing / size).astype("float32"), size)


def _products_within(moments: Moments, start: int, end: int) -> Array:
    """Return the products of a range of elements. Those of different blocks are unknown, and count as zero."""
    result, width = np.zeros((end - start, end - start), "float32"), moments.products.shape[1]
    for number, products in enumerate(moments.products):
        if (low := max(start, first := number * width)) < (high := min(end, first + width)):
            source, target = slice(low - first, high - first), slice(low - start, high - start)
            result[target, target] = products[source, source]
    return result


def rotated_moments(moments: Moments, smoothing: Array, size: int) -> Moments:
    """`smoothing` has a scale for each element."""
    factors = in_groups((1 / smoothing).astype("float32"), size).ravel()
    sums = geometry.to_blocks(_rotated(moments.sums.ravel()[None, : len(smoothing)] / smoothing, size))
    width = sums.shape[1]
    products = np.zeros((len(sums), width, width), "float32")
    for number, block in enumerate(products):
        # A block may start or end within a group, all of which its elements depend on.
        first, last = number * width, min((number + 1) * width, len(factors))
        start, end = first - first % size, last + -last % size
        scaled = _products_within(moments, start, end) * factors[start:end] * factors[start:end, None]
        own = slice(first - start, last - start)
        block[: last - first, : last - first] = _rotated(_rotated(scaled, size).T, size)[own, own]
    return Moments(sums, products, moments.rows)
