"""Computes a residual block's projection in the kernel of the layer that it is added to.

Its accumulators then never reach memory, where they would take four bytes each to stay exact.
"""

from __future__ import annotations

from dataclasses import replace

from ....ir import Node, ops
from ...schedule.calls import Call, Compute, Plan
from ...schedule.sharing import calls_by_storage
from . import matvec


def _is_tiled_product(node: Node | None) -> bool:
    is_grouped = isinstance(node, ops.Conv) and node.groups > 1
    return isinstance(node, ops.Layer) and node.multiplies_bytes and not is_grouped and matvec.suits(node) == 0


def join_shortcuts(plan: Plan) -> Plan:
    """Only calls outside branches and loops are joined."""
    products = [x for x in plan.calls if isinstance(x, Compute) and _is_tiled_product(x.kernel.anchor)]
    bare = {x.kernel.result: x for x in products if x.kernel.result is x.kernel.anchor}
    sharers, new = calls_by_storage(plan), dict[Call, Call | None]()
    for call in products:
        kernel = call.kernel
        for node in (x for x in kernel.operands(kernel.result) if x in bare and x.shape == kernel.result.shape):
            if sharers[plan.views[node].storage] == {call, bare[node]} and call not in new:
                new[bare[node]], new[call] = None, Compute(replace(kernel, partner=node))
    return replace(plan, calls=[kept for call in plan.calls if (kept := new.get(call, call))])
