"""Defines the nodes of a resolved graph that measure data, choose between branches, and loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....ir import Array, Dim, Node, Shape, Symbol, TensorType, TupleType, dims, ops
from ....ir.node import OUTSIDE, Branch
from ....ir.types import Type


def is_taken(branch: Branch) -> Dim:
    """Return a dimension that is 1 in the branch of a resolved graph, whose conditions are dimensions, or else 0."""
    flags = [x if side else dims.Binary("-", 1, x) for x, side in branch if not isinstance(x, Node)]
    return dims.chained("*", sorted(flags, key=str)) if flags else 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measure(Node, op="measure"):
    """Gives `symbol` the value of an int64 scalar, if `branch` is taken.

    No node that names the symbol has it as an operand. So it is one of the first outputs of its graph, or of its loop.
    """

    symbol: Symbol
    branch: Branch

    def infer_type(self) -> Type:
        return None

    def branch_of_operand(self, position: int) -> Branch:
        return self.branch


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Merge(Node, op="merge"):
    """Gives its first operand if `condition` is 1, and else its second. Only that one is computed."""

    condition: Dim
    out_shape: Shape

    def infer_type(self) -> Type:
        return TensorType(self.out_shape, self.inputs[0].dtype)

    def branch_of_operand(self, position: int) -> Branch:
        return frozenset({(self.condition, not position)})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stretch(ops.View):
    """Broadcasts dynamic axes, each of which turns out to have either 1 element or as many as in `out_shape`."""

    out_shape: Shape

    own_names = ("stretch",)

    def infer_shape(self) -> Shape:
        return self.out_shape

    def reference(self, args: Sequence[Array]) -> Array:
        return np.broadcast_to(args[0], self.dims)

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return Stretch(tuple(inputs), out_shape=tuple(self.out_shape[axis] for axis in order))


def stretch(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Stretch((x,), out_shape=tuple(shape))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Carried(Node, op="carried"):
    """Carries a loop's state, which starts as its operand. Whatever reads it is in the loop.

    Each axis that iterations change has a symbol of its own in `out_shape`, and another after the loop.
    """

    iteration: Symbol
    position: int
    out_shape: Shape
    last_shape: Shape
    appends: bool = False  # whether it is a vector to which each iteration adds its next value

    def infer_type(self) -> Type:
        return TensorType(self.out_shape, self.inputs[0].dtype)

    @property
    def changing_axes(self) -> list[int]:
        return [axis for axis, (now, last) in enumerate(zip(self.shape, self.last_shape, strict=True)) if now != last]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repeat(Node, op="repeat"):
    """Its operands are each `Carried`, each `Measure`, the next state, and the items that are added to stacks.

    It gives the last state, and then the stacks. Unless `count` is known, it has no stacks, and the last `Measure`
    says whether to go on.
    """

    iteration: Symbol
    starts: Dim  # 1 if it has any iteration, and else 0
    count: Dim | None
    kept: int  # the number that are carried
    measures: int
    depth: int  # the number of loops around it

    @property
    def carried(self) -> list[Carried]:
        return [x for x in self.inputs[: self.kept] if isinstance(x, Carried)]

    @property
    def measured(self) -> list[Measure]:
        return [x for x in self.inputs[self.kept : self.kept + self.measures] if isinstance(x, Measure)]

    @property
    def following(self) -> tuple[Node, ...]:
        return self.inputs[self.kept + self.measures :][: self.kept]

    @property
    def items(self) -> tuple[Node, ...]:
        return self.inputs[2 * self.kept + self.measures :]

    def infer_type(self) -> Type:
        last = (TensorType(x.last_shape, x.dtype) for x in self.carried)
        return TupleType((*last, *(TensorType((self.count or 0, *x.shape), x.dtype) for x in self.items)))

    def branch_of_operand(self, position: int) -> Branch:
        return OUTSIDE if position < self.kept or self.starts == 1 else frozenset({(self.starts, True)})
