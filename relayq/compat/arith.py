"""TVM's integer arithmetic, in the same words on both TVMs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from . import HAS_RELAY, tvm

Expr: TypeAlias = Any
Bounds: TypeAlias = Mapping[Expr, int | None]  # the most that each variable can be, if known; none is negative
_tir, _arith = (tvm.tir, tvm.arith) if HAS_RELAY else (tvm.tirx, tvm.sym)


class Operator(NamedTuple):
    node: type
    on_numbers: Callable[[int, int], int]


# A divisor of 0 is the size of an empty tensor, and counts as 1.
OPERATORS = {
    "+": Operator(_tir.Add, operator.add),
    "-": Operator(_tir.Sub, operator.sub),
    "*": Operator(_tir.Mul, operator.mul),
    "//": Operator(_tir.FloorDiv, lambda a, b: a // (b or 1)),
    "%": Operator(_tir.FloorMod, lambda a, b: a % (b or 1)),
    "max": Operator(_tir.Max, max),
    "min": Operator(_tir.Min, min),
}


def variable(name: str) -> Expr:
    return _tir.Var(name, "int64")


def number(value: object) -> Expr:
    return _tir.IntImm("int64", value)


def node(op: str, left: Expr, right: Expr) -> Expr:
    return OPERATORS[op].node(left, right)


def parse(expr: Expr) -> int | str | tuple[str, Expr, Expr] | None:
    """A number, a variable's name, or an operator and its operands. None for anything else."""
    if isinstance(expr, int | _tir.IntImm):
        return int(expr)
    if isinstance(expr, _tir.Var):
        return str(expr.name)
    op = next((op for op, known in OPERATORS.items() if type(expr) is known.node), None)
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
