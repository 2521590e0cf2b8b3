"""`do_simulation`: the quantized graph's arithmetic, done in float32."""

from __future__ import annotations

from ..ir import Graph, Node, ops
from .stages import Quantized


def simulate(quantized: Quantized) -> Graph:
    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in quantized.kept or not node.is_tensor:
            return ops.rebuild(node, inputs)
        if node.op == "take":
            return ops.rebuild(node, [ops.cast(inputs[0], "float32"), ops.cast(inputs[1], node.inputs[1].dtype)])
        floats = [ops.cast(x, "float32") if x.is_const else x for x in inputs]
        if node.op == "cast":
            return ops.make("floor", *floats) if node.inputs[0].is_float and not node.is_float else floats[0]
        if "dtype" in node.attrs:
            return ops.make(node.op, *floats, name=node.name, **{**node.attrs, "dtype": "float32"})
        return ops.rebuild(node, floats)

    return quantized.graph.rewrite(visit)
