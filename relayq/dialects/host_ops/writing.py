"""Replaces each host op by the dialect's own ops, so that TVM alone compiles a module. `reading` undoes that."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from ...compat import HAS_RELAY, Expr, TvmObject
from ...ir import Graph, Node, Shape, TensorType, ops
from ...ir.shapes import sizes
from ..tensor import Tensor, concatenate, of
from .boxes import to_inclusive


def _call(node: Node, op: str, write: Callable[..., Expr], inputs: Sequence[Tensor], shape: Shape) -> Tensor:
    operands, declared = tuple(x.node for x in inputs), TensorType(shape, node.dtype)
    return of(ops.Opaque(operands, callee=op, write=lambda args: write(*args), declared=declared, name=node.name))


def _top_k(namespace: TvmObject, node: ops.TopK, x: Tensor) -> Tensor:
    # Relax asks whether to descend, and Relay whether to ascend.
    axis, direction = node.axis, node.largest != HAS_RELAY
    if node.count is None:
        return _call(node, "argsort", lambda x: namespace.argsort(x, axis, direction, "int64"), [x], node.shape)
    return _call(
        node, "topk", lambda x: namespace.topk(x, node.count, axis, "indices", direction, "int64"), [x], node.shape
    )


def _cumulative(namespace: TvmObject, node: ops.Cumulative, x: Tensor) -> Tensor:
    op, axis, length = node.op.removeprefix("relayq."), node.axis, x.shape[node.axis]
    # TVM's kernel ends the process if the axis is empty, as a dynamic one may be.
    padded = x if isinstance(length, int) else x.pad_axis(axis, 0, 1)
    return _call(node, op, lambda x: getattr(namespace, op)(x, axis, None, False), [padded], padded.shape).slice(
        axis, 0, length
    )


def _scatter(namespace: TvmObject, node: ops.Scatter, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """TVM doesn't clip indices."""
    inputs = [x, rows.clip(0, x.shape[0] - 1).unsqueeze(1).broadcast_to(updates.shape), updates]
    return _call(
        node, "scatter_elements", lambda *args: namespace.scatter_elements(*args, 0, node.reduction), inputs, x.shape
    )


def _suppression(
    vision: TvmObject, node: ops.NonMaxSuppression, boxes: Tensor, scores: Tensor, *groups: Tensor
) -> Tensor:
    """TVM's op has a batch of lists, whose rows are here a score, four corners and any group."""
    images, classes, count = scores.shape
    shared = [x.unsqueeze(1) for x in (boxes, *(x.unsqueeze(-1) for x in groups))]
    rows = concatenate([scores.unsqueeze(-1), *(x.broadcast_to((*scores.shape, x.shape[-1])) for x in shared)], -1)
    lists = rows.reshape(images * classes, count, rows.shape[-1])

    def write(rows: Expr) -> Expr:
        counted = vision.get_valid_counts(rows, node.least, id_index=-1, score_index=0)
        valid, columns = (counted[1], counted[0], counted[2]), {"coord_start": 1, "score_index": 0}
        options = node.limit or -1, to_inclusive(node.overlap), not groups
        return vision.non_max_suppression(*valid, *options, id_index=5 if groups else -1, **columns)[0]

    kept = _call(node, "vision.non_max_suppression", write, [lists], lists.shape[:2])
    return kept.slice(1, 0, node.shape[-1]).reshape(*node.shape)


def _on_regions(vision: TvmObject, node: ops.OnRegions, x: Tensor, regions: Tensor) -> Tensor:
    """TVM doesn't clip an image's number."""
    op, options = node.op.removeprefix("relayq."), dict[str, object]()
    if isinstance(node, ops.RoiAlign):
        options = {"sample_ratio": node.sample_ratio or -1, "mode": node.mode}
        options |= {"aligned": True} if node.may_be_thin else {}

    def write(*args: Expr) -> Expr:
        return getattr(vision, op)(*args, node.pooled_size, node.spatial_scale, **options)

    safe = concatenate([regions.slice(1, 0, 1).clip(0, x.shape[0] - 1), regions.slice(1, 1, 4)], 1)
    return _call(node, f"vision.{op}", write, [x, safe], node.shape)


def _in_dialect(namespace: TvmObject, node: Node) -> Node:
    args = list(map(Tensor, node.inputs))
    match node:
        case ops.TopK():
            return _top_k(namespace, node, *args).node
        case ops.Cumulative():
            return _cumulative(namespace, node, *args).node
        case ops.Scatter():
            return _scatter(namespace, node, *args).node
        case ops.NonMaxSuppression():
            return _suppression(namespace.vision, node, *args).node
        case ops.OnRegions():
            return _on_regions(namespace.vision, node, *args).node
    return node


def _on_equal_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """Keep the node's type. Inferred again, a broadcast would have a new symbol, which later ops don't name."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node
    object.__setattr__(twin := copy.copy(node), "inputs", tuple(inputs))
    if isinstance(node, ops.Loop):
        captured = dict(zip(node.inputs[len(node.state) :], inputs[len(node.state) :], strict=True))
        object.__setattr__(
            twin, "results", Graph.of((), node.results).rewrite(_on_equal_inputs, replacing=captured).outputs
        )
    return twin


def without_host_ops(namespace: TvmObject, graph: Graph) -> Graph:
    """`namespace` has TVM's constructors of ops."""
    if not any(isinstance(x, ops.HostOp) for x in graph.nodes):
        return graph

    def visit(node: Node, inputs: list[Node]) -> Node:
        # This only notes which tensor has each dynamic dimension.
        sizes.tracked(new := _in_dialect(namespace, _on_equal_inputs(node, inputs)))
        return new

    with sizes.tracking():
        for x in graph.inputs:
            sizes.tracked(x)
        return graph.rewrite(visit, keep=graph.inputs)
