"""Finds the parts of a graph that relayq's kernels can run, between the ops that only TVM can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ir import Graph, Mismatch, Node, ops
from ...ir.passes.manager import explain
from ..passes.decompose import lacks_kernels

# Below this, a region without a layer is likely to compute a shape, and isn't worth a call.
_MIN_ELEMENTS = 1024


@dataclass(frozen=True)
class _Region:
    nodes: list[Node]  # inputs first, and without constants

    @property
    def is_worth_a_call(self) -> bool:
        return any(
            isinstance(x, ops.Layer) or (not isinstance(x, ops.View) and x.size >= _MIN_ELEMENTS) for x in self.nodes
        )

    @property
    def sources(self) -> list[Node]:
        own = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.inputs if x not in own and not x.is_const))

    def results(self, graph: Graph) -> list[Node]:
        own = set(self.nodes)
        return [x for x in self.nodes if x in graph.outputs or not own.issuperset(graph.users[x])]


def _regions(graph: Graph) -> list[_Region]:
    """The ops that wait for the same unsupported ops form one region.

    So no two regions wait for each other, and none runs an op that only a branch not taken would have needed
    to wait for, such as a recursive call.
    """
    waits: dict[Node, int] = {}  # a bit for each unsupported op that a node needs
    members: dict[int, list[Node]] = {}
    unsupported = 0
    for node in graph.nodes:
        waits[node] = 0
        for source in node.inputs:
            waits[node] |= waits[source]
        if node.is_leaf:
            continue
        is_known = isinstance(node, ops.Op) and (not isinstance(node, ops.If) or waits[node] == waits[node.inputs[0]])
        if is_known and all(x.is_static and not lacks_kernels(x) for x in (node, *node.inputs)):
            members.setdefault(waits[node], []).append(node)
        else:
            waits[node] |= 1 << unsupported
            unsupported += 1
    return [region for region in map(_Region, members.values()) if region.is_worth_a_call]


def layers_left(graph: Graph) -> list[Node]:
    """Return the layers that are in no region, and so get TVM's kernels."""
    taken = {node for region in _regions(graph) for node in region.nodes}
    return [node for node in graph.nodes if ops.is_layer(node) and node not in taken]


def replace_regions(graph: Graph, make_call: Callable[[Graph, Sequence[Node]], Sequence[Node] | Mismatch]) -> Graph:
    """Replace each region's outputs by what `make_call(region, operands)` gives, unless that is a mismatch."""
    results: dict[Node, Node] = {}
    for region in _regions(graph):
        sources, outputs = region.sources, region.results(graph)
        inputs = {x: ops.var(f"input{number}", x.shape, x.dtype) for number, x in enumerate(sources)}
        own = Graph.of(list(inputs.values()), outputs).rewrite(ops.rebuild, replacing=inputs)
        if isinstance(call := make_call(own, sources), Mismatch):
            explain(f"The region that ends in {outputs[-1].name!r} keeps TVM's kernels", call)
        else:
            results.update(zip(outputs, call, strict=True))
    return graph.with_replacements(results)
