"""Requantization by a 64-bit multiply and a shift, for hardware with no FPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..config import QConfig
from ..ir import Array, Node, ops
from ..ir.intervals import magnitude
from .values import Wide

_SUM_BITS = 61
_LONGEST_SHIFT = 52
# Of a settled value. One bit of int32 is its sign, and two let a few such values be added or subtracted.
_SETTLED_BITS = 29


def _reach(x: Wide, unit: Array | float = 1.0) -> float:
    """A bound on the magnitude of `x` before its clip, counted in `unit`."""
    terms = sum(max(magnitude(term.data), 1) * np.abs(term.scale / unit).max() for term in x.terms)
    return float(terms + np.abs(x.offset / unit).max())


def in_units_of(x: Wide, unit: Array | float, config: QConfig) -> Node:
    """`x / unit` before its clip, rounded to int64."""
    shift = min(_SUM_BITS - math.ceil(math.log2(_reach(x, unit) + 1)), _LONGEST_SHIFT)
    if shift < 1:
        raise OverflowError("its scales are too far apart for 64-bit fixed point")
    factor, half = 2.0**shift / unit, (1 << (shift - 1)) * config.round_for_shift
    products = (ops.multiply(ops.cast(term.data, "int64"), np.round(term.scale * factor)) for term in x.terms)
    total, offset = functools.reduce(ops.add, products), np.round(x.offset * factor).astype("int64")
    if half and config.rounding == "TONEAREST":
        # Ties go away from zero: one less is added to what is negative.
        total = ops.add(total, offset)
        total, offset = ops.subtract(total, ops.cast(ops.binary(ops.Less, total, 0), "int64")), np.zeros((), "int64")
    return ops.binary(ops.RightShift, ops.add(total, offset + half), shift)


def settle_alike(values: Sequence[Wide], config: QConfig, headroom: float) -> list[Wide]:
    """As int32, on the finest scale that can't overflow."""
    bounds = [(min(max(-_reach(x), x.low), x.high), min(max(_reach(x), x.low), x.high)) for x in values]
    unit = (max(abs(bound) for pair in bounds for bound in pair) or 1) * headroom / 2**_SETTLED_BITS
    clipped = (
        ops.clip(in_units_of(x, unit, config), round(low / unit), round(high / unit))
        for x, (low, high) in zip(values, bounds, strict=True)
    )
    return [Wide.of(ops.cast(data, "int32"), unit) for data in clipped]
