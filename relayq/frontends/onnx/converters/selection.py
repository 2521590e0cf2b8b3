"""Converts ops that select elements by value. Each works at the largest size, and cuts its results last."""

from __future__ import annotations

from ....dialects.host_ops import boxes, indexing
from ....dialects.tensor import Tensor, concatenate, full, positions, stack, where
from ....ir import dims
from ..registry import OnnxCall, Runs, converts


@converts("TopK", Runs.HOST)
def _top_k(call: OnnxCall) -> tuple[Tensor, Tensor]:
    x, axis, _ = call[0], call.get("axis", -1), call.get("sorted", 1)
    count = call.get("k") if call.opset < 10 else call[1].length()
    if dims.is_less(x.shape[axis], count):
        raise ValueError(f"it asks for {count} of {x.shape[axis]} elements")
    return indexing.top_k(x, axis, count, bool(call.get("largest", 1)), call.name or call.op)


@converts("NonZero", Runs.HOST)
def _non_zero(call: OnnxCall) -> Tensor:
    return stack(indexing.non_zero(call[0]), 0)


@converts("Compress", Runs.HOST)
def _compress(call: OnnxCall) -> Tensor:
    x, axis = call[0], call.get("axis", None)
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis)
    return x.look_up(indexing.where_true(call[1]), axis)


@converts("Unique", Runs.HOST)
def _unique(call: OnnxCall) -> tuple[Tensor, ...]:
    return indexing.unique(call[0], call.get("axis", None), bool(call.get("sorted", 1)))


@converts("NonMaxSuppression", Runs.HOST)
def _non_max_suppression(call: OnnxCall) -> Tensor:
    corners, scores, (most, overlap, least) = call[0], call[1], map(call.optional, (2, 3, 4))
    if call.get("center_point_box", 0):
        center, size = corners.split(-1, 2)
        corners = concatenate([center - size / 2, center + size / 2], -1)
    if most is None or (most.is_const and most.value.item() <= 0) or 0 in scores.shape:
        return full((0, 3), 0, "int64")
    limit = most.value.item() if most.is_const else None
    kept = boxes.suppress(corners, scores, 0.0 if overlap is None else overlap.value.item(), least, limit, call.name)
    return boxes.listed(kept if most.is_const else where(positions(kept, 2) < most.reshape(), kept, -1))
