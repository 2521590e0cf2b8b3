"""Defines the nodes that start and end a loop over tiles. Whatever reads a `Tile` is in its loop."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir import Dim, Node, Symbol, TensorType, TupleType, ops
from ....ir.types import Type


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tile(ops.StridedSlice):
    """Slices the rows that one `iteration` reads."""

    iteration: Symbol


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoreTile(Node, op="store_tile"):
    """Assembles a tensor of `extent` rows along `axis`. Each iteration stores its operand at `start`."""

    axis: int
    start: Dim
    extent: int

    def infer_type(self) -> Type:
        [x] = self.inputs
        return TensorType((*x.shape[: self.axis], self.extent, *x.shape[self.axis + 1 :]), x.dtype)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TileLoop(Node, op="tile_loop"):
    """Gives its `StoreTile` operands after `count` iterations, none of which depends on another."""

    iteration: Symbol
    count: int

    def infer_type(self) -> Type:
        return TupleType(tuple(x.type for x in self.inputs))
