"""Records what became of each op, for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..config import QConfig, for_layer
from ..formats.metadata import InputRecord, OpRecord
from ..ir import Graph, Node, ops
from ..ir.ops import is_layer
from ..numerics.values import LayerWeights, Narrow
from .partition import op_as_users_know_it


def _input_record(x: Narrow) -> InputRecord:
    grid = x.grid
    scale = grid.scale.name if isinstance(grid.scale, Node) else grid.scale
    zero_point = grid.zero_point.name if isinstance(grid.zero_point, Node) else grid.zero_point
    return InputRecord(scale, zero_point, grid.bits, grid.dtype, x.axes, grid.shares, x.group)


def _precision(inputs: Sequence[InputRecord], weight_bits: int | None) -> str:
    """Such as "int8", or "int4/int8" where the weights have other bits than the input."""
    if not inputs:
        return "custom"
    return "/".join(f"int{bits}" for bits in dict.fromkeys((weight_bits or inputs[0].bits, inputs[0].bits)))


def describe(
    graph: Graph, reasons: Mapping[Node, str], operands: Mapping[Node, Sequence[object]], config: QConfig
) -> list[OpRecord]:
    """A record for each layer, and for each other op that stays float."""
    records = []
    for node in graph.nodes:
        op = op_as_users_know_it(node)
        count = node.macs if isinstance(node, ops.Layer) else 0
        if node in reasons:
            records.append(OpRecord(node.name, op, node.dtype if node.is_tensor else "float", reasons[node], count))
        elif is_layer(node) and node in operands:
            inputs = [_input_record(x) for x in operands[node] if isinstance(x, Narrow)]
            weights = [x for x in operands[node] if isinstance(x, LayerWeights)]
            parts = (weights[0].scale, weights[0].bias, weights[0].zero_point) if weights else ()
            precision = _precision(inputs, for_layer(config, node.name).nbit_weight if weights else None)
            records.append(OpRecord(node.name, op, precision, "", count, inputs, *parts))
    return records
