"""float32 functions as vector arithmetic, where LLVM would call the C library for each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...compat import tir
from ...compat.tir import Builder, Expr, like
from ..expressions import clamp

# ln 2 in two parts, the first with few enough bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Abramowitz and Stegun, formula 7.1.26; the error is below 1.5e-7.
_ERF_P = 0.3275911
_ERF_COEFFICIENTS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        total = total * x + like(coefficient, x)
    return total


def _split_exp(b: Builder, x: Expr, low: float) -> tuple[Expr, Expr]:
    """(m, n), where exp(x) = m * 2**n."""
    x = b.let(clamp(x, low, 89.0))
    n = b.let(tir.tir.floor(x * like(1 / math.log(2), x) + like(0.5, x)))
    rest = b.let(n * like(-_LN2_LOW, x) + (n * like(-_LN2_HIGH, x) + x))
    return _polynomial(rest, [1 / math.factorial(degree) for degree in range(7)]), tir.cast(n, "int32")


def _power_of_two(n: Expr) -> Expr:
    """Zero at -127, and infinity at 128."""
    return tir.reinterpret((n + like(127, n)) << like(23, n), tir.vector_dtype("float32", tir.lanes_of(n)))


def exp(b: Builder, x: Expr) -> Expr:
    """2**n takes two factors, to reach the denormals and the largest floats."""
    mantissa, n = _split_exp(b, x, -104.0)
    half = b.let((n := b.let(n)) >> like(1, n))
    return mantissa * _power_of_two(half) * _power_of_two(n - half)


def narrow_exp(b: Builder, x: Expr) -> Expr:
    """Quicker, but zero below 1e-38 and infinite above 2e38. That serves where 1 or more is added to it."""
    mantissa, n = _split_exp(b, x, -88.0)
    return mantissa * _power_of_two(n)


def sigmoid(b: Builder, x: Expr) -> Expr:
    return like(1, x) / (like(1, x) + narrow_exp(b, like(0, x) - x))


def _odd(b: Builder, x: Expr, magnitude: Expr, series: Sequence[float]) -> Expr:
    """An odd function from its magnitude, and from its series near zero, where the magnitude's terms cancel."""
    magnitude = b.let(magnitude)
    signed = tir.tir.Select(x < like(0, x), like(0, x) - magnitude, magnitude)
    square = b.let(x * x)
    return tir.tir.Select(square < like(1 / 64, x), x * _polynomial(square, series), signed)


def tanh(b: Builder, x: Expr) -> Expr:
    magnitude = like(1, x) - like(2, x) / (narrow_exp(b, like(2, x) * tir.tir.abs(x)) + like(1, x))
    return _odd(b, x, magnitude, (1, -1 / 3, 2 / 15))


def erf(b: Builder, x: Expr) -> Expr:
    t = b.let(like(1, x) / (tir.tir.abs(x) * like(_ERF_P, x) + like(1, x)))
    magnitude = like(1, x) - _polynomial(t, _ERF_COEFFICIENTS) * narrow_exp(b, like(0, x) - x * x)
    return _odd(b, x, magnitude, [term * 2 / math.sqrt(math.pi) for term in (1, -1 / 3, 1 / 10)])


FUNCTIONS = {"exp": exp, "sigmoid": sigmoid, "tanh": tanh, "erf": erf}
