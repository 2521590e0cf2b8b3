"""Finds the ops that decide a length, a branch or a phase, where the least noise can change the whole result."""

from __future__ import annotations

import math

from ..dialects.dynamic_ops import with_shape_ops
from ..ir import Graph, Mismatch, Node, dims, ops
from ..ir.graph import topological

# Where more of the work than this decides, as in a detector, the accuracy floor protects the decision instead.
_MOST_OF_THE_WORK = 0.4
# A predicted length is usually several times the input's, as speech has several frames for each phoneme.
_USUAL_EXPANSION = 4
REASON = "it decides a length, a branch or a phase"


def _macs(nodes: list[Node], size: int) -> int:
    layers = (x for x in nodes if isinstance(x, ops.Layer))
    return sum(math.prod(dims.estimate(dim, size) for dim in (*x.shape, x.depth)) for x in layers)


def _defines_a_length(node: Node) -> bool:
    return isinstance(node, ops.Arange) and node.defines_its_length


def _decides(node: Node) -> bool:
    return isinstance(node, ops.If) or _defines_a_length(node)


def _phases(graph: Graph) -> list[Node]:
    """Return the running totals that reach a sine through no layer, as a vocoder's pitch does. Their errors add up."""
    angles = [x for x in graph.nodes if isinstance(x, ops.Sin | ops.Cos)]
    return [x for x in topological(angles, stop=ops.is_layer) if isinstance(x, ops.CumSum)]


def _all_macs(graph: Graph, size: int) -> int:
    expanded: set[Node] = set()
    for node in graph.nodes:
        if _defines_a_length(node) or not expanded.isdisjoint(node.inputs):
            expanded.add(node)
    return _macs(graph.nodes, size) + (_USUAL_EXPANSION - 1) * _macs(list(expanded), size)


def _may_decide(graph: Graph) -> bool:
    """Return whether any layer's result becomes an integer or a bool. Most models are done with here."""
    learned: set[Node] = set()
    for node in graph.nodes:
        if ops.is_layer(node) or (not learned.isdisjoint(node.inputs) and node.op_name != "shape_of"):
            learned.add(node)
    return any((x.is_tensor and not x.is_float) or x.op_name == "cumsum" for x in learned)


def deciding_ops(graph: Graph) -> set[Node]:
    """Return the ops of a prepared graph that must stay float, for it to keep its lengths and branches."""
    if not _may_decide(graph) or isinstance(converted := with_shape_ops(graph), Mismatch):
        return set()
    size = dims.usual_size(dim for x in converted.nodes if isinstance(x, ops.Layer) for dim in x.shape)
    allowed, chosen = _MOST_OF_THE_WORK * _all_macs(converted, size), dict[Node, None]()
    for decision in (*filter(_decides, converted.nodes), *_phases(converted)):
        more = topological(decision.inputs[:1], stop=lambda x: x in chosen or isinstance(x, ops.ShapeOf))
        if (macs := _macs(more, size)) <= allowed:
            allowed -= macs
            chosen.update(dict.fromkeys(more))
    names = {x.name for x in chosen if not x.is_leaf}
    return {x for x in graph.nodes if x.name in names and not x.is_leaf}
