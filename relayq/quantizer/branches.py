"""Finds the branch of an `if` that each op lies in, and computes tensors only for the samples that take theirs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ..compiler.jit import Probe
from ..ir import Array, Graph, Node, ops
from ..ir.graph import topological

# The value that each enclosing condition must have. Outside every `if`, it is empty.
Branch: TypeAlias = frozenset[tuple[Node, bool]]
OUTSIDE: Branch = frozenset()
Results: TypeAlias = list[Array | None]
# Independent conditions can send every sample another way. Past so many ways, one program computes all branches.
_MOST_PROGRAMS = 16


def branches_of(graph: Graph) -> dict[Node, Branch]:
    """For each node, the innermost branch that holds all its uses."""
    found = dict.fromkeys(graph.outputs, OUTSIDE)
    for node in reversed(graph.nodes):
        own = found.setdefault(node, OUTSIDE)
        for position, source in enumerate(node.inputs):
            use = own | {(node.inputs[0], position == 1)} if isinstance(node, ops.If) and position else own
            found[source] = found[source] & use if source in found else use
    return found


class BranchProbe:
    """Computes `tensors`, with None for those in a branch that the feed doesn't take.

    Such a branch may refuse the feed, as for an index past its table, so each way through the graph gets its own
    program. A tensor lies in the branch of the nodes that it is made of, unless `within` has one for its position.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: Sequence[Node],
        threads: int | None = None,
        within: Mapping[int, Branch] | None = None,
        may_refuse: bool = False,
    ) -> None:
        self._may_refuse = may_refuse
        self._graph, self._tensors, self._threads = graph, tuple(tensors), threads
        self._of_node = branches_of(graph)
        self._branches = [(within or {}).get(number) or self._branch_of(x) for number, x in enumerate(tensors)]
        tested = {condition for branch in self._branches for condition, _ in branch}
        self._conditions = [node for node in graph.nodes if node in tested]
        self._probes: dict[tuple[Node, ...], Probe] = {}
        self._lock = threading.Lock()

    @property
    def has_branches(self) -> bool:
        return bool(self._conditions)

    def _branch_of(self, tensor: Node) -> Branch:
        added = topological([tensor], stop=self._of_node.__contains__)
        parts = [tensor, *(source for node in added for source in node.inputs)]
        return OUTSIDE.union(*(self._of_node.get(part, OUTSIDE) for part in parts))

    def _probe(self, wanted: Sequence[Node], every: Sequence[Node]) -> tuple[Sequence[Node], Probe]:
        """A program for `wanted`, or else for `every` such tensor, and which of the two it gives."""
        with self._lock:
            has_room = tuple(wanted) in self._probes or len(self._probes) < _MOST_PROGRAMS
            if (given := tuple(wanted if has_room else every)) not in self._probes:
                # A program for every tensor computes branches that aren't taken, where a bad index is no error.
                self._probes[given] = Probe(self._graph, given, self._threads, self._may_refuse and has_room)
            return given, self._probes[given]

    def _are_taken(self, feed: Sequence[Array]) -> list[bool]:
        """Conditions are computed from the outermost in, each only if its own branch is taken."""
        known: dict[Node, bool] = {}
        while reached := [x for x in self._conditions if x not in known and self._of_node[x] <= known.items()]:
            given, probe = self._probe(reached, self._conditions)
            known.update((x, bool(value.item())) for x, value in zip(given, probe.run(feed), strict=True))
        return [branch <= known.items() for branch in self._branches]

    def _probe_of(self, are_taken: Sequence[bool]) -> tuple[Sequence[Node], Probe]:
        return self._probe([x for x, is_taken in zip(self._tensors, are_taken, strict=True) if is_taken], self._tensors)

    def probe_for(self, feed: Sequence[Array]) -> Probe:
        """With no branches, it gives just `tensors`."""
        return self._probe_of(self._are_taken(feed))[1]

    def _results(self, feed: Sequence[Array], run: Callable[[Probe, Sequence[Array]], list[Array]]) -> Results:
        given, probe = self._probe_of(are_taken := self._are_taken(feed))
        values = dict(zip(given, run(probe, feed), strict=True))
        return [values[x] if is_taken else None for x, is_taken in zip(self._tensors, are_taken, strict=True)]

    def run(self, feed: Sequence[Array]) -> Results:
        return self._results(feed, Probe.run)

    def run_in_place(self, feed: Sequence[Array]) -> Results:
        """This thread's next run may overwrite the results."""
        return self._results(feed, Probe.run_in_place)
