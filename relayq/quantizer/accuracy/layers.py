"""Measures each quantized layer: alone, on the float model's input, and in the quantized model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...config import QConfig
from ...errors import QuantizationError
from ...formats.metadata import OpRecord
from ...ir import Array, Graph, Node, ops
from ...ir.branches import branches_of
from ...ir.quantization import QuantType
from ...ir.quantized import QuantizedLayer
from ...numerics import requantize
from ...numerics.values import LayerWeights, Narrow, Wide
from ...rules import layers
from ..branches import BranchProbe
from ..calibration.dataset import Feed
from ..simulate import result_name
from .sqnr import Noise


@dataclass
class LayerError:
    own: Noise = field(default_factory=Noise)
    accumulated: Noise = field(default_factory=Noise)
    clipped: int = 0
    elements: int = 0


def _rounded(x: Node, type_: QuantType) -> Narrow:
    return (
        requantize.quantize(Wide.of(x), type_, QConfig())
        if type_.is_static
        else requantize.quantize_dynamically(x, type_)
    )


@dataclass(frozen=True)
class Pair:
    """Pairs a layer of the float graph with the same layer of the quantized one, whose `result` may be unknown."""

    record: OpRecord
    original: ops.Layer
    quantized: ops.Layer | QuantizedLayer
    result: Node | None

    @property
    def can_run_alone(self) -> bool:
        """A simulated layer in groups has lost its weights' type."""
        is_whole = isinstance(self.quantized, QuantizedLayer)
        return bool(self.record.inputs) and (is_whole or not self.record.inputs[0].group_size)

    def alone(self, inputs: Sequence[Node]) -> Node:
        """Returns the quantized layer between float tensors."""
        operands: list[Narrow | LayerWeights] = list(map(_rounded, inputs, self.record.inputs))
        if self.record.weight_scale is not None and self.record.bias is not None:
            weights = self.quantized.inputs[1]
            weights = ops.cast(weights, "int32") if weights.is_float else weights
            operands.append(LayerWeights(weights, self.record.weight_scale, self.record.bias))
        dtype = self.quantized.accumulator if isinstance(self.quantized, QuantizedLayer) else self.quantized.dtype
        config = QConfig(dtype_activation="int64" if dtype == "float32" else dtype)
        return requantize.to_float(layers.realize(self.original, operands, config))

    def real(self, result: Array) -> Array:
        """Returns what the values of `result` stand for."""
        return result if self.record.weight_scale is None else result * self.record.weight_scale + self.record.bias


def _are_alike(original: ops.Layer, quantized: Node, record: OpRecord) -> bool:
    """Zeros fill the last group of each output."""
    spare = (record.inputs[0].group_size if record.inputs else 0) * original.inputs[1].dims[0] * original.has_matrices
    return 0 <= quantized.inputs[1].size - original.inputs[1].size < max(spare, 1)


def _result(layer: Node, record: OpRecord, by_name: Mapping[str, Node]) -> Node | None:
    if isinstance(layer, QuantizedLayer) or not record.inputs:
        return layer
    is_centered = record.weight_scale is not None and record.inputs[0].is_static and not record.inputs[0].zero_point
    return by_name.get(result_name(record.name), layer if is_centered else None)


def pair_layers(original: Graph, quantized: Graph, records: Sequence[OpRecord]) -> list[Pair]:
    ours = {x.name: x for x in original.nodes if isinstance(x, ops.Layer)}
    theirs = {x.name: x for x in quantized.nodes if isinstance(x, ops.Layer | QuantizedLayer)}
    pairs, by_name = [], {x.name: x for x in quantized.nodes}
    for record in records:
        if layer := theirs.get(record.name):
            if record.name not in ours or not _are_alike(ours[record.name], layer, record):
                raise QuantizationError(
                    f"The float model has no layer like {record.name!r}. Pass the model and params that were quantized."
                )
            pairs.append(Pair(record, ours[record.name], layer, _result(layer, record, by_name)))
    return pairs


def _clipped(data: Array, type_: QuantType) -> int:
    if not type_.is_static:
        return 0
    scaled = data / type_.static_scale + (type_.static_zero_point - type_.storage.low)
    return int(np.count_nonzero((scaled < -0.5) | (scaled > type_.storage.span + 0.5)))


def measure(
    original: Graph, quantized: Graph, records: Sequence[OpRecord], feeds: Iterable[Feed]
) -> dict[str, LayerError]:
    pairs = pair_layers(original, quantized, records)
    alone = {pair.original: pair.alone(pair.original.inputs) for pair in pairs if pair.can_run_alone}
    float_nodes: list[Node] = [
        *alone.values(),
        *dict.fromkeys(x for pair in pairs for x in (pair.original, pair.original.inputs[0])),
    ]
    results, branches = [pair.result for pair in pairs if pair.result], branches_of(original)
    in_float = BranchProbe(original, float_nodes, within=dict(enumerate(branches[layer] for layer in alone)))
    in_integers = BranchProbe(quantized, results)
    errors = {pair.record.name: LayerError() for pair in pairs}
    for feed in feeds:
        floats = {x: value for x, value in zip(float_nodes, in_float.run(feed), strict=True) if value is not None}
        taps = {x: value for x, value in zip(results, in_integers.run(feed), strict=True) if value is not None}
        for pair in (pair for pair in pairs if pair.original in floats):
            error, expected, data = errors[pair.record.name], floats[pair.original], floats[pair.original.inputs[0]]
            # Near a condition's threshold, the quantized model may take the other branch.
            if pair.result and pair.result in taps:
                error.accumulated.add(expected, pair.real(taps[pair.result].reshape(expected.shape)))
            if pair.original in alone:
                error.own.add(expected, floats[alone[pair.original]])
                error.clipped += _clipped(data, pair.record.inputs[0])
                error.elements += data.size
    return errors
