"""Strided views of memory, through which shape ops cost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Array, Node, ops
from ..runtime.memory import ALIGNMENT


@dataclass(eq=False)
class Storage:
    """A block of memory: part of the arena, a constant, or the entry function's tensor number `argument`."""

    size: int
    constant: Array | None = None
    argument: int | None = None


@dataclass(frozen=True)
class View:
    storage: Storage
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, like the offset
    offset: int = 0

    @staticmethod
    def whole(node: Node, argument: int | None = None) -> View:
        """A contiguous view of new storage."""
        storage = Storage(node.size * np.dtype(node.dtype).itemsize, node.value if node.is_const else None, argument)
        return View(storage, node.dtype, node.dims, contiguous_strides(node.dims))

    @property
    def byte_offset(self) -> int:
        return self.offset * np.dtype(self.dtype).itemsize

    @property
    def has_contiguous_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def is_plain(self) -> bool:
        """Whether it can be passed as a DLTensor without strides."""
        flat = self.reshaped([math.prod(self.shape)])
        return flat is not None and flat.has_contiguous_rows and self.byte_offset % ALIGNMENT == 0

    def transposed(self, axes: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, ranges: Sequence[range | None]) -> View:
        parts = [range(dim) if part is None else part for part, dim in zip(ranges, self.shape, strict=True)]
        pairs = list(zip(parts, self.strides, strict=True))
        offset = self.offset + sum(part.start * stride for part, stride in pairs)
        strides = tuple(part.step * stride for part, stride in pairs)
        return replace(self, shape=tuple(map(len, parts)), strides=strides, offset=offset)

    def broadcast(self, shape: Sequence[int]) -> View:
        strides = tuple(0 if dim == 1 else stride for dim, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if no strides can express it."""
        extents, [steps] = coalesce(self.shape, [self.strides])
        runs = list(zip(extents, steps, strict=True))
        strides, left, step = [], 1, 1
        for dim in reversed(shape):
            if left == 1 and dim > 1:
                left, step = runs.pop()
            if left % dim:
                return None
            strides.append(step)
            left, step = left // dim, step * dim
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def through(self, node: Node) -> View | None:
        """The view of `node`, a shape op whose input has this view."""
        match node:
            case ops.Transpose():
                return self.transposed(node.axes)
            case ops.StridedSlice():
                return self.sliced(node.ranges)
            case ops.BroadcastTo():
                return self.broadcast(node.dims)
        return self.reshaped(node.dims)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Drop axes of one element, and merge neighbours that every operand steps through evenly."""
    extents: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, dim in enumerate(shape):
        if dim == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        joins = bool(extents) and all(done[-1] == steps[axis] * dim for done, steps in pairs)
        extents.append(extents.pop() * dim if joins else dim)
        for done, steps in pairs:
            done[len(done) - joins :] = [steps[axis]]
    return extents, merged
