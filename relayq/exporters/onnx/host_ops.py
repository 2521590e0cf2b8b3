"""Writes sorts, running totals, scatters and box ops in ONNX's words."""

from __future__ import annotations

import numpy as np
from onnx import helper

from ...errors import Unsupported
from ...ir import Node, ops
from .assembly import Call, Value, call, cast, floats, integers, type_code

_WIDELY_SUPPORTED = ("float32", "float64", "int32", "int64")


def _length(x: Value, axis: int) -> Value:
    """Return it as a vector of one element."""
    return call("Shape", x, start=axis, end=axis + 1)


def _widened(x: Node) -> Node:
    return x if x.dtype in _WIDELY_SUPPORTED else ops.cast(x, "float32" if x.is_float else "int64")


def _filled(shape: Value, value: int, dtype: str) -> Value:
    return call("Expand", np.asarray(value, dtype), shape)


def _order(x: Node, axis: int, largest: bool, count: int | None = None) -> Value:
    wanted = _length(x, axis) if count is None else integers([count])
    return Call("TopK", [_widened(x), wanted], {"axis": axis, "largest": int(largest)}, result=1)


def _running_product(x: Node, axis: int) -> Value:
    """Opset 17 has no op for it."""
    before, item, after, result = names = [f"running product/{x}" for x in ("before", "item", "after", "result")]
    ports = [helper.make_tensor_value_info(name, type_code(x.dtype), None) for name in names]
    nodes = [helper.make_node("Mul", [before, item], [after]), helper.make_node("Identity", [after], [result])]
    ones = _filled(call("Shape", call("ReduceSum", x, integers([axis]), keepdims=0)), 1, x.dtype)
    attrs = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}
    return Call("Scan", [ones, x], {"body": helper.make_graph(nodes, "step", ports[:2], ports[2:]), **attrs}, result=1)


def _scatter(node: ops.Scatter) -> Value:
    x, rows, updates = map(_widened, node.inputs)
    inside = call("Max", call("Min", rows, call("Sub", _length(x, 0), integers(1))), integers(0))
    indices = call("Expand", call("Unsqueeze", inside, integers([1])), call("Shape", updates))
    if node.reduction in ("update", "add", "mul"):
        return call("ScatterElements", x, indices, updates, reduction=node.reduction.replace("update", "none"))
    # Opset 17 lacks these reductions, so the extreme is written last.
    order = _order(updates, 0, largest=node.reduction == "min")
    indices, values = (call("GatherElements", y, order) for y in (indices, updates))
    extremes = call(node.reduction.capitalize(), values, call("GatherElements", x, indices))
    return call("ScatterElements", x, indices, extremes)


def _apart(boxes: Value, groups: Value) -> Value:
    """Move each group so far that it meets no other."""
    span = call("Add", call("Sub", call("ReduceMax", boxes), call("ReduceMin", boxes)), floats(1))
    return call("Add", boxes, call("Mul", call("Unsqueeze", groups, integers([2])), span))


def _suppression(node: ops.NonMaxSuppression) -> Value:
    """ONNX lists the boxes class by class, and each goes to its slot in the padded result."""
    boxes, scores, *groups = (ops.cast(x, "float32") for x in node.inputs)
    width = _length(scores, 2) if node.limit is None else call("Min", _length(scores, 2), integers(node.limit))
    operands = _apart(boxes, *groups) if groups else boxes, scores, width, floats([min(node.overlap, 1)])
    found = call("NonMaxSuppression", *operands, floats([node.least]), name=node.name)
    image, kind, box = (call("Gather", found, integers(column), axis=1) for column in range(3))
    lists = call("Mul", _length(scores, 0), classes := _length(scores, 1))
    own, ones = call("Add", call("Mul", image, classes), kind), _filled(_length(found, 0), 1, "int64")
    counts = call("ScatterElements", _filled(lists, 0, "int64"), own, ones, reduction="add")
    starts, numbers = (call("CumSum", x, integers(0), exclusive=1) for x in (counts, ones))
    slots = call("Add", call("Mul", own, width), call("Sub", numbers, call("Gather", starts, own)))
    flat = call("ScatterElements", _filled(call("Mul", lists, width), -1, "int32"), slots, cast(box, "int32"))
    return call("Reshape", flat, call("Concat", call("Shape", scores, end=2), width, axis=0), allowzero=1)


def _roi_align(node: ops.RoiAlign, x: Node, regions: Node) -> Value:
    corners, images = (
        call("Gather", regions, integers(range(1, 5)), axis=1),
        call("Gather", regions, integers(0), axis=1),
    )
    # Only the form that shifts a region by half a pixel lets it be thin.
    shifted = call("Add", corners, floats(0.5 / node.spatial_scale)) if node.may_be_thin else corners
    transform = "half_pixel" if node.may_be_thin else "output_half_pixel"

    def averaged(factor: int, ratio: int) -> Value:
        height, width = (factor * bins for bins in node.pooled_size)
        attrs: dict[str, object] = {"output_height": height, "output_width": width, "sampling_ratio": ratio}
        attrs |= {"spatial_scale": float(node.spatial_scale), "coordinate_transformation_mode": transform}
        return Call("RoiAlign", [x, shifted, cast(images, "int64")], attrs, node.name)

    if node.mode == "avg":
        return averaged(1, node.sample_ratio)
    if not node.sample_ratio:
        raise Unsupported("a RoiAlign that takes the maximum of a varying number of samples")
    # ONNX's own maximum is of the weighted pixels, not of the samples.
    window = [node.sample_ratio] * 2
    return call("MaxPool", averaged(node.sample_ratio, 1), kernel_shape=window, strides=window)


def _in_wide_dtypes(node: ops.HostOp) -> tuple[Value, str]:
    """Return the result, and the dtype in which runtimes compute it."""
    x = _widened(node.inputs[0])
    match node:
        case ops.TopK():
            return _order(x, node.axis, node.largest, node.count), "int64"
        case ops.CumSum():
            return call("CumSum", x, integers(node.axis)), x.dtype
        case ops.CumProd():
            return _running_product(x, node.axis), x.dtype
        case ops.Scatter():
            return _scatter(node), x.dtype
        case ops.NonMaxSuppression():
            return _suppression(node), "int32"
    operands = [ops.cast(y, "float32") for y in node.inputs]
    if isinstance(node, ops.RoiAlign):
        return _roi_align(node, *operands), "float32"
    assert isinstance(node, ops.RoiPool)
    return call(
        "MaxRoiPool", *operands, pooled_shape=node.pooled_size, spatial_scale=float(node.spatial_scale)
    ), "float32"


def write(node: ops.HostOp) -> Value:
    result, dtype = _in_wide_dtypes(node)
    return result if dtype == node.dtype else cast(result, node.dtype)
