"""Finds the calls that touch each block of memory, so that a device can keep in registers what no other call sees."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ..views import Storage, View
from .calls import Call, CallPrimFunc, Compute, Copy, Define, Fill, Plan, RowGroup, nested


def _touched(call: Call, plan: Plan) -> Iterable[View]:
    match call:
        case Compute(kernel):
            return (plan.views[x] for x in (kernel.result, *kernel.reads))
        case RowGroup(kernels):
            return (view for kernel in kernels for view in _touched(Compute(kernel), plan))
        case Copy(source, target):
            return source, target
        case Fill(_, views) | CallPrimFunc(_, views):
            return views
        case Define(values):
            return (x for x in values.values() if isinstance(x, View))
    return ()


def calls_by_storage(plan: Plan) -> dict[Storage, set[Call]]:
    """Returns the calls that touch each storage of the arena. Any other storage has none."""
    found = collections.defaultdict[Storage, set[Call]](set)
    for call in nested([*plan.calls, *plan.deliveries]):
        for storage in (view.storage for view in _touched(call, plan)):
            if storage.argument is None and storage.constant is None and storage.place is None:
                found[storage].add(call)
    return found
