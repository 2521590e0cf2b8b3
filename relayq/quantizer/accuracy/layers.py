"""Measures each quantized layer: alone, on the float model's input, and in the quantized model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...config import QConfig
from ...errors import QuantizationError
from ...formats.metadata import InputRecord, OpRecord
from ...ir import Array, Graph, Node, ops
from ...numerics import groups, requantize
from ...numerics.values import Grid, LayerWeights, Narrow, Wide
from ...rules import layers
from ..branches import BranchProbe, branches_of
from ..calibration.dataset import Feed
from ..stages import Quantized
from .sqnr import Noise, Reference

_POSITIONS = 36


@dataclass
class LayerError:
    own: Noise = field(default_factory=Noise)
    accumulated: Noise = field(default_factory=Noise)
    clipped: int = 0
    elements: int = 0


def _rounded(layer: ops.Layer, x: Node, record: InputRecord) -> Narrow:
    config = QConfig(nbit_input=record.bits, dtype_input=record.dtype)
    if record.group:
        return groups.narrow(x, layer.inputs[1].dims[1], record.group, record.bits, shares=record.shares)
    if isinstance(record.scale, str):
        is_signed = isinstance(record.zero_point, str)
        return requantize.narrow_at_run_time(x, record.axes, is_signed, config, shares=record.shares)
    return requantize.narrow(Wide.of(x), Grid(record.scale, int(record.zero_point), record.bits, record.dtype), config)


@dataclass(frozen=True)
class Pair:
    """A layer of the float graph, and the same layer of the quantized one."""

    record: OpRecord
    original: ops.Layer
    quantized: ops.Layer

    @property
    def weights(self) -> list[LayerWeights]:
        scale, bias, zero_point = self.record.weight_scale, self.record.bias, self.record.weight_zero_point
        return (
            [] if scale is None or bias is None else [LayerWeights(self.quantized.inputs[1], scale, bias, zero_point)]
        )

    @property
    def group(self) -> int:
        return self.record.inputs[0].group if self.record.inputs else 0

    @property
    def tapped(self) -> Node:
        """The layer's sums, or else its data, since the sums of every group would take many times the room."""
        return self.quantized.inputs[0] if self.group else self.quantized

    def alone(self, inputs: Sequence[Node]) -> Node:
        """The quantized layer between float tensors."""
        rounded = [_rounded(self.original, x, record) for x, record in zip(inputs, self.record.inputs, strict=False)]
        config = QConfig(dtype_activation="int32" if self.quantized.is_float else self.quantized.dtype)
        return requantize.to_float(layers.realize(self.original, [*rounded, *self.weights], config))


def _are_alike(original: ops.Layer, quantized: ops.Layer, record: OpRecord) -> bool:
    """Zeros fill the last group of each output."""
    spare = (record.inputs[0].group if record.inputs else 0) * original.inputs[1].dims[0] * original.has_matrices
    return 0 <= quantized.inputs[1].size - original.inputs[1].size < max(spare, 1)


def pair_layers(original: Graph, quantized: Graph, records: Sequence[OpRecord]) -> list[Pair]:
    ours, theirs = ({x.name: x for x in graph.nodes if isinstance(x, ops.Layer)} for graph in (original, quantized))
    pairs = []
    for record in records:
        if record.name in theirs:
            if record.name not in ours or not _are_alike(ours[record.name], theirs[record.name], record):
                raise QuantizationError(
                    f"The float model has no layer like {record.name!r}. Pass the model and params that were quantized."
                )
            pairs.append(Pair(record, ours[record.name], theirs[record.name]))
    return pairs


def _real_sums(pair: Pair, shape: tuple[int, ...], taps: Mapping[Node | str, Array]) -> Array | None:
    """The layer's result in the quantized model. Its operands here are constants, so the ops compute it at once."""
    if pair.group:
        data, steps = ops.const(taps[pair.quantized.inputs[0]]), ops.const(taps[str(pair.record.inputs[0].scale)])
        by_group = pair.quantized.with_inputs([data, pair.quantized.inputs[1]])
        rows = groups.real_rows(by_group, groups.by_group(data), steps, *pair.weights)
        return requantize.to_float(rows).value.reshape(shape)
    sums = ops.const(taps[pair.quantized].reshape(shape))
    if not pair.weights:
        return None if pair.record.inputs else sums.value
    [record] = pair.record.inputs
    scale = ops.const(taps[record.scale]) if isinstance(record.scale, str) else record.scale
    zero_point = ops.const(taps[record.zero_point]) if isinstance(record.zero_point, str) else record.zero_point
    return requantize.to_float(layers.real_result(pair.original, sums, Grid(scale, zero_point), *pair.weights)).value


def _clipped(data: Array, record: InputRecord) -> int:
    if isinstance(record.scale, str):
        return 0
    grid = Grid(record.scale, 0, record.bits, record.dtype)
    levels = data / record.scale + (int(record.zero_point) - grid.low)
    return int(np.count_nonzero((levels < -0.5) | (levels > grid.steps + 0.5)))


def measure(
    original: Graph, quantized: Graph, records: Sequence[OpRecord], feeds: Iterable[Feed]
) -> dict[str, LayerError]:
    pairs = pair_layers(original, quantized, records)
    alone = {pair.original: pair.alone(pair.original.inputs) for pair in pairs if pair.record.inputs}
    float_nodes: list[Node] = [
        *alone.values(),
        *dict.fromkeys(x for pair in pairs for x in (pair.original, pair.original.inputs[0])),
    ]
    wanted = {
        part for pair in pairs for x in pair.record.inputs for part in (x.scale, x.zero_point) if isinstance(part, str)
    }
    keyed: dict[Node | str, Node] = {node.name: node for node in quantized.nodes if node.name in wanted}
    keyed.update((pair.tapped, pair.tapped) for pair in pairs)
    branches = branches_of(original)
    in_float = BranchProbe(original, float_nodes, within=dict(enumerate(branches[layer] for layer in alone)))
    in_integers = BranchProbe(quantized, list(keyed.values()))
    errors = {pair.record.name: LayerError() for pair in pairs}
    for feed in feeds:
        floats = {x: value for x, value in zip(float_nodes, in_float.run(feed), strict=True) if value is not None}
        taps = {x: value for x, value in zip(keyed, in_integers.run(feed), strict=True) if value is not None}
        for pair in (pair for pair in pairs if pair.original in floats):
            error, expected, data = errors[pair.record.name], floats[pair.original], floats[pair.original.inputs[0]]
            # Near a condition's threshold, the quantized model may take the other branch.
            if pair.tapped in taps:
                error.accumulated.add(expected, _real_sums(pair, expected.shape, taps))
            if pair.record.inputs:
                error.own.add(expected, floats[alone[pair.original]])
                error.clipped += _clipped(data, pair.record.inputs[0])
                error.elements += data.size
    return errors


def _middle(layer: ops.Layer, data: Array) -> Array:
    """Of a layer's data, enough for NumPy to estimate its error from."""
    if isinstance(layer, ops.Conv):
        sizes = [max(span, round(_POSITIONS ** (1 / len(layer.spans)))) for span in layer.spans]
        starts = [max(whole - size, 0) // 2 for whole, size in zip(data.shape[2:], sizes, strict=True)]
        return data[(slice(1), slice(None), *(slice(x, x + size) for x, size in zip(starts, sizes, strict=True)))]
    while data.ndim > 1 and (rows := math.prod(data.shape[:-1])) >= 2 * _POSITIONS:
        axis = int(np.argmax(data.shape[:-1]))
        data = data.take(np.arange(0, data.shape[axis], rows // _POSITIONS), axis)
    return data


def own_db(quantized: Quantized, reference: Reference) -> dict[str, float]:
    """Each layer's SQNR alone, on a part of the first feed where that spares compiling anything."""
    pairs = [pair for pair in pair_layers(quantized.original, quantized.graph, quantized.records) if pair.record.inputs]
    if not (reference.taps and (values := reference.taps.values(reference.feeds[0]))):
        errors = measure(quantized.original, quantized.graph, quantized.records, reference.feeds)
        return {name: error.own.db for name, error in errors.items() if error.elements}
    noises = {pair.record.name: Noise() for pair in pairs}
    for pair in pairs:
        operands = [x.value if x.is_const else values[x] for x in pair.original.inputs]
        if pair.original.has_matrices:
            operands[0] = _middle(pair.original, operands[0])
        # Ops on constants are computed at once.
        inputs = list(map(ops.const, operands))
        noises[pair.record.name].add(pair.original.with_inputs(inputs).value, pair.alone(inputs).value)
    return {name: noise.db for name, noise in noises.items() if noise.compared}


def output_db_by_layer(original: Graph, pairs: Sequence[Pair], reference: Reference) -> dict[ops.Layer, float]:
    """The model's SQNR when just one layer is quantized. One program serves for all: an input selects the layer."""
    selected = ops.var("relayq_selected_layer", (), "int32")
    numbered = {pair.original: (number, pair) for number, pair in enumerate(pairs)}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, ops.Layer) or node not in numbered:
            return ops.rebuild(node, inputs)
        number, pair = numbered[node]
        return ops.Where.of(ops.binary(ops.Equal, selected, number), pair.alone(inputs), ops.rebuild(node, inputs))

    # The outputs stay, since they tell which branch each of the tensors lies in.
    count = len(original.outputs)
    switched = Graph(
        (*original.inputs, selected), (*original.outputs, *reference.tensors), (), original.origin
    ).rewrite(visit)
    run = BranchProbe(switched.with_outputs(switched.outputs[:count]), switched.outputs[count:]).run
    return {
        node: reference.db([run([*feed, np.array(number, "int32")]) for feed in reference.feeds])
        for node, (number, _) in numbered.items()
    }
