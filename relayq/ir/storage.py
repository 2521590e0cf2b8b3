"""A graph as JSON and arrays, which mean the same on every TVM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import ops
from .core import Array, Graph, Node, Symbol


def _encoded(value: Any) -> Any:
    if isinstance(value, range):
        return {"range": [int(value.start), int(value.stop), int(value.step)]}
    if isinstance(value, Symbol):
        return {"symbol": value.name}
    if isinstance(value, tuple | list):
        return list(map(_encoded, value))
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return range(*value["range"]) if "range" in value else Symbol(value["symbol"])
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


def can_describe(graph: Graph) -> bool:
    return all(node.is_tensor and node.op != "opaque" for node in graph.nodes)


def describe(graph: Graph) -> tuple[dict[str, Any], dict[int, Array]]:
    """The description, and the value of each constant by the number of its node."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def entry(node: Node) -> dict[str, Any]:
        attrs = {"shape": node.shape, "dtype": node.dtype} if node.op == "var" else {} if node.is_const else node.attrs
        encoded = {key: _encoded(value) for key, value in attrs.items()}
        return {"op": node.op, "name": node.name, "inputs": [numbers[x] for x in node.inputs], "attrs": encoded}

    ends = {side: [numbers[x] for x in getattr(graph, side)] for side in ("inputs", "outputs")}
    description = {"nodes": list(map(entry, graph.nodes)), **ends, "structure": _encoded(graph.structure)}
    return description, {number: node.value for node, number in numbers.items() if node.is_const}


def restore(description: Any, constant: Callable[[int], Array]) -> Graph:
    nodes: list[Node] = []
    for number, entry in enumerate(description["nodes"]):
        op, name, attrs = entry["op"], entry["name"], {key: _decoded(value) for key, value in entry["attrs"].items()}
        if op in ("var", "const"):
            nodes.append(ops.var(name, **attrs) if op == "var" else ops.const(constant(number), name=name))
        else:
            nodes.append(ops.make(op, *(nodes[source] for source in entry["inputs"]), name=name, **attrs))
    inputs, outputs = (tuple(nodes[number] for number in description[side]) for side in ("inputs", "outputs"))
    return Graph(inputs, outputs, _decoded(description["structure"]))
