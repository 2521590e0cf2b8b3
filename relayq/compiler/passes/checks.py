"""Expands a graph's status, through the loops of a program, or those of TVM's virtual machine."""

from __future__ import annotations

from dataclasses import replace

from ...dialects import dialect
from ...ir import Graph, Node, ops, quantized
from ...ir.checks.codes import Check, Codes
from ...ir.checks.status import PASSED, Expansion, with_status
from .dynamic_shapes.loops import Repeat
from .empty import pad_reductions

_HAS_TUPLES_LAST = dialect.name == "Relax"


class _ForProgram(Expansion):
    """A loop stacks the status of each iteration."""

    def rebuilt(self, node: Node, inputs: list[Node]) -> tuple[Node, int]:
        if not isinstance(node, Repeat):
            return super().rebuilt(node, inputs)
        before = self.bits_of(node.inputs[: node.kept])
        if not (within := self.bits_of(node.inputs) & ~before):
            return node.with_inputs(inputs), before
        loop = replace(node, inputs=(*inputs, self.joined(within)))
        return loop, before | self.term(ops.get_item(loop, len(inputs) - node.kept))


class _ForVirtualMachine(Expansion):
    """Stops a loop at a failure, and gives the negated status as its iteration count, so that its type stays."""

    def __init__(self, graph: Graph, bodies: dict[str, Graph | None], codes: Codes | None = None) -> None:
        super().__init__(graph, _HAS_TUPLES_LAST, codes)
        self._bodies = bodies

    def length_of(self, x: Node, axis: int) -> Node:
        return ops.axis_length(x, axis)

    def _checked_body(self, name: str) -> Graph | None:
        assert self.graph.origin
        body = quantized.lower(dialect.read(self.graph.origin.module, None, name))
        expanded, checks = _ForVirtualMachine(with_status(body), self._bodies, self.codes).run()
        if not checks:
            return None
        goes_on, number, *state, status = expanded.outputs
        has_passed = ops.LessEqual.of(status := ops.reshape(status, ()), PASSED)
        number = ops.Where.of(has_passed, number, ops.Negative.of(status))
        return body.with_outputs([ops.LogicalAnd.of(goes_on, has_passed), number, *state])

    def rebuilt(self, node: Node, inputs: list[Node]) -> tuple[Node, int]:
        if not isinstance(node, ops.LoopCall):
            return super().rebuilt(node, inputs)
        if node.body not in self._bodies:
            self._bodies[node.body] = self._checked_body(node.body)
        loop, size = node.with_inputs(inputs), len(getattr(node.type, "fields", ()))
        # What no iteration changes is computed before the loop, even if that has no iterations.
        bits = self.bits_of(node.inputs[:size]) | self.chosen(inputs[0], self.bits_of(node.inputs[size:]), 0)
        return loop, bits | (self.term(ops.Negative.of(ops.get_item(loop, 1))) if self._bodies[node.body] else 0)


def for_program(graph: Graph) -> tuple[Graph, tuple[Check, ...]]:
    """Expand the status of a graph whose shapes are resolved."""
    return _ForProgram(graph, _HAS_TUPLES_LAST).run()


def for_virtual_machine(graph: Graph) -> tuple[Graph, tuple[Check, ...]]:
    """Expand the status, and write the loops' checked bodies into the result's module."""
    bodies: dict[str, Graph | None] = {}
    graph, checks = _ForVirtualMachine(graph, bodies).run()
    for body in filter(None, bodies.values()):
        assert graph.origin
        graph = graph.within(dialect.write(pad_reductions(body).within(graph.origin.module)))
    return graph, checks
