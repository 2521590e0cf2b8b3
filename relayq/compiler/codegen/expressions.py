"""Writes elementwise ops as TIR, exactly as their references define them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...compat import tir
from ...compat.tir import Builder, Expr, like
from ...ir import Node, ops
from ...ir.graph import topological
from ...ir.types import BYTE_DTYPES
from ..fusion import Kernel
from . import float16

_CONSTRUCTORS: dict[type[Node], str] = {
    ops.Add: "Add",
    ops.Subtract: "Sub",
    ops.Multiply: "Mul",
    ops.Divide: "Div",
    ops.Equal: "EQ",
    ops.Less: "LT",
    ops.LessEqual: "LE",
    ops.Greater: "GT",
    ops.GreaterEqual: "GE",
    ops.LogicalAnd: "And",
    ops.LogicalOr: "Or",
    ops.LogicalNot: "Not",
    ops.Where: "Select",
    ops.RightShift: "shift_right",
}

_PASSES_NAN = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Maximum, ops.Minimum, ops.Clip, ops.Relu)

# A device's own code for an op on its operands, or None for the common one.
Override = Callable[[Node, list[Expr]], Expr | None]


def _is_float(x: Expr) -> bool:
    return "float" in tir.element_dtype(x)


def limited(op: str, x: Expr, bound: Expr, keeps_nan: bool = True) -> Expr:
    """Return the "max" or "min" of `x` and a bound that is no NaN. A NaN in `x` stays only if `keeps_nan`."""
    if not (keeps_nan and _is_float(x)):
        return (tir.tir.Max if op == "max" else tir.tir.Min)(x, bound)
    # One instruction on a CPU. CUDA's own max and min drop NaN, whichever operand it is.
    return tir.tir.Select((tir.tir.GT if op == "max" else tir.tir.LT)(bound, x), bound, x)


def extreme(op: str, a: Expr, b: Expr) -> Expr:
    """Return the "max" or "min", which is NaN if either operand is."""
    return tir.tir.Select(tir.tir.EQ(a, a), limited(op, b, a), a) if _is_float(a) else limited(op, a, b)


COMBINE = {"sum": tir.tir.Add, "max": functools.partial(extreme, "max"), "min": functools.partial(extreme, "min")}


def clamp(x: Expr, low: float, high: float, keeps_nan: bool = True) -> Expr:
    return limited("min", limited("max", x, like(low, x), keeps_nan), like(high, x), keeps_nan)


def _differ(a: Expr, b: Expr) -> Expr:
    """TVM's own comparison is false for NaN."""
    return tir.tir.Not(tir.tir.EQ(a, b)) if _is_float(a) else tir.tir.NE(a, b)


def as_bool(x: Expr) -> Expr:
    return _differ(x, like(0, x))


def from_bool(x: Expr, dtype: str) -> Expr:
    return tir.tir.Select(x, *(tir.constant(bit, dtype, tir.lanes_of(x)) for bit in (1, 0)))


def _cast(x: Expr, source: str, dtype: str) -> Expr:
    if "bool" in (source, dtype):
        return as_bool(x) if dtype == "bool" else from_bool(x, dtype)
    if source in BYTE_DTYPES or dtype in BYTE_DTYPES:
        # Only signed 32-bit lanes convert to and from float in one instruction.
        x = tir.cast(x, "int32")
    return tir.cast(x, dtype)


def _extreme(node: Node, args: list[Expr], keeps_nan: bool) -> Expr:
    for position, bound in enumerate(node.inputs):
        if bound.is_const and not np.isnan(bound.value).any():
            return limited(node.op[:3], args[1 - position], args[position], keeps_nan)
    return extreme(node.op[:3], *args) if keeps_nan else limited(node.op[:3], args[0], args[1], keeps_nan)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Divide integers safely. A CPU would end the process for a divisor of 0, or for the lowest integer over -1."""
    is_zero = tir.tir.EQ(b, like(0, b))
    quotient, is_unsafe = like(0, a), is_zero
    if not tir.element_dtype(a).startswith("u"):
        quotient, is_unsafe = a * b, tir.tir.Or(is_zero, tir.tir.EQ(b, like(-1, b)))
    return tir.tir.Select(is_unsafe, quotient, tir.tir.Div(a, tir.tir.Select(is_unsafe, like(1, b), b)))


def _elementwise(node: Node, args: list[Expr], keeps_nan: bool) -> Expr:
    x = args[0]
    match node:
        case ops.Cast():
            return _cast(x, node.inputs[0].dtype, node.dtype)
        case ops.Clip():
            return clamp(x, node.a_min, node.a_max, keeps_nan)
        case ops.Relu():
            return limited("max", x, like(0, x), keeps_nan)
        case ops.Maximum() | ops.Minimum():
            return _extreme(node, args, keeps_nan)
        case ops.NotEqual():
            return _differ(*args)
        case ops.Divide() if not node.is_float and not (node.inputs[1].is_const and node.inputs[1].value.min() > 0):
            return _quotient(*args)
        case ops.LeakyRelu():
            return tir.tir.Select(x > like(0, x), x, x * like(node.alpha, x))
        case ops.Negative():
            # 0 - x would lose the sign of a zero.
            return x * like(-1, x) if node.is_float else like(0, x) - x
        case ops.Abs() if not node.is_float:
            return tir.tir.Max(x, like(0, x) - x)
        case ops.Rsqrt():
            return like(1, x) / tir.tir.sqrt(x)
    return getattr(tir.tir, _CONSTRUCTORS.get(type(node), node.op))(*args)


class Rounding(NamedTuple):
    """The last ops of a quantization: a float is clipped to an unsigned type, truncated, and lowered by `offset`."""

    clip: ops.Clip
    offset: int


def rounding_of(node: Node) -> Rounding | None:
    """Match the ops that end in `node`, if that is a cast to 8 or 16 bits."""
    if not (isinstance(node, ops.Cast) and node.dtype in ("uint8", "int8", "int16")):
        return None
    [whole], offset = node.inputs, 0
    if isinstance(whole, ops.Subtract) and whole.inputs[1].is_const and whole.inputs[1].size == 1:
        whole, offset = whole.inputs[0], whole.inputs[1].value.item()
    match whole:
        case ops.Cast(dtype="int32", inputs=(ops.Clip(dtype="float32") as clip,)):
            fits = 0 <= clip.a_min <= clip.a_max < 256 ** np.dtype(node.dtype).itemsize
            return Rounding(clip, offset) if fits else None
    return None


def _only_rounded(members: Sequence[Node]) -> set[Node]:
    """Return the members that only reach a cast to an integer, and so need not preserve NaN."""
    needed = set(members[-1:])
    for node in reversed(members):
        is_rounding = isinstance(node, ops.Cast) and not node.is_float and node.dtype != "bool"
        if not is_rounding and (node in needed or not isinstance(node, _PASSES_NAN)):
            needed.update(node.inputs)
    return set(members) - needed


def evaluate(b: Builder, kernel: Kernel, root: Node, operand: Callable[[Node], Expr], override: Override) -> Expr:
    """Return the value of `root`, where `operand` supplies what `kernel` doesn't compute on the way."""
    values: dict[Node, Expr] = {}

    def value(node: Node) -> Expr:
        if node not in values:
            values[node] = b.let(operand(node))
        return values[node]

    members = topological([root], stop=lambda node: node not in kernel.inlined)
    rounded = _only_rounded(members)
    for node in members:
        args = [value(source) for source in node.inputs]
        own = override(node, args)
        if isinstance(node, ops.Cast) and "float16" in (node.dtype, node.inputs[0].dtype):
            own = (float16.narrowed if node.dtype == "float16" else float16.widened)(b, *args)
        values[node] = b.let(_elementwise(node, args, node not in rounded) if own is None else own)
    return value(root)
