"""The kinds of edge, and the rules of each op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..aliases import Untyped
from ..config import QConfig
from ..numerics.values import Value


class Kind(enum.Enum):
    INPUT = "8-bit data on a measured grid, as a Narrow"
    WEIGHT = "a constant rounded to 8 bits, as a Narrow; a layer's weights as LayerWeights"
    ACTIVATION = "wide data with a scale, as a Wide"
    FLOAT = "the operand as the float model has it, as a Node; also for indices and other integers"


@dataclass(frozen=True)
class Annotation:
    inputs: Sequence[Kind]
    output: Kind


Operand = Untyped  # of the class that the rule's annotation asks for
Ops = str | Iterable[str]
# A rule may declare the record of the ops that it is registered for, in place of Node.
PartitionRule = Callable[[Untyped, QConfig], str | None]
AnnotateRule = Callable[[Untyped, QConfig], Annotation]
RealizeRule = Callable[[Untyped, list[Operand], QConfig], Value]

PARTITION: dict[str, PartitionRule] = {}
ANNOTATE: dict[str, AnnotateRule] = {}
REALIZE: dict[str, RealizeRule] = {}
Rule = TypeVar("Rule")
Realizing = TypeVar("Realizing", bound=RealizeRule)


def _registrar(table: dict[str, Untyped], op: Ops) -> Callable[[Rule], Rule]:
    if callable(op):
        raise TypeError('Name the op when you register a rule, as in `@register_annotate("nn.lrn")`.')

    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys([op] if isinstance(op, str) else op, rule))
        return rule

    return register


def register_partition(op: Ops) -> Callable[[PartitionRule], PartitionRule]:
    """Decorate the function that says why a node of `op` must stay float. It replaces an earlier one."""
    return _registrar(PARTITION, op)


def register_annotate(op: Ops) -> Callable[[AnnotateRule], AnnotateRule]:
    """Decorate the function that gives the kinds that `op` takes and gives. It replaces an earlier one."""
    return _registrar(ANNOTATE, op)


def register_realize(op: Ops) -> Callable[[Realizing], Realizing]:
    """Decorate the function that computes `op` on quantized operands. It replaces an earlier one."""
    return _registrar(REALIZE, op)
