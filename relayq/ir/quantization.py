"""The type of a quantized tensor, which says what its integers stand for."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..aliases import Array

if TYPE_CHECKING:
    from .node import Node


@dataclass(frozen=True)
class Storage:
    """Integers of `bits` bits, each held in a `dtype`."""

    dtype: str = "int8"
    bits: int = 8

    @property
    def low(self) -> int:
        return 0 if self.dtype.startswith("u") else -(1 << (self.bits - 1))

    @property
    def span(self) -> int:
        """The highest integer less the lowest."""
        return (1 << self.bits) - 1

    def __str__(self) -> str:
        return f"{self.dtype.rstrip('0123456789')}{self.bits}"


@dataclass(frozen=True, eq=False)
class QuantType:
    """real = (stored - zero_point) * scale, with one scale and one zero point for each block of the tensor.

    `block_shape` has a block's length along each of the last axes. None, like an axis that is left out, stands for
    the whole axis. So `()` is per tensor, `(1, None, None)` per channel of an image, and `(1, 32)` in groups of 32.

    A static `scale` is an array that broadcasts against the tensor, and so is `zero_point`, unless it is one integer.
    Under dynamic quantization, what is computed at run time is None. A rule gets the node that computes it instead.
    """

    storage: Storage
    block_shape: tuple[int | None, ...] = ()
    scale: Array | Node | None = None
    zero_point: int | Array | Node | None = None
    smoothing: Array | None = None  # a static factor of a dynamic scale, for each index of the last axis
    is_rotated: bool = False  # whether each group is rotated after that, as `ir.quantized.rotation` says

    @staticmethod
    def of(scale: Array, zero_point: int | Array = 0, storage: Storage = Storage()) -> QuantType:
        """Returns the static type whose blocks follow from the shape of `scale`."""
        scale = np.asarray(scale).reshape(()) if scale.size == 1 else scale
        return QuantType(storage, tuple(1 if length > 1 else None for length in scale.shape), scale, zero_point)

    def with_scale(self, scale: Array) -> QuantType:
        assert isinstance(self.zero_point, int)
        return QuantType.of(scale, self.zero_point, self.storage)

    def without_nodes(self) -> QuantType:
        """Returns the type as a graph holds it, with None for what is computed at run time."""
        if self.is_static:
            return self
        return replace(self, scale=None, zero_point=self.zero_point if isinstance(self.zero_point, int) else None)

    @property
    def is_static(self) -> bool:
        return isinstance(self.scale, np.ndarray)

    @property
    def static_scale(self) -> Array:
        """The part of the scale that is known before run time."""
        if isinstance(self.scale, np.ndarray):
            return self.scale
        return np.ones(()) if self.smoothing is None else self.smoothing

    @property
    def static_zero_point(self) -> int:
        """The zero point, for a type that is known to have a single one before run time."""
        assert isinstance(self.zero_point, int)
        return self.zero_point

    @property
    def group_size(self) -> int:
        """The length of a block that is a part of a row, or else 0."""
        length = self.block_shape[-1] if self.block_shape else None
        return length if length and length > 1 else 0

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes that each block spans whole. A dynamic type has a length in `block_shape` for every axis."""
        return tuple(axis for axis, length in enumerate(self.block_shape) if length is None)

    @property
    def key(self) -> Hashable:
        """It is equal for dynamic types that quantize alike."""
        return self.storage, self.block_shape, self.zero_point is None, self.static_scale.tobytes(), self.is_rotated

    def fits(self, shape: Sequence[object]) -> bool:
        """Tells whether the static scale broadcasts against a tensor of `shape`."""
        own = self.static_scale.shape
        return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))

    def varies_only_along(self, axis: int | None, rank: int) -> bool:
        shape = (1,) * (rank - self.static_scale.ndim) + self.static_scale.shape
        return math.prod(shape) == (1 if axis is None else shape[axis])

    def __str__(self) -> str:
        blocks = ", ".join("all" if length is None else str(length) for length in self.block_shape)
        scale, zero_point = ("dynamic" if x is None else summary(x) for x in (self.scale, self.zero_point))
        blocks = f"{'rotated ' * self.is_rotated}blocks [{blocks}]" if blocks else "per tensor"
        return f"{self.storage}, {blocks}, scale {scale}, zero point {zero_point}"


def summary(values: object) -> str:
    """Returns a number, or the range of an array, as short text."""
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in np.quantile(np.asarray(values, "float64"), [0, 1])))


def shift_into_int8(rows: Array) -> Array:
    """Returns what to subtract from each row of integers, which span fewer than 256 values, so that it fits int8."""
    return np.maximum(rows.max(1) - 127, 0) + np.minimum(rows.min(1) + 128, 0)
