"""Rounds weights: to the nearest step, or so that the errors of a layer's weights cancel on typical inputs."""

from __future__ import annotations

import functools

import numpy as np

from ...config import QConfig
from ...ir import Array, Node, ops
from ...ir.quantization import QuantType, Storage
from ...numerics.values import LayerWeights, Narrow
from . import geometry, group_grids
from .compensation import WeightGrids, compensated
from .observers import Moments


def _largest_level(config: QConfig) -> int:
    return (1 << (config.nbit_weight - 1)) - 1


def _steps(weights: Array, axes: tuple[int, ...], config: QConfig) -> Array:
    peaks = np.maximum(weights.max(axes, keepdims=True), -weights.min(axes, keepdims=True)).astype("float64")
    peaks = peaks if config.weight_scale == "channel" else np.full_like(peaks, peaks.max())
    # A pruned channel's weights are zero at any scale. The finest keeps fixed-point multipliers small.
    peaks = np.where(peaks > 0, peaks, peaks[peaks > 0].min() if peaks.any() else 1)
    if config.weight_scale == "power2":
        return 2.0 ** np.ceil(np.log2(peaks)) / (_largest_level(config) + 1)
    return peaks / _largest_level(config)


def _weight_type(scale: Array, config: QConfig, zero_point: int | Array = 0) -> QuantType:
    return QuantType.of(scale, zero_point, Storage(config.dtype_weight, config.nbit_weight))


def _nearest(levels: Array, config: QConfig) -> Array:
    return np.clip(np.rint(levels), -_largest_level(config), _largest_level(config))


def round_tensor(constant: Node, config: QConfig) -> Narrow:
    """With one scale, for a rule that says nothing about its weights' axes."""
    step = _steps(constant.value, tuple(range(constant.rank)), config).reshape(())
    type_ = _weight_type(step, config)
    return Narrow(ops.const(_nearest(constant.value / step, config), config.dtype_weight, quantization=type_), type_)


def _as_blocks(weights: Array, fill: float = 0) -> Array:
    """(group, output, element) as (block, element, output)."""
    blocks = geometry.to_blocks(weights.swapaxes(0, 1), fill)
    return np.ascontiguousarray(blocks.transpose(1, 2, 0))


def _rounded(
    weights: Array, grids: WeightGrids, scales: Array, moments: Moments | None, config: QConfig
) -> tuple[Array, Array]:
    """The rounded (group, output, element) weights, and the mean of what each output then lacks."""
    groups, outputs, length = weights.shape
    if moments is None or not np.isfinite(moments.products).all():
        return grids.rounded(weights), np.zeros((groups, outputs))
    inverse = geometry.to_blocks(1 / scales)
    mean = (moments.sums / moments.rows * inverse)[:, None, :]
    blocks, grids = _as_blocks(weights), grids.arranged(functools.partial(_as_blocks, fill=1))
    if config.weight_rounding == "compensated":
        rounded = compensated(blocks, grids, moments, inverse, is_centered=config.bias_correction)
    else:
        rounded = grids.rounded(blocks)
    lacking = np.einsum("bie,beo->bio", mean, blocks - rounded).reshape(groups, -1, outputs).sum(1)
    return rounded.reshape(groups, -1, outputs)[:, :length].swapaxes(1, 2), lacking * config.bias_correction


def _by_groups(levels: Array, size: int) -> Array:
    """(output, element) as (group, element, output)."""
    return np.ascontiguousarray(group_grids.in_groups(levels, size).transpose(1, 2, 0))


def _round_groups(
    layer: ops.Layer, input_scale: Array, moments: Moments | None, config: QConfig, size: int
) -> LayerWeights:
    """With a scale for each group of a dense layer's weights."""
    bits, (outputs, length) = config.nbit_weight, layer.inputs[1].dims
    shares = np.broadcast_to(input_scale.ravel(), (1, length))
    weights = layer.inputs[1].value * shares.astype("float32")
    groups, importance = group_grids.in_groups(weights, size), np.ones(length, "float32")
    if moments is not None and np.isfinite(energy := np.einsum("bii->bi", moments.products).ravel()[:length]).all():
        importance = np.sqrt(energy / shares[0] ** 2).astype("float32")
        importance += importance.mean() / 4 or 1
    exact = group_grids.exact_grids(weights, size, bits)
    chosen = exact or group_grids.choose_grids(groups, group_grids.in_groups(importance, size), bits)
    steps, zero_points = (
        x.repeat(size, 2).reshape(1, outputs, -1)[..., :length] for x in (chosen.steps, chosen.zero_points)
    )
    grids = WeightGrids(steps, chosen.low - zero_points, chosen.high - zero_points)
    rounded, lacking = _rounded(weights[None], grids, shares, None if exact else moments, config)
    levels = _by_groups((np.rint(rounded / steps) + zero_points)[0].astype("int8"), size)
    scale, zero_point = (np.ascontiguousarray(x.transpose(1, 2, 0)) for x in (chosen.steps, chosen.zero_points))
    type_ = _weight_type(scale.astype("float32"), config, zero_point.astype("int8") if zero_point.any() else 0)
    return LayerWeights(ops.const(levels, quantization=type_), np.ones(()), lacking[0])


def round_layer(
    layer: ops.Layer, input_scale: Array, moments: Moments | None, config: QConfig, group: int = 0
) -> LayerWeights:
    """`input_scale` is one number, or one for each input channel; it becomes part of the weights.

    `group` is the size of the input's groups, if it has any.
    """
    if group and config.weight_group_size:
        return _round_groups(layer, input_scale, moments, config, group)
    weight = layer.inputs[1]
    if not layer.has_matrices:
        steps = _steps(weight.value, (-2,), config)
        data = ops.const(
            _nearest(weight.value / steps, config), config.dtype_weight, quantization=_weight_type(steps, config)
        )
        return LayerWeights(data, steps * input_scale.item(), np.zeros(()))
    grouped = geometry.grouped_weights(layer)
    groups, outputs, channels, taps = grouped.shape
    # Relative to the largest, so that power-of-two weight scales stay so, and float32 can't underflow.
    shares = np.broadcast_to(input_scale.ravel() / input_scale.max(), groups * channels).reshape(groups, channels)
    shares = shares.repeat(taps, 1)
    scaled = grouped.reshape(groups, outputs, -1) * shares[:, None, :].astype("float32")
    steps = _steps(scaled, (2,), config)
    levels = np.divide(scaled, np.maximum(steps, np.finfo("float32").smallest_subnormal).astype("float32"), out=scaled)
    largest = _largest_level(config)
    rounded, lacking = _rounded(
        levels, WeightGrids(*(np.array(x, "float32") for x in (1, -largest, largest))), shares, moments, config
    )
    shape = (-1, *[1] * (layer.rank - 1 - layer.channel_axis))
    stored = rounded.reshape(weight.dims).astype(config.dtype_weight)
    stored, scale = (
        (_by_groups(stored, group), steps.ravel()) if group else (stored, steps.reshape(-1, *[1] * (weight.rank - 1)))
    )
    data = ops.const(stored, quantization=_weight_type(scale, config))
    return LayerWeights(data, steps.reshape(shape) * input_scale.max(), (lacking * steps[:, :, 0]).reshape(shape))
