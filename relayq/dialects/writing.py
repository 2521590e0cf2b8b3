"""Holds what both writers share."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..compat import TvmObject
from ..ir import Graph, Node, ops
from ..ir.branches import in_scope
from ..ir.graph import topological
from ..ir.passes import simplify
from .host_ops.writing import without_host_ops


def constructor(namespace: TvmObject, op: str) -> TvmObject:
    """Return the dialect's function of that name, or None."""
    return getattr(namespace.nn, op[3:], None) if op.startswith("nn.") else getattr(namespace, op, None)


def in_ops_of(namespace: TvmObject, graph: Graph) -> Graph:
    """Decompose the composite ops that the dialect lacks, and the host ops."""
    graph = without_host_ops(namespace, graph)
    return simplify.expand(graph, lambda x: not isinstance(x, ops.QuantizedOp) and constructor(namespace, x.op) is None)


def scoped(outputs: Sequence[Node], written: Container[Node]) -> list[list[Node]]:
    """Order the unwritten nodes that `outputs` need outside any branch. The `if`s of one condition are together."""
    nodes = topological(outputs, stop=written.__contains__)
    return in_scope(nodes, outputs, lambda node: node.inputs, lambda node: isinstance(node, ops.If))


def has_integer_layers(graph: Graph) -> bool:
    """Return whether the function needs the mark that tells TVM's own build to use relayq's kernels."""
    return any(x.is_a_layer and not x.inputs[1].is_float for x in graph.nodes)


def window_arguments(node: ops.Window) -> dict[str, object]:
    """Return the keyword arguments of a convolution or pool that both dialects have in common."""
    arguments: dict[str, object] = {"strides": node.strides, "padding": node.padding, "dilation": node.dilation}
    if isinstance(node, ops.Conv):
        return {**arguments, "groups": node.groups, "out_dtype": node.dtype}
    counting = {"count_include_pad": True} if isinstance(node, ops.AvgPool) else {}
    return {**arguments, "pool_size": node.taps, **counting}


def slice_bounds(node: ops.StridedSlice) -> list[list[int]]:
    """Return the axes, begins, ends and strides of a strided_slice."""
    rows = [
        # A negative end counts from the back, so "past the front" is written as one before the first element.
        (axis, part.start, part[-1] + 1 if part.step > 0 else part[-1] - 1 - node.inputs[0].dims[axis], part.step)
        for axis, part in enumerate(node.ranges)
        if isinstance(part, range)
    ]
    return [list(column) for column in zip(*rows, strict=True)]
