"""Converts Resize and Upsample one axis at a time: each result is a weighted sum of a few gathered rows."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ....dialects.tensor import Tensor, arange, round_to_even, tensor, total, where
from ....ir import Dim, ops
from ..registry import OnnxCall, converts

# As in ONNX Runtime and PyTorch, which decides the ties of nearest neighbours.
_REAL = "float32"
_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Dim
    new: Dim
    scale: Tensor
    region: tuple[Tensor, Tensor] | None

    @property
    def is_unchanged(self) -> bool:
        is_whole = self.region is None or all(x.is_const and x.value == n for n, x in enumerate(self.region))
        return is_whole and self.old == self.new and (not self.scale.is_const or self.scale.value == 1)


def _real(size: Dim) -> Tensor:
    return tensor(size, _REAL)


def _scaled_length(old: Dim, scale: Tensor) -> Dim:
    if scale.is_const and scale.value.item().is_integer():
        return old * int(scale.value)
    return (_real(old) * scale).apply(ops.Floor).astype("int64").length()


def _given(call: OnnxCall, position: int) -> list[Tensor]:
    return [] if (operand := call.optional(position)) is None else operand.items()


def _axes(call: OnnxCall, transform: str) -> list[_Axis]:
    x = call[0]
    numbers = list(map(x.axis, call.get("axes", range(x.rank))))
    olds = [x.shape[number] for number in numbers]
    if call.opset < 11 or call.op == "Upsample":
        region, scales, sizes = [], tensor(call.get("scales", call.optional(1)), _REAL).items(), []
    else:
        region, scales, sizes = [end.astype(_REAL) for end in _given(call, 1)], _given(call, 2), _given(call, 3)
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if sizes:
        news = [size.length() for size in sizes]
        scales = [_real(1) if new == old else _real(new) / _real(old) for new, old in zip(news, olds, strict=True)]
        if policy != "stretch":
            scale = functools.reduce(Tensor.at_most if policy == "not_larger" else Tensor.at_least, scales)
            scales = [scale] * len(olds)
            news = [(_real(old) * scale + 0.5).apply(ops.Floor).astype("int64").length() for old in olds]
    else:
        news = [_scaled_length(*pair) for pair in zip(olds, scales, strict=True)]
    is_cropped = transform == "tf_crop_and_resize" and region
    regions = zip(region[: len(olds)], region[len(olds) :], strict=True) if is_cropped else [None] * len(olds)
    return [_Axis(*fields) for fields in zip(numbers, olds, news, scales, regions, strict=True)]


def _sources(axis: _Axis, transform: str) -> Tensor:
    """Return where each result lies in the operand."""
    index, old, new = arange(axis.new).astype(_REAL), _real(axis.old), _real(axis.new)
    centered, intervals = (index + 0.5) / axis.scale - 0.5, (new - 1).at_least(1)
    match transform:
        case "half_pixel":
            return centered
        case "half_pixel_symmetric":
            return centered + old / 2 * (1 - new / (old * axis.scale))
        case "pytorch_half_pixel":
            return where(new > 1, centered, 0)
        case "asymmetric":
            return index / axis.scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / axis.scale
    if axis.region is None:
        return index * (old - 1) / intervals
    start, end = axis.region
    return where(
        new > 1, start * (old - 1) + index * (end - start) * (old - 1) / intervals, (start + end) * (old - 1) / 2
    )


def _nearest(call: OnnxCall, axis: _Axis, sources: Tensor) -> Tensor:
    if call.opset < 11 or call.op == "Upsample":
        return where(axis.scale < 1, sources.apply(ops.Ceil), sources.apply(ops.Floor))
    rounding = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (sources + shift).apply(ops.Ceil if rounding in ("ceil", "round_prefer_floor") else ops.Floor)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Evaluate Keys's cubic convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _taps(call: OnnxCall, axis: _Axis, sources: Tensor, is_cubic: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the index and the weight of each neighbour."""
    sharpness = min(axis.scale.value.item(), 1) if call.get("antialias", 0) else 1
    reach, below, excludes = (
        math.ceil((1 + is_cubic) / sharpness),
        sources.apply(ops.Floor),
        call.get("exclude_outside", 0),
    )
    taps = []
    for offset in range(1 - reach, 1 + reach):
        index = below + offset
        distance = abs(index - sources) * sharpness
        weight = cubic_weight(distance, call.get("cubic_coeff_a", -0.75)) if is_cubic else (1 - distance).at_least(0)
        taps.append((index, where((index >= 0) & (index < axis.old), weight, 0) if excludes else weight))
    if not excludes and sharpness == 1:
        return taps
    whole = total(weight for _, weight in taps)
    return [(index, weight / whole) for index, weight in taps]


@converts("Resize Upsample")
def _resize(call: OnnxCall) -> Tensor:
    x, mode = call[0], call.choice("mode", "nearest", "linear", "bilinear", "cubic")
    is_old = call.opset < 11 or call.op == "Upsample"
    transform = "asymmetric" if is_old else call.choice("coordinate_transformation_mode", *_TRANSFORMS)
    call.read |= {"nearest_mode", "cubic_coeff_a", "antialias", "exclude_outside", "extrapolation_value"}
    x = x if x.is_float or mode == "nearest" else x.astype(_REAL)
    outside = []
    # The last pass is on the most data, if it enlarges, and so should move whole rows.
    for axis in (axis for axis in reversed(_axes(call, transform)) if not axis.is_unchanged):
        sources = _sources(axis, transform)
        rows = functools.partial(_rows, x, axis)
        if mode == "nearest":
            x = rows(_nearest(call, axis, sources))
        else:
            taps = _taps(call, axis, sources, mode == "cubic")
            x = total(rows(index) * weight.astype(x.dtype).along(axis.number, x.rank) for index, weight in taps)
        if axis.region:
            outside.append(((sources < 0) | (sources > axis.old - 1)).along(axis.number, x.rank))
    for is_outside in outside:
        x = where(is_outside, call.get("extrapolation_value", 0.0), x)
    if x.dtype == (dtype := call[0].dtype):
        return x
    return round_to_even(x).clip(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)).astype(dtype)


def _rows(x: Tensor, axis: _Axis, index: Tensor) -> Tensor:
    return x.take(index.clip(0, axis.old - 1).astype("int32"), axis.number)
