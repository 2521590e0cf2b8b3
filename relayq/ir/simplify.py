"""Rewrites that keep a graph's results and make it easier to quantize and to fuse."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from . import ops, traits
from .core import Graph, Node

_SMALL_CONSTANT = 4096


def merge_duplicates(graph: Graph) -> Graph:
    """Compute each value once."""
    known: dict[Hashable, Node] = {}

    def identity(node: Node) -> Hashable:
        return (node.type, node.value.tobytes()) if node.is_const and node.size <= _SMALL_CONSTANT else node

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if new.op in ("opaque", "const") or new.op in traits.LAYERS:
            return new
        return known.setdefault((new.op, *map(identity, new.inputs), *sorted(new.attrs.items())), new)

    return graph.rewrite(visit)


def absorb_reshapes(graph: Graph) -> Graph:
    """Give products the batch axes that Relay has to flatten, so that what follows them can fuse."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.reshape(inputs[0], node.attrs["newshape"]) if node.op == "reshape" else ops.rebuild(node, inputs)
        if new.op != "reshape" or not new.is_static or not graph.has_one_use(node.inputs[0]):
            return new
        product = new.inputs[0]
        if product.op == "nn.dense" and new.shape[-1:] == product.shape[-1:] and new.rank > product.rank:
            data, weight = product.inputs
            return ops.rebuild(product, [ops.reshape(data, (*new.dims[:-1], data.dims[-1])), weight])
        is_stack = product.op == "nn.batch_matmul" and all(x.shape[:-2] == product.shape[:-2] for x in product.inputs)
        if is_stack and new.shape[-2:] == product.shape[-2:]:
            return ops.rebuild(product, [ops.reshape(x, new.dims[:-2] + x.dims[-2:]) for x in product.inputs])
        return new

    return graph.rewrite(visit)


def _per_output_channel(constant: Node, layer: Node) -> Any:
    """`constant` as one value for each of `layer`'s output channels, or None if it varies along another axis."""
    if not constant.is_const or constant.rank > layer.rank:
        return None
    channels = layer.inputs[1].dims[0]
    shape = (1,) * (layer.rank - constant.rank) + constant.dims
    along_channels = shape[1 if layer.op in traits.CONVS else -1]
    fits = constant.size == along_channels and along_channels in (1, channels)
    return np.broadcast_to(constant.value.reshape(-1), channels) if fits else None


def fold_scales(graph: Graph) -> Graph:
    """Merge batch norms and other constant scales and shifts into the layer before them."""

    def is_foldable_layer(node: Node) -> bool:
        return node.op in traits.LAYERS - {"nn.batch_matmul"} and node.inputs[1].is_const and node.is_float

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if new.op not in ("add", "multiply") or not any(x.is_const for x in inputs):
            return new
        position = int(inputs[0].is_const)
        source, constant = inputs[position], inputs[1 - position]
        has_bias = source.op == "add" and source.inputs[1].is_const
        layer = source.inputs[0] if has_bias else source
        if not is_foldable_layer(layer) or layer.type != new.type or not np.isfinite(constant.value).all():
            return new
        if new.op == "add" and not has_bias:
            if not graph.has_one_use(node.inputs[position]):
                return new
            private.add(biased := ops.add(layer, constant))
            return biased
        if not graph.has_one_use(node.inputs[position]) or (has_bias and source not in private):
            return new
        if new.op == "multiply":
            factors, weight = _per_output_channel(constant, layer), layer.inputs[1]
            if factors is None:
                return new
            scaled = ops.const(weight.value * factors.reshape(-1, *[1] * (weight.rank - 1)), name=weight.name)
            layer = ops.rebuild(layer, [layer.inputs[0], scaled])
        if not has_bias:
            return layer
        private.add(biased := ops.add(layer, ops.make(new.op, source.inputs[1], constant)))
        return biased

    private: set[Node] = set()  # bias additions whose layer has no other reader
    return graph.rewrite(visit)
