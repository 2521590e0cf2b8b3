"""`do_simulation`: the quantized graph's arithmetic, done in float32."""

from __future__ import annotations

from dataclasses import replace

from ..ir import Graph, Node, ops
from ..ir.quantized import QuantizedLayer
from .stages import Quantized


def result_name(layer: str) -> str:
    """Returns the name of what stands for a quantized layer's result, by which the report finds it."""
    return f"{layer}/result"


def simulate(quantized: Quantized) -> Graph:
    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in quantized.kept or not node.is_tensor:
            return ops.rebuild(node, inputs)
        floats = [ops.cast(x, "float32") if x.is_const else x for x in inputs]
        match node:
            case ops.QuantizedOp():
                operands = dict(zip(node.inputs, inputs, strict=True))
                [result] = Graph.of((), [node.decomposed()]).rewrite(visit, replacing=operands).outputs
                is_tapped = isinstance(node, QuantizedLayer) and not isinstance(result, ops.Layer)
                return result.named(result_name(node.name)) if is_tapped else result
            case ops.Take():
                return ops.rebuild(node, [ops.cast(inputs[0], "float32"), ops.cast(inputs[1], node.inputs[1].dtype)])
            case ops.Cast():
                return ops.Floor.of(*floats) if node.inputs[0].is_float and not node.is_float else floats[0]
            case ops.Layer():
                return replace(node, inputs=tuple(floats), out_dtype="float32")
        return ops.rebuild(node, floats)

    return quantized.graph.rewrite(visit)
