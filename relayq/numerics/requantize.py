"""Converts between float, ACTIVATION and INPUT, by the ops of `ir.quantized`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..aliases import Untyped
from ..config import QConfig, is_integer_only, uses_fixed_point
from ..ir import Node, ops, quantized
from ..ir.quantization import QuantType
from .values import Narrow, Wide

Rescale = TypeVar("Rescale", bound=quantized.Rescale)
# One bit of a materialized int32 is its sign, and two let a few such values be added or subtracted.
_MATERIALIZED_BITS = 29


def _rescale(kind: type[Rescale], x: Wide, **attrs: Untyped) -> Rescale:
    return kind(
        tuple(term.data for term in x.terms),
        scales=tuple(np.asarray(term.scale) for term in x.terms),
        zero_points=tuple(term.zero_point for term in x.terms),
        bias=np.asarray(x.offset),
        low=x.low,
        high=x.high,
        **attrs,
    )


def _has_quantized_terms(x: Wide) -> bool:
    return any(not term.data.is_float or isinstance(term.data, quantized.QuantizedLayer) for term in x.terms)


def _fixed_point_rounding(config: QConfig) -> str:
    return config.rounding if config.round_for_shift else "DOWN"


def to_float(x: Wide) -> Node:
    body = (op := _rescale(quantized.Dequantize, x)).decomposed()
    return op.folded() if _has_quantized_terms(x) and body not in op.inputs else body


def materialize(x: Wide, config: QConfig, headroom: float = 1) -> Wide:
    """Computes `x` now, as one term with a scalar scale. Integers leave room for a sum of `headroom` of them."""
    return materialize_alike([x], config, headroom)[0]


def materialize_alike(values: Sequence[Wide], config: QConfig, headroom: float = 1) -> list[Wide]:
    """Materializes each of `values`, with one scale for all. For integers, that is the finest that can't overflow."""
    if not (is_integer_only(config) and all(x.is_integer for x in values)):
        return [Wide.of(to_float(x)) for x in values]
    sums = [_rescale(quantized.Dequantize, x) for x in values]
    bounds = [np.clip([-op.reach(), op.reach()], x.low, x.high) for op, x in zip(sums, values, strict=True)]
    unit = (np.abs(bounds).max() or 1) * headroom / 2**_MATERIALIZED_BITS
    clipped = (
        ops.clip(op.fixed_point_sum(unit, _fixed_point_rounding(config)), round(low / unit), round(high / unit))
        for op, (low, high) in zip(sums, bounds, strict=True)
    )
    return [Wide.of(ops.cast(data, "int32"), unit) for data in clipped]


def quantize(x: Wide, out_type: QuantType, config: QConfig) -> Narrow:
    """Rounds `x` to a static type."""
    kind = quantized.Requantize if _has_quantized_terms(x) else quantized.Quantize
    fixed_point = uses_fixed_point(config) and x.is_integer and _fixed_point_rounding(config)
    return Narrow(_rescale(kind, x, out_type=out_type, fixed_point=fixed_point).folded(), out_type)


def quantize_dynamically(x: Node, out_type: QuantType) -> Narrow:
    """Rounds floats to a dynamic type."""
    parts = quantized.dynamic_parts(x, out_type)
    data = quantized.DynamicQuantize((x,), out_type=out_type).folded()
    return Narrow(data, replace(out_type, scale=parts.scale, zero_point=parts.zero_point), x)
