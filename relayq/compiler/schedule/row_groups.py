"""Joins the kernels of a norm, a softmax or a per-token quantize, and their elementwise neighbours, into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir import Node, Shape, dims, ops
from ..fusion import Kernel
from ..views import View, coalesce
from .placement import Compute, KernelCall, Loop, Plan, RowGroup

_SHORTEST_ROW = 8


def row_space(kernel: Kernel) -> Shape:
    """Return the shape that the kernel's loops walk."""
    return (kernel.anchor.inputs[0] if isinstance(kernel.anchor, ops.Reduction) else kernel.result).shape


def _rows_of(call: KernelCall, views: dict[Node, View], longest: int | None) -> Shape | None:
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


def _joined(kernels: list[Kernel]) -> list[KernelCall]:
    is_worth_it = len(kernels) > 1 and any(kernel.anchor for kernel in kernels)
    return [RowGroup(tuple(kernels))] if is_worth_it else list(map(Compute, kernels))


def _grouped(given: Sequence[KernelCall], views: dict[Node, View], longest: int | None) -> list[KernelCall]:
    calls, group, shared_rows = list[KernelCall](), list[Kernel](), None
    for call in given:
        rows = _rows_of(call, views, longest)
        if not (rows == shared_rows and isinstance(call, Compute) and _reads_own_rows(call.kernel, group, views)):
            calls += _joined(group)
            group, shared_rows = [], rows
        if rows and isinstance(call, Compute):
            group.append(call.kernel)
        else:
            calls.append(
                replace(call, calls=tuple(_grouped(call.calls, views, longest))) if isinstance(call, Loop) else call
            )
    return calls + _joined(group)


def group_rows(plan: Plan, longest: int | None = None) -> Plan:
    """Group kernels that have several rows or, if `longest` is given, any rows of at most that length."""
    return replace(plan, calls=_grouped(plan.calls, plan.views, longest))
