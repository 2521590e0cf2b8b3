"""Turns a model that another tool quantized, as QuantizeLinear and DequantizeLinear pairs, into integer ops.

Every pair still rounds, onto the grid that the model gave it. A layer becomes an integer one if it reads such a
grid, and its weights lie on one.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..compat import Module
from ..config import QConfig
from ..io import metadata
from ..io.dialects import dialect
from ..ir import Array, Graph, Node, layout, ops, simplify
from ..ir.passes import Pass, run_passes
from ..ir.types import BYTE_DTYPES
from ..numerics.values import Grid, LayerWeights
from ..rules.movement import fill_of
from .calibration import geometry
from .calibration.calibrator import Calibrator
from .partition import partition
from .prepare import name_nodes
from .stages import realize


def _scalars(node: Node) -> list[float] | None:
    parameters = node.inputs[1:]
    return [x.value.item() for x in parameters] if all(x.is_const and x.size == 1 for x in parameters) else None


def _merge_pairs(graph: Graph) -> Graph:
    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        stored = inputs[0] if inputs else new
        if [x.op_name.removeprefix("qnn.") for x in (stored, new)] != ["quantize", "dequantize"]:
            return new
        given = _scalars(stored)
        if not given or given != _scalars(new) or stored.dtype not in BYTE_DTYPES or new.dtype != "float32":
            return new
        zero_point = int(given[1]) - 128 * (stored.dtype == "uint8")
        return ops.FakeQuantize(stored.inputs[:1], scale=given[0], zero_point=zero_point)

    return graph.rewrite(visit)


def _on_a_given_grid(layer: ops.Layer, scales: Sequence[Array]) -> LayerWeights | None:
    """The importers see float weights, since they can't follow a scale through a transpose. This finds it again."""
    weights = layer.inputs[1].value
    rows = weights.reshape(len(weights), -1)
    for scale in (scale.reshape(-1, 1) for scale in scales if scale.size in (1, len(rows))):
        if all(np.array_equal(np.clip(np.rint(x / scale), -128, 127) * scale, x) for x in (rows[:, :8], rows)):
            shape = (-1, *[1] * (layer.rank - 1 - layer.channel_axis))
            data = ops.const(
                np.rint(rows / scale).reshape(weights.shape), "int8", quantization=layer.weight_scheme(scale, 8)
            )
            return LayerWeights(data, scale.astype("float64").reshape(shape), np.zeros(()))
    return None


class _Given(Calibrator):
    def __init__(self, graph: Graph, scales: Sequence[Array]) -> None:
        super().__init__(graph, None, QConfig(quantize_attention=True))
        self.given = {node: _on_a_given_grid(node, scales) for node in geometry.with_matrices(graph.nodes)}

    def weights(self, layer: ops.Layer, grid: Grid) -> LayerWeights:
        given = self.given[layer]
        assert given is not None
        return LayerWeights(given.data, given.scale * grid.static_scale, given.bias)


def _is_rounded(x: Node, reasons: dict[Node, str]) -> bool:
    while isinstance(x, ops.Movement) and not isinstance(x, ops.Concatenate) and not fill_of(x) and x not in reasons:
        x = x.inputs[0]
    return isinstance(x, ops.FakeQuantize)


_PASSES = [
    Pass("merge_pairs", _merge_pairs),
    Pass("absorb_reshapes", simplify.absorb_reshapes),
    Pass("sink_transposes", layout.sink_transposes),
    Pass("name_nodes", name_nodes),
]


def adopt(mod: Module, scales: Sequence[Array]) -> Module:
    """`scales` are those of the model's weights, which were dequantized before it was imported."""
    graph = run_passes("qdq", _PASSES, dialect.read(mod))
    calibrator = _Given(graph, scales)
    reasons = partition(graph, calibrator.config)
    for layer in (node for node in graph.nodes if isinstance(node, ops.Layer) and node not in reasons):
        data, weights = layer.inputs
        if not _is_rounded(data, reasons):
            reasons[layer] = "the model doesn't quantize its input"
        elif not (calibrator.given.get(layer) or _is_rounded(weights, reasons)):
            reasons[layer] = "the model doesn't give it symmetric int8 weights"
    result = realize(calibrator, reasons)
    return metadata.attach(dialect.write(result.graph), result.records)
