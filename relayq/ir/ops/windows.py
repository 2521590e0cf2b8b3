"""Defines ops that slide a window over their data: pools here, and convolutions in `layers`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..dims import Dim, Shape
from ..node import Interval, Op
from ..types import Array, TensorType, Type
from .elementwise import quotient
from .movement import AxisPairs, Movement
from .reductions import lowest, sum_bounds


class WindowAttrs(TypedDict):
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def window_attrs(
    rank: int, strides: Sequence[int] | None, padding: Sequence[int] | None, dilation: Sequence[int] | None
) -> WindowAttrs:
    """Expand the short forms: nothing, one number for every axis, or one padding for both ends."""

    def expand(values: Sequence[int] | None, default: int, count: int) -> tuple[int, ...]:
        given = tuple(values or (default,))
        return given * (count // len(given))

    return {
        "strides": expand(strides, 1, rank),
        "padding": expand(padding, 0, 2 * rank),
        "dilation": expand(dilation, 1, rank),
    }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Window(Op):
    """Slides a window over its data. It has a name for each number of spatial axes."""

    strides: tuple[int, ...]
    padding: tuple[int, ...]  # every start, then every end
    dilation: tuple[int, ...]
    channels_last: bool = False  # only in the compiler

    @property
    def op(self) -> str:
        return self.own_names[len(self.strides) - 1]

    @property
    def taps(self) -> tuple[int, ...]:
        """Return the window's size."""
        raise NotImplementedError

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.taps, self.dilation, strict=True)]

    def windowed_shape(self, channels: Dim | None = None) -> Shape:
        batch, *spatial = self.inputs[0].shape
        own_channels, rank = spatial.pop(-1 if self.channels_last else 0), len(self.strides)
        positions = [
            (dim + (sum(self.padding[axis::rank]) - self.spans[axis])) // self.strides[axis] + 1
            for axis, dim in enumerate(spatial)
        ]
        if any(isinstance(count, int) and count < 0 for count in positions):
            raise ValueError(f"a window of {self.taps} doesn't fit in {self.inputs[0].shape}")
        channels = own_channels if channels is None else channels
        return (batch, *positions, channels) if self.channels_last else (batch, channels, *positions)

    def windows(self, data: Array, fill: float = 0) -> Array:
        """Return a view of `data` with axes (batch, channel, *positions, *taps)."""
        data, rank = np.moveaxis(data, -1, 1) if self.channels_last else data, len(self.strides)
        if any(self.padding):
            widths = [(0, 0), (0, 0), *zip(self.padding[:rank], self.padding[rank:], strict=True)]
            data = np.pad(data, widths, constant_values=fill)
        view = sliding_window_view(data, self.spans, axis=tuple(range(2, 2 + rank)))
        return view[tuple(slice(None, None, step) for step in (1, 1, *self.strides, *self.dilation))]

    def in_own_layout(self, channels_first: Array) -> Array:
        return np.moveaxis(channels_first, 1, -1) if self.channels_last else channels_first

    @property
    def keeps_samples_apart(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pool(Window):
    pool_size: tuple[int, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.pool_size


class MaxPool(Pool, Movement, op=(f"nn.max_pool{rank}d" for rank in (1, 2, 3))):
    """Takes each window's maximum, ignoring NaN."""

    def infer_shape(self) -> Shape:
        return self.windowed_shape()

    def reference(self, args: Sequence[Array]) -> Array:
        least, taps = lowest(self.dtype), tuple(range(-len(self.taps), 0))
        return self.in_own_layout(np.fmax.reduce(self.windows(args[0], least), taps, initial=least))

    def kept_axes(self, shape: Shape) -> AxisPairs:
        return [(axis, axis) for axis in (0, len(shape) - 1 if self.channels_last else 1)]


class AvgPool(Pool, op=(f"nn.avg_pool{rank}d" for rank in (1, 2, 3))):
    """Takes each window's mean, counting the padding."""

    def infer_type(self) -> Type:
        return TensorType(self.windowed_shape(), self.inputs[0].dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        total = self.windows(args[0]).sum(tuple(range(-len(self.taps), 0)), dtype=args[0].dtype)
        return self.in_own_layout(quotient(total, np.array(self.count, total.dtype)))

    @property
    def count(self) -> int:
        return math.prod(self.taps)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        """Return the bounds of the sum, which must not overflow either."""
        return sum_bounds(args[0], self.count)
