"""Rewrites empty tensors: those that always are, and those that a dynamic dimension may make so."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from ...ir import Graph, Node, dims, ops
from .dynamic_shapes.nodes import Carried


def is_always_empty(node: Node) -> bool:
    return node.is_tensor and 0 in node.shape


def _filled(node: Node, value: float) -> Node:
    return ops.broadcast_to(ops.const(value, node.dtype), node.shape)


def _identity(node: ops.Reduction) -> float:
    """Return the reduction's result for no elements."""
    if node.dtype == "bool":
        return isinstance(node, ops.Min)
    return math.nan if isinstance(node, ops.Mean) else ops.identity(node.op, node.dtype)


def fold_empty(graph: Graph) -> Graph:
    """Replace each empty tensor by a broadcast constant, which only an output or an op of TVM's may then read."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if is_always_empty(node) and not isinstance(node, Carried):
            return _filled(node, 0)
        if not any(map(is_always_empty, inputs)):
            return node.with_inputs(inputs)
        match node:
            case ops.Concatenate():
                return ops.concatenate([x for x in inputs if not is_always_empty(x)], node.axis)
            case ops.Pad():
                return _filled(node, node.pad_value)
            case ops.Reduction():
                return _filled(node, _identity(node))
            case ops.Layer():
                return _filled(node, 0)
        return node.with_inputs(inputs)

    return graph.rewrite(visit)


def _with_one_more(x: Node, axes: Iterable[int], value: float) -> Node:
    """Append one `value` along each of `axes` that is dynamic."""
    chosen = {axis % x.rank for axis in axes}
    return ops.pad(x, [(0, int(n in chosen and not isinstance(dim, int))) for n, dim in enumerate(x.shape)], value)


def pad_products(graph: Graph) -> Graph:
    """Pad the dynamic axes of each `prod` with a 1, since TVM's kernel writes nothing for an empty axis."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.Opaque) and node.op_name == "prod" and not isinstance(inputs[0], ops.Pad):
            every, given = range(inputs[0].rank), node.arguments["axis"]
            axes = {*every} if given is None else {every[axis] for axis in given}
            is_rest = given is not None and node.arguments.get("exclude")
            inputs[0] = _with_one_more(inputs[0], {*every} - axes if is_rest else axes, 1)
        return node.with_inputs(inputs)

    return graph.rewrite(visit)


def pad_reductions(graph: Graph) -> Graph:
    """Pad the dynamic axes of every reduction, for TVM's virtual machine, where all get TVM's kernels."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        match node:
            case ops.Mean(count=dims.Expression()):
                total = ops.reduce(ops.Sum, _with_one_more(inputs[0], node.axis, 0), node.axis, node.keepdims)
                count = functools.reduce(ops.multiply, (ops.axis_length(inputs[0], axis) for axis in node.axis))
                return ops.divide(total, ops.cast(count, node.dtype))
            case ops.Reduction(count=dims.Expression()):
                inputs = [_with_one_more(inputs[0], node.axis, _identity(node))]
            case ops.BatchMatmul() if not any(isinstance(x, int) for x in (inputs[0].shape[-1], inputs[1].shape[-2])):
                inputs = [_with_one_more(inputs[0], [-1], 0), _with_one_more(inputs[1], [-2], 0)]
        return node.with_inputs(inputs)

    return pad_products(graph).rewrite(visit)
