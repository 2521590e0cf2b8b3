"""Rounds a layer's float data, which has its channels last, as each kind of quantization would."""

from __future__ import annotations

import numpy as np

from ...ir import Array
from ...ir.quantization import QuantType


def energies(data: Array) -> Array:
    """Return the sum of each channel's squares."""
    rows = data.reshape(-1, data.shape[-1])
    return np.einsum("pc,pc->c", rows, rows)


def ends(type_: QuantType) -> tuple[Array, Array]:
    """Return the least and the greatest value that each channel can hold."""
    scale, lowest = type_.static_scale.ravel(), type_.storage.low - type_.static_zero_point
    return scale * lowest, scale * (lowest + type_.storage.span)


def statically(exact: Array, type_: QuantType) -> Array:
    scale, lowest = type_.static_scale.ravel().astype("float32"), type_.storage.low - type_.static_zero_point
    levels = exact / scale
    np.rint(levels, out=levels).clip(lowest, lowest + type_.storage.span, out=levels)
    return np.multiply(levels, scale, out=levels)


def dynamically(blocks: Array, is_symmetric: bool = False) -> Array:
    """Give each block along the last axis a scale of its own. The offset of its zero point is left out."""
    low, high = blocks.min(-1, keepdims=True, initial=0), blocks.max(-1, keepdims=True, initial=0)
    span = 2 * np.maximum(-low, high) if is_symmetric and low.any() else high - low
    scale = np.where(span > 0, span / np.float32(255), np.float32(1))
    return np.rint(blocks / scale) * scale


def by_rows(exact: Array, smoothing: Array, group: int, is_symmetric: bool = False) -> Array:
    """Round dynamically, with a scale for each row, or for each `group` of its elements."""
    even = exact / smoothing
    blocks = even.reshape(*even.shape[:-1], -1, group if group and not even.shape[-1] % group else even.shape[-1])
    return dynamically(blocks, is_symmetric).reshape(exact.shape) * smoothing
