"""Averages, sums and extremes. They read wide values, so that they add no rounding of their own."""

from __future__ import annotations

from ..config import QConfig, is_integer_only
from ..ir import ops
from ..ir.dims import upper_bound
from ..numerics.requantize import materialize
from ..numerics.values import Wide
from .registry import Annotation, Kind, Operand, register_annotate, register_partition, register_realize

_OPS = ops.AvgPool.names() | ops.Reduction.names()


@register_partition(_OPS)
def partition(node: ops.AvgPool | ops.Reduction, config: QConfig) -> str | None:
    # A mean's divisor becomes part of its scale, so a bound won't do.
    count = node.count if isinstance(node, ops.Mean) else upper_bound(node.count)
    is_unbounded = is_integer_only(config) and not isinstance(count, int)
    return "the length of its sums is unknown, so they could overflow" if is_unbounded else None


@register_annotate(_OPS)
def annotate(node: ops.AvgPool | ops.Reduction, config: QConfig) -> Annotation:
    return Annotation([Kind.ACTIVATION], Kind.ACTIVATION)


@register_realize(_OPS)
def realize(node: ops.AvgPool | ops.Reduction, operands: list[Operand], config: QConfig) -> Wide:
    count = upper_bound(node.count) or 1
    [term] = materialize(operands[0], config, headroom=1 if isinstance(node, ops.Max | ops.Min) else count).terms
    if isinstance(node, ops.Mean) and not term.data.is_float:
        return Wide.of(ops.reduce(ops.Sum, term.data, node.axis, node.keepdims).named(node.name), term.scale / count)
    return Wide.of(ops.rebuild(node, [term.data]), term.scale)
