"""Convolutions and matrix products, which do nearly all of a network's arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .. import traits
from ..dims import Dim, broadcast, product, require_equal
from ..node import Interval, Node, Op, interval_product
from ..types import BYTE_DTYPES, Array, TensorType, Type
from .movement import reshape, swap_last_axes
from .reductions import sum_bounds
from .windows import Window, window_attrs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Layer(Op):
    """Its references sum in float64, which holds every sum of 8-bit products exactly, and has a fast matmul."""

    out_dtype: str

    is_a_layer = True

    @property
    def depth(self) -> Dim:
        """The products in one sum."""
        return self.inputs[1].shape[-1] if self.has_matrices else self.inputs[0].shape[-1]

    @property
    def macs(self) -> int:
        """Multiply-adds, with 1 for each symbolic dimension."""
        return self.size * (self.depth if isinstance(self.depth, int) else 1)

    @property
    def channel_axis(self) -> int:
        """Of both its data and its result."""
        return self.rank - 1

    @property
    def per_channel_shape(self) -> tuple[int, ...]:
        """The shape in which a value for each output channel broadcasts against its result."""
        return (-1, *[1] * (self.rank - 1 - self.channel_axis))

    @property
    def has_matrices(self) -> bool:
        """Whether its weights are constant, with a row for each output channel that serves every position."""
        return self.inputs[1].is_const

    @property
    def multiplies_bytes(self) -> bool:
        """8-bit data by matrices of int8, into int32."""
        data, weight = self.inputs
        return self.has_matrices and data.dtype in BYTE_DTYPES and (weight.dtype, self.dtype) == ("int8", "int32")

    @property
    def multiplies_int16(self) -> bool:
        """Tells whether it multiplies int16 data by matrices of int8, into int32 or int64."""
        dtypes = tuple(x.dtype for x in self.inputs)
        return self.has_matrices and dtypes == ("int16", "int8") and self.dtype in ("int32", "int64")

    def weight_sums(self, weights: Array) -> Array:
        """Returns its result on these integer weights for an input of ones, in a shape that broadcasts."""
        if isinstance(self, BatchMatmul):
            return weights.sum(-2, "int64", keepdims=True)
        return weights.reshape(len(weights), -1).sum(1, "int64").reshape(self.per_channel_shape)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        data, weight = args[0], self.inputs[1]
        if not self.has_matrices or weight.is_float:
            return sum_bounds(interval_product(*args), self.depth)
        rows = weight.value.reshape(weight.dims[0], -1)
        up, down = (extreme(rows, 0).sum(1, dtype="float64") for extreme in (np.maximum, np.minimum))
        low, high = min(data[0], 0), max(data[1], 0)
        return float((up * low + down * high).min()), float((up * high + down * low).max())

    @property
    def keeps_samples_apart(self) -> bool:
        return self.rank > 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Conv(Window, Layer, op=(f"nn.conv{rank}d" for rank in (1, 2, 3))):
    """Its weights are (out, in, *taps)."""

    groups: int
    transposed: bool = False  # whether it stands for a transposed convolution, as users know it

    def infer_type(self) -> Type:
        data, weight = self.inputs
        channels = data.shape[-1 if self.channels_last else 1]
        require_equal(channels, self.groups * weight.shape[1], "the channels of a convolution's data and weights")
        return TensorType(self.windowed_shape(weight.shape[0]), self.out_dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        data, weight = (x.astype("float64") for x in args)
        patches = np.moveaxis(self.windows(data), 1, data.ndim - 1)
        positions = patches.shape[: data.ndim - 1]
        rows = patches.reshape(math.prod(positions), self.groups, math.prod(weight.shape[1:])).transpose(1, 0, 2)
        sums = rows @ weight.reshape(self.groups, len(weight) // self.groups, -1).transpose(0, 2, 1)
        return self.in_own_layout(np.moveaxis(sums.transpose(1, 0, 2).reshape(*positions, len(weight)), -1, 1))

    @property
    def taps(self) -> tuple[int, ...]:
        return self.inputs[1].dims[2:]

    @property
    def depth(self) -> Dim:
        return product(self.inputs[1].shape[1:])

    @property
    def channel_axis(self) -> int:
        return self.rank - 1 if self.channels_last else 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs[1].shape[:2] == (self.groups, 1)


class Dense(Layer, op="nn.dense"):
    """`x @ weight.T`, for `x` of any rank."""

    def infer_type(self) -> Type:
        data, weight = self.inputs
        require_equal(data.shape[-1], weight.shape[1], "the inner dimensions of a product")
        return TensorType((*data.shape[:-1], weight.shape[0]), self.out_dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].astype("float64") @ args[1].astype("float64").T


class BatchMatmul(Layer, op="nn.batch_matmul"):
    """NumPy's matmul, for ranks of 2 or more."""

    def infer_type(self) -> Type:
        a, b = (x.shape for x in self.inputs)
        require_equal(a[-1], b[-2], "the inner dimensions of a product")
        return TensorType((*broadcast(a[:-2], b[:-2]), a[-2], b[-1]), self.out_dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].astype("float64") @ args[1].astype("float64")

    @property
    def has_matrices(self) -> bool:
        return False


def is_layer(node: Node) -> bool:
    """Return whether the node is a convolution or a matrix product, even one that is quantized or opaque."""
    return node.is_a_layer or node.op_name in traits.LAYERS


def is_depthwise(node: Node) -> bool:
    return isinstance(node, Conv) and node.is_depthwise


def conv(
    x: Node,
    weight: Node,
    strides: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    groups: int = 1,
    dtype: str | None = None,
) -> Node:
    window = window_attrs(x.rank - 2, strides, padding, dilation)
    return Conv((x, weight), groups=groups, out_dtype=dtype or x.dtype, **window).folded()


def dense(x: Node, weight: Node, dtype: str | None = None) -> Node:
    return Dense((x, weight), out_dtype=dtype or x.dtype).folded()


def matmul(a: Node, b: Node, dtype: str | None = None) -> Node:
    """A product with a constant matrix becomes a dense layer."""
    for x, weight, flipped in ((a, b, False), (b, a, True)):
        if weight.is_const and weight.rank <= x.rank and all(dim == 1 for dim in weight.shape[:-2]):
            matrix = reshape(weight, weight.dims[-2:])
            if flipped:
                return swap_last_axes(dense(swap_last_axes(x), matrix, dtype))
            return dense(x, swap_last_axes(matrix), dtype)
    if a.is_const and not b.is_const:
        return swap_last_axes(matmul(swap_last_axes(b), swap_last_axes(a), dtype))
    return BatchMatmul((a, b), out_dtype=dtype or a.dtype).folded()
