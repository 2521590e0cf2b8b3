"""Converts ops that read an image between its pixels, at places that depend on data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from ....dialects import dialect
from ....dialects.host_ops.indexing import flat_index
from ....dialects.tensor import Tensor, arange, concatenate, of, round_to_even, tensor, total, where
from ....ir import Dim, Node, dims, ops
from ..registry import OnnxCall, Runs, converts
from .indexing import checked
from .resize import cubic_weight
from .windows import window_of_conv, with_bias

# The index and the weight of each neighbour along one axis.
Taps = Sequence[tuple[Tensor, Tensor]]


def _neighbours(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> Iterator[Tensor]:
    """Yield each weighted neighbour, with the channels last. One outside the image is zero."""
    image_shape = (x.shape[0], *x.shape[2:])
    pixels = x.move_axis(1, -1).reshape(dims.product(image_shape), x.shape[1])
    for corner in itertools.product(*axes):
        pairs = [(index, weight, dim) for (index, weight), dim in zip(corner, x.shape[2:], strict=True)]
        weights = [where((index >= 0) & (index < dim), weight, 0) for index, weight, dim in pairs]
        place = flat_index([images, *(index.clip(0, dim - 1) for index, _, dim in pairs)], image_shape)
        yield pixels.take(place, 0) * math.prod(weights[1:], start=weights[0]).unsqueeze(-1)


def _linear(place: Tensor) -> Taps:
    below = place.apply(ops.Floor)
    return [(below, 1 - (place - below)), (below + 1, place - below)]


def _inside(place: Tensor, dim: Dim, padding: str, aligns_corners: bool) -> Tensor:
    if padding == "reflection":
        low, span = (0, tensor(dim - 1, place.dtype)) if aligns_corners else (-0.5, tensor(dim, place.dtype))
        periods = (distance := abs(place - low)) / (span * 2).at_least(1)
        rest = distance - periods.apply(ops.Floor) * span * 2
        place = rest.at_most(span * 2 - rest) + low
    return place if padding == "zeros" else place.clip(0, dim - 1)


@converts("GridSample")
def _grid_sample(call: OnnxCall) -> Tensor:
    x, grid, aligns_corners = call[0], call[1].astype(call[0].dtype), bool(call.get("align_corners", 0))
    mode = call.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")

    def taps(axis: int, dim: Dim) -> Taps:
        fraction = (grid.index(-1, x.rank - 3 - axis) + 1) / 2
        place = fraction * (dim - 1) if aligns_corners else fraction * dim - 0.5
        inside = functools.partial(_inside, dim=dim, padding=padding, aligns_corners=aligns_corners)
        if mode == "cubic":
            indices = [place.apply(ops.Floor) + offset for offset in range(-1, 3)]
            return [(round_to_even(inside(index)), cubic_weight(abs(index - place), -0.75)) for index in indices]
        return _linear(inside(place)) if mode == "linear" else [(round_to_even(inside(place)), tensor(1, x.dtype))]

    images = arange(x.shape[0]).along(0, grid.rank - 1)
    return total(_neighbours(x, images, list(itertools.starmap(taps, enumerate(x.shape[2:]))))).move_axis(-1, 1)


@converts("DeformConv", Runs.INT8)
def _deform_conv(call: OnnxCall) -> Tensor:
    x, weight, offsets, mask = call[0], call[1], call[2], call.optional(4)
    window, groups, parts = window_of_conv(call, x, weight), call.get("group", 1), call.get("offset_group", 1)
    batch, channels, counts, size = x.shape[0], x.shape[1], offsets.shape[2:], math.prod(window.taps)
    # Each offset group is an image of its own, and the axes are (image, tap, *position).
    offsets, rank, axes = offsets.reshape(batch * parts, size, len(counts), *counts), 2 + len(counts), []
    for axis, tap in enumerate(zip(*itertools.product(*map(range, window.taps)), strict=True)):
        starts = (arange(counts[axis]) * window.strides[axis] - window.pads[axis][0]).along(2 + axis, rank)
        regular = starts + (tensor(tap) * window.dilations[axis]).along(1, rank)
        axes.append(_linear(regular.astype(x.dtype) + offsets.index(2, axis)))
    images = x.reshape(batch * parts, channels // parts, *x.shape[2:])
    samples = total(_neighbours(images, arange(batch * parts).along(0, rank), axes))
    samples = samples if mask is None else samples * mask.reshape(batch * parts, size, *counts, 1)
    columns = samples.move_axis(-1, 1).reshape(batch, channels * size, *counts)
    matrix = weight.reshape(weight.shape[0], weight.shape[1] * size, *[1] * len(counts))
    product = Tensor(ops.conv(columns.node, matrix.node, groups=groups).named(call.name))
    return with_bias(product, call.optional(3))


def _regions(call: OnnxCall, images: Tensor, corners: Tensor) -> Node:
    numbers = checked(call, images, call[0].shape[0], may_be_negative=False)
    return concatenate([numbers.astype(corners.dtype).unsqueeze(1), corners], 1).node


@converts("MaxRoiPool", Runs.HOST)
def _max_roi_pool(call: OnnxCall) -> Tensor:
    operands = call[0].node, _regions(call, call[1].index(1, 0), call[1].slice(1, 1, 4))
    shape, scale = tuple(call.get("pooled_shape")), call.get("spatial_scale", 1.0)
    return of(ops.RoiPool(operands, pooled_size=shape, spatial_scale=scale).folded())


@converts("RoiAlign", Runs.HOST)
def _roi_align(call: OnnxCall) -> Tensor:
    (x, boxes, images), shape = call.tensors(), (call.get("output_height", 1), call.get("output_width", 1))
    scale, ratio, mode = (
        call.get("spatial_scale", 1.0),
        call.get("sampling_ratio", 0),
        call.choice("mode", "avg", "max"),
    )
    transform = call.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    is_aligned = call.opset >= 16 and transform == "half_pixel"
    if mode == "avg" and not (is_aligned and dialect.name == "Relay"):
        operands = x.node, _regions(call, images, boxes - 0.5 / scale * is_aligned)
        options = {"sample_ratio": max(ratio, 0), "mode": mode, "may_be_thin": is_aligned}
        return of(ops.RoiAlign(operands, pooled_size=shape, spatial_scale=scale, **options).folded())
    if not ratio:
        raise ValueError("TVM lacks this form with sampling_ratio=0. Export the model with a fixed ratio")
    axes = []
    for axis, (bins, dim) in enumerate(zip(shape, x.shape[2:], strict=True)):
        start, end = (boxes.index(1, column - axis).along(0, 3) * scale for column in (1, 3))
        extent = end - start if is_aligned else (end - start).at_least(1)
        steps = (arange(bins * ratio).astype(x.dtype) + 0.5).along(1 + axis, 3)
        place = start - 0.5 * is_aligned + steps * (extent / (bins * ratio))
        is_near = (place >= -1) & (place <= dim)
        axes.append([(index, where(is_near, weight, 0)) for index, weight in _linear(place.clip(0, dim - 1))])
    corners = _neighbours(x, checked(call, images, x.shape[0], may_be_negative=False).along(0, 3), axes)
    samples = total(corners) if mode == "avg" else functools.reduce(Tensor.at_least, corners)
    cells = samples.reshape(boxes.shape[0], shape[0], ratio, shape[1], ratio, x.shape[1])
    return cells.reduce(ops.Mean if mode == "avg" else ops.Max, [2, 4], keepdims=False).move_axis(-1, 1)
