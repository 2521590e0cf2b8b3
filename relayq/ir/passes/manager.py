"""Runs a list of passes, and verifies the graph after each. With RELAYQ_DUMP=FOLDER, it writes each graph there."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import VerificationError
from ..graph import Graph
from ..mismatch import Mismatch
from ..node import Node
from ..verify import faults

_dumps = itertools.count()


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], Graph]
    removes: Callable[[Node], bool] | None = None  # the nodes that neither it nor a later pass may leave


def _dump(graph: Graph, label: str) -> None:
    if folder := os.environ.get("RELAYQ_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{os.getpid()}-{next(_dumps):04}-{label}.txt").write_text(f"{graph}\n", "utf-8")


def explain(outcome: str, mismatch: Mismatch) -> None:
    """With RELAYQ_DUMP=FOLDER, add a line to PID-all-mismatches.txt that says why an optimization was not made."""
    if folder := os.environ.get("RELAYQ_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, f"{os.getpid()}-all-mismatches.txt").open("a", encoding="utf-8") as file:
            file.write(f"{outcome}: it has {mismatch.reason}.\n")


def run_passes(stage: str, passes: Sequence[Pass], graph: Graph) -> Graph:
    _dump(graph, f"{stage}-start")
    for count, current in enumerate(passes, 1):
        before, graph = graph, current.run(graph)
        _dump(graph, f"{stage}-{current.name}")
        is_verified = graph is before and count > 1
        leftovers = (
            f"{node} is there, though {earlier.name} removes such ops"
            for earlier in ([current] if is_verified else passes[:count])
            if earlier.removes
            for node in filter(earlier.removes, graph.nodes)
        )
        for fault in itertools.chain(() if is_verified else faults(before, graph), leftovers):
            raise VerificationError(
                f"After the pass {current.name} of {stage}, {fault}. RELAYQ_DUMP=FOLDER shows each."
            )
    return graph
