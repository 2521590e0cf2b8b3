"""Lets the caller of a decoder ask for the last token's logits alone, which spares the head a prompt's other rows."""

from __future__ import annotations

from dataclasses import replace

from ...ir import Dim, Graph, Node, Symbol, dims, ops
from ...ir.graph import topological
from ...ir.passes.groups import GroupedDense
from ...ir.quantized.rotation import Hadamard
from ...ir.shapes.definitions import Definitions
from ...runtime.variables import LAST_ONLY
from .dynamic_shapes.nodes import Measure


def _has_rows(node: Node, leading: tuple[Dim, ...]) -> bool:
    """Return whether its first axes are the batch and the tokens, apart or joined, and its others are fixed."""
    counts = (count for count in (1, 2) if node.is_tensor and node.shape[:count] in (leading, (dims.product(leading),)))
    return any(all(isinstance(dim, int) for dim in node.shape[count:]) for count in counts)


def _keeps_rows_apart(node: Node, leading: tuple[Dim, ...]) -> bool:
    if not all(x.is_const or _has_rows(x, leading) for x in (node, *node.inputs)):
        return False
    # The rows are still all there, so any of these works along other axes.
    is_dense = isinstance(node, GroupedDense) or (isinstance(node, ops.Dense) and node.inputs[1].is_const)
    return is_dense or isinstance(
        node, ops.Elementwise | ops.Reshape | ops.Reduction | ops.Pad | ops.RmsNorm | Hadamard
    )


def _before_the_head(graph: Graph, logits: Node) -> Node | None:
    """Return the last tensor of (batch, token, ...) from which the logits follow, row by row, through a layer."""
    head, waiting, leading = set[Node](), {logits}, logits.shape[:2]
    for node in (x for x in reversed(graph.nodes) if x in waiting):
        has_layer = any(isinstance(x, GroupedDense | ops.Dense) for x in head)
        if has_layer and waiting == {node} and node.shape[:2] == leading:
            return node
        is_private = head.issuperset(graph.users[node]) and (node is logits or node not in graph.outputs)
        if node.is_leaf or not (is_private and _keeps_rows_apart(node, leading)):
            return None
        head.add(node)
        waiting.remove(node)
        waiting.update(x for x in node.inputs if not x.is_const)
    return None


def with_last_token_option(graph: Graph, definitions: Definitions) -> Graph:
    """The first output must be (batch, token, class). `definitions` gets the number of tokens that it keeps."""
    logits = next(x for x in graph.outputs if not isinstance(x, Measure))
    if logits.rank != 3 or not isinstance(length := logits.shape[1], Symbol) or length in dims.symbols(logits.shape[0]):
        return graph
    if (hidden := _before_the_head(graph, logits)) is None:
        return graph
    definitions[kept := Symbol()] = length - LAST_ONLY * dims.combine("max", length - 1, 0)
    new = {hidden: ops.slice_axis(hidden, 1, ops.Span(length - kept, kept))}
    for node in topological([logits], stop=lambda x: x is hidden or x.is_const):
        inputs = tuple(new.get(x, x) for x in node.inputs)
        if isinstance(node, ops.Reshape):
            new[node] = replace(
                node, inputs=inputs, newshape=tuple(dims.substitute(x, {length: kept}) for x in node.shape)
            )
        else:
            new[node] = node.with_inputs(inputs)
    return graph.with_outputs(new[x] if x is logits else x for x in graph.outputs)
