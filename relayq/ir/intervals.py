"""Bounds on the values of a graph's nodes, whatever its inputs are."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from . import Node, traits
from .core import topological

Interval = tuple[float, float]
_ANYTHING = (-math.inf, math.inf)
_known: weakref.WeakKeyDictionary[Node, Interval] = weakref.WeakKeyDictionary()


def limits(node: Node) -> Interval:
    """What the node's dtype holds."""
    if not node.is_tensor or node.is_float:
        return _ANYTHING
    return (0, 1) if node.dtype == "bool" else (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _summed_count(node: Node) -> float:
    data = node.inputs[0]
    if node.op in traits.AVG_POOLS:
        return math.prod(node.attrs["pool_size"])
    dims = [data.shape[axis] for axis in node.attrs["axis"]] if node.op == "sum" else [data.shape[-1]]
    return math.prod(dim if isinstance(dim, int) else math.inf for dim in dims)


def _layer(node: Node, data: Interval, weights: Interval) -> Interval:
    weight = node.inputs[1]
    if node.op == "nn.batch_matmul":
        return _product(_product(data, weights), (0, _summed_count(node)))
    if not weight.is_const or weight.is_float:
        return _product(_product(data, weights), (0, math.prod(weight.dims[1:])))
    rows = weight.value.reshape(weight.dims[0], -1)
    up, down = (extreme(rows, 0).sum(1, dtype="float64") for extreme in (np.maximum, np.minimum))
    low, high = min(data[0], 0), max(data[1], 0)
    return float((up * low + down * high).min()), float((up * high + down * low).max())


def unwrapped(node: Node) -> Interval:
    """The bounds of the exact result, which exceed `limits(node)` if the node may overflow."""
    if node.is_const:
        return (node.value.min().item(), node.value.max().item()) if node.size else (0, 0)
    args = [interval(source) for source in node.inputs]
    if node.op in traits.LAYERS:
        return _layer(node, *args)
    if node.op in traits.AVG_POOLS or node.op == "sum":
        return _product(args[0], (0, _summed_count(node)))
    if node.op in traits.MOVEMENT or node.op in ("where", "if", "max", "min", "mean"):
        moved = args[1:] if node.op in ("where", "if") else args[:1] if node.op == "take" else args
        moved += [(node.attrs["pad_value"],) * 2] if node.op == "nn.pad" else []
        return min(low for low, _ in moved), max(high for _, high in moved)
    case: tuple[Any, ...] = (node.op, *args)
    match case:
        case "cast", a:
            is_exact = node.is_float or not all(map(math.isfinite, a))
            return (0, 1) if node.dtype == "bool" else a if is_exact else (math.trunc(a[0]), math.trunc(a[1]))
        case "clip", a:
            low, high = node.attrs["a_min"], node.attrs["a_max"]
            return min(max(a[0], low), high), min(max(a[1], low), high)
        case "nn.relu", a:
            return max(a[0], 0), max(a[1], 0)
        case (("sigmoid" | "nn.softmax"), _):
            return 0, 1
        case "add", a, b:
            return a[0] + b[0], a[1] + b[1]
        case "subtract", a, b:
            return a[0] - b[1], a[1] - b[0]
        case "multiply", a, b:
            return _product(a, b)
        case "divide", a, b if b[0] > 0:
            return _product(a, (1 / b[1], 1 / b[0]))
        case "right_shift", a, b if b[0] == b[1]:
            return math.floor(a[0] / 2 ** b[0]), math.floor(a[1] / 2 ** b[0])
        case "maximum", a, b:
            return max(a[0], b[0]), max(a[1], b[1])
        case "minimum", a, b:
            return min(a[0], b[0]), min(a[1], b[1])
    return limits(node)


def overflows(node: Node) -> bool:
    (low, high), (least, most) = unwrapped(node), limits(node)
    return not node.is_float and not least <= low <= high <= most


def interval(node: Node) -> Interval:
    for unknown in topological([node], stop=_known.__contains__):
        (low, high), (least, most) = unwrapped(unknown), limits(unknown)
        _known[unknown] = (low, high) if least <= low <= high <= most else (least, most)
    return _known[node]


def magnitude(node: Node) -> float:
    return max(map(abs, interval(node)))
