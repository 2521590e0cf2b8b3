"""Defines shapes as values, and ops whose result has a shape that is known only at run time.

An importer writes these to a dialect. They are read back as opaque nodes, which `dialects.dynamic_ops` converts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..dims import Dim, Shape
from ..node import Interval, Node, Op, const
from ..types import Array, TensorType, Type
from .elementwise import Cast, cast
from .movement import Reshape, broadcast_to, reshape, take, wrapped

_LONGEST_AXIS = 2**40
# A module holds `RunNumber` as the minimum of this, which for TVM alone is always 0.
RUN_NUMBER_MARK = np.array([0, int.from_bytes(b"relayq#n", "big")])


class ShapeOf(Op, op="relayq.shape_of"):
    def infer_type(self) -> Type:
        return TensorType((self.inputs[0].rank,), "int64")

    def reference(self, args: Sequence[Array]) -> Array:
        return np.array(args[0].shape)

    def folded(self) -> Node:
        return const(self.inputs[0].dims, "int64") if self.inputs[0].is_static else self

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return 0, _LONGEST_AXIS


class Unflatten(Op, op="relayq.unflatten"):
    """Gives a matrix the leading axes of its second operand, which has as many rows."""

    def infer_type(self) -> Type:
        x, like = self.inputs
        return TensorType((*like.shape[:-1], x.shape[-1]), x.dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].reshape(*args[1].shape[:-1], args[0].shape[-1])

    def folded(self) -> Node:
        return reshape(self.inputs[0], self.shape) if self.is_static else self.inputs[0] if self.rank == 2 else self


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DynamicShapeOp(Op):
    """Takes its result's shape as a vector, its last operand. `out_shape` is what is known of that so far."""

    out_shape: Shape

    def infer_type(self) -> Type:
        return TensorType(self.out_shape, self.inputs[0].dtype)

    def with_shape(self, data: Node, shape: Shape) -> Node:
        """Return the plain op that gives `shape`. `data` stands for the first operand."""
        raise NotImplementedError

    def folded(self) -> Node:
        if not (shape := self.inputs[-1]).is_const:
            return self
        if (shape.value < 0).any():
            raise ValueError(f"the shape {tuple(shape.value.tolist())} has a negative size")
        return self.with_shape(self.inputs[0], tuple(shape.value.tolist()))


class DynamicReshape(DynamicShapeOp, op="relayq.reshape"):
    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].reshape(args[1])

    def with_shape(self, data: Node, shape: Shape) -> Node:
        return reshape(data, shape)


class DynamicBroadcast(DynamicShapeOp, op="relayq.broadcast_to"):
    def reference(self, args: Sequence[Array]) -> Array:
        return np.broadcast_to(args[0], args[1].tolist())

    def with_shape(self, data: Node, shape: Shape) -> Node:
        return broadcast_to(data, shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Arange(DynamicShapeOp, op="relayq.arange"):
    """Counts from 0."""

    defines_its_length: bool = False  # a new symbol, whose value only the operand knows

    def reference(self, args: Sequence[Array]) -> Array:
        return np.arange(args[0].item())

    def with_shape(self, data: Node, shape: Shape) -> Node:
        return count(0, *shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Count(Op, op="relayq.count"):
    """Gives the vector of `length` integers from `start`. It is how the compiler turns dimensions into values."""

    start: Dim
    length: Dim

    def infer_type(self) -> Type:
        return TensorType((self.length,), "int64")

    def reference(self, args: Sequence[Array]) -> Array:
        assert isinstance(self.start, int)
        return self.start + np.arange(self.dims[0])

    def folded(self) -> Node:
        return const(self.evaluate([])) if isinstance(self.start, int) and self.is_static else self


class RunNumber(Op, op="relayq.run_number"):
    """Gives the number of runs that the model has made so far, so that each draws other random numbers."""

    def infer_type(self) -> Type:
        return TensorType((), "int64")

    def reference(self, args: Sequence[Array]) -> Array:
        return np.array(0)

    def folded(self) -> Node:
        return self


def count(start: Dim, length: Dim) -> Node:
    return Count((), start=start, length=length).folded()


def value_of(dim: Dim) -> Node:
    """Return a dimension's value as a scalar, for the compiler."""
    return reshape(count(dim, 1), ())


def axis_length(x: Node, axis: int) -> Node:
    """Return an axis's length as a scalar that a dialect can express."""
    length = x.shape[axis]
    return const(length, "int64") if isinstance(length, int) else take(ShapeOf((x,)), np.array(axis % x.rank), 0)


def _is_embedding(table: Node, indices: Node, axis: int) -> bool:
    """Match an embedding as TVM's front ends write it: rows of a constant matrix, for ids cast to int32."""
    while isinstance(indices, Reshape):
        indices = indices.inputs[0]
    return table.is_const and (table.rank, axis) == (2, 0) and isinstance(indices, Cast) and indices.dtype == "int32"


def take_in_mode(x: Node, indices: Node, axis: int, mode: str) -> Node:
    """Convert a dialect's take. In "fast" mode a bad index has no result, and in "clip" the model asks for one.

    Relay's front ends leave that mode on an embedding only because it is the default.
    """
    if mode == "clip" or _is_embedding(x, indices, axis):
        return take(x, indices, axis, _is_embedding(x, indices, axis))
    return take(x, wrapped(cast(indices, "int64"), axis_length(x, axis)), axis, is_checked=True)
