"""Provides what the host's kernels are written with: tensors, variables, and rows that threads share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...compat import PrimFunc, arith, tir
from ...compat.tir import Buffer, Builder, Expr
from ...ir import Node

# So many tasks divide fairly evenly among any likely number of threads.
_TASKS = 48
# Fewer elements than this don't repay waking the other threads.
_PARALLEL_ELEMENTS = 4096


def smaller(a: Expr | int, b: Expr | int) -> Expr:
    return tir.tir.Min(tir.as_index(a), tir.as_index(b))


def larger(a: Expr | int, b: Expr | int) -> Expr:
    return tir.tir.Max(tir.as_index(a), tir.as_index(b))


def quotient(a: Expr | int, b: Expr | int) -> Expr:
    return tir.tir.truncdiv(tir.as_index(a), tir.as_index(b))


def as_count(condition: Expr) -> Expr:
    return tir.tir.Select(condition, tir.index(1), tir.index(0))


def any_lane(b: Builder, condition: Expr) -> Expr:
    lanes = tir.lanes_of(condition)
    flags = b.let(tir.tir.Select(condition, tir.constant(-1, "int32", lanes), tir.constant(0, "int32", lanes)))
    while lanes := lanes // 2:
        flags = b.let(tir.shuffle([flags], range(lanes)) | tir.shuffle([flags], range(lanes, 2 * lanes)))
    return flags < tir.constant(0, "int32")


class Variable:
    """Holds a scalar or a vector that changes. `now` is read wherever it is used."""

    def __init__(self, b: Builder, value: Expr | int) -> None:
        self._b, self._slot = b, b.local(tir.dtype_of(tir.as_index(value)), 1)
        self.now = tir.load(self._slot, 0)
        self.set(value)

    def set(self, value: Expr | int) -> None:
        self._b.store(self._slot, 0, tir.as_index(value), 1)


@dataclass(frozen=True)
class Operand:
    buffer: Buffer
    shape: Sequence[Expr | int]
    dtype: str

    def around(self, axis: int) -> tuple[Expr | int, Expr | int, Expr | int]:
        """Return the number of elements before an axis, along it and after it."""
        return math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])

    def load(self, position: Expr | int, lanes: int = 1) -> Expr:
        return tir.load(self.buffer, position, lanes)


def function(tensors: Sequence[Node], write: Callable[..., None]) -> PrimFunc:
    """Return a function of tensors like these. `write` takes a builder, and an operand for each."""
    b, operands = Builder(), list[Operand]()
    for number, x in enumerate(tensors):
        shape = [dim if isinstance(dim, int) else arith.variable("size") for dim in x.shape]
        operands.append(Operand(b.tensor_argument(f"t{number}", shape, x.dtype, x.dtype), shape, x.dtype))
    write(b, *operands)
    return b.entry().with_attr(tir.SCHEDULED, True)


@contextlib.contextmanager
def partition(b: Builder, rows: Expr | int, elements: Expr | int) -> Iterator[tuple[Expr, Expr]]:
    """Share `rows`, of so many `elements` each, among tasks. Yield a task's first row, and its number of rows."""
    if isinstance(rows, int) and (rows == 1 or (isinstance(elements, int) and rows * elements < _PARALLEL_ELEMENTS)):
        yield 0, rows
        return
    with b.loop(tasks := b.let(smaller(rows, _TASKS)), "parallel") as task:
        first, end = (b.hidden(quotient((task + n) * rows, tasks)) for n in (0, 1))
        yield first, end - first
