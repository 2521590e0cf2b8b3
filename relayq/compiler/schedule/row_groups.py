"""Joins the kernels of a norm, a softmax or a per-token quantize, and their elementwise neighbours, into one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir import Dim, Node, Shape, dims, ops
from ..fusion import Kernel
from ..views import View, coalesce
from .calls import Call, Compute, Guarded, Loop, Plan, RowGroup

_SHORTEST_ROW = 8


def row_space(kernel: Kernel) -> Shape:
    """Return the shape that the kernel's loops walk."""
    return (kernel.anchor.inputs[0] if isinstance(kernel.anchor, ops.Reduction) else kernel.result).shape


def _rows_of(call: Call, views: dict[Node, View], longest: int | None) -> Shape | None:
    """Return all axes but the last, if the kernel treats each row apart, and rows are evenly spaced everywhere."""
    if not isinstance(call, Compute) or len(shape := row_space(kernel := call.kernel)) < 2:
        return None
    if isinstance(anchor := kernel.anchor, ops.Reduction):
        if anchor.axis != (anchor.rank - 1,) or shape[-1] == 1:
            return None
    elif anchor and not isinstance(anchor, ops.RmsNorm):
        return None
    touched = [views[x].broadcast(shape) for x in (kernel.result, *kernel.reads)]
    extents, _ = coalesce(shape[:-1], [view.strides[:-1] for view in touched])
    is_long = shape[-1] == 1 or dims.estimate(shape[-1]) >= _SHORTEST_ROW
    suits = len(extents) == 1 if longest is None else len(extents) <= 1 and dims.estimate(shape[-1]) <= longest
    return shape[:-1] if suits and is_long and all(x.strides[-1] in (0, 1) for x in touched) else None


def _reads_own_rows(kernel: Kernel, earlier: list[Kernel], views: dict[Node, View]) -> bool:
    """Return whether the kernel reads the `earlier` ones' results as they wrote them, so no row needs another."""
    written = [views[x.result] for x in earlier]
    return all(views[x] in written or all(views[x].storage is not y.storage for y in written) for x in kernel.reads)


def _joined(kernels: list[Kernel]) -> list[Call]:
    is_worth_it = len(kernels) > 1 and any(kernel.anchor for kernel in kernels)
    return [RowGroup(tuple(kernels))] if is_worth_it else list(map(Compute, kernels))


def _grouped(given: Sequence[Call], views: dict[Node, View], longest: int | None) -> list[Call]:
    calls, group, shared_rows = list[Call](), list[Kernel](), None
    for call in given:
        rows = _rows_of(call, views, longest)
        if not (rows == shared_rows and isinstance(call, Compute) and _reads_own_rows(call.kernel, group, views)):
            calls += _joined(group)
            group, shared_rows = [], rows
        if rows and isinstance(call, Compute):
            group.append(call.kernel)
        elif isinstance(call, Loop | Guarded):
            calls.append(replace(call, calls=tuple(_in_each_branch(call.calls, views, longest))))
        else:
            calls.append(call)
    return calls + _joined(group)


def _in_each_branch(given: Sequence[Call], views: dict[Node, View], longest: int | None) -> Iterator[Call]:
    """Look through the guards of neighbours that have the same one."""

    def guard(call: Call) -> Dim | None:
        is_single = isinstance(call, Guarded) and len(call.calls) == 1
        return call.when if isinstance(call, Guarded) and is_single else None

    for when, calls in itertools.groupby(given, guard):
        inner = [x.calls[0] if isinstance(x, Guarded) and when is not None else x for x in calls]
        yield from (x if when is None else Guarded((x,), when) for x in _grouped(inner, views, longest))


def group_rows(plan: Plan, longest: int | None = None) -> Plan:
    """Group kernels that have several rows or, if `longest` is given, any rows of at most that length."""
    return replace(plan, calls=list(_in_each_branch(plan.calls, plan.views, longest)))
