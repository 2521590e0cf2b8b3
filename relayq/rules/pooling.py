"""Averages, sums and extremes. They read wide values, so that they add no rounding of their own."""

from __future__ import annotations

import math
from typing import Any

from ..config import QConfig, is_integer_only
from ..ir import Node, ops, traits
from ..numerics.requantize import settle
from ..numerics.values import Wide
from .registry import Annotation, Kind, register_annotate, register_partition, register_realize

_OPS = traits.AVG_POOLS | traits.REDUCTIONS


def _window(node: Node) -> list[Any]:
    return node.attrs.get("pool_size") or [node.inputs[0].shape[axis] for axis in node.attrs["axis"]]


@register_partition(_OPS)
def partition(node: Node, config: QConfig) -> str | None:
    is_unbounded = is_integer_only(config) and not all(isinstance(dim, int) for dim in _window(node))
    return "the length of its sums is unknown, so they could overflow" if is_unbounded else None


@register_annotate(_OPS)
def annotate(node: Node, config: QConfig) -> Annotation:
    return Annotation([Kind.ACTIVATION], Kind.ACTIVATION)


@register_realize(_OPS)
def realize(node: Node, operands: list[Any], config: QConfig) -> Wide:
    count = math.prod(dim for dim in _window(node) if isinstance(dim, int))
    [term] = settle(operands[0], config, headroom=1 if node.op in ("max", "min") else count).terms
    if node.op == "mean" and not term.data.is_float:
        return Wide.of(ops.make("sum", term.data, name=node.name, **node.attrs), term.scale / count)
    return Wide.of(ops.rebuild(node, [term.data]), term.scale)
