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
from ...errors import Unsupported, warn_once
from ...formats import graph_json
from ...formats.quantized import recover_types
from ...ir import Graph, Node, TensorType, TupleType, ops
from ..backend import Backend
from .regions import replace_regions


@dataclass(frozen=True)
class Operator:
    """`function` takes a region's inputs and `constants`, and fills its results. A fixed arena is the last."""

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
    """By content, since the operators of several models may be linked into one library."""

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
    """Of one module. Each distinct region is written once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.operators: dict[str, Operator] = {}

    @abstractmethod
    def call(self, operator: Operator, operands: Sequence[Node]) -> Node:
        """The dialect's call, as a tuple of its results. Raises Unsupported if their shapes can't be stated."""

    def link(self, mod: Module) -> Module:
        """`mod`, with whatever TVM needs beside the calls to find the operators."""
        return mod

    def with_operators(self, graph: Graph) -> Graph:
        return replace_regions(recover_types(graph), self._results)

    def _as_one_operator(self, graph: Graph, may_refuse_shapes: bool) -> Graph | None:
        """For a graph with open inputs, if all its shapes follow from theirs."""
        if all(x.is_static for x in graph.inputs) or not any(isinstance(x, ops.Layer) for x in graph.nodes):
            return None
        try:
            region = with_shape_ops(recover_types(graph))
            if (operator := self._operator(region)).is_general or may_refuse_shapes:
                return graph.with_outputs(self._results(region, graph.inputs))
        except Unsupported:
            return None
        del self.operators[operator.symbol]
        return None

    def of_graph(self, graph: Graph, may_refuse_shapes: bool = True) -> Graph:
        """For TVM's own build. With `may_refuse_shapes`, open dimensions that broadcast must be equal at run time."""
        lowered = self._as_one_operator(graph, may_refuse_shapes) or self.with_operators(graph)
        if left := [node for node in lowered.nodes if isinstance(node, ops.Layer) and not node.is_float]:
            warn_once(
                f"Layers such as {left[0].name or left[0].op!r} have shapes that are known only at run time, so they "
                "get TVM's kernels, which are exact but slow. Fix the input shapes, or try `relayq.lower` or "
                "`relayq.build`."
            )
        return lowered

    def _write(self, region: Graph, symbol: str) -> Operator:
        entry, code = self.backend.write(region, symbol)
        outputs = (TensorType(x.shape, x.dtype) for x in (region.outputs if entry.batch > 1 else entry.plan.outputs))
        arena = [TensorType((entry.arena_size,), "uint8")] if isinstance(entry.arena_size, int) else []
        function = entry.as_operator(code.device is not None)
        is_general = all(x.is_certain and x.relation in ("equal", "at most") for x in entry.plan.requirements)
        return Operator(symbol, function, code, ops.const(entry.constants), (*outputs, *arena), is_general)

    def _operator(self, region: Graph) -> Operator:
        if (symbol := _symbol(region, self.backend)) not in self.operators:
            self.operators[symbol] = self._write(region, symbol)
        return self.operators[symbol]

    def _results(self, region: Graph, operands: Sequence[Node]) -> list[Node]:
        call = self.call(operator := self._operator(region), [*operands, operator.constants])
        return [ops.get_item(call, index) for index in range(len(region.outputs))]
