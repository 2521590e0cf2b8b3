"""Lets a file hold a layer's weights once: in the kernel's order, and in their own width."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..aliases import Array
from ..ir.node import Joined
from ..runtime.program import Packing

_WIDEST = 512  # of a product. For a larger one BLAS would wake its threads, which takes far longer.


def of_each_source(packing: Packing) -> list[Packing]:
    """Returns a packing for each of the graph's tensors that the constant holds."""
    twins = of_each_source(packing.twin) if packing.twin else []
    if not isinstance(whole := packing.source, Joined):
        return [packing, *twins]

    def of_part(number: int) -> Packing:
        return replace(packing, source=whole.parts[number], arrange=lambda x: packing.arrange(whole.around(number, x)))

    return [*map(of_part, range(len(whole.parts))), *twins]


def places(packing: Packing) -> tuple[Array, Array]:
    """Finds where each weight lies once it is arranged, as the distance from the one before.

    Output channels have only a few patterns of those, so this gives the patterns, and each channel's number.
    """
    weights = packing.source
    numbers = packing.arrange(np.arange(1, weights.size + 1, dtype="int32").reshape(weights.dims)).ravel()
    found = np.zeros(weights.size + 1, "int32")  # the first is the padding's
    found[numbers] = np.arange(numbers.size, dtype="int32")
    found[0], patterns = 0, dict[bytes, int]()
    order = [patterns.setdefault(row.tobytes(), len(patterns)) for row in np.diff(found).reshape(weights.dims[0], -1)]
    return np.frombuffer(b"".join(patterns), "int32").reshape(len(patterns), -1), np.array(order, "int32")


def unpacked(arranged: Array, patterns: Array, order: Array) -> Array:
    """Puts arranged weights back in the graph's order, given what `places` found."""
    return arranged[patterns[order].cumsum(dtype="int32")]


def widen(narrow: Array, matrix: Array | None, target: Array) -> Array:
    """Fills `target`, a vector of integers. `matrix` applies to the middle axis of each block of `narrow`."""
    if matrix is None:
        target[:] = narrow.ravel()
        return target
    factors = matrix.astype("float32")  # which is exact for these, and has a fast product
    width = math.gcd(narrow[0, 0].size, _WIDEST)
    for block, result in zip(narrow, target.reshape(len(narrow), len(matrix), -1, width), strict=True):
        result.swapaxes(0, 1)[:] = factors @ block.reshape(len(block), -1, width).swapaxes(0, 1).astype("float32")
    return target


def narrowed(packing: Packing, section: Array) -> tuple[Array, str] | None:
    """Returns the bytes that `widen` makes `section` from, and the dtype that it makes, or None if there are none."""
    arranged, matrix = np.ascontiguousarray(packing.arrange(packing.source.value)), packing.matrix
    count = arranged.size if matrix is None else arranged.size // matrix.shape[1] * len(matrix)
    if arranged.dtype != "int8" or section.size not in (count, 2 * count, 4 * count):
        return None
    wide = section.view(f"int{8 * section.size // count}")
    choices = (x for x in (arranged, arranged.view("uint8")) if (widen(x, matrix, np.empty_like(wide)) == wide).all())
    return next(((x, wide.dtype.name) for x in choices), None)
