"""The range of each convolution whose sums aren't rounded at once, as before a residual or a swish.

relayq's kernels keep those in 32 bits. Other runtimes round every convolution's result, so an export needs a range.
It also rounds some weights again, and corrects their biases by the mean of each layer's input. For a runtime
with no dynamic quantization, it needs a static range for each input that relayq quantizes dynamically.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..formats.metadata import OpRecord
from ..ir import Array, Graph, Node, ops
from .annotate import Annotations
from .calibration.observers import Moments, Ranges, Sensitivity
from .calibration.sites import ObservedTensor, Sites
from .calibration.statistics import Statistics

# Outside these, the tensor was dead or had diverged.
_USABLE_PEAK = (1e-25, 1e25)


class _Result(ObservedTensor):
    @property
    def channel_axis(self) -> int:
        return 1

    @property
    def channels(self) -> int:
        return self.tensor.dims[1]


def _is_rounded_at_once(x: Node, graph: Graph, annotations: Annotations) -> bool:
    while x not in annotations.readers and graph.has_one_use(x) and graph.users[x]:
        [x] = graph.users[x]
        is_free = isinstance(x, ops.Add | ops.Subtract | ops.Multiply) and any(y.is_const for y in x.inputs)
        if not (is_free or isinstance(x, ops.Relu | ops.Clip | ops.Movement)):
            return False
    return x in annotations.shared


def sites(graph: Graph, annotations: Annotations) -> Iterator[ObservedTensor]:
    places = Sites(graph)
    for x in annotations.of_op:
        if isinstance(x, ops.Conv) and x not in annotations.readers and not _is_rounded_at_once(x, graph, annotations):
            yield _Result(x, places.of(x).name, (), places.branches[x])


def _input_mean(layer: ops.Layer, record: OpRecord, moments: Moments) -> Array | None:
    """(group, element), in the units that the layer's integer weights multiply."""
    [data, *_], groups = record.inputs, layer.groups if isinstance(layer, ops.Conv) else 1
    channels, length = layer.inputs[1].dims[1], math.prod(layer.inputs[1].dims[1:])
    scales = (
        np.broadcast_to(data.static_scale.ravel(), groups * channels).repeat(length // channels).reshape(groups, -1)
    )
    mean = moments.sums.reshape(groups, -1)[:, :length] / moments.rows / scales
    return mean if np.abs(mean).max() < np.finfo("float32").max else None


def added_to(records: Sequence[OpRecord], graph: Graph, statistics: Statistics | None) -> list[OpRecord]:
    places = Sites(graph)
    names = {x.name: places.of(x).name for x in graph.nodes if isinstance(x, ops.Conv)}
    layers = {x.name: x for x in graph.nodes if isinstance(x, ops.Layer) and x.has_matrices}

    def with_range(record: OpRecord) -> OpRecord:
        if record.weight_scale is None or not (statistics and statistics._has(Ranges, names.get(record.name, ""))):
            return record
        ranges = statistics._get(Ranges, names[record.name])
        sums = np.stack([ranges.low.min(0), ranges.high.max(0)]) / record.weight_scale.ravel()
        return replace(record, accumulator_range=sums) if np.abs(sums).max() < np.finfo("float32").max else record

    def with_mean(record: OpRecord) -> OpRecord:
        layer = layers.get(record.name)
        if not (layer and record.inputs and statistics and statistics._has(Moments, record.name)):
            return record
        return replace(record, input_mean=_input_mean(layer, record, statistics._get(Moments, record.name)))

    def with_input_range(record: OpRecord) -> OpRecord:
        layer = layers.get(record.name)
        if not (layer and statistics and record.inputs and not record.inputs[0].is_static):
            return record
        if not statistics._has(Ranges, name := places.of(layer.inputs[0], [layer]).name):
            return record
        ranges = statistics._get(Ranges, name)
        ends = np.stack([ranges.low.min(0), ranges.high.max(0)]) / record.inputs[0].static_scale
        return replace(record, input_range=ends) if _USABLE_PEAK[0] < np.abs(ends).max() < _USABLE_PEAK[1] else record

    def with_sensitivity(record: OpRecord) -> OpRecord:
        if not (statistics and statistics._has(Sensitivity, record.name)):
            return record
        return replace(record, sensitivity=statistics._get(Sensitivity, record.name).gain)

    return [with_sensitivity(with_input_range(with_mean(with_range(record)))) for record in records]
