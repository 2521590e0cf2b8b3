"""Converts MXNet's ops on bounding boxes."""

from __future__ import annotations

import functools

import numpy as np

from ...dialects import dialect
from ...ir import Node, ops
from .converters import MXNetCall, converts

# Small enough to keep the order of positive scores, and large enough to square in float32.
_MIN_SCORE = 2.0**-40


@converts("_contrib_box_decode")
def _box_decode(call: MXNetCall) -> Node:
    (offsets, anchors), stds = call.args, np.array([call.get(f"std{k}", 1) for k in range(4)])
    (shift, growth), (center, size) = (
        [ops.slice_axis(x, -1, range(k, k + 2)) for k in (0, 2)] for x in (offsets, anchors)
    )
    if call.choice("format", "center", "corner") == "corner":
        center, size = ops.multiply(ops.add(center, size), 0.5), ops.subtract(size, center)
    center = ops.add(ops.multiply(shift, ops.multiply(size, stds[:2])), center)
    growth = ops.multiply(growth, stds[2:])
    growth = ops.binary(ops.Minimum, growth, call.get("clip")) if call.get("clip", -1) > 0 else growth
    half = ops.multiply(ops.Exp.of(growth), ops.multiply(size, 0.5))
    return ops.concatenate([ops.subtract(center, half), ops.add(center, half)], -1)


def _columns(rows: Node, start: int, count: int = 1) -> Node:
    return ops.slice_axis(rows, -1, range(start, start + count))


def _positive(scores: Node) -> Node:
    """Map scores to positive ones in the same order."""
    below = ops.divide(_MIN_SCORE**2, ops.binary(ops.Subtract, _MIN_SCORE, scores))
    return ops.Where.of(ops.binary(ops.Greater, scores, 0), ops.add(scores, _MIN_SCORE), below)


def _candidates(call: MXNetCall, rows: Node) -> Node:
    """Return rows of class, score and corners, on which TVM's suppression chooses as MXNet's does on `rows`.

    TVM drops every negative class and every score up to 0, and takes a box that is inside out for a real one.
    """
    scores, least = _columns(rows, call.get("score_index", 1)), call.get("valid_thresh", 0)
    is_valid = ops.binary(ops.Greater, scores, least)
    classes: Node = ops.const(np.zeros(scores.dims), rows.dtype)
    if (column := call.get("id_index", -1)) >= 0:
        given = _columns(rows, column)
        is_valid = ops.LogicalAnd.of(is_valid, ops.binary(ops.NotEqual, given, call.get("background_id", -1)))
        classes = ops.Abs.of(ops.add(ops.cast(ops.cast(given, "int32"), rows.dtype), 0.25))
    scores = ops.Where.of(is_valid, _positive(scores) if least < 0 else scores, ops.const(-1, rows.dtype))
    first, second = (_columns(rows, call.get("coord_start", 2) + offset, 2) for offset in (0, 2))
    if call.get("in_format") == "center":
        half = ops.multiply(second, 0.5)
        first, second = ops.subtract(first, half), ops.add(first, half)
    return ops.concatenate([classes, scores, first, ops.binary(ops.Maximum, first, second)], -1)


def _survivors(call: MXNetCall, candidates: Node) -> Node:
    """Return for each image the numbers of the rows that are kept, best first, and then -1."""
    vision, fields = dialect.ops.vision, {"id_index": 0, "score_index": 1}
    counted = dialect.call(lambda x: vision.get_valid_counts(x, 0.0, **fields), [candidates])
    count, valid, indices = (ops.get_item(counted, index) for index in range(3))
    # MXNet suppresses above the threshold, and TVM at it too. A CPU may read a denormal one as 0.
    above = np.nextafter(np.float32(call.get("overlap_thresh", 0.5)), np.float32("inf"))
    suppress = functools.partial(
        vision.non_max_suppression,
        iou_threshold=float(max(above, np.finfo("float32").tiny)),
        force_suppress=bool(call.get("force_suppress", False)),
        top_k=call.get("topk", -1),
        coord_start=2,
        return_indices=True,
        **fields,
    )
    return ops.get_item(dialect.call(suppress, [valid, count, indices]), 0)


@converts("_contrib_box_nms")
def _box_nms(call: MXNetCall) -> Node:
    if call.get("in_format", "corner") != call.get("out_format", "corner"):
        raise call.refusal("out_format" if "out_format" in call.attrs else "in_format", "Use one format for both.")
    if call.get("overlap_thresh", 0.5) < 0:
        raise call.refusal("overlap_thresh")
    if (most := call.get("topk", -1)) == 0:
        return call.data
    rows = ops.reshape(call.data, (-1, *call.data.dims[-2:]))
    images, count, width = rows.dims
    kept = range(count)[: most if most > 0 else None]
    chosen = ops.slice_axis(_survivors(call, _candidates(call, rows)), 1, kept)
    positions = ops.add(ops.clip(chosen, 0, count - 1), count * np.arange(images)[:, None])
    found = ops.take(ops.reshape(rows, (-1, width)), positions, 0)
    is_found = ops.binary(ops.GreaterEqual, ops.reshape(chosen, (images, -1, 1)), 0)
    best = ops.Where.of(is_found, found, ops.const(-1, rows.dtype))
    return ops.reshape(ops.pad(best, [(0, 0), (0, count - len(kept)), (0, 0)], -1), call.shape)
