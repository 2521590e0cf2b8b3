"""Measures what a clipped range, or one found at run time, would do for a layer that its calibrated range serves badly.

One pass over a few samples measures every alternative of every such layer, by the noise in the layer's own result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from ...compiler.cpu.costs import layer_cycles
from ...ir import Array, Graph, Node, dims, ops
from ...ir.quantization import QuantType
from ...runtime.probes import ProbeOnThisCpu
from ...runtime.workers import Workers
from ..annotate import Annotations
from ..calibration import geometry
from ..calibration.calibrator import Calibrator
from ..calibration.dataset import Feed
from ..calibration.equalize import CLIPPED_TOGETHER
from ..calibration.observers import CLIPPED_FRACTIONS, Alternatives, Ranges
from ..calibration.statistics import Observations
from . import roundings

# Of the model's time, the least that widening a layer must cost for its other ranges to be tried.
_EXPENSIVE = 1 / 500


def _expensive_to_widen(layers: Sequence[ops.Layer], graph: Graph) -> list[ops.Layer]:
    every = [x for x in graph.nodes if isinstance(x, ops.Layer)]
    cycles = functools.partial(layer_cycles, is_dynamic=False, size=dims.usual_size(d for x in every for d in x.shape))
    least = _EXPENSIVE * sum(cycles(x, "int8") for x in every)
    products = (x for x in layers if not ops.is_depthwise(x))
    return [x for x in products if min(cycles(x, "int16"), cycles(x, "float32")) - cycles(x, "int8") > least]


def _may_be_rounded_already(tensor: Node, annotations: Annotations) -> bool:
    """Ops such as pooling and slicing pass on the integers of a tensor that was rounded for another layer."""
    while tensor in annotations.of_op and not isinstance(tensor, ops.Layer):
        if len(sources := [x for x in tensor.inputs if x.is_float and not x.is_const]) != 1:
            break
        if (tensor := sources[0]) in annotations.shared:
            return True
    return False


def has_own_range(layer: ops.Layer, calibrator: Calibrator, annotations: Annotations) -> bool:
    """Return whether its input has a calibrated range that can change with no effect on another layer's."""
    tensor = layer.inputs[0]
    is_alone = annotations.readers[tensor] == [layer] and calibrator.graph.has_one_use(layer.inputs[1])
    return (
        is_alone and not _may_be_rounded_already(tensor, annotations) and bool(calibrator.static_type(tensor, [layer]))
    )


class _Trial:
    """Tries each range of one layer's input."""

    def __init__(self, layer: ops.Layer, calibrator: Calibrator) -> None:
        tensor = layer.inputs[0]
        clipping = (calibrator.with_ranges({}, {layer: x}) for x in (1, *CLIPPED_FRACTIONS))
        self.layer, self.gains = layer, geometry.channel_gains(layer)
        self.types = list(filter(None, (x.static_type(tensor, [layer]) for x in clipping)))
        smoothing = calibrator.smoothing(tensor, [layer])
        self.smoothing = np.ones((), "float32") if smoothing is None else smoothing.astype("float32")
        assert calibrator.statistics
        ranges = calibrator.statistics._get(Ranges, calibrator.sites.of(tensor, [layer]).name)
        self.tails = np.array([*(self._tail(ranges, x) for x in self.types), 0])

    def _tail(self, ranges: Ranges, type_: QuantType) -> float:
        """A few samples seldom hold an outlier, so this adds the noise of clipping the peaks of all the others."""
        low, high = roundings.ends(type_)
        excess = np.square(np.maximum(low - ranges.low, 0)) + np.square(np.maximum(ranges.high - high, 0))
        return CLIPPED_TOGETHER * self.gains @ excess.sum(0) / (self.gains @ ranges.squares or 1)

    def _dynamically(self, exact: Array) -> Array:
        if not isinstance(self.layer, ops.Conv):
            # An ONNX file has no zero point for each row, and must be as accurate.
            return roundings.by_rows(exact, self.smoothing, 0, is_symmetric=True)
        return roundings.dynamically(exact.reshape(len(exact), -1)).reshape(exact.shape)

    @contextlib.contextmanager
    def measured(self, noises: Array, data: Array) -> Iterator[None]:
        """Fill `noises` with that of each static type, and then that of dynamic quantization."""
        with np.errstate(all="ignore"):
            if (signal := self.gains @ roundings.energies(data)) > 0:
                rounded = [*(roundings.statically(data, x) for x in self.types), self._dynamically(data)]
                noises[:] = [self.gains @ roundings.energies(x - data) / signal for x in rounded] + self.tails
        yield


def observe(
    layers: Sequence[ops.Layer],
    calibrator: Calibrator,
    annotations: Annotations,
    probe: ProbeOnThisCpu,
    feeds: Sequence[Feed],
    workers: Workers,
) -> Observations:
    """`layers` are the noisy ones. Those that a wider precision would hardly slow down are not worth the trial."""
    expensive = _expensive_to_widen(layers, calibrator.graph) if layers else []
    free = [x for x in expensive if has_own_range(x, calibrator, annotations)]
    if not (trials := workers.each(lambda layer: _Trial(layer, calibrator), free)):
        return {}

    def measure(feed: Feed) -> Array:
        noises = np.zeros((len(trials), len(CLIPPED_FRACTIONS) + 2))
        edits = {x.layer.name: functools.partial(x.measured, row) for x, row in zip(trials, noises, strict=True)}
        probe.run_edited(feed, edits)
        return noises

    totals = np.sum(workers.each(measure, feeds), 0)
    return {
        ("alternatives", x.layer.name): Alternatives(np.array(row[0]), np.array(row[-1]), row[1:-1])
        for x, row in zip(trials, totals, strict=True)
        if np.isfinite(row).all() and row[0] > 0
    }
