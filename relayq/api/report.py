"""Implements `report`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..aliases import Json
from ..compat import Module
from ..dialects import dialect
from ..errors import QuantizationError
from ..formats import metadata
from ..formats.quantized import with_whole_ops
from ..ir import Graph
from ..quantizer.accuracy import layers
from ..quantizer.accuracy.report import Layer, Report, finite_db
from ..quantizer.accuracy.sqnr import NoiseByPart, smooth_outputs, worst_db
from ..quantizer.branches import BranchProbe
from ..quantizer.calibration.dataset import Feed
from .build import build_here
from .model import Model
from .quantize import feeds_for, read_float


class _OutputErrors:
    """Measures the outputs' errors as feeds go by, since a dataset may be readable only once."""

    def __init__(self, original: Graph, quantized: Graph) -> None:
        tensors = [smooth_outputs(graph) for graph in (original, quantized)]
        if [x.size for x in tensors[0]] != [x.size for x in tensors[1]] or set(tensors[0]) <= set(original.outputs):
            floats = [index for index, x in enumerate(original.outputs) if x.is_float]
            tensors = [[graph.outputs[index] for index in floats] for graph in (original, quantized)]
        self._probes = BranchProbe(original, tensors[0]), BranchProbe(quantized, tensors[1])
        self._noises = list(map(NoiseByPart, tensors[0]))
        self.last: Feed = []

    def watching(self, source: Iterable[Feed]) -> Iterator[Feed]:
        for self.last in source:
            for noise, *pair in zip(self._noises, *(side.run(self.last) for side in self._probes), strict=True):
                noise.add(*pair)
            yield self.last

    @property
    def db(self) -> float:
        return worst_db([noise for own in self._noises for noise in own.noises])


def _times(graph: Graph, feed: Feed) -> dict[str, float]:
    try:
        profile = build_here(graph).profile(dict(zip((x.name for x in graph.inputs), feed, strict=True)), 5)
    except QuantizationError:
        return {}  # The model runs on TVM's virtual machine, or refuses this feed as out of range.
    return {step.name: step.ms for step in profile.steps if step.macs}


def measured(qmod: Module, mod: Module, params: object, dataset: object, exported: Module = None) -> Report:
    """Measure each layer in `qmod`, and the outputs there too, or in its `exported` form if that is given."""
    report, original = Report._of(metadata.read(qmod)), read_float(dialect.as_module(mod), params)[0]
    quantized = with_whole_ops(dialect.read(qmod))
    if len({(tuple(x.name for x in graph.inputs), len(graph.outputs)) for graph in (original, quantized)}) > 1:
        raise QuantizationError(
            "The two models' inputs or outputs differ. Pass the model and params that were quantized."
        )
    outputs = _OutputErrors(original, quantized if exported is None else with_whole_ops(dialect.read(exported)))
    errors = layers.measure(original, quantized, metadata.read(qmod), outputs.watching(feeds_for(original, dataset)))
    times = _times(quantized, outputs.last)

    def filled(layer: Layer) -> Layer:
        error = errors.get(layer.name, layers.LayerError())
        own, accumulated = (finite_db(x.db) if x.signal or x.error else None for x in (error.own, error.accumulated))
        clipped = error.clipped / error.elements if error.elements else None
        return replace(layer, clipped_share=clipped, own_db=own, accumulated_db=accumulated, ms=times.get(layer.name))

    return Report(tuple(map(filled, report.layers)), finite_db(outputs.db))


def stored_report(notes: Json, description: str) -> Report:
    if "report" not in notes:
        raise QuantizationError(f"{description} was not quantized by relayq, so it has no report.")
    return Report._from_dict(notes["report"])


def report(qmod: Module, mod: Module = None, params: object = None, dataset: object = None) -> Report:
    """Report what became of each layer of `qmod`, a result of `quantize` or a Model built from one.

    Given the float `mod`, its `params` and a `dataset`, it also measures each layer's error, and its time on this CPU.
    """
    if (mod is None) != (dataset is None) or (isinstance(qmod, Model) and mod is not None):
        raise QuantizationError("To measure errors, pass both modules and data: `report(qmod, mod, params, dataset)`.")
    if isinstance(qmod, Model):
        return stored_report(qmod._notes, "The model")
    if not metadata.is_quantized(qmod := dialect.as_module(qmod)):
        raise QuantizationError("report takes the result of `relayq.quantize` first, but this module is not one.")
    return Report._of(metadata.read(qmod)) if mod is None else measured(qmod, mod, params, dataset)
