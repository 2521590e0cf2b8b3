"""Turns regions into operators: functions that TVM's own executors call among its ops."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ...compat import Module, PrimFunc
from ...compat.code import Code
from ...errors import warn_once
from ...io.quantized import recover_types
from ...ir import Graph, Node, TensorType, TupleType, ops, storage
from ..backend import Backend
from .regions import replace_regions


@dataclass(frozen=True)
class Operator:
    """`function` takes a region's inputs and `constants`, and fills its results, the last of which is the arena."""

    symbol: str
    function: PrimFunc
    code: Code
    constants: Node
    results: tuple[TensorType, ...]

    @property
    def type(self) -> TupleType:
        return TupleType(self.results)


def _symbol(region: Graph, backend: Backend) -> str:
    """By content, since the operators of several models may be linked into one library."""

    def digest_of(constant: Node) -> str:
        return f"{constant.type} {hashlib.sha256(constant.value.tobytes()).hexdigest()}"

    content = json.dumps([storage.describe(region, digest_of), str(backend.target)])
    return f"relayq_{hashlib.sha256(content.encode()).hexdigest()[:16]}"


class Lowering(ABC):
    """Of one module. Each distinct region is written once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.operators: dict[str, Operator] = {}

    @abstractmethod
    def call(self, operator: Operator, operands: Sequence[Node]) -> Node:
        """The dialect's call, as an opaque node."""

    def link(self, mod: Module) -> Module:
        """`mod`, with whatever TVM needs beside the calls to find the operators."""
        return mod

    def with_operators(self, graph: Graph) -> Graph:
        return replace_regions(recover_types(graph), self._results)

    def of_graph(self, graph: Graph) -> Graph:
        """For TVM's own build."""
        lowered = self.with_operators(graph)
        if left := [node for node in lowered.nodes if isinstance(node, ops.Layer) and not node.is_float]:
            warn_once(
                f"Layers such as {left[0].name or left[0].op!r} have shapes that are known only at run time, so they "
                "get TVM's kernels, which are exact but slow. Fix the input shapes, or use `relayq.build`."
            )
        return lowered

    def _write(self, region: Graph, symbol: str) -> Operator:
        entry, code = self.backend.write(region, symbol)
        results = (*(TensorType(x.shape, x.dtype) for x in region.outputs), TensorType((entry.arena_size,), "uint8"))
        return Operator(symbol, entry.as_operator(code.device is not None), code, ops.const(entry.constants), results)

    def _results(self, region: Graph, operands: Sequence[Node]) -> list[Node]:
        if (symbol := _symbol(region, self.backend)) not in self.operators:
            self.operators[symbol] = self._write(region, symbol)
        operator = self.operators[symbol]
        call = self.call(operator, [*operands, operator.constants])
        return [ops.get_item(call, index) for index in range(len(region.outputs))]
