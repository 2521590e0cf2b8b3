"""Tells the padding in a batch of sequences from its tokens, so that calibration can leave it out.

A mask may be spelled in any way, so this goes by its effect: no query gives a padded key any weight.
"""

from __future__ import annotations

from ...ir import Array, Graph, Node, ops
from ...ir.graph import topological

_NO_WEIGHT = 1e-30


def _is_masked_attention(node: Node, graph: Graph) -> bool:
    if not (isinstance(node, ops.Softmax) and node.axis == node.rank - 1 >= 2):
        return False
    after_layers = topological(node.inputs, stop=ops.is_layer)
    has_product = any(isinstance(x, ops.BatchMatmul) for step in (node, *after_layers) for x in step.inputs)
    return has_product and any(x in graph.inputs for x in after_layers)


def key_weights(graph: Graph) -> list[Node]:
    """The most weight that each key gets in the first attention with a mask, if there is one."""
    softmax = next((node for node in graph.nodes if _is_masked_attention(node, graph)), None)
    return [ops.reduce(ops.Max, softmax, range(1, softmax.rank - 1), keepdims=False)] if softmax else []


def without_padding(data: Array, weights: Array) -> Array:
    """The rows of its tokens, if `data` is (batch, token, channel), or that with the first two as one."""
    length = weights.shape[1]
    if not data.size or not weights.size or not (data.ndim == 2 or (data.ndim == 3 and data.shape[1] == length)):
        return data
    rows = data.reshape(-1, data.shape[-1])
    # The heads may be part of the weights' first axis.
    if len(rows) % length or weights.size % len(rows):
        return data
    is_token = weights.reshape(len(rows) // length, -1, length).max(1).ravel() > _NO_WEIGHT
    return rows[is_token] if is_token.any() and not is_token.all() else data
