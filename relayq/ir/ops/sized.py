"""Shapes as values, and ops whose result has a shape that is known only at run time.

An importer writes these to a dialect. They are read back as opaque nodes, until the inputs' shapes are fixed.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..dims import Shape
from ..node import Node
from ..types import TensorType, Type


class ShapeOf(Node, op="shape_of"):
    def infer_type(self) -> Type:
        return TensorType((self.inputs[0].rank,), "int64")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sized(Node):
    """Its last operand is a vector that computes `out_shape`, for a dialect that can't state it."""

    out_shape: Shape

    def infer_type(self) -> Type:
        return TensorType(self.out_shape, self.inputs[0].dtype)


class SizedReshape(Sized, op="reshape"): ...


class SizedBroadcast(Sized, op="broadcast_to"): ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Arange(Sized, op="arange"):
    """Counts from 0."""

    defines_its_length: bool = False  # a new symbol, whose value only the operand knows
