"""Computes tensors only for the samples that take the branch of an `if` that they lie in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ..compiler.jit import Probe
from ..ir import Array, Graph, Node, ops
from ..ir.branches import branches_of
from ..ir.graph import topological
from ..ir.node import OUTSIDE, Branch

Results: TypeAlias = list[Array | None]


class BranchProbe:
    """Computes `tensors`, with None for those in a branch that the feed doesn't take.

    A tensor lies in the branch of the nodes that it is made of, unless `within` has one for its position.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: Sequence[Node],
        threads: int | None = None,
        within: Mapping[int, Branch] | None = None,
        may_refuse: bool = False,
    ) -> None:
        self._of_node, self._order = branches_of(graph), {node: number for number, node in enumerate(graph.nodes)}
        self._branches = [(within or {}).get(number) or self._branch_of(x) for number, x in enumerate(tensors)]
        self._tested = list(dict.fromkeys(filter(None, self._branches)))
        pairs = zip(tensors, self._branches, strict=True)
        taps = [self._only_in(own, x, ops.const(np.zeros([0] * x.rank, x.dtype))) for x, own in pairs]
        flags = [self._only_in(own, ops.const(True), ops.const(False)) for own in self._tested]
        self.runner = Probe(graph, [*taps, *flags], threads, may_refuse)

    def _branch_of(self, tensor: Node) -> Branch:
        added = topological([tensor], stop=self._of_node.__contains__)
        parts = [tensor, *(source for node in added for source in node.inputs)]
        return OUTSIDE.union(*(self._of_node.get(part, OUTSIDE) for part in parts))

    def _only_in(self, branch: Branch, x: Node, otherwise: Node) -> Node:
        """A condition comes after those of the branches around it, so the last is the innermost."""
        conditions = ((condition, side) for condition, side in branch if isinstance(condition, Node))
        for condition, side in sorted(conditions, key=lambda pair: -self._order[pair[0]]):
            x = ops.If.of(condition, *((x, otherwise) if side else (otherwise, x)))
        return x

    def results(self, outputs: Sequence[Array]) -> Results:
        """Return the tensors, given the outputs of `runner`."""
        is_taken = dict(zip(self._tested, outputs[len(self._branches) :], strict=False))
        return [x if is_taken.get(branch, True) else None for x, branch in zip(outputs, self._branches, strict=False)]

    def run(self, feed: Sequence[Array]) -> Results:
        return self.results(self.runner.run(feed))

    def run_in_place(self, feed: Sequence[Array]) -> Results:
        """This thread's next run may overwrite the results."""
        return self.results(self.runner.run_in_place(feed))
