"""Describes what a compiled graph asks of its dynamic dimensions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ..dims import Dim

# "broadcast" is "equal" and "assumed" is "at most", where the compiler asks for more than the graph does.
Relation: TypeAlias = Literal["equal", "broadcast", "at most", "assumed"]


@dataclass(frozen=True)
class Requirement:
    left: Dim
    relation: Relation
    right: Dim
    node: str = field(compare=False)  # the name of the first that asks for it
    is_certain: bool = True  # whether that node is computed whatever the data

    @property
    def is_order(self) -> bool:
        return self.relation in ("at most", "assumed")

    def holds(self, left: int, right: int) -> bool:
        return left <= right if self.is_order else left == right

    def may_be_met_otherwise(self, left: int, right: int) -> bool:
        """Return whether code for these very sizes might run, where it doesn't hold."""
        return (
            self.relation == "assumed" or not self.is_certain or (self.relation == "broadcast" and 1 in (left, right))
        )
