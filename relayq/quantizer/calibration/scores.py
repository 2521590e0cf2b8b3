"""Finds attention's scores, whose size is the square of a sequence's length, so that calibration needn't store them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...ir import Graph, Node, ops
from ...ir.graph import topological


@dataclass(frozen=True)
class Scores:
    softmax: Node
    products: Sequence[Node]  # of queries and keys
    between: list[Node]  # all else that leads to the softmax, back to layers, shapes and inputs


def attention_scores(graph: Graph) -> Iterator[Scores]:
    for node in graph.nodes:
        if isinstance(node, ops.Softmax) and node.axis == node.rank - 1 >= 2:
            between = topological(node.inputs, stop=lambda x: ops.is_layer(x) or x.op_name == "shape_of")
            sources = dict.fromkeys(x for source in (node, *between) for x in source.inputs)
            if products := [x for x in sources if isinstance(x, ops.BatchMatmul)]:
                yield Scores(node, products, between)


def tensors_of_scores(graph: Graph) -> set[Node]:
    """Return the tensors from the products of queries and keys, and from the masks, to the attention weights."""
    found: set[Node] = set()
    for scores in attention_scores(graph):
        found.update(scores.products, scores.between)
        weights = [scores.softmax]
        while weights:
            found.update(weights)
            users = (user for x in weights for user in graph.users[x] if user not in found)
            weights = [x for x in users if x.is_tensor and not ops.is_layer(x) and x.op_name != "shape_of"]
    return found
