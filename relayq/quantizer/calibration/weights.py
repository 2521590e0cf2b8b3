"""Rounds weights: to the nearest step, or so that the errors of a layer's weights cancel on typical inputs."""

from __future__ import annotations

import numpy as np

from ...config import QConfig
from ...ir import Array, Node, ops
from ...numerics.values import Grid, LayerWeights, Narrow
from . import geometry
from .observers import Moments

_DAMPING = 0.01
# With few samples for each element, part of every correlation is chance.
_SHRINKAGE = 0.1
_PANEL = 64


def _largest_level(config: QConfig) -> int:
    return (1 << (config.nbit_weight - 1)) - 1


def _steps(weights: Array, axes: tuple[int, ...], config: QConfig) -> Array:
    peaks = np.abs(weights).max(axes, keepdims=True).astype("float64")
    peaks = peaks if config.weight_scale == "channel" else np.full_like(peaks, peaks.max())
    # A pruned channel's weights are zero at any scale. The finest keeps fixed-point multipliers small.
    peaks = np.where(peaks > 0, peaks, peaks[peaks > 0].min() if peaks.any() else 1)
    if config.weight_scale == "power2":
        return 2.0 ** np.ceil(np.log2(peaks)) / (_largest_level(config) + 1)
    return peaks / _largest_level(config)


def _nearest(levels: Array, config: QConfig) -> Array:
    return np.clip(np.rint(levels), -_largest_level(config), _largest_level(config))


def round_tensor(constant: Node, config: QConfig) -> Narrow:
    """With one scale, for a rule that says nothing about its weights' axes."""
    step = _steps(constant.value, tuple(range(constant.rank)), config).reshape(())
    grid = Grid(step, 0, config.nbit_weight, config.dtype_weight)
    return Narrow(ops.const(_nearest(constant.value / step, config), grid.dtype, quantization=grid.scheme(0)), grid)


def _feedback(covariance: Array, rows: int) -> Array:
    """F, such that adding `F[j, k]` times the error of weight j to each later weight k best hides that error."""
    size, variance = covariance.shape[-1], np.maximum(np.einsum("bii->bi", covariance), 0)
    typical = variance.mean(1, keepdims=True)
    ridge = _DAMPING * np.where(typical > 0, typical, 1) + _SHRINKAGE * size / rows * variance
    upper = np.linalg.cholesky((covariance + ridge[:, :, None] * np.eye(size))[:, ::-1, ::-1])[:, ::-1, ::-1]
    return (upper / np.einsum("bii->bi", upper)[:, None, :]).astype("float32")


def _compensated(levels: Array, covariance: Array, rows: int, config: QConfig) -> Array:
    """Round `levels`, which are (block, element, output), one element at a time, as GPTQ and LDLQ do."""
    # The inputs that vary most go first, while many weights remain to make up for them.
    order = np.argsort(-np.einsum("bii->bi", covariance), kind="stable")
    blocks = np.arange(len(order))[:, None]
    try:
        feedback = _feedback(covariance[blocks[:, :, None], order[:, :, None], order[:, None, :]], rows).swapaxes(1, 2)
    except np.linalg.LinAlgError:
        return _nearest(levels, config)  # inputs so nearly constant that their covariance is rounding noise
    exact = levels[blocks, order]
    errors = np.zeros_like(exact)
    for start in range(0, exact.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = exact[:, panel] + np.ascontiguousarray(feedback[:, panel, :start]) @ errors[:, :start]
        near = np.ascontiguousarray(feedback[:, panel, panel])
        for k in range(wanted.shape[1]):
            value = wanted[:, k] + (near[:, k : k + 1, :k] @ errors[:, start : start + k])[:, 0]
            errors[:, start + k] = exact[:, start + k] - _nearest(value, config)
    rounded = np.empty_like(exact)
    rounded[blocks, order] = np.rint(exact - errors)
    return rounded


def _round_with_moments(levels: Array, scales: Array, moments: Moments, config: QConfig) -> tuple[Array, Array]:
    """The rounded (group, output, element) levels, and the mean of what each output then lacks, in its steps."""
    groups, outputs, length = levels.shape
    rows, inverse = int(moments.rows), geometry.to_blocks(1 / scales)
    mean = moments.sums / rows * inverse
    blocks = np.ascontiguousarray(geometry.to_blocks(levels.swapaxes(0, 1)).transpose(1, 2, 0))
    if config.weight_rounding == "compensated":
        covariance = moments.products * (inverse[:, :, None] / rows * inverse[:, None, :])
        if config.bias_correction:
            # Not all of it: the products are float32, and their rounding must not outweigh what is left.
            covariance -= 0.999 * mean[:, :, None] * mean[:, None, :]
        rounded = _compensated(blocks, covariance, rows, config)
    else:
        rounded = _nearest(blocks, config)
    lacking = (mean[:, None, :] @ (blocks - rounded)).reshape(groups, -1, outputs).sum(1)
    return rounded.reshape(groups, -1, outputs)[:, :length].swapaxes(1, 2), lacking * config.bias_correction


def round_layer(layer: ops.Layer, input_scale: Array, moments: Moments | None, config: QConfig) -> LayerWeights:
    """`input_scale` is one number, or one for each input channel; it becomes part of the weights."""
    weight = layer.inputs[1]
    if not layer.has_matrices:
        steps = _steps(weight.value, (-2,), config)
        data = ops.const(
            _nearest(weight.value / steps, config),
            config.dtype_weight,
            quantization=layer.weight_scheme(steps, config.nbit_weight),
        )
        return LayerWeights(data, steps * input_scale.item(), np.zeros(()))
    grouped = geometry.grouped_weights(layer)
    groups, outputs, channels, taps = grouped.shape
    # Relative to the largest, so that power-of-two weight scales stay so, and float32 can't underflow.
    shares = np.broadcast_to(input_scale.ravel() / input_scale.max(), groups * channels).reshape(groups, channels)
    shares = shares.repeat(taps, 1)
    scaled = grouped.reshape(groups, outputs, -1) * shares[:, None, :].astype("float32")
    steps = _steps(scaled, (2,), config)
    levels = (scaled / steps).astype("float32")
    if moments is not None and np.isfinite(moments.products).all():
        rounded, lacking = _round_with_moments(levels, shares, moments, config)
    else:
        rounded, lacking = _nearest(levels, config), np.zeros((groups, outputs))
    shape = (-1, *[1] * (layer.rank - 1 - layer.channel_axis))
    data = ops.const(
        rounded.reshape(weight.dims), config.dtype_weight, quantization=layer.weight_scheme(steps, config.nbit_weight)
    )
    return LayerWeights(data, steps.reshape(shape) * input_scale.max(), (lacking * steps[:, :, 0]).reshape(shape))
