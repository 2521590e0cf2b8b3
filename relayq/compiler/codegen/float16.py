"""Converts between float32 and the bits of a float16, in integer arithmetic that every target vectorizes."""

from __future__ import annotations

from ...compat import tir
from ...compat.tir import Builder, Expr, like

_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _SMALLEST_NORMAL = 0x7F800000, 0x7C00, 0x0400
_Select = tir.tir.Select


def _as(dtype: str, x: Expr) -> Expr:
    return tir.reinterpret(x, tir.vector_dtype(dtype, tir.lanes_of(x)))


def widened(b: Builder, half: Expr) -> Expr:
    bits = b.let(tir.cast(half, "int32"))
    size = b.let(bits & like(0x7FFF, bits))
    rebias = _Select(size < like(_HALF_INFINITY, size), like(_REBIAS, size), like(2 * _REBIAS, size))
    mantissa = tir.cast(size, "float32")
    denormal = _as("int32", mantissa * like(2.0**-24, mantissa))
    magnitude = _Select(size < like(_SMALLEST_NORMAL, size), denormal, (size << like(13, size)) + rebias)
    return _as("float32", magnitude | ((bits ^ size) << like(16, bits)))


def narrowed(b: Builder, x: Expr) -> Expr:
    """Round to the nearest float16, with ties to even."""
    bits = b.let(_as("int32", x))
    size = b.let(bits & like(0x7FFFFFFF, bits))
    is_odd = (size >> like(13, size)) & like(1, size)
    normal = tir.tir.Min((size + like(0xFFF - _REBIAS, size) + is_odd) >> like(13, size), like(_HALF_INFINITY, size))
    # The last bit of a sum with one half is worth as much as a denormal's.
    denormal = _as("int32", _as("float32", size) + like(0.5, x)) - like(126 << 23, size)
    finite = _Select(size < like(_REBIAS + (1 << 23), size), denormal, normal)
    magnitude = _Select(size > like(_INFINITY, size), like(0x7E00, size), finite)
    return tir.cast(magnitude | ((bits >> like(16, bits)) & like(0x8000, bits)), "uint16")
