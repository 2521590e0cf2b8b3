"""What a quantized tensor's integers stand for: real = (stored - zero_point) * scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..aliases import Array
from .dims import Shape


@dataclass(frozen=True)
class PerTensor:
    """One scale for all."""


@dataclass(frozen=True)
class PerAxis:
    """A scale for each index along `axis`."""

    axis: int


@dataclass(frozen=True)
class PerGroup:
    """A scale for each run of `size` elements along `axis`."""

    axis: int
    size: int


@dataclass(frozen=True)
class PerToken:
    """A scale for each slice along `axes`, computed at run time."""

    axes: tuple[int, ...]


Granularity: TypeAlias = PerTensor | PerAxis | PerGroup | PerToken


@dataclass(frozen=True, eq=False)
class Quantization:
    """`scale` has the tensor's rank, or none for a single one. None stands for what isn't known before run time."""

    bits: int
    granularity: Granularity = PerTensor()
    scale: Array | None = None
    zero_point: int | None = None

    @staticmethod
    def of(scale: Array, zero_point: int | None, bits: int, rank: int) -> Quantization:
        """For a `scale` that broadcasts against a tensor of `rank`, and varies along one axis at most."""
        if scale.size == 1:
            return Quantization(bits, PerTensor(), scale.reshape(()), zero_point)
        aligned = scale.reshape((1,) * (rank - scale.ndim) + scale.shape)
        return Quantization(bits, PerAxis(aligned.shape.index(scale.size)), aligned, zero_point)

    def scale_shape(self, shape: Shape) -> Shape:
        """For a tensor of `shape`."""
        match self.granularity:
            case PerAxis(axis):
                return tuple(dim if index == axis else 1 for index, dim in enumerate(shape))
            case PerGroup(axis, size):
                return tuple((dim + size - 1) // size if index == axis else dim for index, dim in enumerate(shape))
            case PerToken(axes):
                return tuple(1 if index in axes else dim for index, dim in enumerate(shape))
        return ()

    def broadcast_scale(self, shape: Shape) -> Array:
        """The scale of each element, in a form that broadcasts against a tensor of `shape`."""
        assert self.scale is not None
        if not isinstance(groups := self.granularity, PerGroup):
            return self.scale
        length = shape[groups.axis]
        assert isinstance(length, int)
        return self.scale.take(np.arange(length) // groups.size, groups.axis)

    def __str__(self) -> str:
        parts = [f"{self.bits} bits", str(self.granularity).removesuffix("()")]
        if self.scale is not None:
            ends = dict.fromkeys(f"{end:.3g}" for end in (self.scale.min(), self.scale.max()))
            parts.append(f"scale {' to '.join(ends)}")
        return ", ".join(parts + [f"zero point {self.zero_point}"] * (self.zero_point is not None))


def shift_into_int8(rows: Array) -> Array:
    """What to take from each row of integers, which span fewer than 256 steps, so that it fits."""
    return np.maximum(rows.max(1) - 127, 0) + np.minimum(rows.min(1) + 128, 0)
