"""Turns regions into operators: functions that TVM's own executors call among its ops."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...compat import Module, PrimFunc
from ...compat.code import Code
from ...dialects.dynamic_ops import with_shape_ops
from ...errors import warn_once
from ...formats import graph_json
from ...formats.quantized import for_compiler
from ...ir import Graph, Mismatch, Node, Symbol, TensorType, TupleType, ops
from ...ir.loops import While
from ...ir.passes.manager import explain
from ..backend import Backend
from ..codegen import operators
from .regions import replace_regions


@dataclass(frozen=True)
class Operator:
    """Holds a region's code: `function` takes its inputs and `constants`, and fills its results and static arena."""

    symbol: str
    function: PrimFunc
    code: Code
    constants: Node | None
    results: tuple[TensorType, ...]  # in the symbols of the region's inputs
    kept: Mapping[int, Node]  # the outputs whose shapes depend on data, which a second operator delivers

    @property
    def type(self) -> TupleType:
        return TupleType(self.results)


def _symbol(region: Graph, backend: Backend) -> str:
    """Name an operator by its content, since those of several models may be linked into one library."""

    def digest_of(constant: Node) -> str:
        return f"{constant.type} {hashlib.sha256(constant.value.tobytes()).hexdigest()}"

    def detail(x: Node) -> str:
        if isinstance(x, While):
            return _symbol(x.body, backend)
        return digest_of(x) if x.is_const else str(getattr(x, "arguments", ""))

    is_plain = graph_json.can_describe(region)
    described = graph_json.describe(region, digest_of) if is_plain else [str(region), *map(detail, region.nodes)]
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

    def _as_one_operator(self, graph: Graph) -> Graph | Mismatch:
        if isinstance(region := with_shape_ops(graph), Mismatch):
            return region
        results = self._results(region, graph.inputs)
        return results if isinstance(results, Mismatch) else graph.with_outputs(results)

    def of_graph(self, graph: Graph) -> Graph:
        """Lower a graph for TVM's build: whole if it has dynamic shapes or loops, and else between TVM's own ops."""
        graph = for_compiler(graph)
        if any(isinstance(x, ops.LoopCall) or not x.is_static for x in graph.nodes):
            if not isinstance(whole := self._as_one_operator(graph), Mismatch):
                return whole
            explain("The function is not lowered as one operator", whole)
        lowered = replace_regions(graph, self._results)
        if left := [node for node in lowered.nodes if isinstance(node, ops.Layer) and not node.is_float]:
            warn_once(
                f"Layers such as {left[0].name or left[0].op!r} have shapes that are known only at run time, so they "
                "get TVM's kernels, which are exact but slow. Fix the input shapes, or try `relayq.build`."
            )
        return lowered

    def _write(self, region: Graph, symbol: str) -> Operator | Mismatch:
        if isinstance(written := self.backend.write(region, symbol), Mismatch):
            return written
        entry, code = written
        if entry.on_gpu and entry.plan.deliveries:
            return Mismatch("an output on a GPU whose shape depends on data")
        results = tuple(TensorType(x.shape, x.dtype) for x in operators.results_of(entry))
        kept = {number: entry.outputs[number] for number in operators.delivered(entry)}
        return Operator(symbol, operators.operator(entry), code, ops.const(entry.constants), results, kept)

    def _delivered(self, operator: Operator, results: Sequence[Node]) -> dict[int, Node] | Mismatch:
        """Return the outputs whose shapes depend on data. An executor allocates them once it has those shapes."""
        rulers, outputs = list[Node](), list[Node]()
        for number, x in operator.kept.items():
            shape = [dim if isinstance(dim, int) else Symbol() for dim in x.shape]
            for axis, dim in enumerate(shape):
                length = ops.slice_axis(results[number], 0, range(2 + axis, 3 + axis))
                rulers += [ops.Arange((length,), out_shape=(dim,), defines_its_length=True)] * isinstance(dim, Symbol)
            outputs.append(ops.var("", tuple(shape), x.dtype))
        operands = [*(results[number] for number in operator.kept), *rulers]
        types, code = tuple(TensorType(x.shape, x.dtype) for x in outputs), Code({}, {}, operator.code.host)
        second = Operator(f"{operator.symbol}_outputs", operators.delivery(operands, outputs), code, None, types, {})
        if isinstance(call := self.call(second, operands), Mismatch):
            return call
        self.operators[second.symbol] = second
        return {number: ops.get_item(call, index) for index, number in enumerate(operator.kept)}

    def _results(self, region: Graph, operands: Sequence[Node]) -> list[Node] | Mismatch:
        symbol = _symbol(region, self.backend)
        if isinstance(operator := self.operators.get(symbol) or self._write(region, symbol), Mismatch):
            return operator
        assert operator.constants
        if isinstance(call := self.call(operator, [*operands, operator.constants]), Mismatch):
            return call
        results = [ops.get_item(call, index) for index in range(len(region.outputs))]
        if isinstance(later := self._delivered(operator, results) if operator.kept else {}, Mismatch):
            return later
        self.operators[symbol] = operator
        return [later.get(number, x) for number, x in enumerate(results)]
