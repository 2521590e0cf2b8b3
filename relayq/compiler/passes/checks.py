"""Expands a graph's status, through the loops of a program, or those of TVM's virtual machine."""

from __future__ import annotations

import functools
from dataclasses import replace

from ...dialects import dialect
from ...ir import Dim, Graph, Node, ops, quantized
from ...ir.checks.codes import Check, Codes
from ...ir.checks.status import PASSED, Expansion, Status, with_status
from ...ir.node import Branch
from .dynamic_shapes.nodes import Carried, Measure, Merge, Repeat, is_taken
from .empty import pad_reductions

_HAS_TUPLES_LAST = dialect.name == "Relax"


def _merge(condition: Dim, then: Node, otherwise: Node) -> Node:
    return Merge((then, otherwise), condition=condition, out_shape=())


class _ForProgram(Expansion):
    """A loop carries the worst status of its iterations. A check counts, too, if only a length depends on it."""

    def _in_branch(self, branch: Branch, bits: int) -> int:
        return self.either(functools.partial(_merge, is_taken(branch)), bits, 0) if branch else bits

    def _loop(self, node: Repeat, inputs: list[Node]) -> tuple[Node, int]:
        before = self.bits_of(node.carried)
        if not (within := self.bits_of(node.inputs) & ~before):
            return node.with_inputs(inputs), before
        status = Carried((PASSED,), iteration=node.iteration, position=0, out_shape=(), last_shape=())
        inputs.insert(len(inputs) - len(node.items), ops.Maximum.of(status, self.joined(within)))
        inputs.insert(node.kept, status)
        loop = replace(node, inputs=tuple(inputs), kept=node.kept + 1)
        return loop, before | self.term(ops.get_item(loop, node.kept))

    def rebuilt(self, node: Node, inputs: list[Node]) -> tuple[Node, int]:
        match node:
            case Repeat():
                return self._loop(node, inputs)
            case ops.TupleGetItem() if isinstance(old := node.inputs[0], Repeat) and node.index >= old.kept:
                # The stacks come after the state, which may have one more part now.
                index = node.index + (len(inputs[0].inputs) - len(old.inputs)) // 2
                return ops.get_item(inputs[0], index), self.bits_of([old])
            case Merge():
                choose = functools.partial(_merge, node.condition)
                return node.with_inputs(inputs), self.either(choose, *(self.bits_of([x]) for x in node.inputs))
            case Measure():
                return node.with_inputs(inputs), self._in_branch(node.branch, self.bits_of(node.inputs))
            case Status():
                bits = self.bits_of([*node.inputs, *(x for x in self.graph.outputs if isinstance(x, Measure))])
                return ops.reshape(self.joined(bits), (1,)), bits
        return super().rebuilt(node, inputs)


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
