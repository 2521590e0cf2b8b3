"""Defines branches, loops, tuples, and the nodes that only TVM understands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...compat import Expr, PrimFunc, TvmObject
from ..dims import Shape, Symbol, are_equal
from ..node import OUTSIDE, Branch, Interval, Node, Op, interval_union
from ..types import Array, TensorType, TupleType, Type

# A loop of more iterations takes too long to compile unrolled.
MAX_UNROLLED = 512


class If(Op, op="if"):
    """Its operands are a condition and both branches' results."""

    def infer_type(self) -> Type:
        _, then, otherwise = self.inputs
        pairs = zip(then.shape, otherwise.shape, strict=True)
        return TensorType(tuple(a if are_equal(a, b) else Symbol() for a, b in pairs), then.dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[1] if args[0].item() else args[2]

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return interval_union(args[1:])

    def branch_of_operand(self, position: int) -> Branch:
        return frozenset({(self.inputs[0], position == 1)}) if position else OUTSIDE


class Tuple(Node, op="tuple"):
    def infer_type(self) -> Type:
        return TupleType(tuple(x.type for x in self.inputs))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TupleGetItem(Node, op="tuple_getitem"):
    index: int

    def infer_type(self) -> Type:
        fields = self.inputs[0].type
        return fields.fields[self.index] if isinstance(fields, TupleType) else None

    def folded(self) -> Node:
        return self.inputs[0].inputs[self.index] if isinstance(self.inputs[0], Tuple) else self


def get_item(fields: Node, index: int) -> Node:
    return TupleGetItem((fields,), index=index).folded()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Opaque(Node, op="opaque"):
    """Holds an expression that the graph doesn't model, with the means to write it back as it came."""

    callee: str  # Relay's name for its op, or the kind of expression
    write: Callable[[Sequence[Expr]], Expr]
    declared: Type
    expression: Expr = None  # as it was read
    is_impure: bool = False
    is_symbolic: bool = False  # whether it names symbolic dimensions of its function, or its type does
    arguments: Mapping[str, TvmObject] = field(default_factory=dict)  # its op's attributes, under Relay's names
    waits: int = 0  # how many of its last inputs are no operands, and only have to come first

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.inputs[: len(self.inputs) - self.waits]

    @property
    def op_name(self) -> str:
        return self.callee

    def infer_type(self) -> Type:
        return self.declared

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        follows = self.is_tensor and self.inputs[0].is_tensor and self.dtype == self.inputs[0].dtype
        declared = TensorType(self.shape, inputs[0].dtype) if follows else self.declared
        return replace(self, inputs=tuple(inputs), declared=declared)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Loop(Node, op="loop"):
    """Replaces `state` by `results` for as long as the first of them is true, and gives the last state.

    Its operands are the first state, and then the nodes outside the loop that `results` read. An importer writes it
    as a function for the body, and a recursive one that calls that. It is read back as a `LoopCall`.
    """

    state: tuple[Node, ...]
    results: tuple[Node, ...]
    out_shapes: tuple[Shape, ...]

    def infer_type(self) -> Type:
        return TupleType(
            tuple(TensorType(shape, x.dtype) for shape, x in zip(self.out_shapes, self.state, strict=True))
        )

    @property
    def parameters(self) -> tuple[Node, ...]:
        return (*self.state, *self.inputs[len(self.state) :])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopCall(Opaque):
    """Its first operands are those of the function `body`."""

    body: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PrimFuncCall(Node, op="prim_func"):
    """Calls a function on the host, which takes the inputs and then the outputs."""

    function: PrimFunc
    declared: Type
    label: str = "tvm"  # its op, in a profile

    def infer_type(self) -> Type:
        return self.declared
