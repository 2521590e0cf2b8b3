"""Bounds the values of a graph's nodes, whatever its inputs are."""

from __future__ import annotations

import math
import weakref
from collections.abc import Container

import numpy as np

from .graph import topological
from .node import Interval, Node, Op

_ANYTHING = (-math.inf, math.inf)
_known: weakref.WeakKeyDictionary[Node, Interval] = weakref.WeakKeyDictionary()


def limits(node: Node) -> Interval:
    """Return what the node's dtype holds."""
    if not node.is_tensor or node.is_float:
        return _ANYTHING
    return (0, 1) if node.dtype == "bool" else (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max)


def unwrapped(node: Node) -> Interval:
    """Return the bounds of the exact result, which exceed `limits(node)` if the node may overflow."""
    if node.is_const:
        return (node.value.min().item(), node.value.max().item()) if node.size else (0, 0)
    return (isinstance(node, Op) and node.bounds(list(map(interval, node.inputs)))) or limits(node)


def overflows(node: Node) -> bool:
    (low, high), (least, most) = unwrapped(node), limits(node)
    return not node.is_float and not least <= low <= high <= most


def interval(node: Node) -> Interval:
    for unknown in topological([node], stop=_known.__contains__):
        (low, high), (least, most) = unwrapped(unknown), limits(unknown)
        _known[unknown] = (low, high) if least <= low <= high <= most else (least, most)
    return _known[node]


def bounds_within(node: Node, members: Container[Node]) -> Interval:
    """Bound a float from the float ops among `members` alone, which spares a pass over the weights of every layer."""
    found: dict[Node, Interval] = {}

    def bounds(x: Node) -> Interval:
        return found.get(x) or (unwrapped(x) if x.is_const else limits(x))

    for x in topological([node], stop=lambda x: x not in members or not x.is_float):
        low, high = (isinstance(x, Op) and x.bounds(list(map(bounds, x.inputs)))) or _ANYTHING
        found[x] = (low, high) if low <= high else _ANYTHING
    return bounds(node)


def magnitude(node: Node) -> float:
    return max(map(abs, interval(node)))
