"""Convolutions and matrix products multiply narrow integers, into accumulators that can't overflow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..config import QConfig, is_integer_only, widens_accumulators
from ..ir import Array, Node, ops
from ..ir.dims import upper_bound
from ..numerics import groups
from ..numerics.requantize import pad_with_zeros
from ..numerics.values import Grid, LayerWeights, Narrow, Wide
from .registry import Annotation, Kind, Operand, register_annotate, register_partition, register_realize

# Float32 can't hold the reciprocals of the scales of weights beyond this.
_LARGEST_WEIGHT = 1e30


@register_partition(ops.Layer.names())
def partition(node: ops.Layer, config: QConfig) -> str | None:
    weight = node.inputs[1]
    if isinstance(node, ops.Conv) and not weight.is_const:
        return "its weights are not constant; pass them in `params`"
    if not weight.is_const and not (config.quantize_attention or is_integer_only(config)):
        return "neither operand is constant; pass weights in `params`, or set quantize_attention"
    if weight.is_const and np.abs(weight.value).max() > _LARGEST_WEIGHT:
        return "its weights are too large to scale"
    if (depth := upper_bound(node.depth)) is None:
        return "the length of its sums is unknown, so they could overflow"
    # The sum of centered operands, and the correction for zero points beside it.
    product_bits = config.nbit_input + (config.nbit_weight if weight.is_const else config.nbit_input + 2)
    bits = 64 if widens_accumulators(config) else config.nbit_activation
    if depth << (product_bits - (config.dtype_input != "uint8")) >= 1 << (bits - 1):
        return f"a sum of {depth} products could overflow nbit_activation={config.nbit_activation}"
    return None


@register_annotate(ops.Layer.names())
def annotate(node: ops.Layer, config: QConfig) -> Annotation:
    return Annotation([Kind.INPUT, Kind.WEIGHT if node.inputs[1].is_const else Kind.INPUT], Kind.ACTIVATION)


def _zero_point(grid: Grid, dtype: str) -> Node:
    return ops.cast(grid.zero_point, dtype) if isinstance(grid.zero_point, Node) else ops.const(grid.zero_point, dtype)


def _weight_sums(layer: ops.Layer, weight: Array) -> Node:
    """The layer's result for an input of ones."""
    if isinstance(layer, ops.BatchMatmul):
        return ops.const(weight.sum(-2, "int64", keepdims=True))
    sums = ops.const(weight.reshape(len(weight), -1).sum(1, "int64"))
    return ops.along(sums, layer.channel_axis, layer.rank)


def _accumulator_dtype(layer: ops.Layer, weights: Narrow | LayerWeights, config: QConfig) -> str:
    """Returns int64 where the options allow it, unless the rounded weights prove that int32 is enough."""
    if not widens_accumulators(config):
        return config.dtype_activation
    if isinstance(weights, Narrow):
        return "int64"
    # The second term is the correction for the input's zero point.
    values = weights.data.value
    reach = sum(np.abs(_weight_sums(layer, x).value).max() for x in (np.abs(values, dtype="int32"), values))
    return "int32" if int(reach) << (config.nbit_input - 1) < 1 << 31 else "int64"


def real_result(layer: ops.Layer, sums: Node, grid: Grid, weights: LayerWeights) -> Wide:
    """The value of float `layer` that the integer `sums` stand for, given the grid of its input."""
    if grid.zero_point != 0:
        of_ones = ops.cast(_weight_sums(layer, weights.data.value), sums.dtype)
        sums = ops.subtract(sums, ops.multiply(_zero_point(grid, sums.dtype), of_ones))
    result = Wide.of(sums, grid.scale) if isinstance(grid.scale, Node) else Wide.of(sums)
    return result.scaled(weights.scale).shifted(weights.bias)


def _product_of_inputs(node: ops.Layer, a: Narrow, b: Narrow, dtype: str) -> Wide:
    """(a - za)(b - zb) = ab - zb * sum(a) - za * sum(b - zb)."""
    product = replace(node, inputs=(a.data, b.data), out_dtype=dtype).folded()
    b_scale, b_zero, b_sums = b.grid.scale, _zero_point(b.grid, dtype), b.centered(dtype)
    product = ops.subtract(product, ops.multiply(ops.reduce(ops.Sum, ops.cast(a.data, dtype), [-1]), b_zero))
    product = ops.subtract(product, ops.multiply(ops.reduce(ops.Sum, b_sums, [-2]), _zero_point(a.grid, dtype)))
    result = Wide.of(product, a.grid.scale)
    if not isinstance(b_scale, Node):
        return result.scaled(b_scale)
    [term] = result.terms
    return Wide.of(term.data, b_scale).scaled(term.scale)


@register_realize(ops.Layer.names())
def realize(node: ops.Layer, operands: list[Operand], config: QConfig) -> Wide:
    x, weights = operands
    dtype = _accumulator_dtype(node, weights, config)
    if isinstance(weights, Narrow):
        return _product_of_inputs(node, x, weights, dtype)
    if x.group:
        return groups.dense(x, weights, node.name)
    sums = replace(node, inputs=(x.data, weights.data), out_dtype=dtype)
    if isinstance(sums, ops.Conv) and x.grid.zero_point != 0:
        sums = replace(sums, inputs=(pad_with_zeros(x, sums.padding), weights.data), padding=(0,) * len(sums.padding))
    return real_result(node, sums.folded(), x.grid, weights)
