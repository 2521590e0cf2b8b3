"""A graph as JSON, which means the same on every TVM. The caller stores its tensors."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..aliases import Json
from ..ir import dims, ops, quantization
from ..ir.graph import Graph
from ..ir.node import Constant, Node, Op, Var
from ..ir.quantization import Quantization

# A constant to what stands for it in the JSON, and back.
Store = Callable[[Node], Json]
Load = Callable[[Json], Constant]
_GRANULARITIES: dict[str, Callable[..., quantization.Granularity]] = {
    "tensor": quantization.PerTensor,
    "axis": quantization.PerAxis,
    "group": quantization.PerGroup,
    "token": quantization.PerToken,
}


def encoded(value: object, store: Store) -> Json:
    match value:
        case range():
            return {"range": [int(value.start), int(value.stop), int(value.step)]}
        case dims.Symbol(name, most):
            return {"symbol": name, **({} if most is None else {"most": most})}
        case dims.Binary(op, left, right):
            return {"op": op, "of": encoded((left, right), store)}
        case Quantization(bits, granularity, scale, zero_point):
            [per] = [name for name, kind in _GRANULARITIES.items() if kind is type(granularity)]
            stored = None if scale is None else store(ops.const(scale, "float32"))
            return {"bits": bits, "per": [per, *vars(granularity).values()], "scale": stored, "zero_point": zero_point}
        case tuple() | list():
            return [encoded(part, store) for part in value]
    return value.item() if isinstance(value, np.generic) else value


class Decoder:
    def __init__(self, load: Load, simplifies: bool = True) -> None:
        self._load, self._combine = load, dims.combine if simplifies else dims.Binary
        # Anonymous symbols get new names, since theirs are unique only within the process that made them.
        self._anonymous = collections.defaultdict[str, dims.Symbol](dims.Symbol)

    def __call__(self, value: Json) -> Json:
        match value:
            case {"range": bounds}:
                return range(*bounds)
            case {"symbol": dims.ANONYMOUS}:
                return dims.Symbol()
            case {"symbol": name}:
                symbol = self._anonymous[name] if name.startswith(dims.ANONYMOUS) else dims.Symbol(name)
                return replace(symbol, most=value.get("most"))
            case {"op": op, "of": operands}:
                return self._combine(op, *self(operands))
            case {"bits": bits, "per": [per, *fields], "scale": scale, "zero_point": zero_point}:
                granularity = _GRANULARITIES[per](*self(fields))
                return Quantization(bits, granularity, scale and self._load(scale).value, zero_point)
        return tuple(map(self, value)) if isinstance(value, list) else value

    def fields(self, record: Json) -> Json:
        return {key: self(value) for key, value in record.items()}


def can_describe(graph: Graph) -> bool:
    return all(node.is_tensor and (node.is_leaf or isinstance(node, Op)) for node in graph.nodes)


def describe(graph: Graph, store: Store) -> Json:
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def entry(node: Node) -> Json:
        common = {"op": node.op, "name": node.name, "inputs": [numbers[x] for x in node.inputs]}
        if node.is_const:
            return {**common, "tensor": store(node), "quantization": encoded(node.quantization, store)}
        attrs = {"shape": node.shape, "dtype": node.dtype} if isinstance(node, Var) else node.attrs
        return {**common, "attrs": {key: encoded(value, store) for key, value in attrs.items()}}

    ends = {"inputs": [numbers[x] for x in graph.inputs], "outputs": [numbers[x] for x in graph.outputs]}
    return {"nodes": list(map(entry, graph.nodes)), **ends, "structure": graph.structure}


def restore(description: Json, load: Load) -> Graph:
    nodes: list[Node] = []
    decoded = Decoder(load)
    for entry in description["nodes"]:
        op, name, attrs = entry["op"], entry["name"], decoded.fields(entry.get("attrs", {}))
        if op == "const":
            nodes.append(load(entry["tensor"]).quantized(decoded(entry.get("quantization"))).named(name))
        elif op == "var":
            nodes.append(ops.var(name, **attrs))
        else:
            nodes.append(ops.make(op, *(nodes[source] for source in entry["inputs"]), name=name, **attrs))
    inputs, outputs = (tuple(nodes[number] for number in description[side]) for side in ("inputs", "outputs"))
    return Graph(inputs, outputs, decoded(description["structure"]))
