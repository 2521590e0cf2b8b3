"""Layers that quantize their own input at run time, for each token or for each group of one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...ir import Array, Graph, Node, ops, quantized
from ...ir.quantization import QuantType
from ...ir.weight_types import weight_type
from . import qdq
from .assembly import Call, Value, call, floats

_SMALLEST_PEAK = 1e-30
_SHORTEST_BLOCK, _INT8_INPUTS = 16, 4


def _plain(input_type: QuantType) -> QuantType:
    return replace(input_type, smoothing=None, is_rotated=False)


def _prepared(x: Node, input_type: QuantType, length: int) -> Node:
    if input_type.is_rotated:
        x = ops.Unflatten.of(ops.reshape(quantized.input_groups(x, input_type), (-1, length)), x)
    elif input_type.smoothing is not None:
        x = ops.multiply(x, 1 / input_type.smoothing)
    if input_type.group_size and not input_type.is_rotated:
        spare = length - (x.dims[-1] if input_type.smoothing is None else len(input_type.smoothing))
        x = ops.pad(x, [*[(0, 0)] * (x.rank - 1), (0, spare)])
    if input_type.storage.bits >= 8:
        return x
    parts = quantized.dynamic_parts(x, _plain(input_type))
    real = ops.multiply(ops.cast(ops.subtract(ops.cast(parts.data, "int32"), parts.zero_point), "float32"), parts.scale)
    return ops.Unflatten.of(ops.reshape(real, (-1, length)), x) if input_type.group_size else real


def with_plain_inputs(graph: Graph) -> Graph:
    """Does before each dynamic layer what no runtime's does: smoothing, rotation, padding, rounding to under 8 bits."""
    inputs_of: dict[object, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = node.with_inputs(inputs)
        if not isinstance(new, quantized.QuantizedLayer) or new.input_type.is_static:
            return new
        (x, weights), input_type = inputs, new.input_type
        if (key := (x, input_type.key)) not in inputs_of:
            inputs_of[key] = _prepared(x, input_type, weights.size // weights.dims[-1])
        return replace(new, inputs=(inputs_of[key], weights), input_type=_plain(input_type))

    return graph.rewrite(visit)


def by_token(x: Node, is_signed: bool) -> tuple[Value, Value]:
    """Returns each token's peak, and the tokens divided by that and rounded, all with one scale.

    No runtime's integer product takes a zero point for each row, so signed tokens get a symmetric range.
    """
    depth = [call("Neg", call("ReduceMin", x, axes=[-1]))] * is_signed
    peak = call("Max", call("ReduceMax", x, axes=[-1]), floats(_SMALLEST_PEAK), *depth)
    type_ = qdq.per_tensor(1 / 127, 128, "uint8") if is_signed else qdq.per_tensor(1 / 255, 0, "uint8")
    return peak, qdq.rounded(call("Mul", x, call("Reciprocal", peak)), type_)


def _packed(integers: Array, bits: int) -> Array:
    return weight_type(bits).pack((integers.astype("int16") + (1 << bits - 1)).astype("uint8"))


def in_groups(layer: quantized.QuantizedLayer) -> Value:
    """Returns ONNX Runtime's `MatMulNBits`, which rounds its own input by the same groups, if it takes their size."""
    (x, weights), type_ = layer.inputs, layer.weight_type
    (count, size, outputs), bits = weights.dims, 4 if type_.storage.bits <= 4 else 8
    if size < _SHORTEST_BLOCK:
        return layer.decomposed()
    scales = type_.static_scale[:, 0].T if quantized.has_group_scales(type_) else np.ones((outputs, count))
    zero_points = [_packed(type_.zero_point[:, 0].T, bits).ravel()] if isinstance(type_.zero_point, np.ndarray) else []
    operands: list[Value] = [x, _packed(weights.value.transpose(2, 0, 1), bits), floats(scales).ravel(), *zero_points]
    attrs = {"K": count * size, "N": outputs, "bits": bits, "block_size": size, "accuracy_level": _INT8_INPUTS}
    return Call("MatMulNBits", operands, attrs, layer.name, "com.microsoft")
