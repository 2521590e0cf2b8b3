"""Moves a broadcast of dynamic axes before the ops that it would otherwise keep from fusing, as in attention."""

from __future__ import annotations

import functools

from ....ir import Graph, Node, Shape, ops
from ...fusion import MAX_INLINED
from .nodes import Stretch, stretch

_MOVES_PAST = (ops.Elementwise, ops.BroadcastTo, Stretch, ops.Transpose, ops.BatchMatmul, ops.Softmax, ops.Reduction)


def _operand_shapes(node: Node, shape: Shape) -> list[Shape] | None:
    """Return the shapes to which the operands must stretch for `node` to have `shape`, or None if none do."""
    match node:
        case ops.Transpose():
            return [tuple(shape[node.axes.index(axis)] for axis in range(node.rank))]
        case ops.Softmax() if shape[node.axis] != node.shape[node.axis]:
            return None
        case ops.Reduction() if not node.keepdims:
            return None
    shapes = []
    for position, x in enumerate(node.inputs):
        axes = zip(x.shape, node.shape[node.rank - x.rank :], shape[node.rank - x.rank :], strict=True)
        wanted = [own if own == 1 or (old == new and not isinstance(node, Stretch)) else new for own, old, new in axes]
        if isinstance(node, ops.BatchMatmul):
            wanted[-1 - position] = x.shape[-1 - position]
        shapes.append(tuple(wanted))
    return shapes


def _only_for(graph: Graph, result: Node) -> set[Node]:
    """Return the nodes before `result` that nothing else reads, as far back as a stretch can move."""
    found, waiting = {result}, list(result.inputs)
    while waiting and len(found) < MAX_INLINED:
        node = waiting.pop()
        if isinstance(node, _MOVES_PAST) and node not in graph.outputs and found.issuperset(graph.users[node]):
            found.add(node)
            waiting += node.inputs
    return found


def _hoisted(root: Stretch, private: set[Node], costly: set[Node]) -> Node:
    @functools.cache
    def stretched(node: Node, shape: Shape, depth: int) -> Node:
        is_free = node in private or (node not in costly and isinstance(node, _MOVES_PAST) and depth < MAX_INLINED)
        if node.shape == shape or not is_free or (shapes := _operand_shapes(node, shape)) is None:
            return stretch(node, shape)
        operands = [stretched(x, own, depth + (x not in private)) for x, own in zip(node.inputs, shapes, strict=True)]
        if isinstance(node, ops.BroadcastTo | Stretch):
            return ops.broadcast_to(operands[0], shape)
        return node.with_inputs(operands)

    return stretched(root.inputs[0], root.shape, 0)


def hoist_stretches(graph: Graph) -> Graph:
    if not (stretches := [node for node in graph.nodes if isinstance(node, Stretch)]):
        return graph
    costly: set[Node] = set()  # to compute twice
    for node in graph.nodes:
        if node.is_a_layer or not costly.isdisjoint(node.inputs):
            costly.add(node)
    return graph.with_replacements({x: _hoisted(x, _only_for(graph, x), costly) for x in stretches})
