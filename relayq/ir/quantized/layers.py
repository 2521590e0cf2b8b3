"""Quantized convolutions and matrix products, whose weights are constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .. import ops
from ..dims import Dim
from ..intervals import interval
from ..node import Interval, Node, QuantizedOp
from ..quantization import QuantType
from ..types import Array, TensorType, Type
from .dynamic import DynamicParts, dynamic_parts, rounded


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedLayer(QuantizedOp):
    """Multiplies its data, less the zero point, by weights whose type says how they are quantized.

    With a static `input_type`, the data is quantized already, and the result is the accumulators. With a dynamic one,
    the layer quantizes float data itself, and the result is float32: the accumulators times the dynamic scale.
    The static scales are left to the op that reads the result.
    """

    input_type: QuantType
    accumulator: str

    is_a_layer = True

    def plain(self, data: Node, weights: Node) -> ops.Layer:
        """Returns the ordinary layer on these operands."""
        raise NotImplementedError

    @property
    def layer(self) -> ops.Layer:
        """The ordinary layer on its own operands, which tells its shape and its channels."""
        return self.plain(*self.inputs)

    @property
    def weight_type(self) -> QuantType:
        assert self.inputs[1].quantization
        return self.inputs[1].quantization

    def infer_type(self) -> Type:
        return TensorType(self.layer.shape, self.accumulator if self.input_type.is_static else "float32")

    def bounds(self, args: Sequence[Interval]) -> Interval | None:
        return None if self.is_float else interval(self.definition)

    def _accumulators(self, layer: ops.Layer, zero_point: int | Node) -> Node:
        if zero_point == 0:
            return layer.folded()
        zero = ops.cast(zero_point, layer.dtype) if isinstance(zero_point, Node) else ops.const(zero_point, layer.dtype)
        return ops.subtract(layer.folded(), ops.multiply(zero, layer.weight_sums(layer.inputs[1].value)))

    def _padded(self, layer: ops.Layer, zero_point: int | Node, scale: Node | None = None) -> ops.Layer:
        """Returns the layer on data that is padded with real zeros."""
        if not isinstance(layer, ops.Conv) or zero_point == 0 or not any(layer.padding):
            return layer
        if isinstance(zero_point, Node):
            # A pad value is a constant, so the zeros go in while they are still floats.
            assert scale
            data = rounded(ops.pad_spatial(self.inputs[0], layer.padding), scale, zero_point, self.input_type)
        else:
            data = ops.pad_spatial(layer.inputs[0], layer.padding, zero_point)
        return replace(layer, inputs=(data, layer.inputs[1]), padding=(0,) * len(layer.padding))

    def on_parts(self, x: DynamicParts) -> Node:
        """Lowers a dynamic layer, given its quantized input, which several layers may share."""
        layer = self._padded(self.plain(x.data, self.inputs[1]), x.zero_point, x.scale)
        return ops.multiply(ops.cast(self._accumulators(layer, x.zero_point), "float32"), x.scale)

    def decomposed(self) -> Node:
        if not self.input_type.is_static:
            return self.on_parts(dynamic_parts(self.inputs[0], self.input_type))
        zero_point = self.input_type.static_zero_point
        return self._accumulators(self._padded(self.layer, zero_point), zero_point)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedConv(QuantizedLayer, op="relayq.conv"):
    """Its data is channels-first, and its weights are (out, in, *taps)."""

    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def plain(self, data: Node, weights: Node) -> ops.Layer:
        window = ops.window_attrs(len(self.strides), self.strides, self.padding, self.dilation)
        return ops.Conv((data, weights), groups=self.groups, out_dtype=self.accumulator, name=self.name, **window)


class QuantizedMatmul(QuantizedLayer, op="relayq.matmul"):
    """Its weights are (output, element). If its input is in groups, they are (group, element, output).

    Where each group of the weights has its own scale, the layer applies those, since no later op could.
    """

    def plain(self, data: Node, weights: Node) -> ops.Layer:
        return ops.Dense((data, weights), out_dtype=self.accumulator, name=self.name)

    def infer_type(self) -> Type:
        if not self.input_type.group_size:
            return super().infer_type()
        return TensorType((*self.inputs[0].shape[:-1], self.inputs[1].shape[2]), "float32")

    def on_parts(self, x: DynamicParts) -> Node:
        if not self.input_type.group_size:
            return super().on_parts(x)
        rows = GroupedMatmul((x.data, x.scale, self.inputs[1]), weight_type=self.weight_type, name=self.name)
        return ops.Unflatten.of(rows.folded(), self.inputs[0])


class QuantizedBatchMatmul(QuantizedLayer, op="relayq.batch_matmul"):
    """Its weights are a stack of matrices, as in NumPy's matmul."""

    def plain(self, data: Node, weights: Node) -> ops.Layer:
        return ops.BatchMatmul((data, weights), out_dtype=self.accumulator, name=self.name)


def has_group_scales(weight_type: QuantType) -> bool:
    """Tells whether weights of (group, element, output) have a scale for each group."""
    return len(weight_type.block_shape) == 3 and weight_type.block_shape[0] == 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedMatmul(QuantizedOp, op="relayq.grouped_matmul"):
    """The core of a lowered matmul in groups, which stays whole because it has kernels of its own.

    Its operands are the data, as (row, group, element), their scales, and weights as (group, element, output).
    Each group's sum is exact in integers. The groups are then scaled and added in float32.
    """

    weight_type: QuantType

    is_a_layer = True

    def infer_type(self) -> Type:
        data, _, weights = self.inputs
        shape: tuple[Dim, ...] = data.shape[0], weights.shape[2]
        return TensorType(shape, "float32")

    @property
    def weight_scales(self) -> Array | None:
        """They are (group, 1, output), or None if all groups share theirs, which a later op then applies."""
        return self.weight_type.static_scale if has_group_scales(self.weight_type) else None

    @property
    def weight_zero_points(self) -> Array | None:
        zero_point = self.weight_type.zero_point
        return zero_point if isinstance(zero_point, np.ndarray) else None

    def decomposed(self) -> Node:
        def by_group(x: Node) -> Node:
            return ops.Transpose((x,), axes=(1, 0, 2)).folded()

        data, scale, weights = self.inputs
        sums = ops.BatchMatmul((by_group(data), weights), out_dtype="int32", name=self.name).folded()
        if self.weight_zero_points is not None:
            totals = by_group(ops.reduce(ops.Sum, ops.cast(data, "int32"), [2]))
            sums = ops.subtract(sums, ops.multiply(totals, ops.const(self.weight_zero_points, "int32")))
        factor = by_group(scale) if self.weight_scales is None else ops.multiply(by_group(scale), self.weight_scales)
        return ops.reduce(ops.Sum, ops.multiply(ops.cast(sums, "float32"), factor), [0], keepdims=False)


def quantized_layer(like: ops.Layer, data: Node, weights: Node, input_type: QuantType, accumulator: str) -> Node:
    """Returns the quantized op with the name and the window of `like`."""
    if not isinstance(like, ops.Conv):
        kind = QuantizedMatmul if isinstance(like, ops.Dense) else QuantizedBatchMatmul
        return kind((data, weights), input_type=input_type, accumulator=accumulator, name=like.name).folded()
    window = ops.window_attrs(len(like.strides), like.strides, like.padding, like.dilation)
    return QuantizedConv(
        (data, weights), input_type=input_type, accumulator=accumulator, groups=like.groups, name=like.name, **window
    ).folded()
