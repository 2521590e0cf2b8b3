"""Describes what a compiled graph asks of its dynamic dimensions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ..dims import Binary, Dim

# A size "broadcasts to" another if it is that one, or 1.
Relation: TypeAlias = Literal["equal", "at most", "broadcasts to"]


@dataclass(frozen=True)
class Requirement:
    left: Dim
    relation: Relation
    right: Dim
    node: str = field(compare=False)  # the name of the first that asks for it

    @property
    def violation(self) -> Dim:
        """It is 0 where the requirement holds."""
        difference = Binary("-", self.left, self.right)
        if self.relation == "at most":
            return Binary("max", difference, 0)
        return difference if self.relation == "equal" else Binary("*", difference, Binary("-", self.left, 1))

    def need(self, left: int, right: int) -> str:
        """Say what is wrong with these values of its two sides."""
        if self.relation == "at most":
            return f"at {self.node!r} it needs a size of {left} where there is {right}"
        return f"at {self.node!r} it needs {left} and {right} to be one size"
