"""Runs partition, annotate, calibrate and realize on one prepared graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..formats import metadata
from ..ir import Graph, Node
from ..ir.passes.manager import Pass, run_passes
from .annotate import annotate
from .calibration.calibrator import Calibrator
from .realize import Realizer
from .records import describe


@dataclass(frozen=True, eq=False)
class Quantized:
    original: Graph
    graph: Graph
    reasons: Mapping[Node, str]
    records: list[metadata.OpRecord]
    counterpart: Callable[[Node], Node]  # the float value in `graph` of a node of `original`
    kept: set[Node]  # the nodes of `graph` that no rule wrote
    shared: frozenset[Node]  # the tensors of `original` that all their readers take rounded


def realize(calibrator: Calibrator, reasons: Mapping[Node, str]) -> Quantized:
    """Quantize every op that has no reason to stay float."""
    graph, config = calibrator.graph, calibrator.config
    while True:
        realizer = Realizer(graph, annotate(graph, reasons, config), calibrator, config)
        if not (overflowing := realizer.run()):
            break
        reasons = {**reasons, **overflowing}
    result = run_passes("quantize", [Pass("realize", realizer.result)], graph)
    records = describe(graph, reasons, realizer.operands, calibrator)
    return Quantized(graph, result, reasons, records, realizer.as_float, realizer.kept, realizer.annotations.shared)
