"""Records what became of each op, for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..config import for_layer
from ..formats.metadata import OpRecord
from ..ir import Graph, Node, ops
from ..ir.ops import is_layer
from ..ir.quantization import QuantType
from ..numerics.values import LayerWeights, Narrow
from .calibration.calibrator import Calibrator
from .partition import op_as_users_know_it


def _precision(inputs: Sequence[QuantType], weight_bits: int | None) -> str:
    """Such as "int8", or "int4/int8" where the weights have other bits than the input."""
    if not inputs:
        return "custom"
    return "/".join(
        f"int{bits}" for bits in dict.fromkeys((weight_bits or inputs[0].storage.bits, inputs[0].storage.bits))
    )


def describe(
    graph: Graph, reasons: Mapping[Node, str], operands: Mapping[Node, Sequence[object]], calibrator: Calibrator
) -> list[OpRecord]:
    """A record for each layer, and for each other op that stays float."""
    records = []
    for node in graph.nodes:
        op = op_as_users_know_it(node)
        count = node.macs if isinstance(node, ops.Layer) else 0
        if node in reasons:
            records.append(OpRecord(node.name, op, node.dtype if node.is_tensor else "float", reasons[node], count))
        elif is_layer(node) and node in operands:
            inputs = [x.grid.without_nodes() for x in operands[node] if isinstance(x, Narrow)]
            weights = [x for x in operands[node] if isinstance(x, LayerWeights)]
            parts = (np.asarray(weights[0].scale), np.asarray(weights[0].bias)) if weights else ()
            precision = _precision(inputs, for_layer(calibrator.config, node.name).nbit_weight if weights else None)
            record = OpRecord(node.name, op, precision, "", count, inputs, *parts)
            is_dynamic = inputs and not inputs[0].is_static
            records.append(replace(record, note=calibrator.why_dynamic(node)) if is_dynamic else record)
    return records
