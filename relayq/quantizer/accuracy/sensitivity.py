"""Measures how much noise each layer's 8-bit input adds to the model's outputs, with no program but calibration's.

That program stops before some layers, and their data is rounded. Layers are measured in sets, and only a set with
much noise is split further, so an easy model takes one pass over a few samples.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...config import QConfig
from ...ir import Array, Node, ops
from ...ir.quantization import QuantType
from ...progress import with_progress
from ...runtime.probes import ProbeOnThisCpu
from ...runtime.sizing import shapes_of
from ..annotate import Annotations, annotate
from ..branches import Results
from ..calibration import geometry
from ..calibration.calibrator import Calibrator
from ..calibration.collect import Collector
from ..calibration.observers import Sensitivity
from ..calibration.statistics import Observations, Statistics
from ..language_models import with_its_defaults
from . import alternatives, roundings
from .sqnr import Reference, noise_of

_MOST_SPLITS = 20
_MACS_OF_A_PASS, _FEWEST_SAMPLES = 50 * 10**9, 2
# A set of layers is left whole if it has less than this part of the noise that the floor allows.
_ALL_ARE_HARMLESS, _SET_IS_HARMLESS = 1 / 2, 1 / 8
# Other ranges are not tried for a layer with less than this part.
_LAYER_IS_HARMLESS = 1 / 64


@dataclass(frozen=True, eq=False)
class _Input:
    """A tensor that layers read as 8 bits. If it `is_shared`, its other readers get the rounded values too."""

    layer: ops.Layer
    static: QuantType | None
    smoothing: Array
    group: int
    is_shared: bool
    errors: list[float] = field(default_factory=list)  # for each sample, the noise in the layer's own result

    @contextlib.contextmanager
    def rounded(self, is_first_pass: bool, data: Array) -> Iterator[None]:
        exact = data.copy()
        with np.errstate(all="ignore"):
            data[...] = (
                roundings.statically(exact, self.static)
                if self.static
                else roundings.by_rows(exact, self.smoothing, self.group)
            )
            if is_first_pass and data.size:
                error, signal = (self.gains @ roundings.energies(x) for x in (data - exact, exact))
                self.errors.append(error / signal if signal > 0 else 0)
        yield
        if not self.is_shared:
            data[...] = exact

    @functools.cached_property
    def gains(self) -> Array:
        return geometry.channel_gains(self.layer)

    @property
    def own_noise(self) -> float:
        return max(float(np.nan_to_num(np.mean(self.errors or [0]))), 1e-12)


def _inputs(calibrator: Calibrator, annotations: Annotations, probe: ProbeOnThisCpu) -> Iterator[_Input]:
    for tensor, readers in annotations.readers.items():
        for layer in geometry.with_matrices(readers):
            data = probe.program.layers.get(layer.name)
            if data and layer.inputs[0] is tensor and data.shape[-1] == geometry.input_channels(layer):
                alike = [x for x in readers if calibrator.rounding_of(x) == calibrator.rounding_of(layer)]
                static, smoothing = calibrator.static_type(tensor, alike), calibrator.smoothing(tensor, alike)
                smoothing = np.ones((), "float32") if smoothing is None else smoothing.astype("float32")
                is_shared = static is not None and tensor in annotations.shared
                if 0 not in data.strides and (is_shared or not data.is_residual):
                    yield _Input(layer, static, smoothing, calibrator.group_of(layer), is_shared)


def _halves(inputs: Sequence[_Input]) -> list[Sequence[_Input]]:
    """Splits them by their own noise, so that a layer that stands out is soon alone."""
    order = sorted(inputs, key=lambda x: -x.own_noise)
    totals = np.cumsum([x.own_noise for x in order])
    count = min(int(np.searchsorted(totals, totals[-1] / 2)) + 1, len(order) - 1)
    return [order[:count], order[count:]]


def _affordable(reference: Reference, probe: ProbeOnThisCpu) -> Reference:
    """Return the samples that each split is measured on. A costly one has many positions, over which noise averages."""
    macs = max(sum(probe.program.sizes_for(shapes_of(feed)).macs) for feed in reference.feeds)
    count = max(_MACS_OF_A_PASS // max(macs, 1), _FEWEST_SAMPLES)
    return Reference(reference.tensors, reference.feeds[:count], reference.expected[:count])


def observe(collector: Collector, reasons: Mapping[Node, str], floor: float) -> Observations:
    """Measures on the feeds that `collector` kept, with ranges that were not fitted to those, so that clipping counts.

    It takes the default options, so that `Statistics` serve for any.
    """
    graph, taps, reference = collector.graph, collector.taps, Reference.of(collector)
    if not (taps and reference.feeds and reference.tensors) or reference.is_all_nonfinite:
        return {}
    config = with_its_defaults(graph, QConfig())
    statistics = Statistics("", collector.samples, {**collector.observations, **collector.held_out})
    calibrator, annotations = Calibrator(graph, statistics, config), annotate(graph, reasons, config)
    if not isinstance(probe := taps.probe.runner.build.local, ProbeOnThisCpu):
        return {}
    if not (inputs := list(_inputs(calibrator, annotations, probe))):
        return {}

    few, workers = _affordable(reference, probe), collector.workers

    def noise(chosen: Sequence[_Input], samples: Reference = few) -> float:
        edits = {x.layer.name: functools.partial(x.rounded, samples is reference) for x in chosen}

        def outputs(feed: Sequence[Array]) -> Results:
            results = taps.probe.results(probe.run_edited(feed, edits))
            return list(map(copy.copy, results[len(taps.sites) :][: len(reference.tensors)]))

        return noise_of(samples.db(workers.each(outputs, samples.feeds)))

    sets: list[tuple[float, Sequence[_Input]]] = [(noise(inputs, reference), inputs)]
    is_harmless = sets[0][0] < _ALL_ARE_HARMLESS * noise_of(floor)
    for _ in with_progress(range(0 if is_harmless else _MOST_SPLITS), "measuring sensitivity", "splits"):
        worst = max((x for x in sets if len(x[1]) > 1), key=lambda x: x[0], default=None)
        if worst is None or worst[0] < _SET_IS_HARMLESS * noise_of(floor):
            break
        sets = [*(x for x in sets if x is not worst), *((noise(half), half) for half in _halves(worst[1]))]
    noises: dict[_Input, float] = {}
    for total, members in sets:
        gain = total / sum(x.own_noise for x in members)
        noises.update((x, gain * x.own_noise) for x in members)
    noisy = [x.layer for x in inputs if not is_harmless and noises[x] > _LAYER_IS_HARMLESS * noise_of(floor)]
    others = alternatives.observe(noisy, calibrator, annotations, probe, reference.feeds, workers)

    reached, count = (x for x in noises if x.errors), len(reference.feeds)
    own = {("sensitivity", x.layer.name): Sensitivity.of(noises[x], x.own_noise, count) for x in reached}
    return {**own, **others}
