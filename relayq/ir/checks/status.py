"""Gives a graph one more output, which says whether any check that its results depend on has failed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace

from .. import ops
from ..graph import Graph
from ..node import Node
from ..types import TensorType, Type
from . import indices, ranges
from .codes import PROFILE_NAME, Check, Codes

PASSED = ops.const(0, "int64")


class Status(Node, op="status"):
    """Stands for the status of its operands, until the graph's shapes and loops are known."""

    def infer_type(self) -> Type:
        return TensorType((1,), "int64")


def _has_status(graph: Graph) -> bool:
    return bool(graph.outputs) and isinstance(graph.outputs[-1], Status)


def with_status(graph: Graph) -> Graph:
    if _has_status(graph):
        return graph
    status = Status(graph.outputs)
    return replace(graph, outputs=(*graph.outputs, status), structure=(graph.structure, len(graph.outputs)))


def without_status(graph: Graph) -> Graph:
    if not _has_status(graph):
        return graph
    assert isinstance(graph.structure, tuple)
    return replace(graph, outputs=graph.outputs[:-1], structure=graph.structure[0])


class Expansion:
    """Replaces `Status` by the ops that compute it.

    Each check is a term, an int64 scalar. A node has a bit for each term that it depends on. An `if` joins the terms
    that only one branch has into one, which counts only if that branch is taken.
    """

    def __init__(self, graph: Graph, has_tuples_last: bool, codes: Codes | None = None) -> None:
        """`has_tuples_last` says along which axis the dialect's `gather_nd` finds an index's parts."""
        self.graph, self.has_tuples_last, self.codes = graph, has_tuples_last, codes or Codes(graph.inputs)
        self._quantizes = ranges.first_quantizes(graph)
        self._terms: list[Node] = []
        self._bits: dict[Node, int] = {}
        self._lookups: dict[indices.Lookup, int] = {}

    def length_of(self, x: Node, axis: int) -> Node:
        return ops.value_of(x.shape[axis])

    def _largest(self, statuses: Node) -> Node:
        if statuses.is_static and statuses.size == 1:
            return ops.reshape(statuses, ())
        return ops.reduce(ops.Max, statuses, range(statuses.rank), keepdims=False).named(PROFILE_NAME)

    def bits_of(self, nodes: Iterable[Node]) -> int:
        return functools.reduce(operator.or_, (self._bits.get(x, 0) for x in nodes), 0)

    def term(self, statuses: Node) -> int:
        """Add a term, and return its bit, or 0 if it can't fail."""
        if (status := self._largest(statuses)).is_const and status.value <= 0:
            return 0
        self._terms.append(status)
        return 1 << (len(self._terms) - 1)

    def joined(self, bits: int) -> Node:
        """Return the maximum of these terms, as a tree, since an unrolled loop may have thousands."""
        terms = [x for number, x in enumerate(self._terms) if bits >> number & 1] or [PASSED]
        while len(terms) > 1:
            terms = [*map(ops.Maximum.of, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
        return terms[0]

    def either(self, choose: Callable[[Node, Node], Node], then: int, otherwise: int) -> int:
        both = then & otherwise
        if then == otherwise:
            return both
        return both | self.term(choose(self.joined(then & ~both), self.joined(otherwise & ~both)))

    def chosen(self, condition: Node, then: int, otherwise: int) -> int:
        if condition.is_const:
            return then if condition.value.item() else otherwise
        return self.either(functools.partial(ops.If.of, condition), then, otherwise)

    def _checked(self, given: indices.Lookup) -> int:
        if (lookup := given.at_its_source()) is None:
            return 0
        if lookup not in self._lookups:
            self._lookups[lookup] = self.term(lookup.statuses(self.codes))
        return self._lookups[lookup]

    def rebuilt(self, node: Node, inputs: list[Node]) -> tuple[Node, int]:
        """Return the node on its new inputs, and its bits. `node` itself is of the old graph."""
        bits = self.bits_of(node.inputs)
        match node:
            case Status():
                return ops.reshape(self.joined(bits), (1,)), bits
            case ops.If():
                condition, then, otherwise = (self.bits_of([x]) for x in node.inputs)
                bits = condition | self.chosen(inputs[0], then, otherwise)
            case ops.Take(is_checked=True):
                bits |= self._checked(indices.lookup_of(replace(node, inputs=tuple(inputs)), self.length_of))
            case ops.StorageCast() if node in self._quantizes:
                bits |= self.term(ranges.statuses(replace(node, inputs=tuple(inputs)), self.codes, self.length_of))
            case ops.Opaque() if isinstance(new := node.with_inputs(inputs), ops.Opaque):
                safe, lookups = indices.made_safe(new, self.length_of, self.has_tuples_last)
                return safe, functools.reduce(operator.or_, map(self._checked, lookups), bits)
        return node.with_inputs(inputs), bits

    def _visit(self, node: Node, inputs: list[Node]) -> Node:
        new, self._bits[node] = self.rebuilt(node, inputs)
        return new

    def run(self) -> tuple[Graph, tuple[Check, ...]]:
        """Return the graph and its checks. The status is the last output if there are any, and is left out if not."""
        new = (graph := self.graph).rewrite(self._visit)
        if not _has_status(graph):
            return new, ()
        if self._bits[graph.outputs[-1]]:
            return new, tuple(self.codes.numbers)
        return without_status(graph).with_outputs(new.outputs[:-1]), ()
