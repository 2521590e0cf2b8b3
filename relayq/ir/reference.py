"""Runs a graph in NumPy, by each op's reference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from .graph import Graph
from .node import Node, Op
from .types import Array


def evaluate_nodes(nodes: Iterable[Node], given: Mapping[Node, Array]) -> dict[Node, Array]:
    """Return the value of each node. `nodes` must be in topological order, and none may be opaque."""
    values = dict(given)
    for node in nodes:
        if node not in values:
            values[node] = node.evaluate([values[x] for x in node.inputs]) if isinstance(node, Op) else node.value
    return values


def evaluate(graph: Graph, feed: Mapping[str, Array]) -> list[Array]:
    values = evaluate_nodes(graph.nodes, {node: np.asarray(feed[node.name], node.dtype) for node in graph.inputs})
    return [values[node] for node in graph.outputs]
