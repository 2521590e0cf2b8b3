"""Compiles loops whose iteration count follows from the shapes, as a recurrent layer's does, without unrolling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....dialects import dialect
from ....dialects.dynamic_ops import with_shape_ops
from ....formats.quantized import for_compiler
from ....ir import Dim, Graph, Mismatch, Node, Symbol, TensorType, TupleType, dims, ops
from ....ir.types import Type

NOT_COUNTED = Mismatch("a loop whose iterations can't be counted from its shapes")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Carried(Node, op="carried"):
    """Carries a loop's state, which starts as its operand. Whatever reads it is in the loop."""

    iteration: Symbol
    position: int

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, self.inputs[0].dtype)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repeat(Node, op="repeat"):
    """Its operands are each `Carried`, the next value of each, and the items that an iteration adds to stacks.

    It gives the last of those values, and then the stacks.
    """

    iteration: Symbol
    count: Dim
    kept: int  # the number that are carried

    def infer_type(self) -> Type:
        stacks = (TensorType((self.count, *x.shape), x.dtype) for x in self.inputs[2 * self.kept :])
        return TupleType((*(x.type for x in self.inputs[: self.kept]), *stacks))


@dataclass(frozen=True)
class CountedLoop:
    """Holds a loop as `frontends.onnx.loops` writes it: its state starts with the condition and the counter."""

    body: Graph
    limit: Node  # of the body: it goes on while the next number is less
    items: dict[int, Node]  # for each part of the state that only collects them

    @staticmethod
    def of(call: ops.LoopCall, graph: Graph) -> CountedLoop | Mismatch:
        assert graph.origin
        body = with_shape_ops(for_compiler(dialect.read(graph.origin.module, None, call.body)))
        if isinstance(body, Mismatch):
            return body
        (goes_on, following, *_), number = body.outputs, body.inputs[1]
        if not (isinstance(goes_on, ops.Less) and _is_next(goes_on.inputs[0], number) and _is_next(following, number)):
            return NOT_COUNTED
        pairs = enumerate(zip(body.inputs, body.outputs, strict=False))
        items = {n: new.inputs[1] for n, (old, new) in pairs if _only_grows(body, old, new)}
        return CountedLoop(body, goes_on.inputs[1], items)


def _is_next(node: Node, number: Node) -> bool:
    return (
        isinstance(node, ops.Add) and node.inputs[0] is number and node.inputs[1].is_const and node.inputs[1].value == 1
    )


def _only_grows(body: Graph, old: Node, new: Node) -> bool:
    appends = isinstance(new, ops.Concatenate) and new.rank == 1 and new.inputs[:-1] == (old,)
    return appends and body.users[old] == [new] and body.has_one_use(new)


def repeated(
    carried: Sequence[Carried], following: Sequence[Node], items: Sequence[Node], count: Dim
) -> list[Node] | Mismatch:
    """Return the last state, and each stack as a vector."""
    if any(isinstance(new, Carried) and new is not old for old, new in zip(carried, following, strict=True)):
        return Mismatch("a loop that swaps parts of its state")
    loop = Repeat((*carried, *following, *items), iteration=carried[0].iteration, count=count, kept=len(carried))
    results = [ops.get_item(loop, index) for index in range(len(carried) + len(items))]
    return [*results[: len(carried)], *(ops.reshape(x, [dims.product(x.shape)]) for x in results[len(carried) :])]
