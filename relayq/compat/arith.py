"""Wraps TVM's integer arithmetic in one interface for both TVMs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from . import HAS_RELAY, tvm
from .install import Deferred

Expr: TypeAlias = Any
Bounds: TypeAlias = Mapping[Expr, int | None]  # the most that each variable can be, if known; none is negative
_tir: Any = Deferred(lambda: tvm.tir if HAS_RELAY else tvm.tirx)
_arith: Any = Deferred(lambda: tvm.arith if HAS_RELAY else tvm.sym)


class DimOperator(NamedTuple):
    node: str  # TVM's class
    on_numbers: Callable[[int, int], int]
    in_python: str  # with a place for each operand


# A divisor of 0 is the size of an empty tensor, and counts as 1.
OPERATORS = {
    "+": DimOperator("Add", operator.add, "{} + {}"),
    "-": DimOperator("Sub", operator.sub, "{} - {}"),
    "*": DimOperator("Mul", operator.mul, "{} * {}"),
    "//": DimOperator("FloorDiv", lambda a, b: a // (b or 1), "{} // ({} or 1)"),
    "%": DimOperator("FloorMod", lambda a, b: a % (b or 1), "{} % ({} or 1)"),
    "max": DimOperator("Max", max, "{0} if {0} > {1} else {1}"),
    "min": DimOperator("Min", min, "{0} if {0} < {1} else {1}"),
}


def variable(name: str) -> Expr:
    return _tir.Var(name, "int64")


def number(value: object) -> Expr:
    return _tir.IntImm("int64", value)


def node(op: str, left: Expr, right: Expr) -> Expr:
    return getattr(_tir, OPERATORS[op].node)(left, right)


def parse(expr: Expr) -> int | str | tuple[str, Expr, Expr] | None:
    """Return `expr` as a number, a variable's name, or an operator and its operands, and None for anything else."""
    if isinstance(expr, int | _tir.IntImm):
        return int(expr)
    if isinstance(expr, _tir.Var):
        return str(expr.name)
    op = next((op for op, known in OPERATORS.items() if type(expr).__name__ == known.node), None)
    return None if op is None else (op, expr.a, expr.b)


def _analyzer(bounds: Bounds) -> Any:
    analyzer = _arith.Analyzer()
    for name, most in bounds.items():
        analyzer.update(name, _arith.ConstIntBound(0, _arith.ConstIntBound.POS_INF if most is None else most))
    return analyzer


def simplify(expr: Expr, bounds: Bounds) -> Expr:
    return _analyzer(bounds).simplify(expr)


def upper_bound(expr: Expr, bounds: Bounds) -> int | None:
    most = int(_analyzer(bounds).const_int_bound(expr).max_value)
    return None if most == _arith.ConstIntBound.POS_INF else most
