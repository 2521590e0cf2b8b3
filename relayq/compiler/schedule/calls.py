"""Defines a plan: the calls that a program makes, in their order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...compat import tir
from ...ir import Dim, Node, Symbol, ops
from ...ir.checks.codes import Check
from ...ir.shapes.definitions import Definitions
from ...ir.shapes.requirements import Requirement
from ...runtime.program import CacheInfo
from ..fusion import Kernel
from ..views import View


@dataclass(frozen=True)
class Compute:
    kernel: Kernel


@dataclass(frozen=True)
class Copy:
    source: View
    target: View


@dataclass(frozen=True)
class Fill:
    value: float
    targets: tuple[View, ...]


@dataclass(frozen=True)
class CallPrimFunc:
    node: ops.PrimFuncCall
    tensors: tuple[View, ...]

    @property
    def arguments(self) -> list[View | Dim]:
        """Return each tensor, followed by its shape."""
        return [part for view in self.tensors for part in (view, *view.shape)]

    def tensors_at(self, values: Sequence[tir.Expr]) -> list[tuple[tir.Expr, Sequence[tir.Expr], str]]:
        """Group the values of its `arguments` into a pointer, a shape and a dtype for each tensor."""
        left = iter(values)
        return [(next(left), [next(left) for _ in view.shape], view.dtype) for view in self.tensors]

    def has_work(self, values: Sequence[tir.Expr]) -> tir.Expr | bool:
        """Return whether any result has an element. TVM's kernels may divide by an empty axis, or write to it."""
        if self.node.is_static:
            return True
        shapes = (shape for _, shape, _ in self.tensors_at(values)[len(self.node.inputs) :])
        sizes = (functools.reduce(tir.tir.Min, map(tir.as_index, shape), tir.index(1)) for shape in shapes)
        return functools.reduce(tir.tir.Max, sizes) > tir.index(0)


@dataclass(frozen=True)
class RowGroup:
    """Runs its kernels together on a few rows at a time, which stay in the cache. No row depends on another."""

    kernels: tuple[Kernel, ...]


KernelCall = Compute | RowGroup | Copy | Fill | CallPrimFunc


@dataclass(frozen=True, eq=False)
class Assign:
    """Sets variables, all at once."""

    values: Mapping[Symbol, Dim]


@dataclass(frozen=True, eq=False)
class Define:
    """Makes variables known to the calls after it. If `when` is 1, it sets them, each to a dimension or a scalar.

    What they must meet is checked here, and the tensors whose sizes they give are allocated.
    """

    values: Mapping[Symbol, Dim | View]
    when: Dim = 1


@dataclass(frozen=True, eq=False)
class Guarded:
    """Makes its calls if `when` is 1."""

    calls: tuple[Call, ...]
    when: Dim


@dataclass(frozen=True, eq=False)
class Loop:
    """Makes its calls `count` times, and their offsets may depend on the symbol `iteration`.

    With `goes_on`, `count` is 1 or 0, and each iteration that leaves `goes_on` at 1 is followed by another.
    """

    calls: tuple[Call, ...]
    iteration: Symbol
    count: Dim
    is_tiled: bool = False
    goes_on: Symbol | None = None


Call = KernelCall | Assign | Define | Guarded | Loop


def nested(calls: Iterable[Call]) -> Iterator[Call]:
    """Yield the calls, each followed by those that it makes."""
    for call in calls:
        yield call
        yield from nested(call.calls) if isinstance(call, Guarded | Loop) else ()


def kernel_calls(calls: Iterable[Call]) -> Iterator[KernelCall]:
    return (call for call in nested(calls) if isinstance(call, KernelCall))


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    calls: list[Call]
    views: dict[Node, View]
    declared: tuple[Node, ...]  # the inputs, before any of their dimensions were found to be equal
    definitions: Definitions = field(default_factory=Definitions)
    # These copy the outputs whose shapes depend on data out of the arena, once the caller has made room for them.
    deliveries: tuple[Copy, ...] = ()
    caches: Mapping[Symbol, CacheInfo] = field(default_factory=dict)  # that can grow in place, by their capacities
    requirements: tuple[Requirement, ...] = ()
    checks: tuple[Check, ...] = ()  # if there are any, the last output is their status

    @property
    def kernel_calls(self) -> list[KernelCall]:
        return [*kernel_calls(self.calls), *self.deliveries]
