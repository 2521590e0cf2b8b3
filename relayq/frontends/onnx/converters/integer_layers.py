"""Converts the integer layers that `quantize_dynamic` writes. Weights become int8, with zero points set aside."""

from __future__ import annotations

import numpy as np

from ....dialects.tensor import Tensor, arange, of, round_to_even, tensor, where
from ....ir import Array, ops
from ....ir.quantization import shift_into_int8
from ....ir.types import BYTE_DTYPES
from ..registry import MICROSOFT, OnnxCall, Runs, converts
from .windows import convolve, window_of_conv


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize to uint8 by the tensor's own range, and return the values, the scale and the zero point."""
    axes = range(x.rank)
    low, high = x.reduce(ops.Min, axes, keepdims=False).at_most(0), x.reduce(ops.Max, axes, keepdims=False).at_least(0)
    scale = where(high > low, (high - low) / 255, 1)
    zero_point = round_to_even((0 - low / scale).clip(0, 255))
    return (round_to_even(x / scale) + zero_point).clip(0, 255).astype("uint8"), scale, zero_point.astype("uint8")


@converts("DynamicQuantizeLinear", Runs.INT8)
def _dynamic_quantize(call: OnnxCall) -> tuple[Tensor, ...]:
    return dynamic_quantize(call[0])


def _centered(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    if zero_point is None:
        return x.astype("int32")
    return x.astype("int32") - (zero_point if zero_point.rank > 1 else zero_point.along(axis, x.rank)).astype("int32")


def _as_int8(weights: Tensor) -> tuple[Tensor, Array, Tensor]:
    """Return the weights as int8 and, by output channel, the shift that made them fit and their earlier sum."""
    rows = weights.value.reshape(weights.fixed(0), -1)
    shift = shift_into_int8(rows)
    return tensor((rows - shift[:, None]).reshape(weights.node.dims), "int8"), shift, tensor(rows.sum(1), "int32")


def integer_matmul(
    call: OnnxCall, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None, name: str
) -> Tensor:
    weights = _centered(b, b_zero, -1)
    if not (weights.is_const and b.rank == 2 and BYTE_DTYPES.issuperset((a.dtype, b.dtype))):
        return _centered(a, a_zero, -2).matmul(weights, name)
    call.scope.quantized.has_integer_layers = True
    rows, (narrow, shift, weight_sums) = a if a.rank > 1 else a.unsqueeze(0), _as_int8(weights.swapped())
    result = of(ops.dense(rows.node, narrow.node, "int32").named(name))
    if shift.any():
        result += rows.astype("int32").reduce(ops.Sum, [-1]) * shift
    if a_zero is not None:
        result += _centered(tensor(0, "int32").reshape(*[1] * rows.rank), a_zero, -2) * weight_sums
    return result.reshape(*a.shape[:-1], b.shape[1])


@converts("MatMulInteger", Runs.INT8)
@converts("MatMulInteger16", domain=MICROSOFT)
def _matmul(call: OnnxCall) -> Tensor:
    return integer_matmul(call, call[0], call[1], call.optional(2), call.optional(3), call.name)


def dynamic_matmul(
    call: OnnxCall, x: Tensor, weights: Tensor, scale: Tensor, zero_point: Tensor | None, name: str
) -> Tensor:
    data, data_scale, data_zero = dynamic_quantize(x)
    return integer_matmul(call, data, weights, data_zero, zero_point, name).astype("float32") * (data_scale * scale)


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@converts("DynamicQuantizeMatMul", Runs.INT8, MICROSOFT)
def _dynamic_matmul(call: OnnxCall) -> Tensor:
    return plus(dynamic_matmul(call, call[0], call[1], call[2], call.optional(3), call.name), call.optional(4))


@converts("MatMulIntegerToFloat", Runs.INT8, MICROSOFT)
def _matmul_to_float(call: OnnxCall) -> Tensor:
    accumulators = integer_matmul(call, call[0], call[1], call.optional(4), call.optional(5), call.name)
    return plus(accumulators.astype("float32") * (call[2] * call[3]), call.optional(6))


@converts("ConvInteger", Runs.INT8)
def _conv(call: OnnxCall) -> Tensor:
    x, x_zero, weights, groups = (
        call[0],
        call.optional(2),
        _centered(call[1], call.optional(3), 0),
        call.get("group", 1),
    )
    window = window_of_conv(call, x, weights)
    if not weights.is_const:
        return convolve(_centered(x, x_zero, 1), weights, window, groups, call.name)
    call.scope.quantized.has_integer_layers = True
    x_zero = tensor(0, x.dtype) if x_zero is None else x_zero.reshape()
    x, (narrow, shift, weight_sums) = window.padded(x, x_zero), _as_int8(weights)
    result = convolve(x, narrow, window.bare, groups, call.name, "int32")
    if shift.any():
        ones = tensor(np.ones((groups, *narrow.node.dims[1:])), "int8")
        totals = convolve(x, ones, window.bare, groups, call.part("zero_point"), "int32")
        totals = totals if groups in (1, len(shift)) else totals.take(arange(len(shift)) / (len(shift) // groups), 1)
        result += totals * tensor(shift, "int32").along(1, x.rank)
    return result - x_zero.astype("int32") * weight_sums.along(1, x.rank)
