"""Reduces a graph to the few kinds of op that have kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...compat import Target
from ...dialects import dialect
from ...ir import Graph, Mismatch, Node, dims, ops
from ...ir.ops import lowest
from .dynamic_shapes.nodes import Carried, Merge, Repeat
from .empty import is_always_empty, pad_products
from .padding import Bordered, SpareChannels

# A reduction of this many elements to a few is split in two, so that threads can share the first part.
_LONG_REDUCTION = 1 << 15


def lacks_kernels(node: Node) -> Mismatch | None:
    """Say why no kernel can take `node`'s type, if none can."""
    if node.is_tensor and node.dtype == "bfloat16":
        return Mismatch("a tensor of bfloat16")
    is_filler = isinstance(node, ops.BroadcastTo) and node.inputs[0].is_const
    if not (node.is_leaf or is_filler or isinstance(node, Merge | Carried | Repeat)) and any(
        map(is_always_empty, (node, *node.inputs))
    ):
        return Mismatch(f"{node.op_name} of an empty tensor")
    return Mismatch("an input that is a tuple") if isinstance(node, ops.Var) and not node.is_tensor else None


def lower_opaque(graph: Graph, target: Target) -> Graph | Mismatch:
    """Have TVM supply the kernels of the ops that the graph doesn't know, if every node can have a kernel."""
    if mismatch := next(filter(None, map(lacks_kernels, graph.nodes)), None):
        return mismatch

    def visit(node: Node, inputs: list[Node]) -> Node | Mismatch:
        new = ops.rebuild(node, inputs)
        if not isinstance(new, ops.Opaque):
            return new
        if isinstance(lowered := dialect.lower(new, graph, target), Mismatch):
            return lowered
        parts = Graph.of((), [lowered]).try_rewrite(visit, keep=inputs)
        return parts if isinstance(parts, Mismatch) else parts.outputs[0]

    return pad_products(graph).try_rewrite(visit)


def widen_float16(graph: Graph) -> Graph:
    """Compute in float32. Kernels only move float16, and convert it to and from that."""

    def wide(x: Node) -> Node:
        return ops.cast(x, "float32") if x.dtype == "float16" else x

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, ops.Op) or isinstance(node, ops.View | ops.Concatenate):
            return ops.rebuild(node, inputs)
        if all(x.dtype != "float16" for x in (node, *inputs)):
            return ops.rebuild(node, inputs)
        if isinstance(node, ops.Cast):
            return ops.cast(ops.cast(inputs[0], "float32"), node.dtype).named(node.name)
        if isinstance(node, ops.Layer) and node.is_float:
            return ops.cast(replace(node, inputs=tuple(map(wide, inputs)), out_dtype="float32"), node.dtype)
        return ops.cast(ops.rebuild(node, list(map(wide, inputs))), node.dtype)

    return graph.rewrite(visit)


def _counts_from_zero(x: Node) -> bool:
    if isinstance(x, ops.Count):
        return x.start == 0
    return x.is_const and (x.rank, x.dtype) == (1, "int64") and np.array_equal(x.value, np.arange(x.size))


def drop_checking_takes(graph: Graph) -> Graph:
    """An importer checks indices by looking them up in 0, 1, 2... Once the status has the check, that is a clip."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not (isinstance(node, ops.Take) and node.is_checked and _counts_from_zero(inputs[0])):
            return ops.rebuild(node, inputs)
        last = ops.value_of(inputs[0].shape[0] - 1)
        return ops.binary(ops.Maximum, ops.Minimum.of(ops.cast(inputs[1], "int64"), last), 0)

    return graph.rewrite(visit)


def takes_to_slices(graph: Graph) -> Graph:
    """Turn each gather of evenly spaced indices into a slice. Importers write slices of dynamic axes so."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not (isinstance(new, ops.Take) and inputs[1].is_const and inputs[1].rank == 1):
            return new
        if not isinstance(inputs[0].shape[new.axis], int):
            return new
        indices = inputs[1].value.astype("int64").clip(0, inputs[0].dims[new.axis] - 1)
        first, step = int(indices[0]), int(indices[1] - indices[0]) if len(indices) > 1 else 1
        if not step or (np.diff(indices) != step).any():
            return new
        return ops.slice_axis(inputs[0], new.axis, range(first, first + step * len(indices), step))

    return graph.rewrite(visit)


def _power(node: Node) -> Node:
    base, exponent = node.inputs
    if not exponent.is_const or exponent.size != 1 or node.type != base.type:
        return node
    if exponent.value.item() == 0.5:
        # A power differs from a square root at -0 and at minus infinity.
        root = ops.Abs.of(ops.Sqrt.of(base))
        return ops.Where.of(ops.binary(ops.Equal, base, -math.inf), ops.const(math.inf, base.dtype), root)
    if exponent.value.item() not in (2, 3):
        return node
    square = ops.multiply(base, base)
    return square if exponent.value.item() == 2 else ops.multiply(square, base)


def _reduction(node: ops.Reduction) -> Node:
    if isinstance(node, ops.Mean):
        total = ops.reduce(ops.Sum, node.inputs[0], node.axis).named(node.name)
        return ops.reshape(ops.divide(total, ops.cast(ops.value_of(node.count), node.dtype)), node.shape)
    return ops.reshape(replace(node, keepdims=True), node.shape)


def is_compound(node: Node, has_kernel: Callable[[Node], bool]) -> bool:
    """Return whether `decompose` must replace it. Quantize waits until its signedness is chosen."""
    if isinstance(node, ops.Composite):
        return not (isinstance(node, ops.StorageCast) or has_kernel(node))
    if isinstance(node, ops.Reduction):
        return isinstance(node, ops.Mean) or not node.keepdims
    is_padded = isinstance(node, ops.Window) and any(node.padding) and not isinstance(node, Bordered)
    return isinstance(node, ops.If) or is_padded


def _decomposed(node: Node) -> Node:
    match node:
        case ops.Composite():
            return node.decomposed()
        case ops.Reduction():
            return _reduction(node)
        case ops.Window():
            fill = lowest(node.dtype) if isinstance(node, ops.MaxPool) else 0
            padded = ops.pad_spatial(node.inputs[0], node.padding, fill)
            return replace(node, inputs=(padded, *node.inputs[1:]), padding=(0,) * len(node.padding))
    condition, *branches = node.inputs
    return ops.Where.of(ops.reshape(ops.cast(condition, "bool"), ()), *branches)


def decompose(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Make padding explicit, and decompose compound ops into elementwise ops and reductions."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not is_compound(new, has_kernel):
            return _power(new) if isinstance(new, ops.Power) else new
        return Graph.of((), [_decomposed(new)]).rewrite(visit, replacing={x: x for x in inputs}).outputs[0]

    return graph.rewrite(visit)


def split_long_reductions(graph: Graph) -> Graph:
    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not isinstance(new, ops.Reduction) or dims.estimate(new.count) < _LONG_REDUCTION:
            return new
        outer, *inner = [axis for axis in new.axis if inputs[0].shape[axis] != 1]
        return ops.reduce(type(new), ops.reduce(type(new), inputs[0], inner), [outer])

    return graph.rewrite(visit)


def nest_concatenations(graph: Graph) -> Graph:
    """Build a concatenation on an earlier one of its leading fields, so that both can share their memory."""
    known: dict[tuple[int | Node, ...], Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, ops.Concatenate):
            return ops.rebuild(node, inputs)
        axis = node.axis
        shared = next((count for count in range(len(inputs), 1, -1) if (axis, *inputs[:count]) in known), 0)
        fields = [known[(axis, *inputs[:shared])], *inputs[shared:]] if shared else inputs
        return known.setdefault((axis, *inputs), ops.concatenate(fields, axis))

    return graph.rewrite(visit)


def merge_small_groups(graph: Graph, lanes: int) -> Graph:
    """Join a grouped convolution's groups, with zero weights between them, until each fills a vector."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not isinstance(new, ops.Conv) or not inputs[1].is_const or new.is_depthwise:
            return new
        groups, (outputs, depth, *taps) = new.groups, inputs[1].dims
        width = outputs // groups
        factor = max(n for n in range(1, groups + 1) if groups % n == 0 and (n == 1 or n * width <= lanes))
        if factor == 1:
            return new
        weight = inputs[1].value.reshape(groups // factor, factor, width, 1, depth, -1)
        spread = weight * np.eye(factor, dtype=weight.dtype).reshape(factor, 1, factor, 1, 1)
        merged = ops.const(spread.reshape(outputs, factor * depth, *taps))
        return replace(new, inputs=(inputs[0], merged), groups=groups // factor)

    return graph.rewrite(visit)


def pad_channels(graph: Graph, multiple: int) -> Graph:
    """Add input channels with zero weights to integer convolutions, until their number is a `multiple`."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.Conv) and (node.multiplies_bytes or node.multiplies_int16) and node.groups == 1:
            widths = tuple((0, -node.inputs[0].dims[1] % multiple if axis == 1 else 0) for axis in range(node.rank))
            if any(widths[1]):
                inputs = [SpareChannels((inputs[0],), pad_width=widths, pad_value=0), ops.pad(inputs[1], widths)]
        return ops.rebuild(node, inputs)

    return graph.rewrite(visit)
