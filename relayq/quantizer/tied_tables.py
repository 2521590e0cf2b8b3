"""Looks tokens up in the quantized weights of the head that their table is tied to, so that a file holds those once."""

from __future__ import annotations

import numpy as np

from ..ir import Array, Graph, Node, ops
from ..ir.quantized import Hadamard
from ..ir.quantized.rotation import signs
from ..rules import embeddings
from .calibration.group_scales import in_groups


def tied_layers(graph: Graph) -> dict[Node, ops.Dense]:
    """Return, for each lookup of rows in a table, a dense layer whose weights are that table."""
    layers = [x for x in graph.nodes if isinstance(x, ops.Dense) and x.has_matrices]
    lookups = (x for x in graph.nodes if isinstance(x, ops.Take) and embeddings.is_lookup(x) and x.axis == 0)
    return {
        lookup: layer
        for lookup in lookups
        for layer in layers
        if layer.inputs[1].type == lookup.inputs[0].type
        and np.array_equal(layer.inputs[1].value, lookup.inputs[0].value)
    }


def looked_up(lookup: Node, indices: Node, weights: Node, smoothing: Array) -> Node:
    """Return float rows of `weights`, which are (group, element, output), and were smoothed and rotated."""
    assert weights.quantization
    (count, size, outputs), length = weights.dims, lookup.inputs[0].dims[1]
    rows = lookup.with_inputs([ops.const(np.ascontiguousarray(weights.value.reshape(-1, outputs).T)), indices])
    scales = ops.take(ops.const(np.ascontiguousarray(weights.quantization.static_scale[:, 0].T)), indices, 0)
    tokens = indices.size if indices.is_static else -1
    groups = ops.multiply(
        ops.reshape(ops.cast(rows, "float32"), (tokens, count, size)), ops.reshape(scales, (tokens, count, 1))
    )
    factors = in_groups(np.broadcast_to(1 / smoothing, length), size) * signs(size)
    real = ops.multiply(Hadamard((groups, ops.const(np.ones((count, size), "float32")))).folded(), factors)
    flat = ops.reshape(real, (tokens, count * size))
    flat = ops.slice_axis(flat, 1, range(length)) if length < count * size else flat
    return ops.Unflatten.of(flat, rows)
