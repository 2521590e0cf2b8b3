"""Finds the graph of one sample, where no op mixes the samples of a batch.

Every tensor but the constants is then as many equal blocks along its first axis, each from one sample alone.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import Graph, Node, ops
from ...ir.checks.status import Status


class _MixesSamples(Exception):
    pass


def _require(condition: bool) -> None:
    if not condition:
        raise _MixesSamples


def _block_shape(node: Node, batch: int) -> tuple[int, ...]:
    _require(node.is_tensor and node.rank > 0 and node.dims[0] % batch == 0)
    return (node.dims[0] // batch, *node.dims[1:])


def _broadcast_operand(node: Node, old: Node, new: Node, batch: int) -> Node:
    spans_batch = old.rank == node.rank and old.dims[0] == node.dims[0]
    if not old.is_const:
        _require(spans_batch)
    elif spans_batch:
        blocks = old.value.reshape(batch, *_block_shape(old, batch))
        _require(bool((blocks == blocks[0]).all()))
        return ops.const(blocks[0], old.dtype)
    return new


def _on_one_sample(node: Node, inputs: list[Node], batch: int) -> Node:
    if isinstance(node, Status):
        return node.with_inputs(inputs)
    shape, varying = _block_shape(node, batch), [not source.is_const for source in node.inputs]
    if (
        isinstance(node, ops.Elementwise | ops.BroadcastTo)
        or (isinstance(node, ops.Concatenate) and node.axis > 0)
        or (isinstance(node, ops.BatchMatmul) and node.rank > 2)
    ):
        inputs = [_broadcast_operand(node, *pair, batch) for pair in zip(node.inputs, inputs, strict=True)]
    elif isinstance(node, ops.Take) and node.axis == 0:
        _require(varying == [False, True])
    else:
        _require(
            varying[:1] == [True] and not any(varying[1:]) and isinstance(node, ops.Op) and node.keeps_samples_apart
        )
    match node:
        case ops.StridedSlice():
            return replace(node, inputs=tuple(inputs), ranges=(None, *node.ranges[1:]))
        case ops.Reshape():
            return replace(node, inputs=tuple(inputs), newshape=shape)
        case ops.BroadcastTo():
            return replace(node, inputs=tuple(inputs), out_shape=shape)
    return node.with_inputs(inputs)


def one_sample(graph: Graph, batch: int) -> Graph | None:
    """For a static graph. None unless each input and output is `batch` samples that are computed apart."""
    try:
        _require(not any(output.is_const for output in graph.outputs))
        inputs = {x: ops.var(x.name, _block_shape(x, batch), x.dtype) for x in graph.inputs}
        sample = graph.rewrite(lambda node, new: _on_one_sample(node, new, batch), replacing=inputs)
    except _MixesSamples:
        return None
    return replace(sample, inputs=tuple(inputs.values()))
