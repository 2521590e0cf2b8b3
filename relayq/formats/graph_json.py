"""A graph as JSON, which means the same on every TVM. The caller stores its tensors."""

from __future__ import annotations

from collections.abc import Callable

from ..aliases import Array, Json
from ..ir import ops
from ..ir.attributes import Decoder, encoded
from ..ir.graph import Graph
from ..ir.node import Constant, Node, Op, Var

# These turn a constant into what stands for it in the JSON, and back.
Store = Callable[[Node], Json]
Load = Callable[[Json], Constant]


def can_describe(graph: Graph) -> bool:
    return all(node.is_tensor and (node.is_leaf or isinstance(node, Op)) for node in graph.nodes)


def describe(graph: Graph, store: Store) -> Json:
    """`graph` is lowered, so its types' scales need no more than float32."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def store_array(array: Array) -> Json:
        return store(ops.const(array, "float32" if array.dtype == "float64" else None))

    def entry(node: Node) -> Json:
        common = {"op": node.op, "name": node.name, "inputs": [numbers[x] for x in node.inputs]}
        if node.is_const:
            return {**common, "tensor": store(node), "quantization": encoded(node.quantization, store_array)}
        attrs = {"shape": node.shape, "dtype": node.dtype} if isinstance(node, Var) else node.attrs
        return {**common, "attrs": {key: encoded(value, store_array) for key, value in attrs.items()}}

    ends = {"inputs": [numbers[x] for x in graph.inputs], "outputs": [numbers[x] for x in graph.outputs]}
    return {"nodes": list(map(entry, graph.nodes)), **ends, "structure": graph.structure}


def restore(description: Json, load: Load) -> Graph:
    nodes: list[Node] = []
    decoded = Decoder(lambda entry: load(entry).value)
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
