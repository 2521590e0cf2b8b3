"""Decomposes a linear resize into gathered and weighted rows, which the compiler fuses into one kernel."""

from __future__ import annotations

import numpy as np

from ..ir import Array, Node, ops

# For output `x` of `new`, where it lies among the `old` inputs.
_SOURCES = {
    "asymmetric": lambda x, old, new: x * old / new,
    "half_pixel": lambda x, old, new: (x + 0.5) * old / new - 0.5,
    "pytorch_half_pixel": lambda x, old, new: ((x + 0.5) * old / new - 0.5) * (new > 1),
    "align_corners": lambda x, old, new: x * (old - 1) / max(new - 1, 1),
}


def _term(x: Node, axis: int, indices: Array, weights: Array) -> Node:
    rows = ops.take(x, ops.const(indices.clip(0, x.dims[axis] - 1), "int32"), axis)
    return ops.multiply(rows, ops.along(ops.const(weights, x.dtype), axis, x.rank))


def linear_resize(x: Node, shape: tuple[int, ...], mode: str) -> Node | None:
    if mode not in _SOURCES or x.dtype != "float32" or x.is_empty:
        return None
    # The last pass is on the most data, if it enlarges, and so should move whole rows.
    for axis in reversed(range(x.rank)):
        if (old := x.dims[axis]) != (new := shape[axis]):
            above, below = np.modf(_SOURCES[mode](np.arange(new), old, new).clip(0))
            x = ops.add(_term(x, axis, below, 1 - above), _term(x, axis, below + 1, above))
    return x
