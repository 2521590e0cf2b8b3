"""Writes running totals and scatters, in which each element may depend on the one before."""

from __future__ import annotations

from ...compat import tir
from ...compat.tir import Builder
from ...ir import ops
from ..codegen.expressions import COMBINE
from .writer import Operand, Variable, larger, partition, smaller

_REDUCTIONS = {**COMBINE, "add": tir.tir.Add, "mul": tir.tir.Mul, "update": lambda old, new: new}


def write_cumulative(node: ops.Cumulative, b: Builder, x: Operand, result: Operand) -> None:
    outer, length, inner = x.around(node.axis)
    combine = _REDUCTIONS["add" if isinstance(node, ops.CumSum) else "mul"]
    with partition(b, outer, length * inner) as (first, own), b.loop(own) as turn:
        start = b.let((first + turn) * length * inner)
        with b.loop(inner) as place:
            b.store(result.buffer, start + place, x.load(start + place))
        if isinstance(inner, int) and inner == 1:
            # The total stays in a register.
            total = Variable(b, x.load(start))
            with b.loop(length - 1) as step:
                total.set(combine(total.now, x.load(start + step + 1)))
                b.store(result.buffer, start + step + 1, total.now)
        else:
            with b.loop(length - 1) as step, b.loop(inner) as place:
                before = start + step * inner + place
                b.store(result.buffer, before + inner, combine(result.load(before), x.load(before + inner)))


def write_scatter(node: ops.Scatter, b: Builder, x: Operand, rows: Operand, updates: Operand, result: Operand) -> None:
    length, width = x.shape
    with partition(b, length * width, 1) as (first, own), b.loop(own) as place:
        b.store(result.buffer, first + place, x.load(first + place))
    with b.loop(rows.shape[0]) as number:
        start = b.let(larger(smaller(rows.load(number), length - 1), 0) * width)
        with b.loop(width) as place:
            new = _REDUCTIONS[node.reduction](result.load(start + place), updates.load(number * width + place))
            b.store(result.buffer, start + place, new)
