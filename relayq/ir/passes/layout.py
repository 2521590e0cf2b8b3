"""Chooses one layout for a whole graph, by carrying transposes forward until they cancel."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .. import ops
from ..graph import Graph
from ..node import Node, Op

Order = tuple[int, ...]


@dataclass(frozen=True)
class _Permuted:
    """Stands for a tensor whose axis `order[i]` is axis `i` of `node`."""

    node: Node
    order: Order | None = None

    def arranged(self, order: Order | None) -> Node:
        """Return the tensor with its axes in `order`; None is their own order."""
        if order == self.order:
            return self.node
        rank = self.node.rank
        held = self.order or tuple(range(rank))
        return ops.transpose(self.node, [held.index(axis) for axis in order or range(rank)])


def _permuted(node: Node, order: Sequence[int]) -> _Permuted:
    return _Permuted(node, None if list(order) == sorted(order) else tuple(order))


def _leading_order(node: Node, sources: Sequence[_Permuted]) -> Order | None:
    """Return the order of the largest operand, preferring one that is already permuted."""
    if isinstance(node, ops.Concatenate) and isinstance(node.inputs[0], ops.Var) and not node.inputs[0].is_static:
        return None  # A KV cache must keep its layout, to grow in place.
    full = [source for source in sources if source.node.rank == node.rank and not source.node.is_const]
    return max(full, key=lambda source: (source.node.size, source.order is not None)).order if full else None


def _all_in_order(node: Node, sources: Sequence[_Permuted], order: Order, may_be_dynamic: bool) -> list[Node] | None:
    inputs = []
    for source in sources:
        missing = node.rank - source.node.rank
        if missing and source.node.rank:
            if not (source.node.is_static or may_be_dynamic):
                return None
            plain = source.arranged(None)
            source = _Permuted(ops.reshape(plain, (1,) * missing + plain.shape))
        inputs.append(source.arranged(order) if source.node.rank else source.node)
    return inputs


def _in_order(node: Op, sources: Sequence[_Permuted], may_be_dynamic: bool) -> _Permuted | None:
    """Return `node` computed directly on permuted tensors, or None if it can't be."""
    inputs: list[Node] | None
    if isinstance(node, ops.Elementwise | ops.Concatenate):
        order = _leading_order(node, sources)
        inputs = _all_in_order(node, sources, order, may_be_dynamic) if order else None
    else:
        order, inputs = sources[0].order, [sources[0].node, *(source.arranged(None) for source in sources[1:])]
    if not (order and inputs and (result := node.permuted(inputs, order))):
        return None
    if isinstance(node, ops.Reduction) and not node.keepdims:
        kept = [axis for axis in order if axis not in node.axis]
        order = tuple(map(sorted(kept).index, kept))
    return _permuted(result, order)


def _reshaped(node: ops.Reshape, source: _Permuted) -> _Permuted:
    """Reshape a permuted tensor. Each run of axes that is joined or split stays where its last axis is held."""
    old, new, held = node.inputs[0].dims, node.dims, source.order or ()
    ends = set(itertools.accumulate(old, operator.mul)) & set(itertools.accumulate(new, operator.mul))

    def runs(shape: Sequence[int]) -> dict[int, int]:
        """Return, for each axis of several elements, the number of elements up to the end of its run."""
        sizes = enumerate(itertools.accumulate(shape, operator.mul))
        return {axis: min(end for end in ends if end >= size) for axis, size in sizes if shape[axis] > 1}

    def order(shape: Sequence[int]) -> Order:
        own = runs(shape)
        moved = iter(sorted(own, key=lambda axis: places[own[axis]]))
        return tuple(next(moved) if axis in own else axis for axis in range(len(shape)))

    places = {run: held.index(axis) for axis, run in runs(old).items()}
    return _permuted(ops.reshape(source.arranged(order(old)), [new[axis] for axis in order(new)]), order(new))


def _before_windows(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, ops.Window) or node in found:
            found.update(node.inputs)
    return found


def sink_transposes(graph: Graph, channels_last: bool = False) -> Graph:
    """Cancel transposes. With `channels_last`, for the compiler alone, convolutions and pools take that layout."""
    held: dict[Node, _Permuted] = {}
    before_windows = _before_windows(graph)

    def is_last_enlargement(node: Node) -> bool:
        """Match an op like the resize that ends a segmentation, before which a transpose has less to move."""
        is_gather = not isinstance(node, ops.Elementwise | ops.View | ops.Pad | ops.Concatenate)
        return channels_last and is_gather and node not in before_windows and node.size > node.inputs[0].size

    for node in graph.nodes:
        sources = [held[source] for source in node.inputs]
        result = None
        if isinstance(node, ops.Transpose):
            places = np.argsort(node.axes).tolist()
            result = _permuted(sources[0].node, [places[axis] for axis in sources[0].order or range(node.rank)])
        elif channels_last and isinstance(node, ops.Window):
            last = (0, *range(2, node.rank), 1)
            inputs = (sources[0].arranged(last), *(source.arranged(None) for source in sources[1:]))
            result = _Permuted(replace(node, inputs=inputs, channels_last=True), last)
        elif channels_last and isinstance(node, ops.Reshape) and sources[0].order and node.inputs[0].is_static:
            result = _reshaped(node, sources[0])
        elif isinstance(node, Op) and any(source.order for source in sources) and not is_last_enlargement(node):
            result = _in_order(node, sources, may_be_dynamic=channels_last)
        held[node] = result or _Permuted(node.with_inputs([source.arranged(None) for source in sources]))
    return graph.with_outputs(held[output].arranged(None) for output in graph.outputs)
