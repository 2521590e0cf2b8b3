"""Limits on unrolling loops and inlining functions, which multiply a model's nodes when they are nested."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto

from ...errors import QuantizationError
from ...ir.ops import MAX_UNROLLED

FunctionKey = tuple[str, str, str]  # the domain, the name and the overload
_MOST_TURNS_IN_A_NEST, _MOST_NODES, _DEEPEST_CALL = 2 * MAX_UNROLLED, 1_000_000, 64


class Unrolling:
    """Counts the turns that a loop and the loops inside it unroll together."""

    def __init__(self) -> None:
        self._turns, self._too_long = 0, set[Hashable]()

    def turns(self, loop: Hashable, count: int) -> Iterator[int]:
        """The turns' numbers. They end early if the nest grows too long, and `loop` must then stay a loop."""
        most = self._turns + _MOST_TURNS_IN_A_NEST
        for turn in range(count):
            if self._turns >= most:
                # Otherwise each loop around this one would try again, and the time would double with each.
                self._too_long.add(loop)
            if loop in self._too_long:
                return
            self._turns += 1
            yield turn


def domain_of(named: NodeProto | OperatorSetIdProto | FunctionProto) -> str:
    return "" if named.domain == "ai.onnx" else named.domain


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These, and the nodes of their subgraphs."""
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

    if functions and (total := size(model.graph.node, 0)) > _MOST_NODES:
        raise QuantizationError(
            f"With its functions inlined, the model has {total:,} nodes, and relayq reads {_MOST_NODES:,}. "
            "Export it with a loop in place of the repeated calls."
        )
