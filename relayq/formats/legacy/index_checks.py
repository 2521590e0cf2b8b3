"""The code in saved models of versions 1 to 5 clamps every index. This keeps them refusing what they did."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...compat import Tensor
from ...data.arrays import on_host
from ...errors import QuantizationError
from ...ir import Graph, Node, ops
from ...ir.checks.codes import raise_for
from ...ir.checks.status import Expansion, with_status
from ...ir.graph import topological
from ...ir.reference import evaluate_nodes
from ...ir.shapes.formulas import Formulas
from ...ir.types import symbols_of
from ...runtime.sizing import bind, shapes_of, symbol_places

CheckInputs = Callable[[Sequence[Tensor]], None]


def with_checked_takes(graph: Graph) -> Graph:
    """Those versions refused a bad index that plain ops compute from the inputs, whatever the take's mode."""
    plain, from_inputs = set[Node](), set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node, ops.ShapeOf) or node.is_leaf:
            plain.add(node)
        elif isinstance(node, ops.Op) and not isinstance(node, ops.Layer) and plain.issuperset(node.inputs):
            plain.add(node)
            from_inputs.update([] if from_inputs.isdisjoint(node.inputs) else [node])

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, ops.Take):
            return node.with_inputs(inputs)
        is_marked = ops.given_indices(inputs[1], inputs[0].shape[node.axis]) is not None
        return replace(node, inputs=tuple(inputs), is_checked=is_marked or node.inputs[1] in from_inputs)

    return graph.rewrite(visit)


def _is_shape(node: Node) -> bool:
    return isinstance(node, ops.ShapeOf)


def in_numpy(graph: Graph) -> CheckInputs | None:
    """Return a check that runs in NumPy, or None if the status needs a layer, an opaque op or an unknown shape."""
    expanded, checks = _OfIndices(with_status(graph), has_tuples_last=False).run()
    # A shape is known without its tensor.
    nodes = topological(expanded.outputs[-1:] if checks else (), stop=_is_shape)
    shapes = {x: x.inputs[0].shape for node in nodes for x in node.inputs if _is_shape(x)}
    is_plain = all(x.is_leaf or (isinstance(x, ops.Op) and not isinstance(x, ops.Layer)) for x in nodes)
    if not (is_plain and all(symbols_of(x.inputs[0].type) <= symbol_places(graph.inputs).keys() for x in shapes)):
        return None

    def check(inputs: Sequence[Tensor]) -> None:
        if checks:
            symbols = bind(graph.inputs, shapes_of(inputs))
            given = {x: np.array(Formulas(shape)(symbols), "int64") for x, shape in shapes.items()}
            given |= {x: on_host(value) for x, value in zip(graph.inputs, inputs, strict=True) if x in nodes}
            raise_for(evaluate_nodes(nodes, given)[expanded.outputs[-1]], checks)

    return check


class _OfIndices(Expansion):
    def length_of(self, x: Node, axis: int) -> Node:
        return ops.axis_length(x, axis)

    def rebuilt(self, node: Node, inputs: list[Node]) -> tuple[Node, int]:
        if isinstance(node, ops.StorageCast | ops.Opaque):
            return node.with_inputs(inputs), self.bits_of(node.inputs)
        return super().rebuilt(node, inputs)


def has_checked_takes(graph: Graph) -> bool:
    return any(isinstance(x, ops.Take) and x.is_checked for x in graph.nodes)


def of_bounds(inputs: Sequence[Node], bounds: Sequence[Sequence[int]]) -> CheckInputs:
    """Return a check from version 5's rows of an input's number, its least value and its table's size."""
    return functools.partial(_check_bounds, inputs, bounds)


def _check_bounds(inputs: Sequence[Node], bounds: Sequence[Sequence[int]], values: Sequence[Tensor]) -> None:
    for number, least, size in bounds:
        given = on_host(values[number])
        # A cast truncates toward zero. NaN fails every comparison.
        if len(outside := given[~((given > least - 1) & (given < size))]):
            raise QuantizationError(
                f"Input {inputs[number].name!r} has the index {outside[0]}, but the table that it looks up has {size} "
                f"entries, so it must be from {least} to {size - 1}. Use the model's own tokenizer or ids."
            )
