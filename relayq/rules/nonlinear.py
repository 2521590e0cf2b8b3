"""Activation functions, which swish, hard-swish and GELU are spelled with.

They are computed in float32 registers between a layer's accumulators and their requantize, which is as fast as a table
and rounds once less. An integer-only model looks them up.
"""

from __future__ import annotations

import numpy as np

from ..config import QConfig, is_integer_only
from ..ir import Node, ops
from ..ir.dims import upper_bound
from ..numerics.requantize import to_float
from ..numerics.values import Narrow, Wide
from .registry import Annotation, Kind, Operand, register_annotate, register_partition, register_realize

_FUNCTIONS = ("sigmoid", "tanh", "erf", "nn.leaky_relu", "abs")
_TABLE_PEAK = 1 << 15


@register_partition("nn.softmax")
def partition_softmax(node: ops.Softmax, config: QConfig) -> str | None:
    length = upper_bound(node.shape[node.axis])
    if is_integer_only(config) and length is not None and length < _TABLE_PEAK:
        return None
    return "softmax keeps float precision"


@register_annotate([*_FUNCTIONS, "nn.softmax"])
def annotate(node: Node, config: QConfig) -> Annotation:
    return Annotation([Kind.INPUT if is_integer_only(config) else Kind.ACTIVATION], Kind.ACTIVATION)


def _look_up(values: np.ndarray, positions: Node) -> Wide:
    scale = float(np.abs(values).max() or 1) / _TABLE_PEAK
    return Wide.of(ops.take(ops.const(np.round(values / scale), "int32"), positions, 0), scale)


@register_realize(_FUNCTIONS)
def realize(node: ops.Elementwise, operands: list[Operand], config: QConfig) -> Wide:
    [x] = operands
    if not isinstance(x, Narrow):
        return Wide.of(ops.rebuild(node, [to_float(x)]))
    storage = x.grid.storage
    points = (np.arange(storage.span + 1) + storage.low - x.grid.static_zero_point) * x.grid.static_scale.item()
    return _look_up(node.evaluate([points]), ops.subtract(ops.cast(x.data, "int32"), storage.low))


@register_realize("nn.softmax")
def realize_softmax(node: ops.Softmax, operands: list[Operand], config: QConfig) -> Wide:
    [x], axes = operands, [node.axis]
    data = ops.cast(x.data, "int32")
    table = np.exp(-np.arange(x.grid.storage.span + 1) * x.grid.scale.item())
    [weights] = _look_up(table, ops.subtract(ops.reduce(ops.Max, data, axes), data)).terms
    total = ops.binary(ops.Maximum, ops.reduce(ops.Sum, weights.data, axes), _TABLE_PEAK)
    return Wide.of(ops.divide(ops.multiply(weights.data, _TABLE_PEAK), total), 1 / _TABLE_PEAK)


@register_partition("nn.rms_norm")
def partition_rms_norm(node: Node, config: QConfig) -> str | None:
    return "its square root needs float" if is_integer_only(config) else None


@register_annotate("nn.rms_norm")
def annotate_rms_norm(node: Node, config: QConfig) -> Annotation:
    return Annotation([Kind.ACTIVATION, Kind.FLOAT], Kind.ACTIVATION)


@register_realize("nn.rms_norm")
def realize_rms_norm(node: Node, operands: list[Operand], config: QConfig) -> Wide:
    x, weight = operands
    return Wide.of(ops.rebuild(node, [to_float(x), weight]))
