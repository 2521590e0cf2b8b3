"""Turns a float16 model into a float32 one with the same inputs and outputs. Only float32 is quantized."""

from __future__ import annotations

from dataclasses import replace

from ..ir import Graph, Node, ops

_HALF_DTYPES = ("float16", "bfloat16")


def _is_half(x: Node) -> bool:
    return x.is_tensor and x.dtype in _HALF_DTYPES


def to_float32(graph: Graph) -> Graph:
    """Ops that only TVM knows keep their own dtypes, between casts."""
    if not any(isinstance(node, ops.Layer) and _is_half(node.inputs[0]) for node in graph.nodes):
        return graph
    wide: dict[Node, Node] = {}

    def widened(x: Node) -> Node:
        if x not in wide:
            wide[x] = ops.cast(x, "float32") if _is_half(x) else x
        return wide[x]

    def restored(old: Node, new: Node) -> Node:
        return ops.cast(new, old.dtype) if _is_half(old) else new

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, ops.Op):
            return node.with_inputs(list(map(restored, node.inputs, inputs)))
        inputs = list(map(widened, inputs))
        if isinstance(node, ops.Cast) and _is_half(node):
            return ops.cast(inputs[0], "float32")
        if isinstance(node, ops.Layer) and _is_half(node):
            return replace(node, inputs=tuple(inputs), out_dtype="float32")
        return ops.cast(inputs[0], node.dtype) if isinstance(node, ops.Cast) else node.with_inputs(inputs)

    return graph.with_outputs(map(restored, graph.outputs, graph.rewrite(visit).outputs))
