"""Converts both dialects' ops on boxes and regions."""

from __future__ import annotations

from dataclasses import dataclass

from ...compat import HAS_RELAY
from ...ir import dims, ops
from ..opaque_calls import OpaqueCall, converts
from ..tensor import Tensor, arange, full, of, positions, stack, tensor, where
from . import boxes, indexing


def _number(call: OpaqueCall, position: int, name: str) -> Tensor:
    """Return a scalar that Relay has as an operand, and Relax as an attribute."""
    if (value := call.attrs.get(name)) is None:
        return call.args[position].reshape()
    return tensor(value, "int64" if isinstance(value, int) else "float32")


def _count(mask: Tensor) -> Tensor:
    return mask.astype("int32").reduce(ops.Sum, [1])


def _in_front(mask: Tensor) -> Tensor:
    """Return the indices at which each row of a matrix is true, and then -1."""
    return where(positions(mask, 1) < _count(mask).astype("int64"), indexing.argsort(~mask), -1)


def _picked(x: Tensor, numbers: Tensor, fill: int = -1) -> Tensor:
    """Pick from each of a batch of lists. A number of -1 gives `fill`."""
    rows, places = indexing.as_rows(x, [positions(numbers, 0), numbers])
    return where((numbers >= 0).unsqueeze(*range(2, x.rank)), rows.take(places, 0), fill)


def _columns(rows: Tensor, start: int, count: int) -> Tensor:
    """Slice the last axis. Where the rows were joined from their fields, return the field, so that they never are."""
    node = rows.node
    while isinstance(node, ops.Reshape | ops.DynamicReshape) and node.inputs[0].shape[-2:] == rows.shape[-2:]:
        node = node.inputs[0]
    if isinstance(node, ops.Concatenate) and node.axis == node.rank - 1:
        ends = [sum(x.shape[-1] for x in node.inputs[:n]) for n in range(len(node.inputs) + 1)]
        if start in ends[:-1] and ends[ends.index(start) + 1] == start + count:
            return Tensor(node.inputs[ends.index(start)])
    return rows.slice(-1, start, count)


def _column(rows: Tensor, index: int) -> Tensor:
    return _columns(rows, index, 1).reshape(*rows.shape[:2])


@converts("vision.get_valid_counts")
def _valid_rows(call: OpaqueCall) -> list[Tensor]:
    rows, attrs = call.args[0], call.attrs
    is_valid = _column(rows, attrs["score_index"]) > _number(call, 1, "score_threshold").astype(rows.dtype)
    if attrs["id_index"] >= 0:
        is_valid &= _column(rows, attrs["id_index"]) >= 0
    numbers = _in_front(is_valid)
    return [_count(is_valid).reshape(rows.shape[0]), _picked(rows, numbers), numbers.astype("int32")]


@dataclass(frozen=True)
class _Candidates:
    rows: Tensor
    scores: Tensor
    least: Tensor  # that a score must exceed, and not negative
    is_valid: Tensor  # also of those with lower scores, which Relay's op passes on
    numbers: Tensor | None  # that stand for the rows in the result, if not their own


def _before_counting(call: OpaqueCall) -> OpaqueCall | None:
    """Return the `get_valid_counts` whose results the call takes, if it has a fixed threshold on the same scores."""
    source, operands = next(iter(call.node.inputs[0].inputs), None), call.node.inputs[:3]
    if not (isinstance(source, ops.Opaque) and source.op_name == "vision.get_valid_counts"):
        return None
    if [(x.inputs, x.index) for x in operands if isinstance(x, ops.TupleGetItem)] != [
        ((source,), n) for n in (1, 0, 2)
    ]:
        return None
    args = [Tensor(call.converted.get(x, x)) for x in source.operands]
    counting = OpaqueCall(source, args, source.arguments, call.converted)
    is_same = counting.attrs["score_index"] == call.attrs["score_index"]
    return counting if is_same and _number(counting, 1, "score_threshold").is_const else None


def _candidates(call: OpaqueCall) -> _Candidates:
    """The valid rows need not be moved to the front, since the suppression sorts them anyway."""
    if counting := _before_counting(call):
        rows, least = counting.args[0], _number(counting, 1, "score_threshold").astype(call.args[0].dtype)
        scores = _column(rows, call.attrs["score_index"])
        if (column := counting.attrs["id_index"]) >= 0:
            scores = where(_column(rows, column) >= 0, scores, least)
        return _Candidates(rows, scores, least.at_least(0), scores > least, None)
    rows, counts, numbers = call.args[:3]
    is_valid = arange(rows.shape[1]) < counts.astype("int64").unsqueeze(1)
    scores = where(is_valid, _column(rows, call.attrs["score_index"]), 0)
    return _Candidates(rows, scores, tensor(0, rows.dtype), is_valid, numbers)


def _kept(call: OpaqueCall, rows: Tensor, scores: Tensor, least: Tensor, limit: int | None) -> Tensor:
    """Return the numbers of the rows that each list keeps, best first, and then -1."""
    (lists, count), attrs = scores.shape, call.attrs
    corners, groups, overlap = _columns(rows, attrs["coord_start"], 4), None, _number(call, 4, "iou_threshold")
    if attrs["id_index"] >= 0 and not attrs["force_suppress"]:
        groups = _column(rows, attrs["id_index"])
    if groups is None and corners.rank == 4 and (shared := indexing.unbroadcast(corners)).shape[1] == 1:
        # The lists are classes, which have their boxes in common.
        scores = scores.reshape(*corners.shape[:3])
        corners = shared.broadcast_to(corners.with_length(1, 1)).reshape(corners.shape[0], count, 4)
    else:
        corners, scores = corners.reshape(lists, count, 4), scores.unsqueeze(1)
    kept = boxes.suppress(
        corners, scores, boxes.from_inclusive(overlap.value.item()), least, limit, call.node.name, groups
    )
    return kept.reshape(lists, kept.shape[-1])


def _survivors(call: OpaqueCall, given: _Candidates, limit: int | None) -> Tensor:
    """Return the numbers of the best rows in their order, with -1 for each that is suppressed."""
    count, most = given.scores.shape[1], call.attrs["top_k"]
    count = dims.combine("min", count, most) if most > 0 else count
    order = indexing.best(where(given.is_valid, given.scores, float("-inf")), 1, count, True, call.node.name)
    scores = indexing.gather_elements(given.scores, order, 1)
    kept = _kept(call, _picked(given.rows, order), scores, given.least, limit)
    marks = full((kept.shape[0], count + 1), 0, "int32")
    is_kept = indexing.scatter_elements(marks, kept + 1, full(kept.shape, 1, "int32"), 1).slice(1, 1, count) > 0
    if HAS_RELAY:
        has_room = full((), True, "bool") if limit is None else _count(is_kept) < limit
        is_kept |= indexing.gather_elements(given.is_valid, order, 1) & (scores <= 0) & has_room
    return where(is_kept, order, -1)


def _padded(x: Tensor, like: Tensor) -> Tensor:
    return x.pad_axis(1, 0, like.shape[1] - x.shape[1], -1)


@converts("vision.non_max_suppression")
def _suppression(call: OpaqueCall) -> Tensor | list[Tensor] | None:
    attrs, most, overlap = call.attrs, _number(call, 3, "max_output_size"), _number(call, 4, "iou_threshold")
    if not (most.is_const and overlap.is_const and overlap.value > 0) or attrs.get("soft_nms_sigma"):
        return None
    if HAS_RELAY and most.value == 0:
        return None
    given, limit = _candidates(call), int(most.value) if most.value > 0 else None
    rows = given.rows
    if not attrs["return_indices"]:
        numbers = _survivors(call, given, limit)
        if attrs["invalid_to_bottom"]:
            # Relay looks at a row's first column, whatever that holds.
            marks = _picked(_column(rows, 0), numbers) if HAS_RELAY else numbers
            numbers = _picked(numbers, _in_front(marks >= 0))
        return _padded(_picked(rows, numbers), rows)
    counting = _before_counting(call)
    has_only_positive = not HAS_RELAY or (counting and _number(counting, 1, "score_threshold").value >= 0)
    if attrs["top_k"] <= 0 and has_only_positive:
        numbers = _kept(call, rows, given.scores, given.least, limit)
    else:
        numbers = _picked(numbers := _survivors(call, given, limit), _in_front(numbers >= 0))
    found = numbers if given.numbers is None else _picked(given.numbers, numbers)
    return [_padded(found.astype("int32"), rows), _count(numbers >= 0)]


@converts("vision.all_class_non_max_suppression")
def _suppression_by_class(call: OpaqueCall) -> list[Tensor] | None:
    """TVM's kernel never suppresses a box whose score is not positive. This does, as ONNX and TensorFlow ask."""
    corners, scores, most, overlap, least = call.args
    if not overlap.is_const:
        return None
    (images, classes, count), most = scores.shape, most.reshape().astype("int64")
    limit = int(most.value) if most.is_const and most.value > 0 else None
    kept = boxes.suppress(corners, scores, boxes.from_inclusive(overlap.value.item()), least, limit, call.node.name)
    if limit is None:
        # To Relay, a limit below 1 means none.
        kept = where(positions(kept, 2) < (where(most > 0, most, count) if HAS_RELAY else most), kept, -1)
    if call.attrs["output_format"] == "onnx":
        found = boxes.listed(kept)
        number = tensor(found.shape[0]).reshape(1)
        return [found.pad_axis(0, 0, scores.size - found.shape[0]) if HAS_RELAY else found, number]
    width = kept.shape[2]
    numbers = kept.reshape(images, classes * width).astype("int64")
    slots = _in_front(numbers >= 0)
    kinds, chosen = slots.at_least(0) / width, _picked(numbers, slots, 0)
    values = _picked(scores.reshape(images, classes * count), where(slots >= 0, kinds * count + chosen, -1), 0)
    padded = (x.pad_axis(1, 0, classes * (count - width)) for x in (stack([kinds, chosen], 2), values))
    return [*padded, _count(numbers >= 0).astype("int64").reshape(images)]


@converts("vision.roi_align vision.roi_pool")
def _on_regions(call: OpaqueCall) -> Tensor | None:
    (x, regions), attrs = call.args, call.attrs
    if sorted(layout := attrs["layout"]) != sorted("NCHW") or not x.is_float:
        return None
    operands = x.transpose(*map(layout.index, "NCHW")).node, regions.astype(x.dtype).node
    options = {key: attrs[key] for key in ("pooled_size", "spatial_scale")}
    if call.node.op_name == "vision.roi_align":
        options |= {"sample_ratio": max(attrs["sample_ratio"], 0), "mode": attrs["mode"]}
        options |= {"may_be_thin": bool(attrs.get("aligned"))}
    pooled = ops.make(call.node.op_name.replace("vision", "relayq"), *operands, name=call.node.name, **options)
    return of(pooled).transpose(*map("NCHW".index, layout))
