"""Defines strided views of memory, through which shape ops cost nothing."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Array, Dim, Node, Shape, Symbol, dims, ops
from ..ir.weight_types import sub_byte_type
from ..runtime.memory import ALIGNMENT
from ..runtime.program import Packing
from .passes.dynamic_shapes.nodes import Stretch

_SPARSE = 0.2


@dataclass(eq=False)
class Storage:
    """Describes a block of memory: part of the arena, a constant, or the entry function's tensor number `argument`."""

    size: Dim
    constant: Array | None = None
    argument: int | None = None
    packing: Packing | None = None
    is_borrowed: bool = False  # whether the constant stays where it is, outside the program's block
    place: Symbol | None = None  # its offset in the arena, if a loop moves it as it grows

    @functools.cached_property
    def is_derived(self) -> bool:
        """Return whether a file should hold it in a smaller form, as it has widened weights, or mostly zeros."""
        if self.constant is None:
            return False
        if self.packing and self.packing.weight_type:
            return False
        if self.packing:
            weights = self.packing.source.value
            return self.constant.itemsize > weights.itemsize or sub_byte_type(weights) is not None
        return self.constant.dtype == "int8" and int(np.count_nonzero(self.constant)) < _SPARSE * self.constant.size


_constants: weakref.WeakValueDictionary[tuple[str, bytes], Storage] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class View:
    storage: Storage
    dtype: str
    shape: Shape
    strides: Shape  # in elements, like the offset
    offset: Dim = 0

    @staticmethod
    def whole(node: Node, argument: int | None = None) -> View:
        """Return a contiguous view of new storage."""
        size = dims.product(node.shape) * np.dtype(node.dtype).itemsize
        storage = Storage(size, node.value if node.is_const else None, argument)
        return View(storage, node.dtype, node.shape, contiguous_strides(node.shape))

    @staticmethod
    def of_constant(array: Array, packing: Packing | None = None) -> View:
        """Return a view of a constant. Equal ones share their storage, as an embedding and its tied head do."""
        view = View.whole(ops.const(array))
        storage = _constants.setdefault(
            (view.dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()), view.storage
        )
        storage.packing = storage.packing or packing
        return replace(view, storage=storage)

    @property
    def byte_offset(self) -> Dim:
        return self.offset * np.dtype(self.dtype).itemsize

    @property
    def has_contiguous_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def is_plain(self) -> bool:
        """Return whether it can be passed as a DLTensor without strides."""
        flat = self.reshaped([dims.product(self.shape)])
        return flat is not None and flat.has_contiguous_rows and dims.known_factor(self.byte_offset) % ALIGNMENT == 0

    def transposed(self, axes: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, ranges: Sequence[range | ops.Span | None]) -> View:
        wanted = zip(ranges, self.shape, strict=True)
        parts = [ops.Span(0, dim) if part is None else ops.Span.of(part) for part, dim in wanted]
        pairs = list(zip(parts, self.strides, strict=True))
        offset = self.offset + sum(part.start * stride for part, stride in pairs)
        strides = tuple(part.step * stride for part, stride in pairs)
        return replace(self, shape=tuple(part.length for part in parts), strides=strides, offset=offset)

    def broadcast(self, shape: Sequence[Dim]) -> View:
        strides = tuple(0 if dim == 1 else stride for dim, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Sequence[Dim]) -> View | None:
        """Return the same elements in `shape`, or None if no strides can express that."""
        extents, [steps] = coalesce(self.shape, [self.strides])
        if steps in ([], [1]):
            return replace(self, shape=tuple(shape), strides=contiguous_strides(shape))
        runs, strides = list(zip(extents, steps, strict=True)), list[Dim]()
        left: Dim = 1
        step: Dim = 1
        for dim in reversed(shape):
            if left == 1 and dim != 1 and runs:
                left, step = runs.pop()
            if (rest := dims.exact_quotient(left, dim)) is None:
                return None
            strides.append(step)
            left, step = rest, step * dim
        return None if runs or left != 1 else replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def through(self, node: Node) -> View | None:
        """Return the view of `node`, a shape op whose input has this view."""
        match node:
            case ops.Transpose():
                return self.transposed(node.axes)
            case ops.StridedSlice():
                return self.sliced(node.ranges)
            case ops.BroadcastTo():
                return self.broadcast(node.shape)
            case Stretch():
                axes = zip(self.shape, node.shape, self.strides, strict=True)
                strides = (step if old == new else step * dims.one_if_less(1, old) for old, new, step in axes)
                return replace(self, shape=node.shape, strides=tuple(strides))
        return self.reshaped(node.shape)


def contiguous_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesce(shape: Sequence[Dim], strides: Sequence[Sequence[Dim]]) -> tuple[list[Dim], list[list[Dim]]]:
    """Drop axes of one element, and merge neighbours that every operand steps through evenly."""
    extents: list[Dim] = []
    merged: list[list[Dim]] = [[] for _ in strides]
    for axis, dim in enumerate(shape):
        if dim == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        joins = bool(extents) and all(dims.are_equal(done[-1], steps[axis] * dim) for done, steps in pairs)
        extents.append(extents.pop() * dim if joins else dim)
        for done, steps in pairs:
            done[len(done) - joins :] = [steps[axis]]
    return extents, merged
