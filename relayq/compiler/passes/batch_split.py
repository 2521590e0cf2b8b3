"""Finds the graph of one sample, where no op mixes the samples of a batch.

Every tensor but the constants is then as many equal blocks along its first axis, each from one sample alone.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import Graph, Mismatch, Node, ops
from ...ir.checks.status import Status
from ...ir.passes.manager import explain


def _block_shape(node: Node, batch: int) -> tuple[int, ...]:
    return (node.dims[0] // batch, *node.dims[1:])


def _broadcasts_operands(node: Node) -> bool:
    return (
        isinstance(node, ops.Elementwise | ops.BroadcastTo)
        or (isinstance(node, ops.Concatenate) and node.axis > 0)
        or (isinstance(node, ops.BatchMatmul) and node.rank > 2)
    )


def _spans_batch(operand: Node, node: Node) -> bool:
    return operand.rank == node.rank and operand.dims[0] == node.dims[0]


def _is_same_for_each_sample(constant: Node, batch: int) -> bool:
    blocks = constant.value.reshape(batch, *_block_shape(constant, batch))
    return bool((blocks == blocks[0]).all())


def _keeps_samples_apart(node: Node, batch: int) -> bool:
    if node.is_const or isinstance(node, Status):
        return True
    if not (node.is_tensor and node.rank > 0 and node.dims[0] % batch == 0):
        return False
    if _broadcasts_operands(node):
        return all(
            (not x.is_const or _is_same_for_each_sample(x, batch)) if _spans_batch(x, node) else x.is_const
            for x in node.inputs
        )
    varying = [not source.is_const for source in node.inputs]
    if isinstance(node, ops.Take) and node.axis == 0:
        return varying == [False, True]
    reads_one_batch = varying[:1] == [True] and not any(varying[1:])
    return node.is_leaf or (reads_one_batch and isinstance(node, ops.Op) and node.keeps_samples_apart)


def _on_one_sample(node: Node, inputs: list[Node], batch: int) -> Node:
    if _broadcasts_operands(node):
        for position, x in enumerate(node.inputs):
            if x.is_const and _spans_batch(x, node):
                inputs[position] = ops.const(x.value[: x.dims[0] // batch], x.dtype)
    match node:
        case ops.StridedSlice():
            return replace(node, inputs=tuple(inputs), ranges=(None, *node.ranges[1:]))
        case ops.Reshape():
            return replace(node, inputs=tuple(inputs), newshape=_block_shape(node, batch))
        case ops.BroadcastTo():
            return replace(node, inputs=tuple(inputs), out_shape=_block_shape(node, batch))
    return node.with_inputs(inputs)


def one_sample(graph: Graph, batch: int) -> Graph | None:
    """Return the static `graph` for one of its `batch` samples, or None if it doesn't compute them independently."""
    shared = [x for x in graph.outputs if x.is_const] or [x for x in graph.nodes if not _keeps_samples_apart(x, batch)]
    if shared:
        cause = Mismatch(f"{shared[0].name or shared[0].op_name!r}, which is not computed for each sample apart")
        explain("The model's batch is not split among threads", cause)
        return None
    inputs = {x: ops.var(x.name, _block_shape(x, batch), x.dtype) for x in graph.inputs}
    sample = graph.rewrite(lambda node, new: _on_one_sample(node, new, batch), replacing=inputs)
    return replace(sample, inputs=tuple(inputs.values()))
