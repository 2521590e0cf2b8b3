"""Wraps nodes in NumPy's operators and methods, which work alike on static and on dynamic dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ..compat import HAS_RELAY
from ..ir import Array, Dim, Node, Shape, dims, ops
from ..ir.shapes import sizes


class NotFixed(ValueError):
    """Says that the value of `node` is needed now, and is known only at run time."""

    def __init__(self, message: str, node: Node) -> None:
        super().__init__(message)
        self.node = node


def _operator(op: type[ops.Op], is_flipped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(x: Tensor, other: Operand) -> Tensor:
        is_neutral = isinstance(other, int | float) and other == _NEUTRAL.get(op) and not is_flipped
        operands = [x.node, tensor(other, x.dtype).node]
        return x if is_neutral else of(op.of(*operands[:: -1 if is_flipped else 1]))

    return apply


_NEUTRAL: dict[type[ops.Op], int] = {ops.Add: 0, ops.Subtract: 0, ops.Multiply: 1, ops.Divide: 1}


@dataclass(frozen=True, eq=False)
class Tensor:
    node: Node
    packed_type: str = ""  # ONNX's name for it, if its integers have fewer bits than its dtype
    rounding: tuple[Tensor, float, int] | None = None  # of integers: the floats, scale and zero point that they round

    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to this class
    __add__ = __radd__ = _operator(ops.Add)
    __mul__ = __rmul__ = _operator(ops.Multiply)
    __sub__, __rsub__ = _operator(ops.Subtract), _operator(ops.Subtract, True)
    # Of integers, it truncates.
    __truediv__, __rtruediv__ = _operator(ops.Divide), _operator(ops.Divide, True)
    __lt__, __le__ = _operator(ops.Less), _operator(ops.LessEqual)
    __gt__, __ge__ = _operator(ops.Greater), _operator(ops.GreaterEqual)
    __and__, __or__ = _operator(ops.LogicalAnd), _operator(ops.LogicalOr)
    __pow__ = _operator(ops.Power)
    equals, differs = _operator(ops.Equal), _operator(ops.NotEqual)
    at_least, at_most = _operator(ops.Maximum), _operator(ops.Minimum)

    def __neg__(self) -> Tensor:
        return self.apply(ops.Negative)

    def __abs__(self) -> Tensor:
        return self.apply(ops.Abs)

    def __invert__(self) -> Tensor:
        return self.apply(ops.LogicalNot)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value")

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def is_float(self) -> bool:
        return self.node.is_float

    @property
    def is_const(self) -> bool:
        return self.node.is_const

    @property
    def value(self) -> Array:
        if not self.is_const:
            raise NotFixed("an operand that must be a constant is computed at run time", self.node)
        return self.node.value

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"a tensor of rank {self.rank} has no axis {axis}")
        return axis % self.rank

    def fixed(self, axis: int) -> int:
        if not isinstance(dim := self.shape[axis], int):
            raise NotFixed(
                f"axis {axis} of an operand is dynamic, and must have a fixed size", ops.ShapeOf((self.node,))
            )
        return dim

    def items(self) -> list[Tensor]:
        """Return the elements, as scalars."""
        flat = self.reshape(self.size)
        return [flat.index(0, position) for position in range(flat.fixed(0))]

    def length(self) -> Dim:
        """Return the one element, which must not be negative, as a dimension."""
        return sizes.as_length(self.reshape().node)

    def apply(self, op: type[ops.Op]) -> Tensor:
        return of(op.of(self.node))

    def astype(self, dtype: str) -> Tensor:
        return of(ops.cast(self.node, dtype))

    def clip(self, low: Operand, high: Operand) -> Tensor:
        if self.is_float and isinstance(low, int | float) and isinstance(high, int | float):
            return of(ops.clip(self.node, min(low, high), high))
        return self.at_least(low).at_most(high)

    def reshape(self, *shape: Dim) -> Tensor:
        if shape == self.shape:
            return self
        if all(isinstance(dim, int) for dim in shape):
            return of(ops.reshape(self.node, ops.var("", shape).dims))
        return of(ops.DynamicReshape((self.node, sizes.vector(shape)), out_shape=shape))

    def unsqueeze(self, *axes: int) -> Tensor:
        rank, old = self.rank + len(axes), iter(self.shape)
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(f"a tensor of rank {rank} has no axes {axes}")
        return self.reshape(*(1 if axis in axes or axis - rank in axes else next(old) for axis in range(rank)))

    def along(self, axis: int, rank: int) -> Tensor:
        """Reshape a vector or a scalar to broadcast along `axis` of a tensor of `rank`."""
        return self.reshape() if self.size == 1 else self.reshape(self.size, *[1] * (rank - 1 - axis % rank))

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        if (shape := tuple(shape)) == self.shape:
            return self
        dims.broadcast(self.shape, shape)
        if all(isinstance(dim, int) for dim in shape):
            return of(ops.broadcast_to(self.node, ops.var("", shape).dims))
        return of(ops.DynamicBroadcast((self.node, sizes.vector(shape)), out_shape=shape))

    def transpose(self, *axes: int) -> Tensor:
        if sorted(map(self.axis, axes)) != list(range(self.rank)):
            raise ValueError(f"{axes} is no order of {self.rank} axes")
        if (key := (self.node, axes)) not in sizes.known().transposed:
            sizes.known().transposed[key] = ops.transpose(self.node, axes)
        return of(sizes.known().transposed[key])

    def move_axis(self, source: int, target: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(target), self.axis(source))
        return self.transpose(*order)

    def swapped(self) -> Tensor:
        """Swap the last two axes."""
        return self.move_axis(-1, -2)

    def take(self, indices: Tensor, axis: int) -> Tensor:
        """Indices out of range are clipped."""
        return of(ops.take(self.node, indices.node, self.axis(axis)))

    def look_up(self, indices: Tensor, axis: int, name: str = "", may_be_negative: bool = True) -> Tensor:
        """Gather with indices that are checked at run time. `name` appears in the error for one out of range."""
        length = self.shape[self.axis(axis)]
        indices = indices if indices.dtype == "int32" and isinstance(length, int) else indices.astype("int64")
        if indices.is_const and isinstance(length, int) and indices.size != 0:
            for index in (indices.value.min(), indices.value.max()):
                if not -length * may_be_negative <= index < length:
                    raise ValueError(f"the index {index} is outside an axis of {length}")
        # With a shift of 0, constants would fold, and leave no sign of the check.
        shift = tensor(length if may_be_negative or indices.is_const else 0)
        return self.take(Tensor(ops.wrapped(indices.node, shift.node)), axis).named(name)

    def slice(self, axis: int, start: Dim | Tensor, length: Dim, step: int = 1) -> Tensor:
        """Take `length` elements, all of which must exist."""
        if isinstance(start, Tensor) and start.is_const:
            start = int(start.value.item())
        if isinstance(start, int) and isinstance(length, int) and isinstance(self.shape[axis], int):
            return of(ops.slice_axis(self.node, self.axis(axis), range(start, start + length * step, step)))
        if isinstance(start, int) and (start, length, step) == (0, self.shape[axis], 1):
            return self
        return self.take(arange(length) * step + start, axis)

    def index(self, axis: int, position: Dim | Tensor) -> Tensor:
        axis = self.axis(axis)
        if isinstance(position, Tensor) and not position.is_const:
            return self.take(position, axis)
        return self.slice(axis, position, 1).reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def split(self, axis: int, count: int) -> list[Tensor]:
        """Split into `count` equal parts."""
        length = self.shape[axis] // count
        return [self.slice(axis, part * length, length) for part in range(count)]

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def pad(self, widths: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Tensor:
        """Pad with `fill`. No width may be negative."""
        fill, x = tensor(fill, self.dtype).reshape(), self
        numbers = [(a, b) for a, b in widths if isinstance(a, int) and isinstance(b, int)]
        if fill.is_const and len(numbers) == len(widths) and self.dtype != "bool":
            return of(ops.pad(self.node, numbers, fill.value.item()))
        for axis, pair in enumerate(widths):
            before, after = ([fill.broadcast_to(x.with_length(axis, width))] * (width != 0) for width in pair)
            x = concatenate([*before, x, *after], axis)
        return x

    def pad_axis(self, axis: int, before: Dim, after: Dim, fill: Operand = 0) -> Tensor:
        return self.pad([(before, after) if other == self.axis(axis) else (0, 0) for other in range(self.rank)], fill)

    def with_length(self, axis: int, *lengths: Dim) -> Shape:
        """Return the shape, with `lengths` in the place of one axis."""
        axis = self.axis(axis)
        return (*self.shape[:axis], *lengths, *self.shape[axis + 1 :])

    def reduce(self, op: type[ops.Reduction], axes: Iterable[int], keepdims: bool = True) -> Tensor:
        axes = sorted(set(map(self.axis, axes)))
        if self.dtype == "bool":
            return self.astype("uint8").reduce(op, axes, keepdims).differs(0)
        if op is ops.Mean and not self.is_float:
            return self.reduce(ops.Sum, axes, keepdims) / dims.product(self.shape[axis] for axis in axes)
        return of(ops.reduce(op, self.node, axes, keepdims))

    def matmul(self, other: Tensor, name: str) -> Tensor:
        """Multiply as NumPy's `matmul` does, in a layer called `name`."""
        if self.rank == 1 or other.rank == 1:
            left, right = (
                self.unsqueeze(0) if self.rank == 1 else self,
                other.unsqueeze(1) if other.rank == 1 else other,
            )
            matrix = left.matmul(right, name)
            rows, columns = self.shape[-2:-1], other.shape[-1:] * (other.rank > 1)
            return matrix.reshape(*matrix.shape[:-2], *rows, *columns)
        if self.dtype != other.dtype:
            raise TypeError(f"a product mixes {self.dtype} and {other.dtype}")
        if other.is_const and other.rank == 2:
            return of(with_layer_name(ops.dense(self.node, other.swapped().node), name))
        product = ops.matmul(self.node, other.node)
        layer = product.inputs[0] if isinstance(product, ops.Transpose) else product
        is_dynamic = isinstance(layer, ops.BatchMatmul) and not all(x.is_static for x in layer.inputs)
        if is_dynamic and layer.rank > 3 and HAS_RELAY:
            # Relay's product has one batch axis, and its writer can't flatten dynamic ones.
            batch = common_shape(self.shape[:-2], other.shape[:-2])
            a, b = (
                x.broadcast_to(batch + x.shape[-2:]).reshape(dims.product(batch), *x.shape[-2:]) for x in (self, other)
            )
            return a.matmul(b, name).reshape(*batch, *product.shape[-2:])
        return of(with_layer_name(product, name))

    def named(self, name: str) -> Tensor:
        """Name the node, unless it has a name or is shape arithmetic."""
        if not name or self.node.name or self.node.is_leaf or self.node in sizes.known().entries:
            return self
        return replace(self, node=self.node.named(name))


Operand: TypeAlias = Tensor | Dim | float | Array


def with_layer_name(result: Node, name: str) -> Node:
    if isinstance(result, ops.Transpose):
        return replace(result, inputs=(result.inputs[0].named(name),))
    return result.named(name)


def of(node: Node) -> Tensor:
    x = Tensor(sizes.tracked(node))
    # TVM's ops take a size of 0 for "keep" in a reshape, and for "all" in a top-k.
    is_dynamic_and_empty = node.is_tensor and 0 in node.shape and not node.is_static
    is_computed = not (node.is_leaf or (isinstance(node, ops.DynamicBroadcast) and node.inputs[0].is_const))
    return full(x.shape, 0, x.dtype) if is_dynamic_and_empty and is_computed else x


def tensor(value: Operand | Sequence[float], dtype: str = "int64") -> Tensor:
    """A tensor stays as it is. Anything else becomes one of `dtype`."""
    if isinstance(value, Tensor):
        return value
    return (
        Tensor(sizes.scalar(value)).astype(dtype)
        if isinstance(value, dims.Expression)
        else Tensor(ops.const(value, dtype))
    )


def full(shape: Sequence[Dim], value: Operand, dtype: str) -> Tensor:
    return tensor(value, dtype).broadcast_to(shape)


def arange(length: Dim) -> Tensor:
    if isinstance(length, int):
        return tensor(np.arange(length))
    return of(ops.Arange((sizes.vector((length,)),), out_shape=(length,)))


def positions(x: Tensor, axis: int) -> Tensor:
    """Return the index along `axis`, to broadcast against `x`."""
    return arange(x.shape[axis]).along(axis, x.rank)


def where(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    dtype = next((x.dtype for x in (then, otherwise) if isinstance(x, Tensor)), "int64")
    then, otherwise = tensor(then, dtype), tensor(otherwise, dtype)
    if dtype == "bool":
        return (condition & then) | (~condition & otherwise)
    if condition.is_const and not condition.rank and then.shape == otherwise.shape:
        return then if condition.value else otherwise
    return of(ops.Where.of(condition.node, then.node, otherwise.node))


def place_of(extreme: type[ops.Reduction], x: Tensor, axis: int, keepdims: bool = True, last: bool = False) -> Tensor:
    """Return the index of the maximum or minimum. NaN counts as the extreme, as in NumPy."""
    is_best = x.equals(x.reduce(extreme, [axis]))
    is_best = is_best | x.differs(x) if x.is_float else is_best
    places = where(is_best, positions(x, axis).astype("int32"), 0 if last else 2**31 - 1)
    return places.reduce(ops.Max if last else ops.Min, [axis], keepdims).astype("int64")


def round_to_even(x: Tensor) -> Tensor:
    below = x.apply(ops.Floor)
    rest, is_odd = x - below, (below * 0.5).apply(ops.Floor).differs(below * 0.5)
    return where((rest > 0.5) | (rest.equals(0.5) & is_odd), below + 1, below)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({x.rank for x in parts}) > 1:
        raise ValueError(f"tensors of shapes {[x.shape for x in parts]} can't be joined")
    return of(ops.concatenate([x.node for x in parts], parts[0].axis(axis)))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([x.unsqueeze(axis) for x in parts], axis)


def total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__add__, parts)


def common_shape(*shapes: Shape) -> Shape:
    """Broadcast shapes. Of two dynamic dimensions that may differ, one must be 1, so the result is the larger."""

    def common(position: int, guess: Dim) -> Dim:
        given = [shape[position] for shape in shapes if len(shape) >= -position and shape[position] != 1]
        return guess if guess in given or not given else functools.reduce(functools.partial(dims.combine, "max"), given)

    result = dims.broadcast(*shapes)
    return tuple(map(common, range(-len(result), 0), result))
