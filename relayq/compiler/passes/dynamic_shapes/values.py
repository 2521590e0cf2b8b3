"""Tracks the values that a graph computes from shapes alone, as expressions of its dynamic dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ....ir import Array, Dim, Node, dims, ops
from ....ir.shapes import sizes

_INTEGERS = ("int32", "int64")
# With no more bits than this after the point, float32 holds a length exactly.
_FINEST = 64


@dataclass(frozen=True)
class _Ratio:
    """Represents a float as an exact fraction."""

    above: Dim
    below: int = 1


Entry: TypeAlias = Dim | float | _Ratio | None


def _differ(a: Dim, b: Dim) -> Dim:
    return 0 if dims.are_equal(a, b) else dims.one_if_less(a, b) + dims.one_if_less(b, a)


# A bool is 0 or 1.
_ON_INTEGERS: dict[type[Node], Callable[..., Entry]] = {
    **sizes.ARITHMETIC,
    ops.Equal: lambda a, b: 1 - _differ(a, b),
    ops.NotEqual: _differ,
    ops.Less: dims.one_if_less,
    ops.Greater: lambda a, b: dims.one_if_less(b, a),
    ops.LessEqual: lambda a, b: 1 - dims.one_if_less(b, a),
    ops.GreaterEqual: lambda a, b: 1 - dims.one_if_less(a, b),
    ops.LogicalAnd: functools.partial(dims.combine, "min"),
    ops.LogicalOr: functools.partial(dims.combine, "max"),
    ops.LogicalNot: lambda a: 1 - a,
    ops.Where: dims.choose,
}
_ON_INTEGERS_BY_TVM = {"floor_divide": "//", "floor_mod": "%", "mod": "%"}
_ON_RATIOS: dict[type[Node], Callable[..., Entry]] = {
    ops.Add: lambda a, b: _Ratio(a.above * b.below + b.above * a.below, a.below * b.below),
    ops.Subtract: lambda a, b: _Ratio(a.above * b.below - b.above * a.below, a.below * b.below),
    ops.Multiply: lambda a, b: _Ratio(a.above * b.above, a.below * b.below),
    ops.Divide: lambda a, b: _Ratio(a.above * b.below, a.below * b.above) if _is_positive(b.above) else None,
}


def _is_positive(dim: Dim) -> bool:
    return isinstance(dim, int) and dim > 0


def _exact(x: float | _Ratio) -> _Ratio | None:
    """Return `x` as a fraction, or None if float32 may have rounded it."""
    ratio = x if isinstance(x, _Ratio) else _Ratio(*x.as_integer_ratio()) if np.isfinite(x) else None
    return ratio if ratio and _FINEST % ratio.below == 0 else None


class Values:
    """Tracks the values of small tensors."""

    def __init__(self) -> None:
        self._lengths: set[Dim] = set()  # of the tensors so far
        self._entries: dict[Node, Array] = {}
        self.progressions: dict[Node, tuple[Dim, int]] = {}  # the start and step of evenly spaced vectors

    def __getitem__(self, node: Node) -> Array:
        """Return the node's entries, with None for each that depends on data."""
        if node.is_const and node.size <= sizes.MAX_ENTRIES:
            return (node.value.astype("int64") if node.dtype == "bool" else node.value).astype(object)
        return self._entries.get(node, np.array(None))

    def __setitem__(self, node: Node, entries: Array) -> None:
        self._entries[node] = entries

    def integers(self, node: Node) -> list[Dim] | None:
        entries = self[node].ravel().tolist()
        return None if None in entries or node.is_float else entries

    def _is_natural(self, dim: Dim) -> bool:
        if dim in self._lengths or dims.is_less(dim, 0) is False:
            return True
        is_monotone = isinstance(dim, dims.Binary) and dim.op in ("+", "*")
        return is_monotone and isinstance(dim, dims.Binary) and all(map(self._is_natural, (dim.left, dim.right)))

    def _truncated(self, a: Dim, b: Dim) -> Dim | None:
        if isinstance(a, int) and isinstance(b, int):
            return int(ops.quotient(np.array(a), np.array(b))) if b else 0
        if (exact := dims.exact_quotient(a, b)) is not None:
            return exact
        if not self._is_natural(b):
            return None
        if self._is_natural(a):
            return dims.quotient(a, b)
        return dims.combine("max", a, 0) // b - dims.combine("max", 0 - a, 0) // b

    def _element(self, node: Node, *args: Entry) -> Entry:
        if isinstance(node, ops.Where) and isinstance(args[0], int):
            return args[2 - args[0]]
        if None in args:
            return None
        if node.inputs[-1].dtype == "float32":
            return self._of_floats(node, *args)  # type: ignore[arg-type]
        if node.inputs[-1].dtype not in (*_INTEGERS, "bool"):
            return None
        return self._of_integers(node, *args)  # type: ignore[arg-type]

    def _of_integers(self, node: Node, *args: Dim) -> Entry:
        if isinstance(node, ops.Cast):
            casts: dict[str, Entry] = {"bool": _differ(args[0], 0), "float32": _Ratio(args[0])}
            return args[0] if node.dtype in _INTEGERS else casts.get(node.dtype)
        if isinstance(node, ops.Divide):
            return self._truncated(*args)
        if node.op_name == "mod" and not all(map(self._is_natural, args)):
            return None
        if node.op_name in _ON_INTEGERS_BY_TVM:
            return dims.combine(_ON_INTEGERS_BY_TVM[node.op_name], *args)
        return _ON_INTEGERS[type(node)](*args) if type(node) in _ON_INTEGERS else None

    def _of_floats(self, node: Node, *args: float | _Ratio) -> Entry:
        if isinstance(x := args[0], _Ratio) and isinstance(node, ops.Floor | ops.Ceil):
            return _Ratio((x.above + (x.below - 1) * isinstance(node, ops.Ceil)) // x.below)
        if isinstance(x, _Ratio) and isinstance(node, ops.Cast) and node.dtype in _INTEGERS:
            return self._truncated(x.above, x.below)
        if type(node) not in _ON_RATIOS or None in (ratios := list(map(_exact, args))):
            return None
        return _ON_RATIOS[type(node)](*ratios)

    def _progression(self, node: Node) -> tuple[Dim, int] | None:
        known = [self.progressions.get(x) or self._as_progression(x) for x in node.inputs]
        match node, known:
            case ops.Cast(out_dtype="int32" | "int64"), [same]:
                return same
            case ops.Add(), [(a, m), (b, n)]:
                return a + b, m + n
            case ops.Subtract(), [(a, m), (b, n)]:
                return a - b, m - n
            case ops.Multiply(), [(a, m), (int(b), 0)]:
                return a * b, m * b
        return None

    def _as_progression(self, node: Node) -> tuple[Dim, int] | None:
        entries = self.integers(node)
        return (entries[0], 0) if entries and len(entries) == 1 else None

    def follow(self, node: Node, new: Node, operands: Sequence[Node]) -> None:
        """Compute the entries of `node`. `new` and `operands` have the resolved shapes of it and its inputs."""
        self._lengths.update(new.shape)
        if any(x in self.progressions for x in node.inputs) and new.rank == 1 and (found := self._progression(node)):
            self.progressions[node] = found
        if not any(x in self._entries for x in node.inputs) or not all(map(sizes.is_small, (new, *operands))):
            return
        args = [np.broadcast_to(self[old], x.dims) for old, x in zip(node.inputs, operands, strict=True)]
        if isinstance(node, ops.Elementwise) or node.op_name in _ON_INTEGERS_BY_TVM:
            each = np.frompyfunc(functools.partial(self._element, node), len(args), 1)
            self._entries[node] = np.asarray(each(*args), object)
        elif node.op_name == "prod" and new.size == 1 and (factors := self.integers(node.inputs[0])):
            self._entries[node] = np.full(new.dims, dims.product(factors), object)
        elif isinstance(node, ops.DynamicReshape | ops.DynamicBroadcast):
            is_reshape = isinstance(node, ops.DynamicReshape)
            self._entries[node] = args[0].reshape(new.dims) if is_reshape else np.broadcast_to(args[0], new.dims)
        elif (moved := sizes.moved(node, args)) is not None:
            self._entries[node] = moved
