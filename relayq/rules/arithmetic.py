"""Sums, products and clamps. With a constant they cost nothing: they only change an ACTIVATION's scale or bounds."""

from __future__ import annotations

import math

import numpy as np

from ..config import QConfig, is_integer_only
from ..ir import Array, Node, ops
from ..numerics.requantize import materialize, materialize_alike, to_float
from ..numerics.values import Narrow, Wide
from .registry import Annotation, Kind, Operand, register_annotate, register_partition, register_realize

_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
# Beyond this a constant is a mask, which no scale could be applied to.
_LARGEST_CONSTANT = 1e12


@register_partition(_BINARY)
def partition(node: Node, config: QConfig) -> str | None:
    for constant in (source.value for source in node.inputs if source.is_const):
        if not np.abs(constant).max() < _LARGEST_CONSTANT:
            return "its constant is a mask, or too large to scale"
        if isinstance(node, ops.Divide) and not np.abs(constant).min() > 1 / _LARGEST_CONSTANT:
            return "its divisor is too near zero to scale"
    if isinstance(node, ops.Divide) and not node.inputs[1].is_const:
        return "its divisor is not constant"
    if isinstance(node, ops.Maximum | ops.Minimum) and any(
        x.is_const and (x.size > 1 or x.rank > min(y.rank for y in node.inputs if not y.is_const)) for x in node.inputs
    ):
        return "its bound is not a scalar"
    return None


@register_annotate([*_BINARY, "negative", "nn.relu", "clip"])
def annotate(node: Node, config: QConfig) -> Annotation:
    # The product of two 32-bit values has no room in integers.
    narrows = isinstance(node, ops.Multiply) and is_integer_only(config) and not any(x.is_const for x in node.inputs)
    kind = Kind.INPUT if narrows else Kind.ACTIVATION
    return Annotation([Kind.FLOAT if x.is_const else kind for x in node.inputs], Kind.ACTIVATION)


def _array(constant: Node) -> Array:
    return constant.value.astype("float64")


def _unclipped(x: Wide, config: QConfig) -> Wide:
    return materialize(x, config) if x.is_clipped else x


def _scaled(x: Wide, factor: Array, config: QConfig) -> Wide:
    return (x if factor.size == 1 and factor.item() > 0 else _unclipped(x, config)).scaled(factor)


def _negated(x: Wide | Node, config: QConfig) -> Wide | Node:
    return ops.Negative.of(x) if isinstance(x, Node) else _scaled(x, -np.ones(()), config)


def _constant_last(operands: list[Operand]) -> list[Operand]:
    return sorted(operands, key=lambda operand: isinstance(operand, Node))


@register_realize(["add", "subtract"])
def realize_sum(node: Node, operands: list[Operand], config: QConfig) -> Wide:
    a, b = _constant_last([operands[0], _negated(operands[1], config)] if isinstance(node, ops.Subtract) else operands)
    if isinstance(b, Node):
        return (a if b.size == 1 else _unclipped(a, config)).shifted(_array(b))
    a, b = _unclipped(a, config), _unclipped(b, config)
    return Wide(a.terms + b.terms, a.offset + b.offset)


@register_realize(["multiply", "divide"])
def realize_product(node: Node, operands: list[Operand], config: QConfig) -> Wide:
    a, b = _constant_last(operands)
    if isinstance(b, Node):
        return _scaled(a, _array(b) if isinstance(node, ops.Multiply) else 1 / _array(b), config)
    if isinstance(a, Narrow):
        dtype = "int32" if a.grid.storage.bits < 16 else "int64"
        return Wide.of(ops.multiply(a.centered(dtype), b.centered(dtype)), a.grid.static_scale * b.grid.static_scale)
    return Wide.of(ops.multiply(to_float(a), to_float(b)))


@register_realize("negative")
def realize_negative(node: Node, operands: list[Operand], config: QConfig) -> Wide | Node:
    return _negated(operands[0], config)


@register_realize(["nn.relu", "clip"])
def realize_clip(node: Node, operands: list[Operand], config: QConfig) -> Wide:
    return operands[0].clipped(*((node.a_min, node.a_max) if isinstance(node, ops.Clip) else (0, math.inf)))


@register_realize(["maximum", "minimum"])
def realize_extreme(node: Node, operands: list[Operand], config: QConfig) -> Wide:
    a, b = _constant_last(operands)
    if isinstance(b, Node):
        return (
            a.clipped(b.value.item(), math.inf)
            if isinstance(node, ops.Maximum)
            else a.clipped(-math.inf, b.value.item())
        )
    [left], [right] = (x.terms for x in materialize_alike([a, b], config))
    return Wide.of(node.with_inputs([left.data, right.data]), left.scale)
