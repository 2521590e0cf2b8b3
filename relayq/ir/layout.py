"""Chooses one layout for a whole graph, by carrying transposes forward until they cancel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import ops, traits
from .core import Graph, Node

Order = tuple[int, ...]


@dataclass(frozen=True)
class _Permuted:
    """A tensor whose axis `order[i]` is axis `i` of `node`."""

    node: Node
    order: Order | None = None

    def arranged(self, order: Order | None) -> Node:
        """The tensor with its axes in `order`; None is their own order."""
        if order == self.order:
            return self.node
        rank = self.node.rank
        held = self.order or tuple(range(rank))
        return ops.transpose(self.node, [held.index(axis) for axis in order or range(rank)])


def _permuted(node: Node, order: Sequence[int]) -> _Permuted:
    return _Permuted(node, None if list(order) == sorted(order) else tuple(order))


def _leading_order(node: Node, sources: Sequence[_Permuted]) -> Order | None:
    """The order of the largest operand, preferring one that is already permuted."""
    full = [source for source in sources if source.node.rank == node.rank and not source.node.is_const]
    return max(full, key=lambda source: (source.node.size, source.order is not None)).order if full else None


def _in_order(node: Node, sources: Sequence[_Permuted], order: Order) -> _Permuted | None:
    """`node` computed directly on tensors in `order`, or None if it can't be."""
    attrs = dict(node.attrs)
    if node.op in traits.ELEMENTWISE or node.op == "concatenate":
        inputs = []
        for source in sources:
            missing = node.rank - source.node.rank
            if missing and source.node.rank:
                if not source.node.is_static:
                    return None
                plain = source.arranged(None)
                source = _Permuted(ops.reshape(plain, (1,) * missing + plain.dims))
            inputs.append(source.arranged(order) if source.node.rank else source.node)
    elif node.op in traits.REDUCTIONS or node.op in ("nn.pad", "strided_slice", "nn.softmax"):
        inputs = [sources[0].arranged(order)]
    elif node.op == "take" and node.inputs[1].rank == 1:
        inputs = [sources[0].arranged(order), sources[1].node]
    else:
        return None
    for key in ("pad_width", "ranges"):
        if key in attrs:
            attrs[key] = tuple(attrs[key][axis] for axis in order)
    if node.op in traits.REDUCTIONS:
        attrs["axis"] = tuple(sorted(map(order.index, attrs["axis"])))
        if not attrs["keepdims"]:
            kept = [axis for axis in order if axis not in node.attrs["axis"]]
            order = tuple(map(sorted(kept).index, kept))
    elif "axis" in attrs:
        attrs["axis"] = order.index(attrs["axis"])
    return _permuted(ops.make(node.op, *inputs, name=node.name, **attrs), order)


def sink_transposes(graph: Graph, channels_last: bool = False) -> Graph:
    """With `channels_last`, convolutions and pools take that layout, which only back ends understand."""
    held: dict[Node, _Permuted] = {}
    for node in graph.nodes:
        sources = [held[source] for source in node.inputs]
        result = None
        if node.op == "transpose":
            places = np.argsort(node.attrs["axes"]).tolist()
            result = _permuted(sources[0].node, [places[axis] for axis in sources[0].order or range(node.rank)])
        elif channels_last and node.op in traits.CONVS | traits.POOLS:
            last = (0, *range(2, node.rank), 1)
            inputs = [sources[0].arranged(last), *(source.arranged(None) for source in sources[1:])]
            result = _Permuted(ops.make(node.op, *inputs, name=node.name, channels_last=True, **node.attrs), last)
        elif node.is_tensor and any(source.order for source in sources) and node.op != "opaque":
            order = sources[0].order if node.op in traits.REDUCTIONS or node.op == "take" else None
            order = order or (None if node.op == "take" else _leading_order(node, sources))
            result = _in_order(node, sources, order) if order else None
        held[node] = result or _Permuted(ops.rebuild(node, [source.arranged(None) for source in sources]))
    return graph.with_outputs(held[output].arranged(None) for output in graph.outputs)
