"""`partition_conversions`: splits a quantized graph at the conversions of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..config import QConfig
from ..errors import QuantizationError
from ..ir import Graph, Node, ops
from ..ir.quantized import Dequantize, Quantize
from .partition import SKIPPED
from .stages import Quantized


def require_integers(quantized: Quantized, config: QConfig) -> None:
    """`integer_only` allows the float ops that the user asked for; "fully_integral" allows none."""
    allows_skipped = config.partition_conversions != "fully_integral"
    for node, reason in quantized.reasons.items():
        if not (allows_skipped and reason.startswith(SKIPPED)):
            raise QuantizationError(
                f"The model can't be integer-only: {node.name!r} ({node.op_name}) stays float, since {reason}. "
                "Register a rule for it, or allow it with skip_ops or skip_layers under integer_only=True."
            )
    if any(not x.is_static for record in quantized.records for x in record.inputs):
        raise QuantizationError("The model can't be integer-only: a tensor was not finite on the calibration data.")


def _stage(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """A function from `inputs` to a tuple of `outputs`."""
    params = {x: x if isinstance(x, ops.Var) else ops.var(f"value{i}", x.shape, x.dtype) for i, x in enumerate(inputs)}
    body = Graph.of((), outputs).rewrite(ops.rebuild, replacing=params)
    return Graph(tuple(params.values()), body.outputs, tuple(range(len(outputs))))


def split(graph: Graph) -> dict[str, Graph]:
    """relay.quantize's three functions. Elementwise ops between the model's ends and its 8-bit data are conversions."""
    prefix: set[Node] = set(graph.inputs)
    for node in graph.nodes:
        sources = [x for x in node.inputs if not x.is_const]
        is_rounded = any(x.quantization for x in sources)
        if sources and prefix.issuperset(sources) and not is_rounded and isinstance(node, ops.Elementwise | Quantize):
            prefix.add(node)
    suffix: set[Node] = set()
    for node in reversed(graph.nodes):
        if (
            node.is_float
            and node not in prefix
            and isinstance(node, ops.Elementwise | Dequantize)
            and suffix.issuperset(graph.users[node])
        ):
            suffix.add(node)

    def crossing(done: set[Node]) -> list[Node]:
        needed_later = (x for x in graph.nodes if x in graph.outputs or not done.issuperset(graph.users[x]))
        return [x for x in needed_later if x in done and not x.is_const]

    first, second = crossing(prefix), crossing(set(graph.nodes) - suffix)
    return {
        "quantize_inputs": _stage(graph.inputs, first),
        "quantized_main": _stage(first, second),
        "dequantize_outputs": replace(_stage(second, graph.outputs), structure=graph.structure),
    }
