"""These are Winograd's minimal filters for three taps (Lavin and Gray, 2016), scaled to be exact in integers.

A transformed signed byte is at most 12,800, and a weight 18,432, so even their sum fits in int16.
Accumulators may wrap around, since only their final value matters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .....compat import tir
from .....compat.tir import Expr, like
from .....ir import Array

Transform = Callable[[Sequence[Expr]], list[Expr]]


def _times(x: Expr, factor: int) -> Expr:
    return x * like(factor, x)


def largest_result(weights: Array, dtype: str) -> int:
    """Bound the magnitude of a result on one byte of `dtype` data."""
    rows = weights.reshape(len(weights), -1)
    # The high byte of an int16 is signed, so it may meet weights of both signs with 128.
    reach = max(abs(side(rows, 0).sum(1, "int64")).max() for side in (np.maximum, np.minimum))
    return (256 if dtype == "int16" else 255) * int(reach)


@dataclass(frozen=True)
class Form:
    outputs: int  # It gives so many along each axis, from two more inputs.
    weight_matrix: tuple[tuple[int, int, int], ...]
    of_data: Transform
    of_products: Transform
    factor: int  # After both axes, the results are so many times too large.
    gain: int  # Equal data shows so many times in the second point of the second row, and in no other.

    @property
    def points(self) -> int:
        return self.outputs + 2

    @property
    def _shift(self) -> int:
        return (self.factor & -self.factor).bit_length() - 1

    @property
    def matrix(self) -> Array:
        """It transforms the weights along both axes, and is (point, tap)."""
        return np.kron(*[np.array(self.weight_matrix, "int16")] * 2)

    def holds(self, largest: int) -> bool:
        """Tell whether a result of that magnitude keeps its top bit, with the factor's twos in it."""
        return largest << self._shift < 2**31

    def of_taps(self, point: int, taps: Sequence[Expr]) -> Expr:
        """Transform three weights along one axis, for one point."""
        row = self.weight_matrix[point]
        common = math.gcd(*row) * (-1 if row[0] < 0 else 1)
        terms = [_times(tap, factor // common) for tap, factor in zip(taps, row, strict=True) if factor]
        return _times(sum(terms[1:], terms[0]), common)

    def of_weights(self, weights: Array) -> Array:
        """Transform (output, input, 3, 3) into (output, input, point)."""
        return (weights.reshape(*weights.shape[:2], 9).astype("float32") @ self.matrix.T.astype("float32")).astype(
            "int16"
        )

    def unscaled(self, x: Expr) -> Expr:
        """Multiplying by an odd number's inverse modulo 2**32 divides by it, where the division is exact."""
        inverse = np.uint32(pow(self.factor >> self._shift, -1, 2**32)).astype("int32")
        return tir.tir.shift_right(_times(x, int(inverse)), like(self._shift, x))


def _data_for_four(d: Sequence[Expr]) -> list[Expr]:
    even, odd = d[4] - _times(d[2], 4), d[3] - _times(d[1], 4)
    near, far = d[4] - d[2], _times(d[3] - d[1], 2)
    first, last = _times(d[0] - d[2], 4) + near, d[5] - d[3] - _times(far, 2)
    return [first, even + odd, even - odd, near + far, near - far, last]


def _products_for_four(m: Sequence[Expr]) -> list[Expr]:
    near, near_odd, far, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = near_odd + _times(far_odd, 8) + _times(m[5], 2)
    return [m[0] + near + far, near_odd + _times(far_odd, 2), near + _times(far, 4), last]


FORMS = (
    Form(
        2,
        ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] - m[3]],
        4,
        4,
    ),
    # The last row would be 24, which 16 bits can't hold twice over; its other half is in the last transform.
    Form(
        4,
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 12)),
        _data_for_four,
        _products_for_four,
        576,
        36,
    ),
)
