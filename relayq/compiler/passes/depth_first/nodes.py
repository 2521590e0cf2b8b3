"""The nodes that start and end a loop over bands. Whatever reads a `Band` is in its loop."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir import Dim, Node, Symbol, TensorType, TupleType, ops
from ....ir.types import Type


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Band(ops.StridedSlice):
    """The rows that one `turn` reads."""

    turn: Symbol


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stored(Node, op="store_band"):
    """A tensor of `extent` rows along `axis`. Each turn fills in its operand at `start`."""

    axis: int
    start: Dim
    extent: int

    def infer_type(self) -> Type:
        [x] = self.inputs
        return TensorType((*x.shape[: self.axis], self.extent, *x.shape[self.axis + 1 :]), x.dtype)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AllBands(Node, op="all_bands"):
    """Its operands, which are `Stored`, after `count` turns. No turn depends on another."""

    turn: Symbol
    count: int

    def infer_type(self) -> Type:
        return TupleType(tuple(x.type for x in self.inputs))
