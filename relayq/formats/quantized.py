"""Reads a quantized module with its tensors' types.

Neither dialect has such types, so a module spells `Quantize` with ordinary ops, and its metadata has the scales.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compat import Module
from ..dialects import dialect
from ..ir import Array, Graph, Node, ops
from ..ir.quantization import PerToken, Quantization
from . import metadata
from .metadata import InputRecord, OpRecord


def _grids(graph: Graph, layers: Mapping[Node, OpRecord]) -> dict[Node, InputRecord]:
    """Those of the layers' operands, and of what was only moved to make them."""
    grids: dict[Node, InputRecord] = {}
    for node in reversed(graph.nodes):
        if node in layers:
            grids.update(zip(node.inputs, layers[node].inputs, strict=False))
        elif isinstance(node, ops.Movement) and (grid := grids.get(node)):
            scales: Sequence[Array | str] = (
                [grid.scale] if isinstance(grid.scale, str) else node.scales_before(grid.scale) or ()
            )
            grids.update((x, replace(grid, scale=scale)) for x, scale in zip(node.moved, scales, strict=False))
    return grids


def _scheme(node: Node, grid: InputRecord | None) -> Quantization | None:
    """None if the module has changed since the grid was recorded."""
    if grid is None or grid.dtype != node.dtype:
        return None
    zero_point = None if isinstance(grid.zero_point, str) else grid.zero_point
    if isinstance(grid.scale, str):
        return Quantization(grid.bits, PerToken(tuple(grid.axes)), None, zero_point)
    scheme = Quantization.of(grid.scale, zero_point, grid.bits, node.rank)
    return scheme if scheme.scale is not None and scheme.scale.shape == scheme.scale_shape(node.shape) else None


def _as_quantize(node: ops.Cast, scheme: Quantization | None) -> Node:
    """The inverse of `Quantize.decomposed`. With no scheme, only int8 is told from other casts."""
    levels, lowest = node.inputs[0], 0
    if isinstance(levels, ops.Subtract) and levels.inputs[1].is_const and not levels.inputs[1].rank:
        levels, lowest = levels.inputs[0], -levels.inputs[1].value.item()
    if levels.dtype != "int32" or not (scheme or (lowest and node.dtype == "int8")):
        return node
    if isinstance(levels, ops.Cast) and levels.inputs[0].dtype in ("float32", "int64"):
        levels = levels.inputs[0]
    return ops.Quantize((levels,), scheme=scheme or Quantization(8), lowest=lowest, out_dtype=node.dtype)


def _with_typed_weights(layer: ops.Layer, record: OpRecord) -> Node:
    data, weight = layer.inputs
    if record.weight_scale is None or not isinstance(weight, ops.Constant) or weight.is_float:
        return layer
    # A layer's scale includes its input's, if that is known. The widest weight shows how many bits they have.
    known = (np.max(x.scale) for x in record.inputs if not isinstance(x.scale, str))
    bits = max(int(weight.value.max()), -1 - int(weight.value.min()), 1).bit_length() + 1
    return layer.with_inputs([data, weight.quantized(layer.weight_scheme(record.weight_scale / next(known, 1), bits))])


def recover_types(graph: Graph, records: Sequence[OpRecord] = ()) -> Graph:
    """With no `records`, the scales stay unknown, and no kernel needs them."""
    by_name = {record.name: record for record in records}
    named = (x for x in graph.nodes if isinstance(x, ops.Layer) and not x.is_float and x.name in by_name)
    layers: dict[Node, OpRecord] = {layer: by_name[layer.name] for layer in named}
    grids = _grids(graph, layers)

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = node.with_inputs(inputs)
        if isinstance(new, ops.Cast):
            return _as_quantize(new, _scheme(node, grids.get(node)))
        return _with_typed_weights(new, layers[node]) if isinstance(new, ops.Layer) and node in layers else new

    return graph.rewrite(visit)


def read_typed(mod: Module, params: object = None) -> Graph:
    """The entry point of a float or a quantized module."""
    return recover_types(dialect.read(mod, params), metadata.read(mod) if metadata.is_quantized(mod) else ())
