"""Follows the arithmetic that exporters do on shapes, so that its results are expressions of the dynamic dimensions."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from .. import dims, ops
from ..dims import Dim, Symbol
from ..node import Node
from ..types import Array

MAX_ENTRIES = 64
# An element of a small tensor. None is one that isn't known before run time.
Entry: TypeAlias = Dim | float | None


@dataclass
class Known:
    """Holds what is known about the values of one model's nodes."""

    entries: dict[Node, Array] = field(default_factory=dict)  # of the nodes that are partly known
    measured: dict[Symbol, tuple[Node, int]] = field(default_factory=dict)  # the first axis of each length
    scalars: dict[Dim, Node] = field(default_factory=dict)
    transposed: dict[tuple[Node, tuple[int, ...]], Node] = field(default_factory=dict)  # so that weights stay shared


_known: contextvars.ContextVar[Known] = contextvars.ContextVar("known")
known = _known.get


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    token = _known.set(Known())
    try:
        yield
    finally:
        _known.reset(token)


def _is_natural(dim: Dim) -> bool:
    return dims.is_less(dim, 0) is False


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if dims.are_equal(a, b) else False if dims.is_less(a, b) or dims.is_less(b, a) else None


def _negated(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict


ARITHMETIC: dict[type[Node], Callable[..., Dim]] = {
    ops.Add: functools.partial(dims.combine, "+"),
    ops.Subtract: functools.partial(dims.combine, "-"),
    ops.Multiply: functools.partial(dims.combine, "*"),
    ops.Maximum: functools.partial(dims.combine, "max"),
    ops.Minimum: functools.partial(dims.combine, "min"),
    ops.Negative: lambda a: 0 - a,
    ops.Abs: lambda a: dims.combine("max", a, 0 - a),
}
_ON_INTEGERS: dict[type[Node], Callable[..., Entry]] = {
    **ARITHMETIC,
    ops.Divide: lambda a, b: a // b if b != 0 and _is_natural(a) and _is_natural(b) else None,
    ops.Equal: _equal,
    ops.NotEqual: lambda a, b: _negated(_equal(a, b)),
    ops.Less: dims.is_less,
    ops.Greater: lambda a, b: dims.is_less(b, a),
    ops.LessEqual: lambda a, b: _negated(dims.is_less(b, a)),
    ops.GreaterEqual: lambda a, b: _negated(dims.is_less(a, b)),
    ops.LogicalAnd: lambda a, b: a and b,
    ops.LogicalOr: lambda a, b: a or b,
    ops.LogicalNot: lambda a: not a,
}


def entries(node: Node) -> Array:
    """Return the entries of a tensor with a static shape, with None for each that is unknown."""
    if node.is_const:
        return node.value.astype(object)
    return known().entries.get(node, np.full(node.dims, None))


def is_small(node: Node) -> bool:
    return node.is_tensor and node.is_static and node.size <= MAX_ENTRIES


def _each(function: Callable[..., Entry], *args: Array) -> Array:
    return np.asarray(np.frompyfunc(lambda *xs: None if None in xs else function(*xs), len(args), 1)(*args), object)


def moved(node: Node, args: list[Array]) -> Array | None:
    """Return the entries of a shape op's result, given its operands'."""
    if isinstance(node, ops.View | ops.Concatenate):
        return np.asarray(node.reference(args), object)
    if isinstance(node, ops.Take) and node.inputs[1].is_const:
        return np.asarray(node.reference([args[0], node.inputs[1].value]), object)
    return None


def _computed(node: Node) -> Array | None:
    if isinstance(node, ops.ShapeOf):
        return np.array(node.inputs[0].shape, object)
    is_partly_known = any(x.is_const or x in known().entries for x in node.inputs)
    if not (isinstance(node, ops.Op) and is_partly_known and all(map(is_small, (node, *node.inputs)))):
        return None
    args = list(map(entries, node.inputs))
    if isinstance(node, ops.Movement):
        return moved(node, args)
    if isinstance(node, ops.Where):
        return np.asarray(np.frompyfunc(lambda c, a, b: None if c is None else a if c else b, 3, 1)(*args), object)
    if node.inputs[0].dtype not in ("int32", "int64", "bool"):
        return None
    if isinstance(node, ops.Cast) and node.dtype in ("int32", "int64"):
        return _each(lambda x: x + 0, *args)
    return _each(_ON_INTEGERS[type(node)], *args) if type(node) in _ON_INTEGERS else None


def tracked(node: Node) -> Node:
    """Return `node`, or a constant if the dynamic dimensions cancel out of it."""
    if node.is_const or not node.is_tensor:
        return node
    for axis, dim in enumerate(node.shape):
        if isinstance(dim, Symbol):
            known().measured.setdefault(dim, (node, axis))
    if (values := _computed(node)) is None or all(x is None for x in values.flat):
        return node
    if all(isinstance(x, int | float) for x in values.flat):
        return ops.const(values, node.dtype)
    known().entries[node] = values
    return node


_OPS_BY_SIGN = {"+": ops.Add, "-": ops.Subtract, "*": ops.Multiply, "max": ops.Maximum, "min": ops.Minimum}


def _as_node(dim: Dim) -> Node:
    if isinstance(dim, Symbol):
        node, axis = known().measured[dim]
        return ops.take(ops.ShapeOf((node,)), np.array(axis), 0)
    assert isinstance(dim, dims.Binary)
    if dim.op == "//" and isinstance(dim.right, int) and (debt := dims.upper_bound(0 - dim.left) or 0) > 0:
        # The graph's division truncates, which is the same once the dividend can't be negative.
        return ops.subtract(ops.divide(ops.add(scalar(dim.left), debt * dim.right), dim.right), debt)
    left, right = scalar(dim.left), scalar(dim.right)
    if dim.op in _OPS_BY_SIGN:
        return _OPS_BY_SIGN[dim.op].of(left, right)
    # The graph's division truncates, and a dimension's rounds down.
    quotient = ops.divide(left, right)
    if not _is_natural(dim.left):
        quotient = ops.subtract(quotient, ops.cast(ops.Greater.of(ops.multiply(quotient, right), left), "int64"))
    return quotient if dim.op == "//" else ops.subtract(left, ops.multiply(quotient, right))


def scalar(dim: Dim) -> Node:
    """Return a node that computes `dim`."""
    if isinstance(dim, int):
        return ops.const(dim, "int64")
    if dim not in known().scalars:
        known().scalars[dim] = node = _as_node(dim)
        known().entries[node] = np.array(dim, object)
    return known().scalars[dim]


def vector(shape: dims.Shape) -> Node:
    parts = [tracked(ops.reshape(scalar(dim), (1,))) for dim in shape]
    return tracked(ops.concatenate(parts, 0)) if parts else ops.const([], "int64")


def as_length(size: Node) -> Dim:
    """Return the value of a scalar that is not negative. One that depends on data gets a new symbol."""
    if (entry := entries(size).item()) is None:
        count = ops.reshape(ops.binary(ops.Maximum, ops.cast(size, "int64"), 0), (1,))
        [entry] = tracked(ops.Arange((count,), out_shape=(Symbol(),), defines_its_length=True)).shape
        known().entries[size] = np.array(entry, object)
    if isinstance(entry, int) and entry < 0:
        raise ValueError(f"a size of {entry} is negative")
    return entry
