"""Finds the layers and roundings in a quantized graph's integer arithmetic, and writes those as QDQ.

Whatever it doesn't find is written as it stands, and so gives the same results, more slowly.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from onnx import ModelProto

from ...formats.metadata import OpRecord
from ...ir import Array, Graph, Node, ops
from . import activations, groups, layers, plain, tokens
from .assembly import Later, Value, assemble, call, cast, floats
from .grids import Grid, grids_of
from .sums import Sum, SumReader

Bounds: TypeAlias = tuple[Array | float, Array | float]
_ANYTHING = -math.inf, math.inf
# New data goes beyond the calibrated range of a convolution's results, and clipping costs more than a coarser step.
_MARGIN = 4 / 3


def _clipped(x: Value, bounds: Bounds) -> Value:
    low, high = bounds
    if np.ndim(low) or np.ndim(high):
        return call("Min", call("Max", x, floats(low)), floats(high))
    return call("Relu", x) if bounds == (0, math.inf) else call("Clip", x, floats(low), floats(high))


def _digest(layer: ops.Layer) -> bytes:
    return hashlib.sha256(layer.inputs[1].value.tobytes()).digest()


class _Writer:
    def __init__(self, graph: Graph, records: Mapping[str, OpRecord], is_symmetric: bool) -> None:
        self.graph, self.records, self.is_symmetric = graph, records, is_symmetric
        self.grids, self.sums = grids_of(graph), SumReader(graph, self._is_quantized)
        self.run_time = {node: found for node in graph.nodes if (found := tokens.recognize(node))}
        self._tokens = functools.cache(tokens.rounded)
        self._uses = Counter(_digest(x) for x in graph.nodes if isinstance(x, ops.Layer) and x.multiplies_bytes)

    def _layer_of(self, node: Node) -> ops.Layer | None:
        if isinstance(node, ops.Layer) and node.multiplies_bytes and node.inputs[0] in self.grids:
            return node
        return self.run_time[node].layer if node in self.run_time else None

    def _is_quantized(self, node: Node) -> bool:
        return node in self.grids or self._layer_of(node) is not None

    def _in_file(self, grid: Grid) -> Grid:
        return grid.symmetric() if self.is_symmetric else grid.unsigned()

    def _stored(self, node: Node) -> Value:
        """The integers that the file has for an 8-bit tensor."""
        grid = self.grids[node]
        if isinstance(node, ops.Movement):
            data = [
                floats((x.value.astype(int) - grid.zero_point) * grid.scale) if x.is_const else self._real(x)
                for x in node.moved
            ]
            fill = np.float32(grid.real(node.pad_value) if isinstance(node, ops.Pad) else 0)
            return self._in_file(grid).quantize(plain.moved(node, data, fill))
        assert isinstance(node, ops.Quantize)
        levels, low, high = _unclipped(node.inputs[0])
        lowest, ends, step = grid.real(node.lowest), self._in_file(grid).ends, self._in_file(grid).scale
        # A level has a half added, since it is truncated.
        total = self.sums.operand(levels).shifted(-0.5).times(grid.scale).shifted(lowest)
        low, high = (np.floor(level) * grid.scale + lowest for level in (low, high))
        # Rounding does as much as a clip at the grid's ends.
        own = (
            low if np.max(low) > ends[0] + step / 2 else -math.inf,
            high if np.min(high) < ends[1] - step / 2 else math.inf,
        )
        is_clipped = np.isfinite(own[0]).any() or np.isfinite(own[1]).any()
        x = self._sum(total, (np.maximum(low, ends[0]), np.minimum(high, ends[1])), is_rounded_next=not is_clipped)
        return self._in_file(grid).quantize(_clipped(x, own) if is_clipped else x)

    def _real(self, node: Node, factor: float = 1) -> Value:
        grid = self._in_file(self.grids[node])
        return Grid(grid.scale * factor, grid.zero_point, grid.dtype).dequantize(Later(self._stored, node))

    def _product(self, node: Node, layer: ops.Layer, factors: Array, bias: Array) -> Value:
        """`factors` times its sums, of data less its zero point, plus `bias`."""
        product, found = layers.Product(layer, layer.inputs[1].value, factors, bias), self.run_time.get(node)
        # Runtimes have no fast convolution into 32 bits, and TensorRT has no ranges at run time.
        is_float = self.is_symmetric or isinstance(layer, ops.Conv)
        if not self.is_symmetric and self._uses[_digest(layer)] > 1:
            # These can't saturate either, and ONNX Runtime's `x64quantprecision` fails on shared int8 weights.
            product = replace(product, has_unsigned_weights=True)
        elif not (found and is_float):
            record = self.records.get(layer.name)
            product = product.without_saturation(record.input_mean if record else None)
        if found and is_float:
            return product.biased(product.unbiased(found.data))
        if found:
            return tokens.write(product, *self._tokens(found.data))
        data, padding = _unpadded(layer, grid := self.grids[layer.inputs[0]])
        # TensorRT takes only a float bias, and ONNX Runtime fuses only one of integers.
        return product.on_a_grid(self._real(data), grid.scale, padding, has_float_bias=self.is_symmetric)

    def _result(self, node: Node, layer: ops.Layer, factors: Array, bias: Array, bounds: Bounds = _ANYTHING) -> Value:
        """A convolution runs in int8 only if its result is rounded. Beyond `bounds`, its values don't matter."""
        x = self._product(node, layer, factors, bias)
        if self.is_symmetric or not isinstance(node, ops.Conv):
            return x
        seen: Sequence[Array | float] = _ANYTHING
        if (record := self.records.get(layer.name)) and record.sums_range is not None:
            seen = tuple(
                layers.along_channels(end, layer) for end in np.sort(_MARGIN * record.sums_range * factors + bias, 0)
            )
        low, high = np.clip(seen[0], *bounds).min(), np.clip(seen[1], *bounds).max()
        return Grid.over(low, high).rounded(x) if np.isfinite([low, high]).all() else x

    def _own_steps(self, layer: ops.Layer) -> Array:
        scale = record.weight_scale if (record := self.records.get(layer.name)) else None
        steps = None if scale is None else layers.by_channel(scale, layer)
        return np.ones(layer.inputs[1].dims[0]) if steps is None else steps

    def _shared(self, node: Node) -> Value:
        layer = self._layer_of(node)
        assert layer
        return self._result(node, layer, steps := self._own_steps(layer), np.zeros_like(steps))

    def _has_one_reader(self, node: Node) -> bool:
        while self.graph.has_one_use(node) and not node.is_float and node not in self.graph.outputs:
            [node] = self.graph.users[node]
        return self.graph.has_one_use(node) if node in self.run_time else node.is_float

    def _centered(self, total: Sum) -> Sum:
        """In terms of integers less their zero points, and of the sums of those."""
        for x, factor in total.terms.items():
            if x in self.grids:
                total = total.shifted(factor * self.grids[x].zero_point)
            elif isinstance(x, ops.Layer) and self._layer_of(x):
                weights = x.inputs[1].value
                of_ones = layers.along_channels(weights.reshape(len(weights), -1).sum(1, "int64"), x)
                total = total.shifted(factor * of_ones * self.grids[x.inputs[0]].zero_point)
        return total

    def _reach(self, node: Node, factor: Array) -> Bounds:
        if node not in self.grids:
            return _ANYTHING
        low, high = (end / self.grids[node].scale * factor for end in self.grids[node].ends)
        return np.minimum(low, high), np.maximum(low, high)

    def _bytes(self, node: Node, factor: Array, stays_rounded: bool) -> Value:
        ratio = factor / self.grids[node].scale
        if self.is_symmetric or not (ratio > 0).all():
            return plain.scaled(self._real(node), ratio)
        if np.allclose(ratio, ratio.flat[0], 1e-6, 0):
            return self._real(node, 1 if math.isclose(ratio.flat[0], 1, rel_tol=1e-6) else ratio.flat[0])
        if not (
            stays_rounded and node.rank > 2 and ratio.shape[1 - node.rank :] == (ratio.size, *[1] * (node.rank - 2))
        ):
            return plain.scaled(self._real(node), ratio)
        low, high = self._reach(node, factor)
        return Grid.over(np.min(low), np.max(high)).rounded(layers.rescaled(self._real(node), node.rank, ratio.ravel()))

    def _sum(self, total: Sum, bounds: Bounds = _ANYTHING, is_rounded_next: bool = False) -> Value:
        """Beyond `bounds`, its values don't matter."""
        total = self._centered(total)
        offset, parts, has_conv = total.offset, [], any(isinstance(x, ops.Conv) for x in total.terms)
        for node in sorted(total.terms, key=lambda x: self._layer_of(x) is None):
            factor, layer = total.terms[node], self._layer_of(node)
            if node in self.grids:
                parts.append(self._bytes(node, factor, is_rounded_next and has_conv and len(total.terms) == 2))
            elif layer is None:
                parts.append(plain.scaled(node, factor))
            elif (factors := layers.by_channel(factor, layer)) is None or not self._has_one_reader(node):
                steps = layers.along_channels(self._own_steps(layer), layer)
                parts.append(plain.scaled(Later(self._shared, node), factor / steps))
            else:
                bias = layers.by_channel(offset, layer)
                bias, offset = (np.zeros_like(factors), offset) if bias is None else (bias, np.zeros(()))
                others = [(offset, offset), *(self._reach(*x) for x in total.terms.items() if x[0] is not node)]
                own = bounds[0] - sum(x[1] for x in others), bounds[1] - sum(x[0] for x in others)
                is_all = is_rounded_next and len(others) == 1 and not offset.any()
                parts.append(
                    self._product(node, layer, factors, bias)
                    if is_all
                    else self._result(node, layer, factors, bias, own)
                )
        return functools.reduce(functools.partial(call, "Add"), [*parts, *[floats(offset)] * bool(offset.any())])

    def _multiple(self, node: Node) -> Value | None:
        """A run of constant factors becomes one, since each costs a runtime a pass over the tensor."""
        x, factor = self.sums.factored(node)
        if x is node:
            return activations.gelu(self.sums, x, factor)
        # A GELU that has other readers is written once, for all of them.
        folded = activations.gelu(self.sums, x, factor) if self.graph.has_one_use(x) else None
        return folded or plain.scaled(x, factor)

    def _float(self, node: Node) -> Value | None:
        # TensorRT lacks that op.
        if not self.is_symmetric and (grouped := groups.write(node)):
            return grouped
        bounds = (node.a_min, node.a_max) if isinstance(node, ops.Clip) else (0, math.inf)
        is_clip = isinstance(node, ops.Clip | ops.Relu)
        total = self.sums.operand(node.inputs[0]) if is_clip else self.sums.read(node)
        if not any(map(self._is_quantized, total.terms)):
            return self._multiple(node)
        return _clipped(self._sum(total, bounds), bounds) if is_clip else self._sum(total)

    def write(self, node: Node) -> Value:
        if grid := self.grids.get(node):
            steps = call("Round", call("Div", self._real(node), floats(grid.scale)))
            limits = map(floats, (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max))
            return cast(call("Clip", call("Add", steps, floats(grid.zero_point)), *limits), node.dtype)
        # Writing an op may make new nodes, which have nothing to find.
        is_float = node in self.graph.users and node.is_float and node.dtype == "float32" and not node.is_const
        found = self._float(node) if is_float else None
        return plain.write(node) if found is None else found


def _unclipped(levels: Node) -> tuple[Node, Array, Array]:
    """What a rounding clips, and between which levels."""
    low, high = map(np.asarray, (levels.a_min, levels.a_max) if isinstance(levels, ops.Clip) else _ANYTHING)
    levels = levels.inputs[0] if isinstance(levels, ops.Clip) else levels
    while isinstance(levels, ops.Maximum | ops.Minimum) and levels.inputs[1].is_const:
        bound = np.clip(levels.inputs[1].value, low, high)
        low, high = (bound, high) if isinstance(levels, ops.Maximum) else (low, bound)
        levels = levels.inputs[0]
    return levels, low, high


def _unpadded(layer: ops.Layer, grid: Grid) -> tuple[Node, tuple[int, ...]]:
    """Its data, and the padding of real zeros around that."""
    data = layer.inputs[0]
    if not isinstance(layer, ops.Conv):
        return data, ()
    if isinstance(data, ops.Pad) and data.pad_value == grid.zero_point and not any(map(any, data.pad_width[:2])):
        return data.inputs[0], tuple((np.transpose(data.pad_width[2:]).ravel() + layer.padding).tolist())
    return data, layer.padding


def write_model(graph: Graph, names: Sequence[str], records: Sequence[OpRecord], is_symmetric: bool) -> ModelProto:
    """Raises Unsupported, naming the op, for one that has no ONNX form."""
    writer = _Writer(graph, {record.name: record for record in records}, is_symmetric)
    return assemble(graph.inputs, dict(zip(names, graph.outputs, strict=True)), writer.write)
