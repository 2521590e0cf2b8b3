"""Reduces a static graph to the few kinds of op that have kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import Unsupported
from ..io.dialects import dialect
from ..ir import Graph, Node, composites, ops, traits
from ..ir.reference import lowest
from .signedness import is_byte_layer

# A reduction of this many elements to a few is split in two, so that threads can share the first part.
_LONG_REDUCTION = 1 << 15


def lacks_kernels(node: Node) -> str:
    """What about `node`'s type no kernel can take, in words; empty if nothing."""
    if not node.is_static:
        return f"{node.op_name}, whose shape is known only at run time"
    if node.is_tensor and (not node.size or "float16" in node.dtype):
        return f"a tensor of {node.dtype}" if node.size else "an empty tensor"
    return "an input that is a tuple" if node.op == "var" and not node.is_tensor else ""


def require_static(graph: Graph) -> None:
    for cause in filter(None, map(lacks_kernels, graph.nodes)):
        raise Unsupported(cause)


def lower_opaque(graph: Graph, target: Any) -> Graph:
    """Have TVM supply the kernels of the ops that the graph doesn't know."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if new.op != "opaque":
            return new
        return Graph.of((), [dialect.lower(new, graph, target)]).rewrite(visit, keep=inputs).outputs[0]

    return graph.rewrite(visit)


def _power(node: Node) -> Node:
    base, exponent = node.inputs
    if not exponent.is_const or exponent.size != 1 or node.type != base.type:
        return node
    if exponent.value.item() == 0.5:
        # A power differs from a square root at -0 and at minus infinity.
        root = ops.make("abs", ops.make("sqrt", base))
        return ops.make("where", ops.binary("equal", base, -math.inf), ops.const(math.inf, base.dtype), root)
    if exponent.value.item() not in (2, 3):
        return node
    square = ops.multiply(base, base)
    return square if exponent.value.item() == 2 else ops.multiply(square, base)


def _reduction(node: Node) -> Node:
    [x], axes = node.inputs, node.attrs["axis"]
    result = ops.reduce("sum" if node.op == "mean" else node.op, x, axes).named(node.name)
    if node.op == "mean":
        result = ops.divide(result, math.prod(x.dims[axis] for axis in axes))
    return ops.reshape(result, node.dims)


def _decomposed(node: Node) -> Node:
    if node.op in traits.REDUCTIONS:
        return _reduction(node)
    if node.op in traits.CONVS | traits.POOLS and any(node.attrs["padding"]):
        fill = lowest(node.dtype) if node.op in traits.MAX_POOLS else 0
        padded = ops.pad_spatial(node.inputs[0], node.attrs["padding"], fill)
        attrs = {**node.attrs, "padding": (0,) * len(node.attrs["padding"])}
        return ops.make(node.op, padded, *node.inputs[1:], name=node.name, **attrs)
    match node.op:
        case "power":
            return _power(node)
        case "if":
            condition, *branches = node.inputs
            return ops.make("where", ops.reshape(ops.cast(condition, "bool"), ()), *branches)
        case "nn.softmax":
            x, axes = node.inputs[0], (node.attrs["axis"] % node.rank,)
            peak = ops.make("max", x, axis=axes, keepdims=True, in_softmax=True)
            weights = ops.make("exp", ops.subtract(x, peak), name=node.name, in_softmax=True)
            return ops.multiply(weights, ops.divide(1, ops.reduce("sum", weights, axes)))
        case "nn.layer_norm":
            x, gamma, beta = node.inputs
            mean = _reduction(ops.reduce("mean", x, [-1]))
            spread = ops.add(_reduction(composites.variance(x, mean, [-1], True)), node.attrs["epsilon"])
            normal = ops.multiply(ops.subtract(x, mean), ops.make("rsqrt", spread))
            return ops.add(ops.multiply(normal, gamma), beta).named(node.name)
    return node


def decompose(graph: Graph) -> Graph:
    """Make padding explicit, and spell compound ops with elementwise ops and reductions."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        return new if new.is_const else _decomposed(new)

    return graph.rewrite(visit)


def split_long_reductions(graph: Graph) -> Graph:
    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if new.op not in traits.REDUCTIONS or inputs[0].size < _LONG_REDUCTION * new.size:
            return new
        outer, *inner = [axis for axis in new.attrs["axis"] if inputs[0].dims[axis] > 1]
        return ops.reduce(new.op, ops.reduce(new.op, inputs[0], inner), [outer])

    return graph.rewrite(visit)


def nest_concatenations(graph: Graph) -> Graph:
    """Build a concatenation on an earlier one of its leading fields, so that both can share their memory."""
    known: dict[tuple[Any, ...], Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node.op != "concatenate":
            return ops.rebuild(node, inputs)
        axis = node.attrs["axis"]
        shared = next((count for count in range(len(inputs), 1, -1) if (axis, *inputs[:count]) in known), 0)
        fields = [known[(axis, *inputs[:shared])], *inputs[shared:]] if shared else inputs
        return known.setdefault((axis, *inputs), ops.concatenate(fields, axis))

    return graph.rewrite(visit)


def merge_small_groups(graph: Graph, lanes: int) -> Graph:
    """Join a grouped convolution's groups, with zero weights between them, until each fills a vector."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if new.op not in traits.CONVS or not inputs[1].is_const or is_depthwise(new):
            return new
        groups, (outputs, depth, *taps) = new.attrs["groups"], inputs[1].dims
        width = outputs // groups
        factor = max(n for n in range(1, groups + 1) if groups % n == 0 and (n == 1 or n * width <= lanes))
        if factor == 1:
            return new
        weight = inputs[1].value.reshape(groups // factor, factor, width, 1, depth, -1)
        spread = weight * np.eye(factor, dtype=weight.dtype).reshape(factor, 1, factor, 1, 1)
        merged = ops.const(spread.reshape(outputs, factor * depth, *taps))
        return ops.make(new.op, inputs[0], merged, name=new.name, **{**new.attrs, "groups": groups // factor})

    return graph.rewrite(visit)


def pad_channels(graph: Graph, multiple: int) -> Graph:
    """Add input channels with zero weights to 8-bit convolutions, until each position starts on a whole word."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node.op in traits.CONVS and is_byte_layer(node) and node.attrs["groups"] == 1:
            widths = [(0, -node.inputs[0].dims[1] % multiple if axis == 1 else 0) for axis in range(node.rank)]
            inputs = [ops.pad(x, widths) for x in inputs]
        return ops.rebuild(node, inputs)

    return graph.rewrite(visit)


def is_depthwise(node: Node) -> bool:
    return (
        node.op in traits.CONVS and 1 < node.attrs["groups"] == node.inputs[1].dims[0] and node.inputs[1].dims[1] == 1
    )
