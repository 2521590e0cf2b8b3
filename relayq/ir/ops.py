"""Constructors for canonical nodes. They infer types, fold constants and drop steps that do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from .core import Array, Node, Shape, TensorType
from .infer import infer_type
from .reference import evaluate_node

Operand: TypeAlias = Node | Array | float


def var(name: str, shape: Shape, dtype: str = "float32") -> Node:
    return Node("var", (), {}, TensorType(tuple(shape), dtype), name)


def const(value: Any, dtype: str | None = None, name: str = "") -> Node:
    array = np.asarray(value, dtype)
    return Node("const", (), {"value": array}, TensorType(array.shape, str(array.dtype)), name)


def make(op: str, *inputs: Node, name: str = "", **attrs: Any) -> Node:
    node = Node(op, inputs, attrs, infer_type(op, inputs, attrs), name)
    if all(source.is_const for source in inputs):
        # The name of a weight outlives its reshapes, because it may be all that names its layer.
        return const(evaluate_node(node, [source.value for source in inputs]), name=inputs[0].name)
    return node


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """`node` on other inputs. An opaque node keeps its shape, and follows a change of its first input's dtype."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node
    if node.op == "tuple_getitem" and inputs[0].op == "tuple":
        return inputs[0].inputs[node.attrs["index"]]
    if node.op in ("prim_func", "tuple"):
        return replace(node, inputs=tuple(inputs))
    if node.op != "opaque":
        return make(node.op, *inputs, name=node.name, **node.attrs)
    follows = node.is_tensor and node.inputs[0].is_tensor and node.dtype == node.inputs[0].dtype
    return replace(node, inputs=tuple(inputs), type=TensorType(node.shape, inputs[0].dtype) if follows else node.type)


def binary(op: str, a: Operand, b: Operand) -> Node:
    """An elementwise op, where a number or an array takes the dtype of the node beside it."""
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Node))
    return make(op, *(x if isinstance(x, Node) else const(x, dtype) for x in (a, b)))


def _is_all(x: Operand, value: float, beside: Node) -> bool:
    """Whether `x` is `value` throughout, and would not grow `beside` by broadcasting."""
    if isinstance(x, Node) or not np.all(np.asarray(x) == value) or np.ndim(x) > beside.rank:
        return False
    return all(size in (1, dim) for size, dim in zip(np.shape(x)[::-1], beside.shape[::-1], strict=False))


def add(a: Node, b: Operand) -> Node:
    return a if _is_all(b, 0, a) else binary("add", a, b)


def subtract(a: Node, b: Operand) -> Node:
    return a if _is_all(b, 0, a) else binary("subtract", a, b)


def multiply(a: Node, b: Operand) -> Node:
    return a if _is_all(b, 1, a) else binary("multiply", a, b)


def divide(a: Operand, b: Operand) -> Node:
    return binary("divide", a, b)


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else make("cast", x, dtype=dtype)


def clip(x: Node, low: float, high: float) -> Node:
    return make("clip", x, a_min=float(low), a_max=float(high))


def reduce(op: str, x: Node, axes: Sequence[int], keepdims: bool = True) -> Node:
    return make(op, x, axis=tuple(sorted(axis % x.rank for axis in axes)), keepdims=keepdims) if axes else x


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """`shape` may hold one -1."""
    node = make("reshape", x.inputs[0] if x.op == "reshape" else x, newshape=tuple(shape))
    if node.is_const or not node.is_static:
        return node
    return node.inputs[0] if node.inputs[0].shape == node.shape else replace(node, attrs={"newshape": node.shape})


def transpose(x: Node, axes: Sequence[int]) -> Node:
    axes = [axis % x.rank for axis in axes]
    if x.op == "transpose":
        x, axes = x.inputs[0], [x.attrs["axes"][axis] for axis in axes]
    return x if axes == sorted(axes) else make("transpose", x, axes=tuple(axes))


def swap_last_axes(x: Node) -> Node:
    return transpose(x, [*range(x.rank - 2), -1, -2])


def slice_axis(x: Node, axis: int, part: range) -> Node:
    return strided_slice(x, [part if index == axis % x.rank else None for index in range(x.rank)])


def strided_slice(x: Node, ranges: Sequence[range | None]) -> Node:
    """Keep the indices in each axis's range, or the whole axis for None."""
    pairs = zip(ranges, x.shape, strict=True)
    parts = tuple(None if isinstance(dim, int) and part == range(dim) else part for part, dim in pairs)
    return x if all(part is None for part in parts) else make("strided_slice", x, ranges=parts)


def pad(x: Node, widths: Sequence[Sequence[int]], value: float = 0) -> Node:
    pairs = tuple((before, after) for before, after in widths)
    return make("nn.pad", x, pad_width=pairs, pad_value=value) if any(map(any, pairs)) else x


def pad_spatial(x: Node, padding: Sequence[int], value: float = 0) -> Node:
    """Apply a convolution's or pool's `padding` to channels-first data."""
    rank = x.rank - 2
    return pad(x, [(0, 0), (0, 0), *zip(padding[:rank], padding[rank:], strict=True)], value)


def concatenate(fields: Sequence[Node], axis: int) -> Node:
    return fields[0] if len(fields) == 1 else make("concatenate", *fields, axis=axis % fields[0].rank)


def take(x: Node, indices: Node | Array, axis: int) -> Node:
    """Indices out of range are clipped."""
    return make("take", x, indices if isinstance(indices, Node) else const(indices, "int32"), axis=axis % x.rank)


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else make("broadcast_to", x, shape=tuple(shape))


def along(vector: Node, axis: int, rank: int) -> Node:
    """Reshape a vector so that it broadcasts along `axis` of a tensor of `rank`."""
    return reshape(vector, (-1, *[1] * (rank - 1 - axis % rank)))


def conv(
    x: Node,
    weight: Node,
    strides: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    groups: int = 1,
    dtype: str | None = None,
) -> Node:
    """Channels-first data, and weights (out, in, *taps). `padding` has every start, then every end."""
    rank = x.rank - 2
    window = window_attrs(rank, strides, padding, dilation)
    return make(f"nn.conv{rank}d", x, weight, name="", groups=groups, dtype=dtype or x.dtype, **window)


def window_attrs(
    rank: int, strides: Sequence[int] | None, padding: Sequence[int] | None, dilation: Sequence[int] | None
) -> dict[str, tuple[int, ...]]:
    """Expand the short forms: nothing, one number for every axis, or one padding for both ends."""

    def expand(values: Sequence[int] | None, default: int, count: int) -> tuple[int, ...]:
        given = tuple(values or (default,))
        return given * (count // len(given))

    return {
        "strides": expand(strides, 1, rank),
        "padding": expand(padding, 0, 2 * rank),
        "dilation": expand(dilation, 1, rank),
    }


def dense(x: Node, weight: Node, dtype: str | None = None) -> Node:
    """`x @ weight.T`, for `x` of any rank."""
    return make("nn.dense", x, weight, dtype=dtype or x.dtype)


def matmul(a: Node, b: Node, dtype: str | None = None) -> Node:
    """NumPy's matmul for ranks of 2 or more. A product with a constant matrix becomes a dense layer."""
    for x, weight, flipped in ((a, b, False), (b, a, True)):
        if weight.is_const and weight.rank <= x.rank and all(dim == 1 for dim in weight.shape[:-2]):
            matrix = reshape(weight, weight.dims[-2:])
            if flipped:
                return swap_last_axes(dense(swap_last_axes(x), matrix, dtype))
            return dense(x, swap_last_axes(matrix), dtype)
    if a.is_const:
        return swap_last_axes(matmul(swap_last_axes(b), swap_last_axes(a), dtype))
    return make("nn.batch_matmul", a, b, dtype=dtype or a.dtype)
