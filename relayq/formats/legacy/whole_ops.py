"""Finds every quantized op in the arithmetic of a module up to version 3, for the ONNX export and the report.

The ops may round in another order than that arithmetic, so the compiler never takes them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...ir import Array, Graph, Node, ops, quantized
from ...ir.intervals import interval
from ...ir.quantization import QuantType, Storage
from .sums import Sum, SumReader


def _unshaped(x: Node) -> Node:
    """Relay's dense layers take matrices."""
    while isinstance(x, ops.Reshape | ops.DynamicReshape):
        x = x.inputs[0]
    return x


def _before_rounding(stored: Node, scale: Node) -> Node | None:
    """Returns the floats that were rounded to `stored` with that dynamic `scale`."""
    match stored:
        case ops.StorageCast(inputs=[ops.Clip(inputs=[ops.Add(inputs=[ops.Multiply(inputs=[x, inverse]), _])])]):
            return x if isinstance(inverse, ops.Divide) and inverse.inputs[1] is scale else None
    return None


def _unclipped(levels: Node) -> tuple[Node, Array, Array]:
    """Returns what a rounding clips, and between which levels."""
    low, high = map(np.asarray, (levels.a_min, levels.a_max) if isinstance(levels, ops.Clip) else (-math.inf, math.inf))
    levels = levels.inputs[0] if isinstance(levels, ops.Clip) else levels
    while isinstance(levels, ops.Maximum | ops.Minimum) and levels.inputs[1].is_const:
        bound = np.clip(levels.inputs[1].value, low, high)
        low, high = (bound, high) if isinstance(levels, ops.Maximum) else (low, bound)
        levels = levels.inputs[0]
    return levels, low, high


def _typed(weights: Node, weight_type: QuantType | None = None) -> Node:
    """Only groups need their weights' scales. Other layers' are in the records."""
    assert isinstance(weights, ops.Constant)
    return weights.quantized(
        weight_type or QuantType(Storage(weights.dtype, np.iinfo(weights.dtype).bits), zero_point=0)
    )


class _Finder:
    def __init__(self, graph: Graph, input_types: Mapping[str, Sequence[QuantType]]) -> None:
        self.graph, self.input_types = graph, input_types
        self.new: dict[Node, Node] = {}
        # For each quantized tensor, its whole op, and what the tensor exceeds that by.
        self.terms: dict[Node, tuple[Node, Array | int]] = {}
        self.sums = SumReader(graph, self.terms.__contains__)

    def _new(self, node: Node) -> Node:
        return node if node.is_leaf else self.new[node]

    def _input_type(self, layer: Node) -> QuantType | None:
        is_known = isinstance(layer, ops.Layer) and not layer.is_float and layer.inputs[1].is_const
        return next(iter(self.input_types.get(layer.name, ())), None) if is_known else None

    def _static_layer(self, node: ops.Layer, data: Node, weights: Node) -> Node | None:
        input_type = self._input_type(node)
        if not (input_type and input_type.is_static) or (input_type.zero_point and any(getattr(node, "padding", ()))):
            return None
        whole = quantized.quantized_layer(node, data, _typed(weights), input_type, node.dtype)
        self.terms[node] = whole, (excess := input_type.static_zero_point * node.weight_sums(weights.value))
        return ops.add(whole, excess)

    def _dynamic_layer(self, node: Node, sums: Node, scale: Node) -> Node | None:
        layer = _unshaped(sums.inputs[0] if isinstance(sums, ops.Subtract) else sums)
        if not (isinstance(layer, ops.Layer) and (input_type := self._input_type(layer))):
            return None
        stored = _unshaped(layer.inputs[0])
        x = _before_rounding(stored.inputs[0] if isinstance(stored, ops.Pad) else stored, scale)
        if x is None or x.rank != node.rank:
            return None
        blocks = tuple(None if length == 1 else 1 for length in scale.shape)
        zero_point = None if interval(x)[0] < 0 else input_type.storage.low
        x = ops.pad(self._new(x), stored.pad_width) if isinstance(stored, ops.Pad) else self._new(x)
        input_type = QuantType(input_type.storage, blocks, None, zero_point)
        whole = quantized.quantized_layer(layer, x, _typed(layer.inputs[1]), input_type, layer.dtype)
        self.terms[node] = whole, 0
        return whole

    def _grouped_layer(self, node: quantized.GroupedMatmul) -> Node | None:
        data, scale, weights = node.inputs
        if not ((x := _before_rounding(data, scale)) and (types := self.input_types.get(node.name))):
            return None
        inputs = ops.reshape(self._new(x), (-1, math.prod(weights.dims[:2]))), _typed(weights, node.weight_type)
        input_type = replace(types[0], block_shape=(1, weights.dims[1]), smoothing=None)
        return quantized.QuantizedMatmul(inputs, input_type=input_type, accumulator="int32", name=node.name)

    def _dequantize(self, total: Sum, low: float = -math.inf, high: float = math.inf) -> quantized.Dequantize:
        operands = [self.terms.get(x) or (self._new(x), 0) for x in total.terms]
        scales = tuple(map(np.asarray, total.terms.values()))
        bias = total.offset + sum(scale * excess for scale, (_, excess) in zip(scales, operands, strict=True))
        inputs, zero_points = tuple(x for x, _ in operands), (0,) * len(operands)
        return quantized.Dequantize(inputs, scales=scales, zero_points=zero_points, bias=bias, low=low, high=high)

    def _subtracted_from(self, x: Node) -> int:
        """Returns the zero point that the readers of a tensor subtract."""
        readers = (y for wide in self.graph.users[x] if isinstance(wide, ops.Cast) for y in self.graph.users[wide])
        constants = (y.inputs[1] for y in readers if isinstance(y, ops.Subtract) and y.inputs[1].is_const)
        return next((int(y.value.item()) for y in constants if y.size == 1 and -128 <= y.value.item() < 128), 0)

    def _requantize(self, node: ops.StorageCast) -> Node | None:
        out_type = node.out_type
        if not out_type.is_static:
            out_type = QuantType.of(np.ones(()), self._subtracted_from(node), out_type.storage)
        levels, *bounds = _unclipped(node.inputs[0])
        scale, zero_level = out_type.static_scale, out_type.static_zero_point - node.lowest
        # A level has a half added, since it is truncated.
        total = self.sums.operand(levels).shifted(-0.5 - zero_level).times(scale)
        if node.lowest != out_type.storage.low or not total.terms:
            return None
        real, (low, high) = self._dequantize(total), ((np.floor(x) - zero_level) * scale for x in bounds)
        parts = {"scales": real.scales, "zero_points": real.zero_points, "bias": real.bias, "low": low, "high": high}
        self.terms[node] = (whole := quantized.Requantize(real.inputs, out_type=out_type, **parts)), 0
        return whole

    def _float(self, node: Node) -> Node | None:
        bounds = (node.a_min, node.a_max) if isinstance(node, ops.Clip) else (0, math.inf)
        is_clip = isinstance(node, ops.Clip | ops.Relu)
        total = self.sums.operand(node.inputs[0]) if is_clip else self.sums.read(node)
        if self.terms.keys().isdisjoint(total.terms):
            return None
        return self._dequantize(total, *bounds) if is_clip else self._dequantize(total)

    def _found(self, node: Node, new: Node) -> Node | None:
        match node:
            case ops.Layer():
                return self._static_layer(node, *new.inputs)
            case quantized.GroupedMatmul():
                return self._grouped_layer(node)
            case ops.StorageCast() if node.inputs[0].is_float:
                return self._requantize(node)
            case ops.Movement() if not new.is_float and all(x.is_const or x in self.terms for x in node.moved):
                is_stored = any(isinstance(x, ops.StorageCast | ops.Movement) and x in self.terms for x in node.moved)
                self.terms.update({node: (new, 0)} if is_stored else {})
            case ops.Multiply(inputs=[ops.Cast(inputs=[sums]), scale]) if not scale.is_const:
                return self._dynamic_layer(node, sums, scale)
            case ops.Elementwise() if node.dtype == "float32":
                return self._float(node)
        return None

    def visit(self, node: Node, inputs: list[Node]) -> Node:
        new = node.with_inputs(inputs)
        self.new[node] = self._found(node, new) or new
        return self.new[node]


def with_whole_ops(graph: Graph, input_types: Mapping[str, Sequence[QuantType]]) -> Graph:
    """`graph` comes from `lowered_ops.recover`. Whatever is not found stays as it is."""
    return graph.rewrite(_Finder(graph, input_types).visit)
