"""Allocates memory that kernels can read and write."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from collections.abc import Sequence

import numpy as np

from ..ir import Array

ALIGNMENT = 64
# Kernels may read a few bytes past a tensor, and multiply them by zero.
SLACK = 64
_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MIN_CAPACITY = 256  # positions


def aligned_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def capacity_for(length: int) -> int:
    """Return the positions to reserve for a KV cache. With twice its length, each is copied about once."""
    return max(2 * length, _MIN_CAPACITY)


def aligned_bytes(size: int) -> Array:
    """Return bytes that TVM can share. Large blocks start on a huge page, which NumPy asks the system for."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else ALIGNMENT
    block = np.empty(size + SLACK + (2 * alignment if alignment == _HUGE_PAGE else alignment), "uint8")
    start = -block.ctypes.data % alignment
    block[start + size : start + size + SLACK] = 0
    # An empty slice would forget its start.
    return np.ndarray(size, "uint8", block, start)


def aligned_zeros(size: int) -> Array:
    (block := aligned_bytes(size))[:] = 0
    return block


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> Array:
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, "uint8")
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def address_of(array: Array) -> int:
    """Return an array's address. `ctypes.data` takes three times as long, but some arrays allow nothing else."""
    is_plain = array.size and array.flags.writeable
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if is_plain else array.ctypes.data


def as_kernels_read(array: Array) -> Array:
    """Return the array if it is contiguous, writable and aligned, as kernels need, and otherwise a copy."""
    if array.flags.c_contiguous and array.flags.writeable and address_of(array) % ALIGNMENT == 0:
        return array
    (copy := aligned_empty(array.shape, array.dtype))[...] = array
    return copy


def release_free_memory() -> None:
    """Give freed memory back to the system. glibc would keep it, and yet put no large block there."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)


def mapped_file(descriptor: int, start: int, size: int, spare: int) -> Array:
    """Map part of a file, then `spare` zeros. It is writable, as TVM needs, and a page is copied only if written."""
    lead = start % mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, lead + size + spare, mmap.MAP_PRIVATE), "uint8")
    # Python's own can't map a file into the front of a larger block.
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype, call.argtypes = (
        ctypes.c_void_p,
        [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long],
    )
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if call(block.ctypes.data, lead + size, access, flags, descriptor, start - lead) != block.ctypes.data:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    block[lead + size :] = 0
    return block[lead:]
