"""Convolutions and matrix products multiply narrow integers, into accumulators that can't overflow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..config import QConfig, is_integer_only, widens_accumulators
from ..ir import ops, quantized
from ..ir.dims import upper_bound
from ..numerics.values import LayerWeights, Narrow, Wide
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


def _accumulator_dtype(layer: ops.Layer, weights: Narrow | LayerWeights, config: QConfig) -> str:
    """Returns int64 where the options allow it, unless the rounded weights prove that int32 is enough."""
    if not widens_accumulators(config):
        return config.dtype_activation
    if isinstance(weights, Narrow):
        return "int64"
    # The second term is the correction for the input's zero point.
    values = weights.data.value
    reach = sum(np.abs(layer.weight_sums(x)).max() for x in (np.abs(values, dtype="int32"), values))
    return "int32" if int(reach) << (config.nbit_input - 1) < 1 << 31 else "int64"


def _product_of_inputs(node: ops.Layer, a: Narrow, b: Narrow, dtype: str) -> Wide:
    """(a - za)(b - zb) = ab - zb * sum(a) - za * sum(b - zb)."""
    product = replace(node, inputs=(a.data, b.data), out_dtype=dtype).folded()
    a_sums, b_sums = ops.reduce(ops.Sum, ops.cast(a.data, dtype), [-1]), ops.reduce(ops.Sum, b.centered(dtype), [-2])
    product = ops.subtract(product, ops.multiply(a_sums, b.zero_point(dtype)))
    result = Wide.of(ops.subtract(product, ops.multiply(b_sums, a.zero_point(dtype))), a.grid.scale)
    if b.grid.is_static:
        return result.scaled(b.grid.static_scale)
    [term] = result.terms
    return Wide.of(term.data, b.grid.scale).scaled(term.scale)


@register_realize(ops.Layer.names())
def realize(node: ops.Layer, operands: list[Operand], config: QConfig) -> Wide:
    x, weights = operands
    dtype = _accumulator_dtype(node, weights, config)
    if isinstance(weights, Narrow):
        return _product_of_inputs(node, x, weights, dtype)
    layer = quantized.quantized_layer(node, x.source or x.data, weights.data, x.grid.without_nodes(), dtype)
    return Wide.of(layer, weights.scale).shifted(weights.bias)
