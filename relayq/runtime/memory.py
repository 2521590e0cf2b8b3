"""Memory that kernels can read and write."""

from __future__ import annotations

import numpy as np

from ..ir import Array

ALIGNMENT = 64
# Kernels may read a few bytes past a tensor, and multiply them by zero.
SLACK = 64
_HUGE_PAGE = 2 << 20


def aligned_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_zeros(size: int) -> Array:
    """Bytes that TVM can share. Large blocks start on a huge page, which NumPy asks the system for."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else ALIGNMENT
    block = np.empty(size + SLACK + (2 * alignment if alignment == _HUGE_PAGE else alignment), "uint8")
    start = -block.ctypes.data % alignment
    block[start : start + size + SLACK] = 0
    # An empty slice would forget its start.
    return np.ndarray(size, "uint8", block, start)
