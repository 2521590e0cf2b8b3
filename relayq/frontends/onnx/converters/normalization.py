"""Converts softmax, and the norms."""

from __future__ import annotations

from collections.abc import Sequence

from ....dialects.tensor import Tensor, full, of, place_of, positions, tensor, total, where
from ....ir import composites, dims, ops
from ..registry import OnnxCall, converts
from .reductions import norm


def softmax(x: Tensor, axis: int) -> Tensor:
    return of(ops.softmax(x.node, x.axis(axis)))


def _along_one_axis(op: str, x: Tensor, axis: int) -> Tensor:
    if op == "Hardmax":
        return positions(x, axis).equals(place_of(ops.Max, x, axis)).astype(x.dtype)
    if op == "Softmax":
        return softmax(x, axis)
    shifted = x - x.reduce(ops.Max, [axis])
    return shifted - shifted.apply(ops.Exp).reduce(ops.Sum, [axis]).apply(ops.Log)


def softmax_in_opset(op: str, x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Before opset 13, it spans every axis from `axis` on."""
    axis = x.axis((-1 if opset >= 13 else min(1, x.rank - 1)) if axis is None else axis)
    if opset >= 13 or dims.product(x.shape[axis + 1 :]) == 1:
        return _along_one_axis(op, x, axis)
    return _along_one_axis(op, x.reshape(*x.shape[:axis], dims.product(x.shape[axis:])), axis).reshape(*x.shape)


@converts("Softmax LogSoftmax Hardmax")
def _softmax(call: OnnxCall) -> Tensor:
    return softmax_in_opset(call.op, call[0], call.get("axis", None), call.opset)


@converts("BatchNormalization SpatialBN")
def _batch_norm(call: OnnxCall) -> Tensor:
    if call.get("training_mode", 0):
        raise ValueError("it is in training mode. Export the model in evaluation mode")
    (x, gamma, beta, mean, variance), epsilon = call.tensors(), call.get("epsilon", 1e-5)
    if call.get("spatial", 1) or gamma.rank == 1:
        return of(composites.batch_norm(x.node, gamma.node, beta.node, mean.node, variance.node, 1, epsilon))
    return (x - mean) * (gamma / (variance + epsilon).apply(ops.Sqrt)) + beta


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the standardized tensor, its mean, and the inverse of its standard deviation."""
    centered = x - (mean := x.reduce(ops.Mean, axes))
    inverse = ((centered * centered).reduce(ops.Mean, axes) + epsilon).apply(ops.Rsqrt)
    return centered * inverse, mean, inverse


def _fits_a_row(x: Tensor, axis: int, *factors: Tensor) -> bool:
    return x.axis(axis) == x.rank - 1 and all(factor.shape == x.shape[-1:] for factor in factors)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, axis: int = -1) -> Tensor:
    beta = full(gamma.shape, 0, x.dtype) if beta is None else beta
    if _fits_a_row(x, axis, gamma, beta):
        return of(ops.LayerNorm((x.node, gamma.node, beta.node), epsilon=epsilon).folded())
    return standardized(x, range(x.axis(axis), x.rank), epsilon)[0] * gamma + beta


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, axis: int = -1) -> Tensor:
    if _fits_a_row(x, axis, weight) and x.rank > 1 and weight.dtype == x.dtype:
        return of(ops.RmsNorm((x.node, weight.node), axes=(x.rank - 1,), epsilon=epsilon).folded())
    return x * ((x * x).reduce(ops.Mean, range(x.axis(axis), x.rank)) + epsilon).apply(ops.Rsqrt) * weight


@converts("LayerNormalization")
def _layer_norm(call: OnnxCall) -> tuple[Tensor, ...]:
    x, axis, epsilon = call[0], call.get("axis", -1), call.get("epsilon", 1e-5)
    _, *statistics = standardized(x, range(x.axis(axis), x.rank), epsilon)
    return layer_norm(x, call[1], call.optional(2), epsilon, axis), *statistics


@converts("RMSNormalization SimplifiedLayerNormalization")
def _rms_norm(call: OnnxCall) -> Tensor:
    return rms_norm(call[0], call[1], call.get("epsilon", 1e-5), call.get("axis", -1))


@converts("InstanceNormalization")
def _instance_norm(call: OnnxCall) -> Tensor:
    x, gamma, beta = call.tensors()
    normal, *_ = standardized(x, range(2, x.rank), call.get("epsilon", 1e-5))
    return normal * gamma.along(1, x.rank) + beta.along(1, x.rank)


def group_norm(x: Tensor, gamma: Tensor, beta: Tensor, groups: int, epsilon: float) -> Tensor:
    """`gamma` and `beta` have an entry for each channel or, as in opset 18, for each group."""
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    gamma, beta = (y.reshape(groups, y.size // groups, *[1] * (x.rank - 2)) for y in (gamma, beta))
    return (standardized(grouped, range(2, grouped.rank), epsilon)[0] * gamma + beta).reshape(*x.shape)


@converts("GroupNormalization")
def _group_norm(call: OnnxCall) -> Tensor:
    return group_norm(call[0], call[1], call[2], call.get("num_groups"), call.get("epsilon", 1e-5))


@converts("LpNormalization")
def _lp_norm(call: OnnxCall) -> Tensor:
    length = norm(call[0], [call.get("axis", -1)], call.get("p", 2))
    return call[0] / where(length.equals(0), 1, length)


@converts("LRN")
def _lrn(call: OnnxCall) -> Tensor:
    x, size = call[0], call.get("size")
    squares = (x * x).pad_axis(1, (size - 1) // 2, size // 2)
    near = total(squares.slice(1, start, x.shape[1]) for start in range(size))
    return x / (near * (call.get("alpha", 1e-4) / size) + call.get("bias", 1.0)) ** call.get("beta", 0.75)


@converts("ImageScaler")
def _image_scaler(call: OnnxCall) -> Tensor:
    return call[0] * call.get("scale", 1.0) + tensor(call.get("bias", [0]), call[0].dtype).along(1, call[0].rank)
