"""Rewrites that keep a graph's results and make it easier to quantize and to fuse."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from .. import ops
from ..branches import branches_of
from ..graph import Graph
from ..node import Branch, Composite, Node
from ..types import Array

_SMALL_CONSTANT = 4096


def _are_related(a: Branch, b: Branch) -> bool:
    """Return whether one branch holds the other, or they are the two sides of one `if`."""
    return a <= b or b <= a or len({condition for condition, _ in a ^ b}) == 1


def merge_duplicates(graph: Graph) -> Graph:
    """Compute each value once, unless its twins lie in unrelated branches, outside which it may not be computable."""
    known, branches = dict[Hashable, list[tuple[Branch, Node]]](), branches_of(graph)

    def identity(node: Node) -> Hashable:
        return (node.type, node.value.tobytes()) if node.is_const and node.size <= _SMALL_CONSTANT else node

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if isinstance(new, ops.Opaque | ops.Constant | ops.Layer):
            return new
        twins = known.setdefault((new.op, *map(identity, new.inputs), *sorted(new.attrs.items())), [])
        twins.append((own := branches[node], new))
        return next(twin for branch, twin in twins if _are_related(branch, own))

    return graph.rewrite(visit)


def share_weights(graph: Graph) -> Graph:
    """Give dense layers with equal weights one constant. Reading a module makes a copy for each."""
    known: dict[Hashable, list[Node]] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.Dense) and (weight := inputs[1]).is_const:
            alike = known.setdefault((weight.type, weight.value[:1].tobytes()), [])
            inputs[1] = next((x for x in alike if np.array_equal(x.value, weight.value)), weight)
            alike += [weight] * (inputs[1] not in alike)
        return ops.rebuild(node, inputs)

    return graph.rewrite(visit)


def absorb_reshapes(graph: Graph) -> Graph:
    """Give products the batch axes that Relay has to flatten, so that what follows them can fuse."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.reshape(inputs[0], node.newshape) if isinstance(node, ops.Reshape) else ops.rebuild(node, inputs)
        if not isinstance(new, ops.Reshape) or -1 in new.newshape or not graph.has_one_use(node.inputs[0]):
            return new
        product = new.inputs[0]
        if new.is_static and not all(x.is_static for x in product.inputs):
            return new
        if isinstance(product, ops.Dense) and new.shape[-1:] == product.shape[-1:] and new.rank > product.rank:
            data, weight = product.inputs
            return ops.rebuild(product, [ops.reshape(data, (*new.shape[:-1], data.shape[-1])), weight])
        is_stack = isinstance(product, ops.BatchMatmul) and all(
            x.shape[:-2] == product.shape[:-2] for x in product.inputs
        )
        if is_stack and new.shape[-2:] == product.shape[-2:]:
            return ops.rebuild(product, [ops.reshape(x, new.shape[:-2] + x.shape[-2:]) for x in product.inputs])
        return new

    return graph.rewrite(visit)


def hoist_over_reshapes(graph: Graph) -> Graph:
    """Do what treats all elements alike before a reshape, where it fuses with the op that computes them."""
    private: set[Node] = set()  # the new reshapes that are the only reader of their operand

    def visit(node: Node, inputs: list[Node]) -> Node:
        new, [first, *others] = ops.rebuild(node, inputs), inputs or [node]
        is_uniform = isinstance(new, ops.Elementwise) and all(x.is_const and not x.rank for x in others)
        if is_uniform and first in private and graph.has_one_use(node.inputs[0]):
            private.add(new := first.with_inputs([new.with_inputs([first.inputs[0], *others])]))
        elif isinstance(new, ops.Reshape) and not new.inputs[0].is_leaf and graph.has_one_use(node.inputs[0]):
            private.add(new)
        return new

    return graph.rewrite(visit)


def _per_output_channel(constant: Node, layer: ops.Layer) -> Array | None:
    """Return `constant` as one value for each of `layer`'s output channels, or None if it varies along another axis."""
    if not constant.is_const or constant.rank > layer.rank:
        return None
    channels = layer.inputs[1].dims[0]
    shape = (1,) * (layer.rank - constant.rank) + constant.dims
    along_channels = shape[layer.channel_axis]
    fits = constant.size == along_channels and along_channels in (1, channels)
    return np.broadcast_to(constant.value.reshape(-1), channels) if fits else None


def fold_scales(graph: Graph) -> Graph:
    """Merge batch norms and other constant scales and shifts into the layer before them."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not isinstance(new, ops.Add | ops.Multiply) or not any(x.is_const for x in inputs):
            return new
        position = int(inputs[0].is_const)
        source, constant = inputs[position], inputs[1 - position]
        has_bias = isinstance(source, ops.Add) and source.inputs[1].is_const
        layer = source.inputs[0] if has_bias else source
        if not (isinstance(layer, ops.Layer) and layer.has_matrices and layer.is_float):
            return new
        if layer.type != new.type or not np.isfinite(constant.value).all():
            return new
        if isinstance(new, ops.Add) and not has_bias:
            if not graph.has_one_use(node.inputs[position]):
                return new
            private.add(biased := ops.add(layer, constant))
            return biased
        if not graph.has_one_use(node.inputs[position]) or (has_bias and source not in private):
            return new
        if isinstance(new, ops.Multiply):
            factors, weight = _per_output_channel(constant, layer), layer.inputs[1]
            if factors is None:
                return new
            scaled = ops.const(weight.value * factors.reshape(-1, *[1] * (weight.rank - 1)), name=weight.name)
            layer = ops.rebuild(layer, [layer.inputs[0], scaled])
        if not has_bias:
            return layer
        private.add(biased := ops.add(layer, type(new).of(source.inputs[1], constant)))
        return biased

    private: set[Node] = set()  # bias additions whose layer has no other reader
    return graph.rewrite(visit)


def _offset(node: Node) -> Array | None:
    """Return what `node` adds to its first operand, an integer one, if that is all it does."""
    if not isinstance(node, ops.Add | ops.Subtract) or "int" not in node.dtype:
        return None
    data, constant = node.inputs
    if not constant.is_const or node.shape != data.shape:
        return None
    return constant.value if isinstance(node, ops.Add) else np.negative(constant.value)


def merge_bounds(graph: Graph) -> Graph:
    """Drop a maximum or a minimum with one number, if the clip after it can do its work."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        node = node.with_inputs(inputs)
        while isinstance(node, ops.Clip) and isinstance(inner := node.inputs[0], ops.Maximum | ops.Minimum):
            x, bound = inner.inputs
            if not (bound.is_const and bound.size and x.type == inner.type):
                break
            if not node.a_min <= (number := bound.value.min().item()) == bound.value.max() <= node.a_max:
                break
            node = replace(node, inputs=(x,), **{"a_min" if isinstance(inner, ops.Maximum) else "a_max": number})
        return node

    return graph.rewrite(visit)


def merge_offsets(graph: Graph) -> Graph:
    """Add consecutive constants to integers in one op, which is exact even where they wrap."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if (second := _offset(new)) is None or (first := _offset(inputs[0])) is None:
            return new
        return ops.add(inputs[0].inputs[0], np.add(first, second))

    return graph.rewrite(visit)


def expand(graph: Graph, chosen: Callable[[Composite], bool]) -> Graph:
    """Decompose the `chosen` composite ops into simpler ones."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        return new.decomposed() if isinstance(new, Composite) and chosen(new) else new

    # The inputs of a loop's body are nodes of the graph around it.
    return graph.rewrite(visit, keep=graph.inputs)
