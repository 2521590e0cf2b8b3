"""Quantizes weights: to the nearest value, or so that their errors cancel on typical inputs."""

from __future__ import annotations

import functools

import numpy as np

from ...config import QConfig
from ...ir import Array, Node, ops
from ...ir.quantization import QuantType, Storage
from ...numerics.values import LayerWeights, Narrow
from . import geometry, group_scales
from .compensation import WeightRounder, compensated
from .observers import Moments
from .rotation import rotated_moments, rotated_weights

# The tokens of a text are far from independent, and other texts have other correlations, so these count for less.
_TEXT_SHRINKAGE = 2.0


def _max_quantized(config: QConfig) -> int:
    return (1 << (config.nbit_weight - 1)) - 1


def _scales(weights: Array, axes: tuple[int, ...], config: QConfig) -> Array:
    peaks = np.maximum(weights.max(axes, keepdims=True), -weights.min(axes, keepdims=True)).astype("float64")
    peaks = peaks if config.weight_scale == "channel" else np.full_like(peaks, peaks.max())
    # A pruned channel's weights are zero at any scale. The finest keeps fixed-point multipliers small.
    peaks = np.where(peaks > 0, peaks, peaks[peaks > 0].min() if peaks.any() else 1)
    if config.weight_scale == "power2":
        return 2.0 ** np.ceil(np.log2(peaks)) / (_max_quantized(config) + 1)
    return peaks / _max_quantized(config)


def _weight_type(scale: Array, config: QConfig, zero_point: int | Array = 0) -> QuantType:
    return QuantType.of(scale, zero_point, Storage(config.dtype_weight, config.nbit_weight))


def _nearest(quantized: Array, config: QConfig) -> Array:
    return np.clip(np.rint(quantized), -_max_quantized(config), _max_quantized(config))


def round_tensor(constant: Node, config: QConfig) -> Narrow:
    """Quantize a constant with one scale, for a rule that says nothing about its weights' axes."""
    scale = _scales(constant.value, tuple(range(constant.rank)), config).reshape(())
    type_ = _weight_type(scale, config)
    return Narrow(ops.const(_nearest(constant.value / scale, config), config.dtype_weight, quantization=type_), type_)


def _as_blocks(weights: Array, fill: float = 0) -> Array:
    """Rearrange (group, output, element) as (block, element, output)."""
    blocks = geometry.to_blocks(weights.swapaxes(0, 1), fill)
    return np.ascontiguousarray(blocks.transpose(1, 2, 0))


def _rounded(
    weights: Array, rounder: WeightRounder, input_scales: Array, moments: Moments | None, config: QConfig
) -> tuple[Array, Array]:
    """Return the rounded (group, output, element) weights, and the mean of what each output then lacks."""
    groups, outputs, length = weights.shape
    if moments is None or not np.isfinite(moments.products).all():
        return rounder.rounded(weights), np.zeros((groups, outputs))
    inverse = geometry.to_blocks(1 / input_scales)
    mean = (moments.sums / moments.rows * inverse)[:, None, :]
    blocks, rounder = _as_blocks(weights), rounder.arranged(functools.partial(_as_blocks, fill=1))
    if config.weight_rounding == "compensated":
        rounded = compensated(blocks, rounder, moments, inverse, is_centered=config.bias_correction)
    else:
        rounded = rounder.rounded(blocks)
    lacking = np.einsum("bie,beo->bio", mean, blocks - rounded).reshape(groups, -1, outputs).sum(1)
    return rounded.reshape(groups, -1, outputs)[:, :length].swapaxes(1, 2), lacking * config.bias_correction


def _by_groups(quantized: Array, size: int) -> Array:
    """Rearrange (output, element) as (group, element, output)."""
    return np.ascontiguousarray(group_scales.in_groups(quantized, size).transpose(1, 2, 0))


def _round_groups(
    layer: ops.Layer, input_scale: Array, moments: Moments | None, config: QConfig, size: int
) -> LayerWeights:
    """Quantize a dense layer's weights with a scale for each group."""
    bits, (outputs, length) = config.nbit_weight, layer.inputs[1].dims
    absorbed = np.broadcast_to(input_scale.ravel(), (1, length))
    weights = layer.inputs[1].value * absorbed.astype("float32")
    groups, importance = group_scales.in_groups(weights, size), np.ones(length, "float32")
    if moments is not None and np.isfinite(energy := np.einsum("bii->bi", moments.products).ravel()[:length]).all():
        importance = np.sqrt(energy / absorbed[0] ** 2).astype("float32")
        importance += importance.mean() / 4 or 1
    exact = group_scales.exact_scales(weights, size, bits)
    chosen = exact or group_scales.choose_scales(groups, group_scales.in_groups(importance, size), bits)
    scales, zero_points = (
        x.repeat(size, 2).reshape(1, outputs, -1)[..., :length] for x in (chosen.scales, chosen.zero_points)
    )
    rounder = WeightRounder(scales, chosen.low - zero_points, chosen.high - zero_points)
    rounded, lacking = _rounded(weights[None], rounder, absorbed, None if exact else moments, config)
    quantized = _by_groups((np.rint(rounded / scales) + zero_points)[0].astype("int8"), size)
    scale, zero_point = (np.ascontiguousarray(x.transpose(1, 2, 0)) for x in (chosen.scales, chosen.zero_points))
    type_ = _weight_type(scale.astype("float32"), config, zero_point.astype("int8") if zero_point.any() else 0)
    return LayerWeights(ops.const(quantized, quantization=type_), np.ones(()), lacking[0])


def round_rotated(
    layer: ops.Layer, input_scale: Array, moments: Moments | None, config: QConfig, group: int
) -> LayerWeights:
    """Quantize a dense layer's weights in rotated groups. Those have no zero points, and no bias is corrected."""
    smoothing = np.broadcast_to(input_scale.ravel(), layer.inputs[1].dims[1])
    weights = rotated_weights(layer.inputs[1].value, smoothing, group)
    chosen = group_scales.signed_scales(group_scales.in_groups(weights, group), config.nbit_weight)
    scales = chosen.scales.repeat(group, 2).reshape(weights.shape)
    low, high = (np.array(end, "float32") for end in (chosen.low, chosen.high))
    if moments is not None and config.weight_rounding == "compensated" and np.isfinite(moments.products).all():
        moments, rounder = (
            rotated_moments(moments, smoothing, group),
            WeightRounder(_as_blocks(scales[None], 1), low, high),
        )
        blocks = compensated(
            _as_blocks(weights[None]), rounder, moments, np.ones_like(moments.sums), False, _TEXT_SHRINKAGE
        )
        weights = blocks.reshape(-1, len(weights))[: weights.shape[1]].T
    quantized = _by_groups(np.rint(weights / scales).clip(low, high).astype("int8"), group)
    type_ = _weight_type(np.ascontiguousarray(chosen.scales.transpose(1, 2, 0)), config)
    return LayerWeights(ops.const(quantized, quantization=type_), np.ones(()), np.zeros(()))


def round_layer(
    layer: ops.Layer, input_scale: Array, moments: Moments | None, config: QConfig, group: int = 0
) -> LayerWeights:
    """Quantize a layer's weights, absorbing `input_scale`, which is one number, or one for each input channel.

    `group` is the size of the input's groups, if it has any.
    """
    if group and config.weight_group_size:
        return _round_groups(layer, input_scale, moments, config, group)
    weight = layer.inputs[1]
    if not layer.has_matrices:
        scales = _scales(weight.value, (-2,), config)
        data = ops.const(
            _nearest(weight.value / scales, config), config.dtype_weight, quantization=_weight_type(scales, config)
        )
        return LayerWeights(data, scales * input_scale.item(), np.zeros(()))
    grouped = geometry.grouped_weights(layer)
    groups, outputs, channels, taps = grouped.shape
    # Relative to the largest, so that power-of-two weight scales stay so, and float32 can't underflow.
    absorbed = np.broadcast_to(input_scale.ravel() / input_scale.max(), groups * channels).reshape(groups, channels)
    absorbed = absorbed.repeat(taps, 1)
    scaled = grouped.reshape(groups, outputs, -1) * absorbed[:, None, :].astype("float32")
    scales = _scales(scaled, (2,), config)
    quantized = np.divide(
        scaled, np.maximum(scales, np.finfo("float32").smallest_subnormal).astype("float32"), out=scaled
    )
    largest = _max_quantized(config)
    rounded, lacking = _rounded(
        quantized, WeightRounder(*(np.array(x, "float32") for x in (1, -largest, largest))), absorbed, moments, config
    )
    shape = layer.per_channel_shape
    stored = rounded.reshape(weight.dims).astype(config.dtype_weight)
    stored, scale = (
        (_by_groups(stored, group), scales.ravel()) if group else (stored, scales.reshape(-1, *[1] * (weight.rank - 1)))
    )
    data = ops.const(stored, quantization=_weight_type(scale, config))
    return LayerWeights(data, scales.reshape(shape) * input_scale.max(), (lacking * scales[:, :, 0]).reshape(shape))
