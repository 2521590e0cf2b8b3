"""A status is an int64 that says which check failed, and on which index. docs/formats.md describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...errors import QuantizationError
from .. import ops
from ..graph import topological
from ..node import Node
from ..types import Array, symbols_of

PROFILE_NAME = "check"  # in a profile
INDEX_BITS = 44
MAX_CHECKS = (1 << (63 - INDEX_BITS)) - 1
LARGEST_INDEX = (1 << (INDEX_BITS - 1)) - 1  # that a status holds, either side of 0


@dataclass(frozen=True)
class Check:
    kind: Literal["index", "value"]
    message: str
    after_index: str = ""  # the rest of a message that gives the index


class Codes:
    """Numbers the checks. An earlier one has a larger code, so a maximum finds the first failure."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._inputs = inputs
        self.numbers: dict[Check, int] = {}

    def origin(self, node: Node) -> str:
        """Return the start of a message about its values."""
        if node in self._inputs:
            return f"Input {node.name!r} has"
        sources = [x for x in topological([node]) if x in self._inputs]
        sources = sources or [x for x in self._inputs if symbols_of(x.type) & symbols_of(node.type)]
        names = " and ".join(repr(x.name) for x in sources)
        return f"From input {names}, the model computes" if names else "The model computes"

    def __call__(self, check: Check) -> int:
        """Return the status of a failure, to which the index is added."""
        number = self.numbers.setdefault(check, len(self.numbers))
        return ((MAX_CHECKS - number) << INDEX_BITS) + LARGEST_INDEX


def zero_unless(condition: Node, status: Node | int) -> Node:
    """Return `status` where `condition` holds, as a product: Relay's `where` fails on an empty tensor."""
    return ops.multiply(ops.cast(condition, "int64"), status)


def raise_for(status: Array, checks: Sequence[Check]) -> None:
    """Raise the error of the first check that failed. A program that splits its batch has a status per sample."""
    if (code := max(status.tolist())) > 0:
        rank, index = divmod(code, 1 << INDEX_BITS)
        check = checks[MAX_CHECKS - rank]
        raise QuantizationError(check.message + (check.after_index and f"{index - LARGEST_INDEX}{check.after_index}"))
