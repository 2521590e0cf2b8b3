"""Turns regions into operators: functions that TVM's own executors call among its ops."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ...compat import Module, PrimFunc
from ...compat.code import Code
from ...dialects.dynamic_ops import with_shape_ops
from ...errors import warn_once
from ...formats import graph_json
from ...formats.quantized import for_compiler
from ...ir import Graph, Mismatch, Node, TensorType, TupleType, ops
from ...ir.passes.manager import explain
from ..backend import Backend
from .regions import replace_regions


@dataclass(frozen=True)
class Operator:
    """Holds a region's code: `function` takes its inputs and `constants`, and fills its results and static arena."""

    symbol: str
    function: PrimFunc
    code: Code
    constants: Node
    results: tuple[TensorType, ...]  # in the symbols of the region's inputs
    is_general: bool  # whether it takes all the shapes that the region does

    @property
    def type(self) -> TupleType:
        return TupleType(self.results)


def _symbol(region: Graph, backend: Backend) -> str:
    """Name an operator by its content, since those of several models may be linked into one library."""

    def digest_of(constant: Node) -> str:
        return f"{constant.type} {hashlib.sha256(constant.value.tobytes()).hexdigest()}"

    if graph_json.can_describe(region):
        described = graph_json.describe(region, digest_of)
    else:
        details = (digest_of(x) if x.is_const else str(getattr(x, "arguments", "")) for x in region.nodes)
        described = [str(region), *details]
    content = json.dumps([described, str(backend.target)])
    return f"relayq_{hashlib.sha256(content.encode()).hexdigest()[:16]}"


class Lowering(ABC):
    """Lowers the regions of one module. Each distinct region is written once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.operators: dict[str, Operator] = {}

    @abstractmethod
    def call(self, operator: Operator, operands: Sequence[Node]) -> Node | Mismatch:
        """Return the dialect's call of `operator`, as a tuple, if the dialect can state its results' shapes."""

    def link(self, mod: Module) -> Module:
        """Return `mod`, with whatever TVM needs beside the calls to find the operators."""
        return mod

    def with_operators(self, graph: Graph) -> Graph:
        return replace_regions(for_compiler(graph), self._results)

    def _as_one_operator(self, graph: Graph, may_refuse_shapes: bool) -> Graph | Mismatch:
        """Lower a graph with dynamic inputs whole, which needs all its shapes to follow from theirs."""
        if isinstance(region := with_shape_ops(graph), Mismatch):
            return region
        results = self._results(region, graph.inputs, may_refuse_shapes)
        return results if isinstance(results, Mismatch) else graph.with_outputs(results)

    def of_graph(self, graph: Graph, may_refuse_shapes: bool = True) -> Graph:
        """Lower a graph for TVM's build. With `may_refuse_shapes`, dynamic dimensions that broadcast must be equal."""
        graph = for_compiler(graph)
        if any(isinstance(x, ops.Layer) for x in graph.nodes) and not all(x.is_static for x in graph.inputs):
            if not isinstance(whole := self._as_one_operator(graph, may_refuse_shapes), Mismatch):
                return whole
            explain("The function is not lowered as one operator", whole)
        lowered = replace_regions(graph, self._results)
        if left := [node for node in lowered.nodes if isinstance(node, ops.Layer) and not node.is_float]:
            warn_once(
                f"Layers such as {left[0].name or left[0].op!r} have shapes that are known only at run time, so they "
                "get TVM's kernels, which are exact but slow. Fix the input shapes, or try `relayq.lower` or "
                "`relayq.build`."
            )
        return lowered

    def _write(self, region: Graph, symbol: str) -> Operator | Mismatch:
        if isinstance(written := self.backend.write(region, symbol), Mismatch):
            return written
        entry, code = written
        outputs = (TensorType(x.shape, x.dtype) for x in (region.outputs if entry.batch > 1 else entry.plan.outputs))
        arena = [TensorType((entry.arena_size,), "uint8")] if isinstance(entry.arena_size, int) else []
        function = entry.as_operator(code.device is not None)
        is_general = all(x.is_certain and x.relation in ("equal", "at most") for x in entry.plan.requirements)
        return Operator(symbol, function, code, ops.const(entry.constants), (*outputs, *arena), is_general)

    def _results(
        self, region: Graph, operands: Sequence[Node], may_refuse_shapes: bool = True
    ) -> list[Node] | Mismatch:
        symbol = _symbol(region, self.backend)
        if isinstance(operator := self.operators.get(symbol) or self._write(region, symbol), Mismatch):
            return operator
        if not (operator.is_general or may_refuse_shapes):
            return Mismatch("dynamic dimensions that may broadcast")
        if isinstance(call := self.call(operator, [*operands, operator.constants]), Mismatch):
            return call
        self.operators[symbol] = operator
        return [ops.get_item(call, index) for index in range(len(region.outputs))]
