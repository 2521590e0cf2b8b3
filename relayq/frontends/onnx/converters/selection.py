"""Converts ops that select elements by value. Each works at the largest size, and cuts its results last."""

from __future__ import annotations

import numpy as np

from ....compat import Expr
from ....dialects import dialect
from ....dialects.tensor import Tensor, arange, concatenate, full, stack, where
from ....ir import Dim, dims, ops
from .. import tvm_ops
from ..registry import OnnxCall, Runs, converts
from .indexing import checked, gather_elements

_MANY_SCORES = 1 << 14


@converts("TopK", Runs.TVM)
def _top_k(call: OnnxCall) -> tuple[Tensor, Tensor]:
    x, axis, _ = call[0], call.get("axis", -1), call.get("sorted", 1)
    count = call.get("k") if call.opset < 10 else call[1].length()
    if dims.is_less(x.shape[axis], count):
        raise ValueError(f"it asks for {count} of {x.shape[axis]} elements")
    indices = tvm_ops.best(x, axis, count, bool(call.get("largest", 1))).named(call.name)
    if dims.is_less(x.shape[axis], count) is None:
        # TVM's kernel doesn't check that there are so many.
        indices = indices.take(checked(call, arange(count), x.shape[axis], may_be_negative=False), axis)
    return gather_elements(x, indices, axis), indices


def _unravel(places: Tensor, shape: tuple[Dim, ...]) -> list[Tensor]:
    wholes = [places / dims.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return [wholes[0], *(whole - outer * dim for whole, outer, dim in zip(wholes[1:], wholes, shape[1:], strict=False))]


@converts("NonZero", Runs.TVM)
def _non_zero(call: OnnxCall) -> Tensor:
    x = call[0]
    places = tvm_ops.where_true(x.astype("bool").reshape(x.size))
    return stack(_unravel(places, x.shape or (1,)), 0)


def _along_axis_or_flat(call: OnnxCall) -> tuple[Tensor, int]:
    x, axis = call[0], call.get("axis", None)
    return (x.reshape(x.size), 0) if axis is None else (x, x.axis(axis))


@converts("Compress", Runs.TVM)
def _compress(call: OnnxCall) -> Tensor:
    x, axis = _along_axis_or_flat(call)
    return x.look_up(tvm_ops.where_true(call[1]), axis)


def _inverse(order: Tensor, values: Tensor) -> Tensor:
    return tvm_ops.scatter(full(order.shape, 0, "int64"), order, values, 0)


@converts("Unique", Runs.TVM)
def _unique(call: OnnxCall) -> tuple[Tensor, ...]:
    x, axis = _along_axis_or_flat(call)
    length = x.shape[axis]
    rows, order = x.move_axis(axis, 0).reshape(length, dims.product(x.with_length(axis))), arange(length)
    rows = rows.astype("uint8") if x.dtype == "bool" else rows
    for column in reversed(range(rows.fixed(1))):
        order = order.take(tvm_ops.argsort(rows.index(1, column).take(order, 0)), 0)
    ordered, earlier = (rows.take(order.take(arange(length) - shift, 0), 0) for shift in (0, 1))
    differs = ordered.differs(earlier) & (ordered.equals(ordered) | earlier.equals(earlier))
    is_first = differs.reduce(ops.Max, [1], keepdims=False) | arange(length).equals(0)
    starts, count = tvm_ops.compact(is_first)
    firsts, counts = order.take(starts, 0), starts.pad_axis(0, 0, 1, x.shape[axis]).slice(0, 1, length) - starts
    kinds = _inverse(order, tvm_ops.accumulate("cumsum", is_first.astype("int64"), 0) - 1)
    if not call.get("sorted", 1):
        by_first = tvm_ops.argsort(where(arange(length) < count, firsts, length))
        firsts, counts = firsts.take(by_first, 0), counts.take(by_first, 0)
        kinds = _inverse(by_first, arange(length)).take(kinds, 0)
    firsts, counts = (y.slice(0, 0, count.length()) for y in (firsts, counts))
    return x.take(firsts, axis), firsts, kinds, counts


def _corners(boxes: Tensor, are_centered: bool) -> Tensor:
    first, second = boxes.split(-1, 2)
    if are_centered:
        first, second = first - second / 2, first + second / 2
    return concatenate([first.at_most(second), first.at_least(second)], -1)


def _survivors(rows: Tensor, most: int, overlap: float) -> Tensor:
    """Return the indices of the rows (class, score, corners) that TVM's NMS keeps, best first and then -1."""
    vision, fields = dialect.ops.vision, {"id_index": 0, "score_index": 1}
    # ONNX suppresses above the threshold, and TVM at it too. A CPU may read a denormal one as 0.
    above = float(max(np.nextafter(np.float32(overlap), np.float32("inf")), np.finfo("float32").tiny))

    def write(rows: Expr) -> Expr:
        counted = vision.get_valid_counts(rows, 0.0, **fields)
        valid = counted[1], counted[0], counted[2]
        return vision.non_max_suppression(*valid, most, above, True, coord_start=2, return_indices=True, **fields)[0]

    return tvm_ops.call("vision.non_max_suppression", write, [rows], rows.shape[:2], "int32")


@converts("NonMaxSuppression", Runs.TVM)
def _non_max_suppression(call: OnnxCall) -> Tensor:
    boxes, scores, (most, overlap, least) = call[0], call[1], map(call.optional, (2, 3, 4))
    if most is None or (most.is_const and most.value.item() <= 0):
        return full((0, 3), 0, "int64")
    numbers = arange(scores.shape[-1])
    if least is not None and dims.estimate(scores.size) >= _MANY_SCORES:
        # TVM copies and sorts every box for every class, and few reach the threshold in any. One always stays.
        may_pass = (scores > least.reshape()).reduce(ops.Max, [0, 1], keepdims=False)
        numbers = tvm_ops.where_true(may_pass | numbers.equals(0))
        boxes, scores = boxes.take(numbers, 1), scores.take(numbers, 2)
    batch, classes, count = scores.shape
    corners = _corners(boxes, call.get("center_point_box", 0)).unsqueeze(1).broadcast_to((batch, classes, count, 4))
    is_valid = full((), True, "bool") if least is None else scores > least.reshape()
    if least is None or not least.is_const or least.value.item() < 0:
        # Their ranks are in the same order, and positive.
        scores = (count - tvm_ops.argsort(tvm_ops.best(scores, -1, count, largest=True))).astype(scores.dtype)
    rows = concatenate([where(is_valid, scores, 0).unsqueeze(-1).pad_axis(-1, 1, 0), corners], -1)
    limit = min(most.value.item(), 2**31 - 1) if most.is_const else -1
    kept = _survivors(rows.reshape(batch * classes, count, 6), limit, 0 if overlap is None else overlap.value.item())
    width = dims.combine("min", count, limit) if limit > 0 else count
    kept = kept.slice(1, 0, width).astype("int64")
    places = tvm_ops.where_true(((kept >= 0) & (arange(width) < most.reshape())).reshape(kept.size))
    image, kind, _ = _unravel(places, (batch, classes, width))
    return stack([image, kind, numbers.take(kept.reshape(kept.size).take(places, 0), 0)], 1)
