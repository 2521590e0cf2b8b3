"""Layers with 8-bit weights, whose results are scaled and shifted for each channel at no cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...ir import Array, ops
from . import saturation
from .assembly import Call, Value, call, cast, floats
from .plain import product, window_attributes

# With these, a bias fits in 32 bits beside the accumulators, and a scale in a float.
_LARGEST_BIAS, _SMALLEST_SCALE = 1 << 30, 1e-30


def by_channel(values: Array, layer: ops.Layer) -> Array | None:
    """One for each output channel; None if they vary along another axis."""
    shape, channels = (1,) * (layer.rank - values.ndim) + values.shape, layer.inputs[1].dims[0]
    fits = values.ndim <= layer.rank and values.size == shape[layer.channel_axis] and values.size in (1, channels)
    return np.broadcast_to(values.ravel(), channels) if fits else None


def along_channels(vector: Array, layer: ops.Layer) -> Array:
    return vector.reshape(layer.per_channel_shape)


def _dequantized(values: Array, scales: Array, axis: int = 0, zero_point: int = 0) -> Call:
    return call("DequantizeLinear", values, floats(scales), np.full(len(scales), zero_point, values.dtype), axis=axis)


@dataclass(frozen=True)
class Product:
    """`factors` times a layer's accumulators, plus `bias`."""

    layer: ops.Layer
    weights: Array
    factors: Array
    bias: Array
    has_unsigned_weights: bool = False

    def without_saturation(self, input_mean: Array | None) -> Product:
        """With narrower weights, and a bias that makes up for the mean of their rounding errors."""
        weights, ratios = saturation.narrowed(self.layer)
        bias = self.bias
        if input_mean is not None and input_mean.shape[1] == weights[0].size:
            by_group = (x.reshape(len(input_mean), -1, weights[0].size) for x in (self.weights, weights))
            before, after = (np.einsum("goe,ge->go", x, input_mean).ravel() for x in by_group)
            bias = bias + self.factors * (before - after / ratios)
        return replace(self, weights=weights, factors=self.factors / ratios, bias=bias)

    def _scales(self, least: Array | float = 0) -> Array:
        return np.maximum(np.maximum(np.abs(self.factors), least), _SMALLEST_SCALE)

    def _weights(self, scales: Array, scale: float = 1, axis: int = 0) -> Call:
        """For data of that `scale`, with output channels along `axis`. Only a dead channel is rounded again."""
        weights = self.weights
        if (scales != self.factors).any():
            ratios = (self.factors / scales).reshape(-1, *[1] * (weights.ndim - 1))
            weights = np.rint(weights * ratios).clip(-128, 127).astype("int8")
        weights = np.moveaxis(weights, 0, axis)
        if self.has_unsigned_weights:
            return _dequantized(weights.view("uint8") ^ 128, scales / scale, axis, 128)
        return _dequantized(weights, scales / scale, axis)

    def unbiased(self, x: Value, scale: float = 1) -> Value:
        return product(self.layer, x, self._weights(self._scales(), scale, int(isinstance(self.layer, ops.Dense))))

    def in_float(self, x: Value, input_scale: Array) -> Value:
        """Multiplies real values, by weights that ONNX Runtime converts once, as it would not a DequantizeLinear."""
        shape, groups = self.weights.shape, getattr(self.layer, "groups", 1)
        taps, weights = [1] * (len(shape) - 2), cast(self.weights, "float32")
        # The weights hold the input's scale, which may differ from channel to channel.
        inverse = 1 / np.broadcast_to(input_scale.ravel(), groups * shape[1]).reshape(groups, -1)
        factors = self.factors.reshape(-1, 1)
        if input_scale.size == 1 or groups > 1:
            factors = factors * inverse.repeat(shape[0] // groups, 0)[:, : shape[1] if input_scale.size > 1 else 1]
        else:
            weights = call("Mul", weights, floats(inverse).reshape(-1, *taps))
        weights = call("Mul", weights, floats(factors).reshape(*factors.shape, *taps))
        return self.biased(product(self.layer, x, call("Transpose", weights) if not taps else weights))

    def biased(self, x: Value) -> Value:
        return call("Add", x, floats(along_channels(self.bias, self.layer))) if self.bias.any() else x

    def quantized(self, x: Value, scale: float, padding: tuple[int, ...], has_float_bias: bool) -> Value:
        """`x` is dequantized data, which was quantized with `scale`."""
        if isinstance(layer := self.layer, ops.Dense) and layer.rank != 2:
            return self.biased(self.unbiased(x, scale))
        scales = self._scales(0 if has_float_bias else np.abs(self.bias) / _LARGEST_BIAS)
        bias = (
            floats(self.bias) if has_float_bias else _dequantized(np.rint(self.bias / scales).astype("int32"), scales)
        )
        inputs = x, self._weights(scales, scale), bias
        if isinstance(layer, ops.Conv):
            return Call("Conv", inputs, window_attributes(layer, padding), layer.name)
        return call("Gemm", *inputs, name=layer.name, transB=1)


def rescaled(x: Value, rank: int, factors: Array) -> Call:
    """A factor for each channel, as a depthwise convolution, which has an int8 kernel where a product has none."""
    ones = _dequantized(np.ones((len(factors), *[1] * (rank - 1)), "int8"), factors)
    return call("Conv", x, ones, name="rescale", kernel_shape=[1] * (rank - 2), group=len(factors))
