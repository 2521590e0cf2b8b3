"""Defines ops that only move or select elements, so that quantizing commutes with them."""

from __future__ import annotations

import itertools
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..dims import Dim, Shape, product, require_equal
from ..node import Constant, Interval, Node, Op, const, interval_union
from ..quantization import QuantType
from ..types import Array, TensorType, Type
from .elementwise import Add, Less, Where, binary, cast, common_dtype

AxisPairs = list[tuple[int, int]]


def _carried(scale: Array, pairs: AxisPairs, rank: int, new_rank: int) -> Array | None:
    if scale.size == 1:
        return scale.reshape(())
    shape = (1,) * (rank - scale.ndim) + scale.shape
    axis = next((new for old, new in pairs if shape[old] == scale.size), None)
    return None if axis is None else scale.reshape([-1 if index == axis else 1 for index in range(new_rank)])


class Movement(Op):
    """Moves or selects elements. Its result is quantized as its data is, as far as the scales can follow."""

    def infer_shape(self) -> Shape:
        raise NotImplementedError

    def kept_axes(self, shape: Shape) -> AxisPairs:
        """Return the axes that pass through whole, as (axis of the data, axis of the result, which has `shape`)."""
        return []

    @property
    def moved(self) -> Sequence[Node]:
        """Return the operands whose elements reach the result."""
        return self.inputs

    def infer_quantization(self, shape: Shape) -> QuantType | None:
        given = (data := self.inputs[0]).quantization
        if not (given and given.is_static and isinstance(given.zero_point, int)):
            return None
        if not given.block_shape:
            return given
        scale = _carried(given.static_scale, self.kept_axes(shape), data.rank, len(shape))
        return None if scale is None else given.with_scale(scale)

    def infer_type(self) -> Type:
        shape = self.infer_shape()
        return TensorType(shape, common_dtype(self, self.moved), self.infer_quantization(shape))

    def scale_after(self, scale: Array) -> Array | None:
        """Return the result's scale if the data has `scale`, which broadcasts against it, or None if it has none."""
        return _carried(scale, self.kept_axes(self.shape), self.inputs[0].rank, self.rank)

    def scales_before(self, scale: Array) -> list[Array] | None:
        """Return the scales that the moved operands need for the result to have `scale`, or None if none do."""
        pairs = [(after, before) for before, after in self.kept_axes(self.shape)]
        carried = _carried(scale, pairs, self.rank, self.inputs[0].rank)
        return None if carried is None else [carried] * len(self.moved)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return interval_union(args[: len(self.moved)])


class View(Movement):
    """Strides can express ops of this kind, so they need not copy."""

    def folded(self) -> Node:
        if isinstance(data := self.inputs[0], Constant) and data.on_demand and self.is_static:
            return replace(data, declared=TensorType(self.shape, self.dtype), fetch=lambda: self.evaluate([data.value]))
        return super().folded()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reshape(View, op="reshape"):
    newshape: Shape  # may hold one -1. Only the compiler gives this or any other view a dynamic dimension.

    def infer_shape(self) -> Shape:
        data, others = self.inputs[0], product(dim for dim in self.newshape if dim != -1)
        shape = tuple(product(data.shape) // others if dim == -1 else dim for dim in self.newshape)
        if data.is_static and isinstance(count := product(shape), int) and count != data.size:
            raise ValueError(f"can't reshape {data.shape} to {self.newshape}")
        return shape

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].reshape(typing.cast(tuple[int, ...], self.newshape))

    def kept_axes(self, shape: Shape) -> AxisPairs:
        if not self.inputs[0].is_static:
            return []
        before, after = ({(product(x[:a]), x[a]): a for a in range(len(x))} for x in (self.inputs[0].shape, shape))
        return [(axis, after[key]) for key, axis in before.items() if key in after]

    @property
    def keeps_samples_apart(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transpose(View, op="transpose"):
    axes: tuple[int, ...]

    def infer_shape(self) -> Shape:
        return tuple(self.inputs[0].shape[axis] for axis in self.axes)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].transpose(self.axes)

    def kept_axes(self, shape: Shape) -> AxisPairs:
        return [(before, after) for after, before in enumerate(self.axes)]

    @property
    def keeps_samples_apart(self) -> bool:
        return self.axes[0] == 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BroadcastTo(View, op="broadcast_to"):
    out_shape: Shape

    def infer_shape(self) -> Shape:
        return self.out_shape

    def reference(self, args: Sequence[Array]) -> Array:
        return np.broadcast_to(args[0], self.dims)


@dataclass(frozen=True)
class Span:
    """Describes a range whose start and length may be dynamic."""

    start: Dim
    length: Dim
    step: int = 1

    @staticmethod
    def of(part: range | Span) -> Span:
        return part if isinstance(part, Span) else Span(part.start, len(part), part.step)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StridedSlice(View, op="strided_slice"):
    ranges: tuple[range | Span | None, ...]  # the indices that each axis keeps; None for all

    def infer_shape(self) -> Shape:
        pairs = zip(self.inputs[0].shape, self.ranges, strict=True)
        return tuple(dim if part is None else Span.of(part).length for dim, part in pairs)

    def reference(self, args: Sequence[Array]) -> Array:
        [x] = args
        for axis, part in enumerate(self.ranges):
            x = x if part is None else x.take(typing.cast(range, part), axis)
        return x

    def folded(self) -> Node:
        return self if any(isinstance(part, Span) for part in self.ranges) else super().folded()

    def kept_axes(self, shape: Shape) -> AxisPairs:
        return [(axis, axis) for axis, part in enumerate(self.ranges) if part is None]

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return replace(self, inputs=tuple(inputs), ranges=tuple(self.ranges[axis] for axis in order))

    @property
    def keeps_samples_apart(self) -> bool:
        return self.ranges[0] in (None, range(self.inputs[0].dims[0]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pad(Movement, op="nn.pad"):
    pad_width: tuple[tuple[int, int], ...]
    pad_value: float

    def infer_shape(self) -> Shape:
        return tuple(dim + sum(widths) for dim, widths in zip(self.inputs[0].shape, self.pad_width, strict=True))

    def reference(self, args: Sequence[Array]) -> Array:
        return np.pad(args[0], self.pad_width, constant_values=self.pad_value)

    def kept_axes(self, shape: Shape) -> AxisPairs:
        return [(axis, axis) for axis, widths in enumerate(self.pad_width) if not any(widths)]

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return interval_union([*args, (self.pad_value, self.pad_value)])

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return replace(self, inputs=tuple(inputs), pad_width=tuple(self.pad_width[axis] for axis in order))

    @property
    def keeps_samples_apart(self) -> bool:
        return not any(self.pad_width[0])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AlongAxis(Movement):
    """Ops of this kind replace one axis, and keep the rest."""

    axis: int

    def _with_axis(self, *dims: Dim) -> Shape:
        shape = self.inputs[0].shape
        return (*shape[: self.axis], *dims, *shape[self.axis + 1 :])

    def kept_axes(self, shape: Shape) -> AxisPairs:
        return [(axis, axis) for axis in range(len(shape)) if axis != self.axis and len(shape) == self.inputs[0].rank]

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node | None:
        keeps_rank = self.rank == self.inputs[0].rank
        return replace(self, inputs=tuple(inputs), axis=order.index(self.axis)) if keeps_rank else None

    @property
    def keeps_samples_apart(self) -> bool:
        return self.axis > 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Take(AlongAxis, op="take"):
    """Gathers along an axis, and clips the indices. If it `is_checked`, a `Model` refuses one out of range."""

    is_checked: bool = False

    def folded(self) -> Node:
        indices, length = self.inputs[1], self.inputs[0].shape[self.axis]
        is_known = self.is_checked and indices.is_const and isinstance(length, int)
        # A bad index may be in a branch that is never taken, so only a run can refuse it.
        return self if is_known and ((indices.value < 0) | (indices.value >= length)).any() else super().folded()

    def infer_shape(self) -> Shape:
        return self._with_axis(*self.inputs[1].shape)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].take(args[1], self.axis, mode="clip")

    @property
    def moved(self) -> Sequence[Node]:
        return self.inputs[:1]


class Concatenate(AlongAxis, op="concatenate"):
    def infer_shape(self) -> Shape:
        for x, axis in itertools.product(self.inputs[1:], {*range(self.inputs[0].rank)} - {self.axis}):
            require_equal(self.inputs[0].shape[axis], x.shape[axis], "the other dimensions of a concatenation")
        return self._with_axis(sum(x.shape[self.axis] for x in self.inputs))

    def reference(self, args: Sequence[Array]) -> Array:
        return np.concatenate(args, self.axis)

    def folded(self) -> Node:
        filled = [x for x in self.inputs if not x.is_empty]
        return concatenate(filled, self.axis) if 0 < len(filled) < len(self.inputs) else super().folded()

    def infer_quantization(self, shape: Shape) -> QuantType | None:
        types = [
            x for x in (y.quantization for y in self.inputs) if x and x.is_static and isinstance(x.zero_point, int)
        ]
        if len(types) < len(self.inputs) or len({(x.storage, x.zero_point) for x in types}) > 1:
            return None
        scales = [x.static_scale for x in types]
        if all(np.array_equal(scale, scales[0]) for scale in scales) and (same := super().infer_quantization(shape)):
            return same
        vary_along_axis = all(not x.block_shape or x.varies_only_along(self.axis, len(shape)) for x in types)
        if not (vary_along_axis and isinstance(shape[self.axis], int)):
            return None
        runs = [np.broadcast_to(scale.ravel(), x.dims[self.axis]) for scale, x in zip(scales, self.inputs, strict=True)]
        return types[0].with_scale(np.concatenate(runs).reshape(-1, *[1] * (len(shape) - 1 - self.axis)))

    def scales_before(self, scale: Array) -> list[Array] | None:
        if scale.size > 1 and ((1,) * (self.rank - scale.ndim) + scale.shape)[self.axis] == scale.size:
            return np.split(scale, np.cumsum([x.dims[self.axis] for x in self.inputs[:-1]]), self.axis - self.rank)
        return super().scales_before(scale)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    """Reshape `x` to `shape`, which may hold one -1."""
    node = Reshape(x.inputs if isinstance(x, Reshape) else (x,), newshape=tuple(shape))
    if not node.is_static and node.newshape == node.inputs[0].shape:
        return node.inputs[0]
    if not node.is_static or node.is_empty or node.inputs[0].is_const:
        return node.folded()
    return node.inputs[0] if node.inputs[0].shape == node.shape else replace(node, newshape=node.dims)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    axes = [axis % x.rank for axis in axes]
    if isinstance(x, Transpose):
        axes, x = [x.axes[axis] for axis in axes], x.inputs[0]
    return x if axes == sorted(axes) else Transpose((x,), axes=tuple(axes)).folded()


def swap_last_axes(x: Node) -> Node:
    return transpose(x, [*range(x.rank - 2), -1, -2])


def slice_axis(x: Node, axis: int, part: range | Span) -> Node:
    return strided_slice(x, [part if index == axis % x.rank else None for index in range(x.rank)])


def strided_slice(x: Node, ranges: Sequence[range | Span | None]) -> Node:
    pairs = zip(ranges, x.shape, strict=True)
    parts = tuple(None if isinstance(dim, int) and part == range(dim) else part for part, dim in pairs)
    return x if all(part is None for part in parts) else StridedSlice((x,), ranges=parts).folded()


def pad(x: Node, widths: Sequence[Sequence[int]], value: float = 0) -> Node:
    pairs = tuple((before, after) for before, after in widths)
    return Pad((x,), pad_width=pairs, pad_value=value).folded() if any(map(any, pairs)) else x


def pad_spatial(x: Node, padding: Sequence[int], value: float = 0) -> Node:
    """Apply a convolution's or pool's `padding` to channels-first data."""
    rank = x.rank - 2
    return pad(x, [(0, 0), (0, 0), *zip(padding[:rank], padding[rank:], strict=True)], value)


def concatenate(fields: Sequence[Node], axis: int) -> Node:
    return fields[0] if len(fields) == 1 else Concatenate(tuple(fields), axis=axis % fields[0].rank).folded()


def wrapped(indices: Node, length: Node) -> Node:
    """Return `where(indices < 0, indices + length, indices)`, which is how importers count from the end.

    No dialect has a take that refuses a bad index, so this pattern stands for one. A `length` of 0 allows no negative.
    """
    return Where.of(binary(Less, indices, 0), Add.of(indices, cast(length, indices.dtype)), indices)


def given_indices(indices: Node, length: Dim) -> tuple[Node, bool] | None:
    """Undo `wrapped` for an axis of `length`: return the indices, and whether they may be negative."""
    if not (isinstance(indices, Where) and isinstance(shifted := indices.inputs[1], Add)):
        return None
    (test, _, given), (same, shift) = indices.inputs, shifted.inputs
    is_sign = isinstance(test, Less) and test.inputs[0] is given and _is_always(test.inputs[1], 0)
    is_same = same is given or (same.is_const and given.is_const and np.array_equal(same.value, given.value))
    if not (is_same and (is_sign or test.is_const)):
        return None
    if _is_always(shift, length) if isinstance(length, int) else not shift.is_const:
        return given, True
    return (given, False) if _is_always(shift, 0) else None


def _is_always(x: Node, value: int) -> bool:
    return x.is_const and bool((x.value == value).all())


def take(x: Node, indices: Node | Array, axis: int, is_checked: bool = False) -> Node:
    indices = indices if isinstance(indices, Node) else const(indices, "int32")
    is_checked = is_checked or given_indices(indices, x.shape[axis]) is not None
    return Take((x, indices), axis=axis % x.rank, is_checked=is_checked).folded()


def broadcast_to(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else BroadcastTo((x,), out_shape=tuple(shape)).folded()


def along(vector: Node, axis: int, rank: int) -> Node:
    """Reshape a vector so that it broadcasts along `axis` of a tensor of `rank`."""
    return reshape(vector, (-1, *[1] * (rank - 1 - axis % rank)))
