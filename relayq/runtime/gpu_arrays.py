"""Holds a session's KV cache in a GPU's memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .. import compat
from ..aliases import Untyped
from ..compat import Tensor, cuda_driver, tvm
from ..ir import Array
from .memory import SLACK


class Block:
    """Holds room for so many elements on one GPU, which must be the current one."""

    def __init__(self, number: int, count: int, dtype: str) -> None:
        self.number, self.count, self.dtype = number, count, np.dtype(dtype)
        self._tensor = compat.empty_tensor((count + SLACK,), dtype, tvm.cuda(number))
        self.address = cuda_driver.address_of(self._tensor)

    def tensor(self, shape: tuple[int, ...]) -> Tensor:
        return compat.front_of(self._tensor, shape)


@dataclass(frozen=True, eq=False, repr=False)
class GpuArray(NDArrayOperatorsMixin):
    """Stands for a read-only NumPy array, which is copied from the GPU when its values are first wanted.

    It is the front of its block, which has room for `capacity` positions along `axis`.
    """

    block: Block
    shape: tuple[int, ...]
    axis: int
    capacity: int

    @staticmethod
    def empty(number: int, shape: tuple[int, ...], dtype: np.dtype, axis: int = 0, capacity: int = 0) -> GpuArray:
        """With no `capacity`, it is contiguous."""
        capacity = capacity or math.prod(shape[axis : axis + 1])
        block = Block(number, math.prod((*shape[:axis], capacity, *shape[axis + 1 :])), dtype.name)
        return GpuArray(block, shape, axis, capacity)

    @property
    def dtype(self) -> np.dtype:
        return self.block.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _lines(self, axis: int) -> tuple[int, int, int]:
        """Return the number of runs of bytes that start at `axis`, the length of each, and their distance."""
        position = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
        length = math.prod(self.shape[axis : axis + 1]) * position
        return math.prod(self.shape[:axis]), length, self.capacity * position if axis == self.axis else length

    @property
    def is_contiguous(self) -> bool:
        return self.capacity == math.prod(self.shape[self.axis : self.axis + 1])

    def fill(self, source: Array | GpuArray) -> GpuArray:
        """Copy an array of its shape. Where both have spare room, that must be along the same axis."""
        if isinstance(source, GpuArray):
            axis = self.axis if source.is_contiguous else source.axis
            start = source.block.address, source._lines(axis)[2]
        else:
            axis, source = self.axis, np.asarray(source, order="C")
            start = source.ctypes.data, self._lines(axis)[1]
        count, length, distance = self._lines(axis)
        cuda_driver.copy_lines((self.block.address, distance), start, count, length)
        return self

    def front(self, axis: int, length: int) -> GpuArray:
        """Return the first positions along `axis`, which must be the one with spare room, if there is any."""
        capacity = self.capacity if axis == self.axis else self.shape[axis]
        return GpuArray(self.block, (*self.shape[:axis], length, *self.shape[axis + 1 :]), axis, capacity)

    def with_rows(self, rows: Sequence[int], axis: int) -> GpuArray:
        """Return a copy of these rows of the batch, which lies along `axis`."""
        shape = (*self.shape[:axis], len(rows), *self.shape[axis + 1 :])
        whole = list(self.shape)
        whole[self.axis] = self.capacity
        count, length = math.prod(whole[:axis]), math.prod(whole[axis + 1 :]) * self.dtype.itemsize
        with cuda_driver.on_gpu(number := self.block.number):
            result = GpuArray.empty(number, shape, self.dtype, self.axis, self.capacity * (axis != self.axis))
            for new, old in enumerate(rows):
                target = result.block.address + new * length, len(rows) * length
                cuda_driver.copy_lines(target, (self.block.address + old * length, whole[axis] * length), count, length)
        return result

    def to_host(self) -> Array:
        array, (count, length, distance) = np.empty(self.shape, self.dtype), self._lines(self.axis)
        with cuda_driver.on_gpu(self.block.number):
            cuda_driver.copy_lines((array.ctypes.data, length), (self.block.address, distance), count, length)
        return array

    @functools.cached_property
    def _on_host(self) -> Array:
        (array := self.to_host()).flags.writeable = False
        return array

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> Array:
        return self._on_host.astype(dtype or self.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Untyped, **options: Untyped) -> Untyped:
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return getattr(ufunc, method)(*(x._on_host if isinstance(x, GpuArray) else x for x in inputs), **options)

    def __getattr__(self, name: str) -> Untyped:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array has no attribute {name!r}.")
        return getattr(self._on_host, name)

    def __getitem__(self, index: Untyped) -> Untyped:
        return self._on_host[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (self._on_host,)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of {self.shape} on GPU {self.block.number}>"
