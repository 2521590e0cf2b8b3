"""Makes a graph's dynamic input shapes static, with everything that follows from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..errors import QuantizationError
from ..ir import Graph, Node, ops, quantized
from ..runtime.sizing import bind
from . import dialect

Shapes = Mapping[str, Sequence[int]]


def _unrolled(
    call: ops.LoopCall, inputs: Sequence[Node], graph: Graph, may_run: bool, iterations: Iterator[int]
) -> Node | None:
    """Unroll a loop, unless its count depends on data or exceeds the `iterations` that its whole nest has left."""
    assert graph.origin
    body = quantized.lower(dialect.read(graph.origin.module, None, call.body))
    state, fixed = inputs[: len(body.outputs)], inputs[len(body.outputs) : len(body.inputs)]
    for _ in range(ops.MAX_UNROLLED + 1):
        if not (state[0].is_const and all(x.is_static for x in (*state, *fixed))):
            break
        if not state[0].value:
            return ops.Tuple(tuple(state))
        if next(iterations, None) is None:
            break
        state = _with_inputs(body, dict(zip(body.inputs, (*state, *fixed), strict=True)), may_run, iterations).outputs
    return None


def _with_inputs(
    graph: Graph, fixed: Mapping[Node, Node], may_run: bool, iterations: Iterator[int] | None = None
) -> Graph:
    refine = dialect.refiner(graph, {old.name: new.dims for old, new in fixed.items()}, may_run)

    def visit(node: Node, inputs: list[Node]) -> Node:
        try:
            if isinstance(node, ops.LoopCall):
                left = iterations or iter(range(2 * ops.MAX_UNROLLED))
                if unrolled := _unrolled(node, inputs, graph, may_run, left):
                    return unrolled
            return refine(node, inputs) if isinstance(node, ops.Opaque) else node.with_inputs(inputs)
        except ValueError as error:
            given = ", ".join(f"{x.name!r} of {x.shape}" for x in fixed.values())
            raise QuantizationError(
                f"The model can't take {given}: at {node.name or node.op_name!r}, {error}."
            ) from None

    return replace(graph.rewrite(visit, replacing=fixed), inputs=tuple(fixed.get(x, x) for x in graph.inputs))


def specialize(graph: Graph, shapes: Shapes) -> Graph:
    """Give the inputs these static shapes. Shapes that depend on data stay dynamic."""
    given = [x for x in graph.inputs if x.name in shapes and x.is_tensor]
    bind(given, tuple(tuple(shapes[x.name]) for x in given))
    fixed = {x: ops.var(x.name, tuple(shapes[x.name]), x.dtype) for x in given}
    result = _with_inputs(graph, fixed, may_run=False)
    if all(node.is_static for node in result.nodes):
        return result
    # NumPy folds most computed shapes. TVM knows more ops, but compiles each.
    return _with_inputs(graph, fixed, may_run=True)
