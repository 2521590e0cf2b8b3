"""Turns a model that another tool quantized, as QDQ pairs or as the ops that `qnn` reads, into integer ops.

Every pair still rounds, onto the grid that the model gave it. A layer becomes an integer one if it reads such a
grid, and its weights lie on one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ..compat import Module
from ..config import QConfig
from ..dialects import dialect
from ..dialects.reading import borrowing_weights
from ..formats import metadata
from ..ir import Array, Graph, Node, ops
from ..ir.passes import layout, simplify
from ..ir.passes.manager import Pass, run_passes
from ..ir.quantization import QuantType, shift_into_int8
from ..numerics.values import LayerWeights
from ..rules.embeddings import is_lookup
from ..rules.movement import fill_of
from . import qnn
from .calibration import geometry
from .calibration.calibrator import Calibrator
from .partition import partition
from .prepare import name_nodes
from .stages import realize


def _on_a_given_grid(layer: ops.Layer, scales: Sequence[Array]) -> tuple[Array, Array] | None:
    """Each output's weights in steps, and its scale. The module has floats, whose scale can't follow a transpose."""
    weights = layer.inputs[1].value
    rows = weights.reshape(len(weights), -1)
    # A transposed convolution has several rows for each of its channels.
    for scale in (
        x.repeat(len(rows) // x.size if x.size > 1 else 1)[:, None] for x in scales if len(rows) % x.size == 0
    ):
        if all(
            np.array_equal(np.rint(x / scale) * scale, x)
            for x in (rows[:1, :8], rows[:, :8], rows)
            if len(x) >= len(scale)
        ):
            steps = np.rint(rows / scale)
            if np.ptp(steps, 1).max() < 256:
                return steps, scale
    return None


def _without_zero_points(graph: Graph, scales: Sequence[Array]) -> Graph:
    """Weights that don't fit int8 are shifted until they do, and a layer of ones makes up for that."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        is_given = isinstance(new, ops.Layer) and new.has_matrices and _is_rounded(inputs[0], {})
        found = _on_a_given_grid(new, scales) if is_given and isinstance(new, ops.Layer) else None
        if found is None or not isinstance(new, ops.Layer) or not (shift := shift_into_int8(found[0])[:, None]).any():
            return new
        (steps, scale), (data, weight), groups = found, inputs, new.groups if isinstance(new, ops.Conv) else 1
        shifted = new.with_inputs([data, ops.const(((steps - shift) * scale).reshape(weight.dims), weight.dtype)])
        ones = ops.const(np.ones((groups, *weight.dims[1:])), weight.dtype)
        sums = new.with_inputs([data, ones]).named(f"{new.name}/zero_point")
        if groups not in (1, len(shift)):
            sums = ops.take(sums, np.arange(len(shift)) // (len(shift) // groups), new.channel_axis)
        return ops.add(
            shifted, ops.multiply(sums, ops.along(ops.const(shift * scale, new.dtype), new.channel_axis, new.rank))
        )

    return graph.rewrite(visit)


def _given_weights(layer: ops.Layer, scales: Sequence[Array]) -> LayerWeights | None:
    if not layer.is_float or (found := _on_a_given_grid(layer, scales)) is None or shift_into_int8(found[0]).any():
        return None
    (steps, scale), shape = found, layer.per_channel_shape
    weight_type = QuantType.of(scale.reshape(-1, *[1] * (layer.inputs[1].rank - 1)))
    data = ops.const(steps.reshape(layer.inputs[1].dims), "int8", quantization=weight_type)
    return LayerWeights(data, scale.astype("float64").reshape(shape), np.zeros(()))


class _Given(Calibrator):
    def __init__(self, graph: Graph, scales: Sequence[Array]) -> None:
        super().__init__(graph, None, QConfig(quantize_attention=True))
        self.given = {node: _given_weights(node, scales) for node in geometry.with_matrices(graph.nodes)}

    def weights(self, layer: ops.Layer, input_scale: Array) -> LayerWeights:
        given = self.given[layer]
        assert given is not None
        return LayerWeights(given.data, given.scale * input_scale, given.bias)


def _is_rounded(x: Node, reasons: dict[Node, str]) -> bool:
    while isinstance(x, ops.Movement) and not isinstance(x, ops.Concatenate) and not fill_of(x) and x not in reasons:
        x = x.inputs[0]
    return isinstance(x, ops.FakeQuantize)


def _integer_records(graph: Graph) -> list[metadata.OpRecord]:
    layers = (x for x in graph.nodes if isinstance(x, ops.Layer) and not x.is_float)
    return [metadata.OpRecord(x.name, x.op, "int8" if x.multiplies_bytes else x.dtype, "", x.macs) for x in layers]


def adopt(graph: Graph, scales: Sequence[Array] = ()) -> Module:
    """`scales` are those of any weights that were dequantized as the model was imported."""
    graph, own_scales = qnn.to_fake_quantize(graph)
    distinct = {x.tobytes(): x.ravel() for x in (*scales, *own_scales) if x.all()}
    scales = [*distinct.values(), np.ones(1, "float32")]
    passes = [
        Pass("absorb_reshapes", simplify.absorb_reshapes),
        Pass("sink_transposes", layout.sink_transposes),
        Pass("name_layers", name_nodes),
        Pass("remove_zero_points", functools.partial(_without_zero_points, scales=scales)),
        Pass("name_nodes", name_nodes),
    ]
    graph = run_passes("qdq", passes, graph)
    calibrator = _Given(graph, scales)
    reasons = partition(graph, calibrator.config)
    tables = (x for x in graph.nodes if is_lookup(x) and x.is_float and x not in reasons)
    reasons.update(dict.fromkeys(tables, "the model's own values are kept"))
    for layer in (x for x in graph.nodes if isinstance(x, ops.Layer) and x.is_float and x not in reasons):
        data, weights = layer.inputs
        if not _is_rounded(data, reasons):
            reasons[layer] = "the model doesn't quantize its input"
        elif not (calibrator.given.get(layer) or _is_rounded(weights, reasons)):
            reasons[layer] = "the model doesn't give it 8-bit weights, with a scale for each output"
    result = realize(calibrator, reasons)
    order = {node.name: position for position, node in enumerate(graph.nodes)}
    records = sorted([*result.records, *_integer_records(graph)], key=lambda record: order[record.name])
    return metadata.attach(dialect.write(result.graph), records)


def adopt_if_quantized(mod: Module, params: object) -> Module | None:
    """For a module from one of TVM's own front ends. None if it has none of their quantized ops."""
    if metadata.is_quantized(mod) or len(dialect.entry_points(mod)) > 1:
        return None
    with borrowing_weights():
        graph = dialect.read(mod, params)
    return adopt(graph) if any(map(qnn.is_quantized_op, graph.nodes)) else None
