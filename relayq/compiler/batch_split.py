"""Finds the graph of one sample, where no op mixes the samples of a batch.

Every tensor but the constants is then as many equal blocks along its first axis, each from one sample alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..ir import Graph, Node, TensorType, ops, traits


class _MixesSamples(Exception):
    pass


def _require(condition: bool) -> None:
    if not condition:
        raise _MixesSamples


def _block_type(node: Node, batch: int) -> TensorType:
    _require(node.is_tensor and node.rank > 0 and node.dims[0] % batch == 0)
    return TensorType((node.dims[0] // batch, *node.dims[1:]), node.dtype)


def _broadcast_operand(node: Node, old: Node, new: Node, batch: int) -> Node:
    spans_batch = old.rank == node.rank and old.dims[0] == node.dims[0]
    if not old.is_const:
        _require(spans_batch)
    elif spans_batch:
        blocks = old.value.reshape(batch, *_block_type(old, batch).shape)
        _require(bool((blocks == blocks[0]).all()))
        return ops.const(blocks[0], old.dtype)
    return new


def _keeps_first_axis(node: Node) -> bool:
    """For ops whose other operands are constants."""
    attrs = node.attrs
    if node.op in traits.REDUCTIONS:
        return 0 not in attrs["axis"]
    match node.op:
        case "nn.dense" | "nn.batch_matmul" | "nn.layer_norm":
            return node.rank > 1
        case "nn.softmax" | "take":
            return attrs["axis"] > 0
        case "transpose":
            return attrs["axes"][0] == 0
        case "nn.pad":
            return not any(attrs["pad_width"][0])
        case "strided_slice":
            return attrs["ranges"][0] in (None, range(node.inputs[0].dims[0]))
    return node.op in traits.CONVS | traits.POOLS | {"reshape"}


def _on_one_sample(node: Node, inputs: list[Node], batch: int) -> Node:
    type_, attrs = _block_type(node, batch), dict[str, Any](node.attrs)
    varying = [not source.is_const for source in node.inputs]
    if (
        node.op in traits.ELEMENTWISE | {"broadcast_to"}
        or (node.op == "concatenate" and attrs["axis"] > 0)
        or (node.op == "nn.batch_matmul" and node.rank > 2)
    ):
        inputs = [_broadcast_operand(node, *pair, batch) for pair in zip(node.inputs, inputs, strict=True)]
    elif node.op == "take" and attrs["axis"] == 0:
        _require(varying == [False, True])
    else:
        _require(varying[:1] == [True] and not any(varying[1:]) and _keeps_first_axis(node))
    if node.op == "strided_slice":
        attrs["ranges"] = (None, *attrs["ranges"][1:])
    attrs.update({key: type_.shape for key in ("newshape", "shape") if key in attrs})
    return Node(node.op, tuple(inputs), attrs, type_, node.name)


def one_sample(graph: Graph, batch: int) -> Graph | None:
    """For a static graph. None unless each input and output is `batch` samples that are computed apart."""
    try:
        _require(not any(output.is_const for output in graph.outputs))
        inputs = {x: replace(x, type=_block_type(x, batch)) for x in graph.inputs}
        sample = graph.rewrite(lambda node, new: _on_one_sample(node, new, batch), replacing=inputs)
    except _MixesSamples:
        return None
    return replace(sample, inputs=tuple(inputs.values()))
