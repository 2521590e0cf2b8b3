"""Defines a loop that holds its body, as the compiler and the ONNX export take it."""

from __future__ import annotations

from dataclasses import dataclass

from .graph import Graph
from .node import Node
from .types import Type


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class While(Node, op="while"):
    """Replaces a state by the outputs of `body` for as long as the first of them is true, and gives the last state.

    The state's second part counts the iterations. The operands are the body's first inputs: the state, and then the
    values that no iteration changes.
    """

    body: Graph
    declared: Type

    def infer_type(self) -> Type:
        return self.declared
