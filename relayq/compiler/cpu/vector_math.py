"""These float32 functions are vector arithmetic, where LLVM would call the C library for each lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...compat import tir
from ...compat.tir import Builder, Expr, like
from ..codegen.expressions import clamp, limited

# ln 2 is in two parts, and the first has few enough bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# So is pi in three, whose multiples are exact enough up to this angle.
_PI_PARTS, _LARGEST_ANGLE = (201 / 2**6, 2029 / 2**21, math.pi - 201 / 2**6 - 2029 / 2**21), 8192.0
# Adding it rounds a smaller float to an integer, which is then in the low bits of the sum.
ROUNDER = 1.5 * 2**23
# This fits 2**x from -0.5 to 0.5, within 1e-4 of its value.
_ROUGH_POWER = (1.0, 0.69328299, 0.24221138, 0.05500876)
# This ratio of polynomials in x**2 is a minimax fit of erf(x) / x, up to x = 4. In float32 it is within 4e-7.
_ERF_ABOVE = (1.12837909, 0.207127284, 0.0515251542, 0.00399066539, 1.47289287e-4, -1.94233559e-6, 1.91110533e-8)
_ERF_BELOW = (1.0, 0.516893023, 0.117971591, 0.0149582488, 0.00102113722)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        total = total * x + like(coefficient, x)
    return total


def _split_exp(b: Builder, x: Expr, low: float) -> tuple[Expr, Expr]:
    """Return (m, n), where exp(x) = m * 2**n."""
    x = b.let(clamp(x, low, 89.0))
    n = b.let(tir.tir.floor(x * like(1 / math.log(2), x) + like(0.5, x)))
    rest = b.let(n * like(-_LN2_LOW, x) + (n * like(-_LN2_HIGH, x) + x))
    return _polynomial(rest, [1 / math.factorial(degree) for degree in range(7)]), tir.cast(n, "int32")


def _power_of_two(n: Expr) -> Expr:
    """The result is zero at -127, and infinity at 128."""
    return tir.reinterpret((n + like(127, n)) << like(23, n), tir.vector_dtype("float32", tir.lanes_of(n)))


def exp(b: Builder, x: Expr) -> Expr:
    """2**n takes two factors, to reach the denormals and the largest floats."""
    mantissa, n = _split_exp(b, x, -104.0)
    half = b.let((n := b.let(n)) >> like(1, n))
    return mantissa * _power_of_two(half) * _power_of_two(n - half)


def narrow_exp(b: Builder, x: Expr) -> Expr:
    """It is quicker, but zero below 1e-38 and infinite above 2e38. That serves where 1 or more is added to it."""
    mantissa, n = _split_exp(b, x, -88.0)
    return mantissa * _power_of_two(n)


def rough_exp(b: Builder, x: Expr) -> Expr:
    """It takes `x` up to 0, for a result that is rounded to 16 bits. It is zero below 1e-38."""
    power = b.let(limited("max", x * like(1 / math.log(2), x), like(-127, x)))
    shifted = b.let(power + like(ROUNDER + 127, x))
    bits = tir.reinterpret(shifted, tir.vector_dtype("int32", tir.lanes_of(x)))
    rest = b.let(power - (shifted - like(ROUNDER + 127, x)))
    return _polynomial(rest, _ROUGH_POWER) * tir.reinterpret(bits << like(23, bits), tir.dtype_of(x))


def sigmoid(b: Builder, x: Expr) -> Expr:
    return like(1, x) / (like(1, x) + narrow_exp(b, like(0, x) - x))


def tanh(b: Builder, x: Expr) -> Expr:
    """It follows its series near zero, where the terms of its magnitude cancel."""
    magnitude = b.let(like(1, x) - like(2, x) / (narrow_exp(b, like(2, x) * tir.tir.abs(x)) + like(1, x)))
    signed = tir.tir.Select(x < like(0, x), like(0, x) - magnitude, magnitude)
    square = b.let(x * x)
    return tir.tir.Select(square < like(1 / 64, x), x * _polynomial(square, (1, -1 / 3, 2 / 15)), signed)


def erf(b: Builder, x: Expr) -> Expr:
    """Past the fit the ratio stays as it is, so the product passes 1, and is clamped."""
    square = b.let(tir.tir.Min(x * x, like(16, x)))
    return clamp(b.let(x * (_polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW))), -1, 1)


def _wave(b: Builder, x: Expr, half_turns: float, library: Callable[[Expr], Expr]) -> Expr:
    """Return sin(x + half_turns * pi). The C library takes the angles that are too large to reduce here."""
    x, floor = b.let(x), tir.tir.floor
    n = b.let(floor(x * like(1 / math.pi, x) + like(half_turns + 0.5, x)))
    multiple, rest = b.let(n - like(half_turns, x)), x
    for part in _PI_PARTS:
        rest = b.let(tir.llvm_intrinsic(tir.dtype_of(x), "llvm.arithmetic.fence", multiple * like(-part, x) + rest))
    rest = b.let(rest * (like(1, x) - like(2, x) * n + like(4, x) * floor(n * like(0.5, x))))
    series = [(-1) ** degree / math.factorial(2 * degree + 1) for degree in range(7)]
    near, size = b.let(clamp(rest * _polynomial(b.let(rest * rest), series), -1, 1)), b.let(tir.tir.abs(x))
    largest = tir.llvm_intrinsic("float32", "llvm.vector.reduce.fmax", size) if tir.lanes_of(x) > 1 else size
    far = tir.tir.Select(size <= like(_LARGEST_ANGLE, x), near, library(x))
    return tir.tir.if_then_else(largest <= like(_LARGEST_ANGLE, largest), near, far)


def sin(b: Builder, x: Expr) -> Expr:
    return _wave(b, x, 0, tir.tir.sin)


def cos(b: Builder, x: Expr) -> Expr:
    return _wave(b, x, 0.5, tir.tir.cos)


FUNCTIONS = {"exp": exp, "sigmoid": sigmoid, "tanh": tanh, "erf": erf, "sin": sin, "cos": cos}
