"""Tells the padding in a batch of sequences from its tokens, so that calibration can leave it out.

A mask may be computed in any way, so this goes by its effect: every query gives a padded key a very low score.
"""

from __future__ import annotations

import numpy as np

from ...ir import Array, Graph, Node, ops
from ...ir.branches import branches_of
from ...ir.node import Branch
from .scores import Scores, attention_scores

# Masks subtract 10,000 or more. A bias for positions stays well within this.
_MASKED = 500


def _zeros_like(product: Node) -> Node:
    """Return zeros as a column plus a row, which take no memory, and follow the operands' dynamic dimensions."""
    queries, keys = product.inputs
    has_all_heads = queries.shape[:-2] == product.shape[:-2]
    column = ops.reduce(ops.Sum, queries, [queries.rank - 1])
    row = ops.reduce(ops.Sum, keys, range(0 if has_all_heads else keys.rank - 2, keys.rank - 1))
    return ops.add(ops.multiply(column, 0), ops.multiply(row, 0))


def _best_of_each_key(scores: Scores) -> Node:
    """Return what the mask alone makes of the scores, as a maximum over the queries, which stores none of them."""
    between = set(scores.between)
    others = {x: x for source in between for x in source.inputs if x not in between}
    zeros = {x: _zeros_like(x) for x in scores.products}
    [masked] = Graph.of((), scores.softmax.inputs).rewrite(ops.rebuild, replacing=others | zeros).outputs
    best = ops.reduce(ops.Max, masked, [masked.rank - 2])
    return ops.reduce(ops.Max, best, range(1, best.rank - 1), keepdims=False)


def key_scores(graph: Graph) -> list[Node]:
    """Return the best score that each key gets in the first attention with a mask, for each branch that has one."""
    branches, firsts = branches_of(graph), dict[Branch, Scores]()
    for scores in attention_scores(graph):
        if any(x in graph.inputs for x in scores.between):
            firsts.setdefault(branches[scores.softmax], scores)
    return list(map(_best_of_each_key, firsts.values()))


def without_padding(data: Array, scores: Array) -> Array:
    """Return the rows of its tokens, if `data` is (batch, token, channel), or that with the first two as one."""
    length = scores.shape[1]
    if not data.size or not scores.size or not (data.ndim == 2 or (data.ndim == 3 and data.shape[1] == length)):
        return data
    rows = data.reshape(-1, data.shape[-1])
    # The heads may be part of the scores' first axis.
    if len(rows) % length or scores.size % len(rows):
        return data
    best = scores.reshape(len(rows) // length, -1, length).max(1)
    is_token = np.ravel(best > best.max(1, keepdims=True).astype("float64") - _MASKED)
    return rows[is_token] if is_token.any() and not is_token.all() else data
