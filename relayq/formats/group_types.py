"""Keeps the scales of groups out of a saved model's module, where TVM would write each of them twice more, as text."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..ir import Graph, Node
from ..ir.quantization import QuantType
from ..ir.quantized import GroupedMatmul, has_group_scales


def with_types(graph: Graph, types: Mapping[str, QuantType]) -> Graph:
    """Give the grouped layers of those names these types of weights."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = node.with_inputs(inputs)
        if isinstance(new, GroupedMatmul) and new.name in types:
            return replace(new, weight_type=types[new.name])
        return new

    return graph.rewrite(visit, keep=graph.inputs) if types else graph


def set_apart(graph: Graph) -> tuple[Graph, dict[str, QuantType]]:
    """Return the graph with scales of 1 in its grouped layers, and the types that `with_types` restores."""
    layers = [x for x in graph.nodes if isinstance(x, GroupedMatmul)]
    counts = collections.Counter(x.name for x in layers)
    types = {x.name: x.weight_type for x in layers if has_group_scales(x.weight_type) and counts[x.name] == 1}
    return with_types(graph, {name: QuantType.of(np.ones(()), 0, x.storage) for name, x in types.items()}), types
