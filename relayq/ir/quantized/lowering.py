"""Replaces quantized ops by the simpler ones that define them."""

from __future__ import annotations

from collections.abc import Hashable

from .. import ops
from ..graph import Graph, topological
from ..node import Node, QuantizedOp
from ..quantization import QuantType
from .dynamic import DynamicParts, DynamicQuantize, dynamic_parts
from .layers import GroupedMatmul, QuantizedLayer
from .rotation import Hadamard


class Lowerer:
    """Lowers the ops of one graph, so that all which quantize one tensor alike share that work."""

    def __init__(self) -> None:
        self._parts: dict[Hashable, DynamicParts] = {}
        self._ordinary: dict[Node, Node] = {}

    def _dynamic(self, x: Node, out_type: QuantType) -> DynamicParts:
        if (key := (x, out_type.key)) not in self._parts:
            self._parts[key] = dynamic_parts(x, out_type)
        return self._parts[key]

    def lowered(self, node: Node) -> Node:
        """Returns `node` in the ops that the compiler takes: ordinary ones, and those with kernels of their own."""
        match node:
            case DynamicQuantize():
                return self._dynamic(node.inputs[0], node.out_type).data
            case QuantizedLayer() if not node.input_type.is_static:
                return node.on_parts(self._dynamic(node.inputs[0], node.input_type))
            case QuantizedOp() if not isinstance(node, ops.StorageCast | GroupedMatmul | Hadamard):
                return node.decomposed()
        return node

    def body(self, op: QuantizedOp) -> Node:
        """Returns the result of `op` in ordinary ops alone, over its own operands."""
        known = self._ordinary
        for node in topological([result := self.lowered(op)], stop=lambda x: x in op.inputs or x in known):
            new = node.with_inputs([x if x in op.inputs else known[x] for x in node.inputs])
            known[node] = new.decomposed() if isinstance(new, QuantizedOp) else new
        return result if result in op.inputs else known[result]


def lower(graph: Graph) -> Graph:
    """Returns the graph as the compiler takes it."""
    lowerer = Lowerer()
    return graph.rewrite(lambda node, inputs: lowerer.lowered(node.with_inputs(inputs)), keep=graph.inputs)
