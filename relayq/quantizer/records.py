"""Records what became of each op, for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..io.metadata import InputRecord, OpRecord
from ..ir import Graph, Node, traits
from ..ir.infer import is_layer, macs
from ..numerics.values import LayerWeights, Narrow


def _input_record(x: Narrow) -> InputRecord:
    scale, zero_point = (getattr(part, "name", part) for part in (x.grid.scale, x.grid.zero_point))
    return InputRecord(scale, zero_point, x.grid.bits, x.grid.dtype, x.axes)  # type: ignore[arg-type]


def describe(graph: Graph, reasons: Mapping[Node, str], operands: Mapping[Node, Sequence[Any]]) -> list[OpRecord]:
    """A record for each layer, and for each other op that stays float."""
    records = []
    for node in graph.nodes:
        op = node.op_name + "_transpose" * node.attrs.get("transposed", False)
        count = macs(node) if node.op in traits.LAYERS else 0
        if node in reasons:
            records.append(OpRecord(node.name, op, node.dtype if node.is_tensor else "float", reasons[node], count))
        elif is_layer(node) and node in operands:
            inputs = [_input_record(x) for x in operands[node] if isinstance(x, Narrow)]
            weights: list[Any] = [(x.scale, x.bias) for x in operands[node] if isinstance(x, LayerWeights)] or [()]
            precision = f"int{inputs[0].bits}" if inputs else "custom"
            records.append(OpRecord(node.name, op, precision, "", count, inputs, *weights[0]))
    return records
