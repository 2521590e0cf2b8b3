"""Reads the body of a loop."""

from __future__ import annotations

from dataclasses import dataclass

from ....dialects.dynamic_ops import with_shape_ops
from ....formats.quantized import for_compiler
from ....ir import Graph, Mismatch, Node, ops
from ....ir.loops import While


@dataclass(frozen=True)
class LoopBody:
    """Holds a loop's body, and what its form says about the count and the stacks."""

    graph: Graph
    limit: Node | None  # if it goes on just while the next number is less than that
    items: dict[int, Node]  # for each part of the state that only collects them

    @staticmethod
    def of(loop: While) -> LoopBody | Mismatch:
        body = with_shape_ops(for_compiler(loop.body))
        if isinstance(body, Mismatch):
            return body
        (goes_on, following, *_), number = body.outputs, body.inputs[1]
        counts = isinstance(goes_on, ops.Less) and _is_next(goes_on.inputs[0], number) and _is_next(following, number)
        pairs = enumerate(zip(body.inputs, body.outputs, strict=False))
        items = {n: new.inputs[1] for n, (old, new) in pairs if _only_grows(body, old, new)}
        return LoopBody(body, goes_on.inputs[1] if counts else None, items)


def _is_next(node: Node, number: Node) -> bool:
    return (
        isinstance(node, ops.Add) and node.inputs[0] is number and node.inputs[1].is_const and node.inputs[1].value == 1
    )


def _only_grows(body: Graph, old: Node, new: Node) -> bool:
    appends = isinstance(new, ops.Concatenate) and new.rank == 1 and new.inputs[:-1] == (old,)
    return appends and body.users[old] == [new] and body.has_one_use(new)
