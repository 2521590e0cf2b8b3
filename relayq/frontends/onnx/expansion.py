"""Limits the unrolling of loops and the inlining of functions, which multiply a model's nodes when nested."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto

from ...errors import QuantizationError
from ...ir.ops import MAX_UNROLLED

FunctionKey = tuple[str, str, str]  # the domain, the name and the overload
_MAX_NESTED_ITERATIONS, _MAX_NODES, _DEEPEST_CALL = 2 * MAX_UNROLLED, 1_000_000, 64


class Unrolling:
    """Counts the iterations that a loop and the loops inside it unroll together."""

    def __init__(self) -> None:
        self._iterations, self._too_long = 0, set[Hashable]()

    def iterations(self, loop: Hashable, count: int) -> Iterator[int]:
        """Yield the iterations' numbers. They end early if the nest grows too long, and `loop` must stay a loop."""
        most = self._iterations + _MAX_NESTED_ITERATIONS
        for iteration in range(count):
            if self._iterations >= most:
                # Otherwise each loop around this one would try again, and the time would double with each.
                self._too_long.add(loop)
            if loop in self._too_long:
                return
            self._iterations += 1
            yield iteration


def domain_of(named: NodeProto | OperatorSetIdProto | FunctionProto) -> str:
    return "" if named.domain == "ai.onnx" else named.domain


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        yield from all_nodes(inner for graph in subgraphs(node) for inner in graph.node)


def check_inlined_size(model: ModelProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """A few functions that each call the next one twice would take years to inline."""

    def size(nodes: Iterable[NodeProto], depth: int) -> int:
        return sum(size_of((domain_of(x), x.op_type, x.overload), depth) for x in all_nodes(nodes))

    @functools.cache
    def size_of(op: FunctionKey, depth: int) -> int:
        if op in functions and depth == _DEEPEST_CALL:
            raise QuantizationError(f"The model's function {op[1]!r} calls itself. Export it with a loop instead.")
        return 1 + size(functions[op].node, depth + 1) if op in functions else 1

    if functions and (total := size(model.graph.node, 0)) > _MAX_NODES:
        raise QuantizationError(
            f"With its functions inlined, the model has {total:,} nodes, and relayq reads {_MAX_NODES:,}. "
            "Export it with a loop in place of the repeated calls."
        )
