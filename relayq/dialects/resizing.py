"""Implements the ops that change a static or dynamic shape, as ONNX, Relay and Relax all define them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..ir import Dim, Shape, composites, dims, ops
from ..ir.shapes import sizes
from .tensor import Tensor, arange, of, tensor, where

# Exporters write "to the end" with a number beyond this.
ENDLESS = 2**31 - 2


def lengths(shape: Tensor) -> Shape:
    return tuple(size.length() for size in shape.items())


def _number_if_known(x: Tensor) -> Tensor | float:
    return x.value.item() if x.is_const else x


def _steps_between(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    distance = where(step < 0, start - end, end - start).at_least(0)
    return (distance + (abs(step) - 1)) / _number_if_known(abs(step))


def count_from(*bounds: Tensor) -> Tensor:
    """Compute NumPy's `arange` of a start, a limit and a step."""
    start, limit, step = (x.reshape() for x in bounds)
    if start.is_float:
        count = ((limit - start) / step).apply(ops.Ceil).astype("int64")
    else:
        count = _steps_between(*(x.astype("int64") for x in (start, limit, step)))
    counted = arange(count.at_least(0).length()).astype(start.dtype)
    return counted * _number_if_known(step) + _number_if_known(start)


def _is_dynamic(size: Tensor) -> bool:
    return isinstance(sizes.entries(size.node).item(), dims.Expression)


def _remaining_size(x: Tensor, others: Tensor) -> Tensor:
    """Return the size that -1 stands for. Dynamic dimensions that both sides have cancel, since they may be 0."""
    if (divisor := sizes.entries(others.node).item()) is None:
        return tensor(x.size) / others
    return tensor(dims.quotient(x.size, divisor))


def reshape_by_codes(x: Tensor, wanted: list[Tensor], allows_zero: bool = False) -> Tensor:
    """A size of -1 takes the elements that are left, and one of 0 keeps the operand's."""
    if not allows_zero:
        # A dynamic dimension that is 0 asks for an empty tensor, whatever the op's text says.
        wanted = [
            where(size.equals(0), x.shape[axis], size) if axis < x.rank and not _is_dynamic(size) else size
            for axis, size in enumerate(wanted)
        ]
    shape = []
    for axis, size in enumerate(wanted):
        if not (is_free := size < 0).is_const or is_free.value:
            others = math.prod((abs(other) for other in wanted[:axis] + wanted[axis + 1 :]), start=tensor(1))
            size = size if _is_dynamic(size) else where(is_free, _remaining_size(x, others), size)
        shape.append(size.length())
    return x.reshape(*shape)


def _bound(index: Tensor, length: Dim, least: int) -> Tensor:
    """Count a slice's bound from the front, and clamp it to between `least` and `length + least`."""
    if index.is_const and abs(far := index.value.item()) > ENDLESS:
        return tensor(length + least if far > 0 else least)
    return where(index < 0, index + length, index).at_most(length + least).at_least(least)


def slice_between(x: Tensor, axis: int, start: Tensor, end: Tensor, step: int) -> Tensor:
    """A negative end counts from the back, and one beyond the axis is moved to its edge."""
    length, least = x.shape[x.axis(axis)], -(step < 0)
    step = max(-ENDLESS, min(step, ENDLESS))
    first = _bound(start, length, least).at_least(0)
    # Backward, the first element must exist, and an empty axis has none.
    first = first.at_most(length - 1) if step < 0 else first
    return x.slice(axis, first, _steps_between(first, _bound(end, length, least), tensor(step)).length(), step)


def _repeated(x: Tensor, axis: int, count: Dim, position: int) -> Tensor:
    spread = x.unsqueeze(position)
    return spread.broadcast_to(spread.with_length(position, count)).reshape(*x.with_length(axis, count * x.shape[axis]))


def tile(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """Repeat the whole tensor, by a count for each axis."""
    for axis, count in zip(range(x.rank), counts, strict=True):
        x = x if count == 1 else _repeated(x, axis, count, axis)
    return x


def repeat(x: Tensor, axis: int, count: int) -> Tensor:
    """Repeat each element."""
    return x if count == 1 else _repeated(x, x.axis(axis), count, x.axis(axis) + 1)


def depth_to_space(x: Tensor, side: int, mode: str) -> Tensor:
    (batch, _, height, width), depth = x.shape, x.shape[1] // side**2
    if mode == "DCR":
        blocks = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * side, width * side)


def conv_transpose(
    x: Tensor, weight: Tensor, strides: Sequence[int], dilation: Sequence[int], groups: int, name: str
) -> Tensor:
    """Compute a transposed convolution with weights (in, out, *taps) and no padding, for any dimensions."""
    phases = of(composites.phases_of_transposed(x.node, weight.node, strides, dilation, groups).named(name))
    leading, positions = (x.shape[0], groups * weight.shape[1]), phases.shape[2:]
    apart = phases.reshape(*leading, *strides, *positions).transpose(*composites.interleaved_axes(x.rank - 2))
    full = apart.reshape(*leading, *(count * stride for count, stride in zip(positions, strides, strict=True)))
    for axis, (stride, step) in enumerate(zip(strides, dilation, strict=True), 2):
        full = full.slice(axis, 0, (x.shape[axis] - 1) * stride + (weight.shape[axis] - 1) * step + 1)
    return full
