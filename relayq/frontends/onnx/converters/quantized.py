"""Converts the ops of statically quantized models, in the QDQ or the QOperator format.

Both are read as float ops between pairs of the dialect's quantize and dequantize, which `quantizer.qdq` makes integer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ....compat import Expr
from ....dialects import dialect
from ....dialects.tensor import Tensor, arange, concatenate, round_to_even, tensor, where
from ....ir import ops
from ....ir.types import BYTE_DTYPES
from .. import files, tvm_ops
from ..registry import MICROSOFT, Converter, OnnxCall, Runs, Value, converts
from .elementwise import BINARY, activate
from .normalization import softmax_in_opset
from .products import gemm
from .windows import average_pool, conv

_MOVING = ("Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
# The ops that show a model to be statically quantized.
STATIC_OPS = (
    *("QuantizeLinear", "QGemm", "QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QLinearConcat"),
    *("QLinearWhere", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
    *("QLinearAveragePool", "QLinearGlobalAveragePool"),
)
_PACKED_LIMITS = {"int4": (-8, 7), "uint4": (0, 15)}


def _spread(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Reshape a scale or a zero point to broadcast against `x`."""
    if block:
        return parameter.take(arange(x.shape[axis]) / block, axis)
    return parameter.along(axis, x.rank) if parameter.rank <= 1 else parameter


def _per_tensor_params(scale: Tensor, zero_point: Tensor) -> tuple[float, int] | None:
    """Return the scale and the zero point, if they are constant, per tensor, and for 8 bits."""
    is_plain = all(x.is_const and x.size == 1 for x in (scale, zero_point)) and not zero_point.packed_type
    if is_plain and zero_point.dtype in BYTE_DTYPES and scale.dtype == "float32" and scale.value.item() > 0:
        return scale.value.item(), zero_point.value.item()
    return None


def _fake_quantize(x: Tensor, scale: float, zero_point: int, dtype: str) -> Tensor:
    namespace = dialect.ops.qnn.op if dialect.name == "Relay" else dialect.ops

    def write(x: Expr, *params: Expr) -> Expr:
        return namespace.dequantize(namespace.quantize(x, *params, out_dtype=dtype), *params)

    # Neither dialect takes a scalar.
    flat = x if x.rank else x.reshape(1)
    inputs = [flat, tensor(scale, "float32"), tensor(zero_point, "int32" if dialect.name == "Relay" else dtype)]
    return tvm_ops.call("dequantize", write, inputs, flat.shape, "float32").reshape(*x.shape)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1, block: int = 0) -> Tensor:
    x, limits = x.astype(scale.dtype), np.iinfo(zero_point.dtype)
    values = round_to_even(x / _spread(scale, x, axis, block)) + _spread(zero_point, x, axis, block).astype(x.dtype)
    low, high = _PACKED_LIMITS.get(zero_point.packed_type, (int(limits.min), int(limits.max)))
    params = None if x.is_const else _per_tensor_params(scale, zero_point)
    stored = values.clip(low, high).astype(zero_point.dtype)
    return replace(
        stored,
        packed_type=zero_point.packed_type,
        rounding=params and (_fake_quantize(x, *params, stored.dtype), *params),
    )


def dequantize(
    call: OnnxCall, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 1, block: int = 0
) -> Tensor:
    zero_point = Tensor(ops.const(0, x.dtype), x.packed_type) if zero_point is None else zero_point
    quantized = call.scope.quantized
    params = _per_tensor_params(scale, zero_point) if quantized.is_static and not x.is_const else None
    quantized.has_quantized_activations |= params is not None
    if x.rounding and x.rounding[1:] == params:
        return x.rounding[0]
    offset = _spread(zero_point, x, axis, block if zero_point.rank else 0).astype("int32")
    values = x.astype("int32") - (0 if offset.is_const and not offset.value.any() else offset)
    real = values.astype(scale.dtype) * _spread(scale, x, axis, block)
    if real.is_const:
        quantized.weight_scales.append(scale.value)
        return real
    # Quantizing them again changes nothing, and gives the next layer their scale and zero point.
    return _fake_quantize(real, *params, x.dtype) if params else real


def carry_rounding(call: OnnxCall, convert: Converter, results: Sequence[Value]) -> Sequence[Value]:
    """An op that only moves integers also moves the floats that they stand for."""
    if call.op not in _MOVING or not isinstance(data := call.inputs[0], Tensor) or data.rounding is None:
        return results
    real, scale, zero_point = data.rounding
    moved = convert(replace(call, inputs=[real, *call.inputs[1:]]))
    return [
        replace(x, rounding=(twin, scale, zero_point))
        if isinstance(x, Tensor) and isinstance(twin, Tensor) and twin.is_float
        else x
        for x, twin in zip(results, moved if isinstance(moved, tuple) else [moved], strict=True)
    ]


@converts("QuantizeLinear", Runs.INT8)
@converts("QuantizeLinear", Runs.INT8, MICROSOFT)
def _quantize_linear(call: OnnxCall) -> Tensor:
    kind = files.type_name(code) if (code := call.get("output_dtype", 0)) else "uint8"
    if (zero_point := call.optional(2)) is None:
        zero_point = Tensor(ops.const(np.zeros(call[1].node.dims), files.HELD_AS[kind]), kind * kind.endswith("4"))
    return quantize(call[0], call[1], zero_point, call.get("axis", 1), call.get("block_size", 0))


@converts("DequantizeLinear", Runs.INT8)
@converts("DequantizeLinear", Runs.INT8, MICROSOFT)
def _dequantize_linear(call: OnnxCall) -> Tensor:
    call.get("output_dtype", None)
    return dequantize(call, call[0], call[1], call.optional(2), call.get("axis", 1), call.get("block_size", 0))


def _operand(call: OnnxCall, position: int, axis: int = 1) -> Tensor:
    """Dequantize an operand, by the scale and the zero point that follow it."""
    return dequantize(call, call[position], call[position + 1], call.optional(position + 2), axis)


def _result(call: OnnxCall, x: Tensor, position: int, like: int = 0) -> Tensor:
    zero_point = call.optional(position + 1)
    return quantize(x, call[position], tensor(0, call[like].dtype) if zero_point is None else zero_point)


def _bias(call: OnnxCall, position: int) -> Tensor | None:
    """Dequantize a bias, whose scale is that of the accumulators."""
    bias = call.optional(position)
    return None if bias is None else bias.astype("float32") * (call[1].reshape() * call[4].reshape(call[4].size))


@converts("QLinearConv", Runs.INT8)
def _conv(call: OnnxCall) -> Tensor:
    return _result(call, conv(call, _operand(call, 0), _operand(call, 3, 0), _bias(call, 8)), 6)


@converts("QLinearMatMul", Runs.INT8)
def _matmul(call: OnnxCall) -> Tensor:
    return _result(call, _operand(call, 0, -2).matmul(_operand(call, 3, -1), call.name), 6)


@converts("QGemm", Runs.INT8, MICROSOFT)
def _gemm(call: OnnxCall) -> Tensor:
    bias, weights = _bias(call, 6), _operand(call, 3, 1 - call.get("transB", 0))
    result = gemm(call, _operand(call, 0), weights, None if bias is None else bias * call.get("alpha", 1.0))
    return result if call.optional(7) is None else _result(call, result, 7)


@converts("QLinearAdd QLinearMul", Runs.INT8, MICROSOFT)
def _binary(call: OnnxCall) -> Tensor:
    return _result(call, BINARY["Add" if call.op == "QLinearAdd" else "Mul"](_operand(call, 0), _operand(call, 3)), 6)


def _pool(call: OnnxCall, x: Tensor) -> Tensor:
    channels = -1 if call.get("channels_last", 0) else 1
    x = x.move_axis(channels, 1)
    pooled = x.reduce(ops.Mean, range(2, x.rank)) if call.op == "QLinearGlobalAveragePool" else average_pool(call, x)
    return pooled.move_axis(1, channels)


_UNARY: dict[str, Callable[[OnnxCall, Tensor], Tensor]] = {
    "QLinearSigmoid": lambda call, x: activate("Sigmoid", x),
    "QLinearLeakyRelu": lambda call, x: activate("LeakyRelu", x, [call.get("alpha", 0.01)]),
    "QLinearSoftmax": lambda call, x: softmax_in_opset("Softmax", x, call.get("axis", -1), call.get("opset")),
    "QLinearAveragePool": _pool,
    "QLinearGlobalAveragePool": _pool,
}


@converts(" ".join(_UNARY), Runs.INT8, MICROSOFT)
def _unary(call: OnnxCall) -> Tensor:
    return _result(call, _UNARY[call.op](call, _operand(call, 0)), 3)


@converts("QLinearConcat", Runs.INT8, MICROSOFT)
def _concat(call: OnnxCall) -> Tensor:
    parts = [_operand(call, position) for position in range(2, len(call.inputs), 3)]
    return _result(call, concatenate(parts, call.get("axis")), 0, like=2)


@converts("QLinearWhere", Runs.INT8, MICROSOFT)
def _where(call: OnnxCall) -> Tensor:
    return _result(call, where(call[0], _operand(call, 1), _operand(call, 4)), 7, like=1)
