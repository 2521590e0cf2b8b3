"""Finds token ids and other indices that are out of range, which a kernel would clamp in silence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import to_numpy
from ..errors import QuantizationError
from ..ir import Array, Graph, Node, traits
from ..ir.core import topological
from ..ir.intervals import interval
from ..ir.reference import evaluate_node

# NumPy's results for these may differ from a kernel's in the last bit, and so at the end of a table.
_INEXACT = {"exp", "log", "rsqrt", "erf", "tanh", "sigmoid", "power"}
_CHEAP = (traits.ELEMENTWISE - _INEXACT) | (traits.MOVEMENT - traits.POOLS) | traits.REDUCTIONS | {"const", "if"}


@dataclass(frozen=True)
class _Lookup:
    """The values of `indices` must be `least` or more, and below `size`."""

    take: Node
    indices: Node
    least: int
    size: int

    @property
    def always_holds(self) -> bool:
        low, high = interval(self.indices)
        return self.least <= low and high < self.size

    def a_step_earlier(self) -> _Lookup | None:
        """The same demand of what `indices` is made from, which is quicker to check, and is what the user gave."""
        node = self.indices
        is_wide_cast = node.op == "cast" and node.dtype.endswith(("32", "64"))
        if is_wide_cast or node.op in ("reshape", "transpose", "broadcast_to"):
            return _Lookup(self.take, node.inputs[0], self.least, self.size)
        if self.least == 0 and _counts_from_the_end(node, self.size):
            return _Lookup(self.take, node.inputs[2], -self.size, self.size)
        return None

    def outliers(self, values: Array) -> Sequence[Any]:
        # A cast truncates toward zero. NaN fails every comparison.
        if not values.size or (values.min().item() > self.least - 1 and values.max().item() < self.size):
            return ()
        return [value for value in values.ravel().tolist() if not self.least - 1 < value < self.size]


def _counts_from_the_end(node: Node, size: int) -> bool:
    """Whether it is `where(x < 0, x + size, x)`, which is how importers allow negative indices."""

    def is_step(step: Node, op: str, number: int) -> bool:
        if step.op != op or step.inputs[0] is not node.inputs[2]:
            return False
        return step.inputs[1].is_const and bool(np.all(step.inputs[1].value == number))

    return node.op == "where" and is_step(node.inputs[0], "less", 0) and is_step(node.inputs[1], "add", size)


def _lookup(take: Node) -> _Lookup | None:
    if not isinstance(size := take.inputs[0].shape[take.attrs["axis"]], int):
        return None
    lookup = _Lookup(take, take.inputs[1], 0, size)
    while not lookup.always_holds:
        if (earlier := lookup.a_step_earlier()) is None:
            return lookup
        lookup = earlier
    return None


class IndexChecks:
    """A graph's `take`s whose indices may be out of range, and are cheap to compute from its inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._cheap = graph, {x for x in graph.inputs if x.is_tensor}
        for node in graph.nodes:
            if node.op in _CHEAP and self._cheap.issuperset(node.inputs):
                self._cheap.add(node)
        takes = [x for x in graph.nodes if x.op == "take" and x.inputs[1] in self._cheap and not x.inputs[1].is_const]
        self._lookups = list(filter(None, map(_lookup, takes)))
        self._steps = topological(lookup.indices for lookup in self._lookups)

    def check(self, inputs: Sequence[Any]) -> None:
        if not self._lookups:
            return
        values = self._evaluate(self._steps, inputs)
        for lookup in self._lookups:
            if (outliers := lookup.outliers(values[lookup.indices])) and self._is_reached(lookup.take, inputs):
                raise _out_of_range(lookup, outliers[0])

    def _evaluate(self, steps: Sequence[Node], inputs: Sequence[Any]) -> dict[Node, Array]:
        values: dict[Node, Array] = {}
        for node in steps:
            if node.op == "var":
                values[node] = to_numpy(inputs[self._graph.inputs.index(node)], node.name)
            else:
                values[node] = node.value if node.is_const else evaluate_node(node, [values[x] for x in node.inputs])
        return values

    def _is_reached(self, take: Node, inputs: Sequence[Any]) -> bool:
        """For certain. An `if` may keep bad indices from a branch, and only a cheap condition shows that here."""
        needed = set(self._graph.outputs)
        for node in filter(needed.__contains__, reversed(self._graph.nodes)):
            if node.op != "if":
                needed.update(node.inputs)
                continue
            condition, then, otherwise = node.inputs
            needed.add(condition)
            if condition in self._cheap:
                needed.add(then if self._evaluate(topological([condition]), inputs)[condition].item() else otherwise)
            elif all(take in topological([branch]) for branch in (then, otherwise)):
                needed.update((then, otherwise))
        return take in needed


def _out_of_range(lookup: _Lookup, value: float) -> QuantizationError:
    names = " and ".join(repr(node.name) for node in topological([lookup.indices]) if node.op == "var")
    origin = f"Input {names} has" if lookup.indices.op == "var" else f"From input {names}, the model computes"
    return QuantizationError(
        f"{origin} the index {value}, but the table that it looks up has {lookup.size} entries, so it must be from "
        f"{lookup.least} to {lookup.size - 1}. Use the model's own tokenizer or ids; to clamp them, clip them first."
    )
