"""Converts constants, and ops that measure, rearrange, cut or pad a tensor."""

from __future__ import annotations

import itertools

import numpy as np

from ....dialects.resizing import count_from, depth_to_space, lengths, reshape_by_codes, slice_between, tile
from ....dialects.tensor import Tensor, arange, common_shape, concatenate, of, positions, tensor, where
from ....ir import Dim, dims
from ....ir.shapes import sizes
from .. import files
from ..registry import OnnxCall, Runs, Value, converts
from .elementwise import remainder

_LITERALS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@converts("Constant")
def _constant(call: OnnxCall) -> Tensor:
    [name] = call.attrs
    if name.startswith("value_string"):
        raise ValueError("relayq has no tensors of string")
    return tensor(call.get(name), _LITERALS.get(name, ""))


@converts("Identity", Runs.INT8)
def _identity(call: OnnxCall) -> Value:
    return call.value(0)


@converts("Shape")
def _shape(call: OnnxCall) -> Tensor:
    return of(sizes.vector(call[0].shape[call.get("start", 0) : call.get("end", None)]))


@converts("Size")
def _size(call: OnnxCall) -> Tensor:
    return tensor(call[0].size)


@converts("ConstantOfShape")
def _constant_of_shape(call: OnnxCall) -> Tensor:
    return call.get("value", tensor(0, "float32")).reshape().broadcast_to(lengths(call[0]))


@converts("Range")
def _range(call: OnnxCall) -> Tensor:
    return count_from(*call.tensors())


@converts("Reshape", Runs.INT8)
def _reshape(call: OnnxCall) -> Tensor:
    return reshape_by_codes(call[0], call[1].items(), allows_zero=bool(call.get("allowzero", 0)))


@converts("Flatten", Runs.INT8)
def _flatten(call: OnnxCall) -> Tensor:
    shape, axis = call[0].shape, call.get("axis", 1)
    return call[0].reshape(dims.product(shape[:axis]), dims.product(shape[axis:]))


@converts("Squeeze", Runs.INT8)
def _squeeze(call: OnnxCall) -> Tensor:
    x = call[0]
    # Which axes have one element must be known now, so a dynamic one is taken to have more.
    axes = {*map(x.axis, call.integers("axes", 1) or [axis for axis, dim in enumerate(x.shape) if dim == 1])}
    return x.reshape(*(dim for axis, dim in enumerate(x.shape) if axis not in axes))


@converts("Unsqueeze", Runs.INT8)
def _unsqueeze(call: OnnxCall) -> Tensor:
    return call[0].unsqueeze(*call.integers("axes", 1) or ())


@converts("Transpose", Runs.INT8)
def _transpose(call: OnnxCall) -> Tensor:
    return call[0].transpose(*call.get("perm", range(call[0].rank)[::-1]))


@converts("Expand", Runs.INT8)
def _expand(call: OnnxCall) -> Tensor:
    return call[0].broadcast_to(common_shape(call[0].shape, lengths(call[1])))


@converts("Tile", Runs.INT8)
def _tile(call: OnnxCall) -> Tensor:
    return tile(call[0], lengths(call[1]))


@converts("Concat", Runs.INT8)
def _concat(call: OnnxCall) -> Tensor:
    # PyTorch lets an empty vector stand beside tensors of any rank.
    parts = [x for x in call.tensors() if x.shape != (0,)] or [call[0]]
    return concatenate(parts, call.get("axis", 1))


def cut(x: Tensor, axis: int, parts: list[Dim]) -> list[Tensor]:
    dims.require_equal(sum(parts), x.shape[axis], "the sizes of the parts and of the whole")
    starts = itertools.accumulate(parts, initial=0)
    return [x.slice(axis, start, length) for start, length in zip(starts, parts, strict=False)]


@converts("Split", Runs.INT8)
def _split(call: OnnxCall) -> tuple[Tensor, ...]:
    x, given = call[0], call.optional(1)
    axis, count = x.axis(call.get("axis", 0)), call.get("num_outputs", len(call.outputs))
    each = (x.shape[axis] + (count - 1)) // count
    parts = call.get("split", [] if given is None else lengths(given))
    return tuple(cut(x, axis, list(parts) or [*[each] * (count - 1), x.shape[axis] - each * (count - 1)]))


@converts("Slice", Runs.INT8)
def _slice(call: OnnxCall) -> Tensor:
    x = call[0]
    given = (tensor(call.get(name, call.optional(position))) for position, name in ((1, "starts"), (2, "ends")))
    starts, ends = (bounds.astype("int64").items() for bounds in given)
    axes, steps = call.integers("axes", 3) or range(len(starts)), call.integers("steps", 4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = slice_between(x, axis, start, end, step)
    return x


def reflected(index: Tensor, length: Dim) -> Tensor:
    period = tensor(2 * length - 2).at_least(1)
    turned = remainder(abs(index), period, has_sign_of_divisor=False)
    return turned.at_most(period - turned)


def pad_or_crop(
    x: Tensor, widths: list[tuple[Tensor, Tensor]], mode: str = "constant", fill: Tensor | float = 0
) -> Tensor:
    """A negative width removes elements."""
    added = []
    for axis, (before, after) in enumerate(widths):
        length, whole = x.shape[axis], before + after + x.shape[axis]
        front, back = (-before).at_least(0), (-after).at_least(0)
        kept = (length - front - back).at_least(0)
        x = x.slice(axis, front, kept.length())
        # A crop may reach into the padding of the other end.
        start = before.at_least(0) if back.is_const and not back.value else before.at_least(0).at_most(whole)
        added.append((start.length(), (whole - start - kept).length()))
    if mode == "constant":
        return x.pad(added, fill)
    for axis, (first, last) in enumerate(added):
        if (first, last) != (0, 0):
            index = arange(first + (length := x.shape[axis]) + last) - first
            if mode != "edge":
                index = reflected(index, length) if mode == "reflect" else remainder(index, tensor(length))
            x = x.take(index.clip(0, length - 1), axis)
    return x


@converts("Pad", Runs.INT8)
def _pad(call: OnnxCall) -> Tensor:
    x, fill = call[0], call.optional(2)
    axes = list(map(x.axis, call.integers("axes", 3) or range(x.rank)))
    given = tensor(call.get("pads", call.optional(1))).items()
    by_axis = dict(zip(axes, zip(given[: len(axes)], given[len(axes) :], strict=True), strict=True))
    widths = [by_axis.get(axis, (tensor(0), tensor(0))) for axis in range(x.rank)]
    mode = call.choice("mode", "constant", "edge", "reflect", "wrap")
    return pad_or_crop(x, widths, mode, call.get("value", 0) if fill is None or fill.size == 0 else fill)


@converts("DepthToSpace", Runs.INT8)
def _depth_to_space(call: OnnxCall) -> Tensor:
    return depth_to_space(call[0], call.get("blocksize"), call.choice("mode", "DCR", "CRD"))


@converts("SpaceToDepth", Runs.INT8)
def _space_to_depth(call: OnnxCall) -> Tensor:
    (batch, channels, height, width), side = call[0].shape, call.get("blocksize")
    blocks = call[0].reshape(batch, channels, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(*order).reshape(batch, channels * side**2, height // side, width // side)


def _diagonals(x: Tensor) -> Tensor:
    return positions(x, -1) - positions(x, -2)


@converts("Trilu")
def _trilu(call: OnnxCall) -> Tensor:
    x, offset = call[0], call.optional(1)
    above = _diagonals(x) - (0 if offset is None else offset.reshape())
    return where(above >= 0 if call.get("upper", 1) else above <= 0, x, np.zeros((), x.dtype))


@converts("EyeLike")
def _eye_like(call: OnnxCall) -> Tensor:
    x, code = call[0], call.get("dtype", None)
    ones = _diagonals(x).equals(call.get("k", 0)).broadcast_to(x.shape)
    return ones.astype(x.dtype if code is None else files.HELD_AS[files.type_name(code)])


@converts("OneHot")
def _one_hot(call: OnnxCall) -> Tensor:
    indices, depth, (off, on) = call[0].astype("int64"), call[1].astype("int64").length(), call[2].items()
    if call.opset >= 11:
        indices = where(indices < 0, indices + depth, indices)
    axis = call.get("axis", -1)
    is_hot = indices.unsqueeze(axis).equals(arange(depth).along(axis, indices.rank + 1))
    return where(is_hot, on, off)
