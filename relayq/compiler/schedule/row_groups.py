"""Joins the steps of a norm, a softmax or a quantize by token, and their elementwise neighbours, into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir import Node, Shape, dims, ops
from ..fusion import Kernel
from ..views import View, coalesce
from .placement import Compute, KernelCall, Loop, Plan, RowGroup

_SHORTEST_ROW = 8


def row_space(kernel: Kernel) -> Shape:
    """The shape that its loops walk."""
    return (kernel.anchor.inputs[0] if isinstance(kernel.anchor, ops.Reduction) else kernel.result).shape


def _rows_of(step: KernelCall, views: dict[Node, View], longest: int | None) -> Shape | None:
    """All axes but the last, if the step treats each row apart, and finds them evenly spaced in every tensor."""
    if not isinstance(step, Compute) or len(shape := row_space(kernel := step.kernel)) < 2:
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
    """Of what the `earlier` ones write, it must read just what they do, so that a row needs no other."""
    written = [views[x.result] for x in earlier]
    return all(views[x] in written or all(views[x].storage is not y.storage for y in written) for x in kernel.reads)


def _joined(kernels: list[Kernel]) -> list[KernelCall]:
    is_worth_it = len(kernels) > 1 and any(kernel.anchor for kernel in kernels)
    return [RowGroup(tuple(kernels))] if is_worth_it else list(map(Compute, kernels))


def _grouped(given: Sequence[KernelCall], views: dict[Node, View], longest: int | None) -> list[KernelCall]:
    steps, group, shared_rows = list[KernelCall](), list[Kernel](), None
    for step in given:
        rows = _rows_of(step, views, longest)
        if not (rows == shared_rows and isinstance(step, Compute) and _reads_own_rows(step.kernel, group, views)):
            steps += _joined(group)
            group, shared_rows = [], rows
        if rows and isinstance(step, Compute):
            group.append(step.kernel)
        else:
            steps.append(
                replace(step, calls=tuple(_grouped(step.calls, views, longest))) if isinstance(step, Loop) else step
            )
    return steps + _joined(group)


def group_rows(plan: Plan, longest: int | None = None) -> Plan:
    """Rows of any length, if there are several. Or even a single one, of at most the `longest` length."""
    return replace(plan, calls=_grouped(plan.calls, plan.views, longest))
