"""Chooses each layer's precision, so that the model's noise stays within a budget at the least cost in time.

A layer keeps its 8 bits, takes 16-bit activations, or stays float. The noises of all layers add up.
"""

from __future__ import annotations

import glob
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...config import PRECISION_OPTIONS, for_layer, group_size, matches, names_a_precision
from ...ir import Node, dims, ops
from ..annotate import annotate
from ..calibration import geometry
from ..calibration.calibrator import Calibrator
from ..calibration.equalize import Reader
from ..calibration.observers import Ranges, Sensitivity
from ..stages import Quantized, realize

INT16, FLOAT = "int16", "float"
_INT16_OPTIONS = (("nbit_input", 16), ("dtype_input", "int16"), ("calibrate_mode", "minmax"))
# The time of each precision, over that of int8. A depthwise kernel widens its operands anyway, so it skips int16.
_TIME = {INT16: 1.8, FLOAT: 3.5}
_DEPTHWISE_TIME = {FLOAT: 1.3}
# Reading or writing an element takes as long as this many multiply-adds.
_MACS_PER_ELEMENT = 24
# These stand in for what was not measured: a layer's own noise, and the part of it that reaches the outputs.
_USUAL_NOISE, _USUAL_GAIN = 1e-4, 1.0
_NOISE_OF_INT16 = 4.0**-6


@dataclass(frozen=True, eq=False)
class _Choice:
    """Layers that share their weights, and so their precision, with the noise that they add to the outputs."""

    layers: Sequence[ops.Layer]
    input_noise: float
    weight_noise: float
    int8_time: float
    precisions: Sequence[str]

    def noise(self, precision: str | None) -> float:
        if precision == FLOAT:
            return 0
        return self.weight_noise + self.input_noise * (_NOISE_OF_INT16 if precision == INT16 else 1)

    def time(self, precision: str | None) -> float:
        return self.int8_time * (_DEPTHWISE_TIME if ops.is_depthwise(self.layers[0]) else _TIME).get(precision or "", 1)


Plan = Mapping[_Choice, str]


def _int8_time(layer: ops.Layer, size: int) -> float:
    """Estimates it in multiply-adds, with `size` for each symbol."""
    results, data, weights = (math.prod(dims.estimate(dim, size) for dim in x.shape) for x in (layer, *layer.inputs))
    return results * dims.estimate(layer.depth, size) + _MACS_PER_ELEMENT * (results + data + weights)


def _noises(layer: ops.Layer, readers: Sequence[Node], calibrator: Calibrator) -> tuple[float, float]:
    """Estimates the noise at the model's outputs from a layer's input, and that from its weights."""
    statistics, tensor, config = calibrator.statistics, layer.inputs[0], for_layer(calibrator.config, layer.name)
    own_input, own_weights = (_USUAL_NOISE * 4.0 ** (8 - bits) for bits in (config.nbit_input, config.nbit_weight))
    site = calibrator.sites.of(tensor, readers)
    if statistics and layer.has_matrices and site.channel_axis is not None and statistics._has(Ranges, site.name):
        ranges, static = statistics._get(Ranges, site.name), calibrator.static_type(tensor, readers)
        reader = Reader(layer, ranges.squares / max(ranges.rows.sum(), 1), config)
        given = static.static_scale if static else calibrator.smoothing(tensor, readers)
        scales = np.broadcast_to(1.0 if given is None else given.ravel(), site.channels)
        with np.errstate(all="ignore"):
            own_weights = reader.noise(scales / scales.max(), np.zeros(site.channels))
            own_input = reader.gain @ np.square(scales) / 12 / reader.signal if static else own_input
    if statistics and statistics._has(Sensitivity, layer.name):
        measured = statistics._get(Sensitivity, layer.name)
        own_input, gain = measured.own_noise * 4.0 ** (8 - config.nbit_input), measured.gain
    else:
        gain = _USUAL_GAIN
    return gain * float(np.nan_to_num(own_input)), gain * float(np.nan_to_num(own_weights))


class Planner:
    """With `may_override`, it also chooses for the layers whose own options name a precision."""

    def __init__(self, calibrator: Calibrator, reasons: Mapping[Node, str], may_override: bool) -> None:
        self._calibrator, self._reasons = calibrator, reasons
        annotations = annotate(calibrator.graph, reasons, calibrator.config)
        layers = [x for x in annotations.of_op if isinstance(x, ops.Layer) and x.inputs[0] in annotations.readers]
        free = [x for x in layers if may_override or not self._is_chosen_by_the_user(x)]
        self.chooses_all = len(free) == len(layers)
        statistics = calibrator.statistics
        self.is_measured = any(statistics and statistics._has(Sensitivity, layer.name) for layer in layers)
        by_weights: dict[Node, list[ops.Layer]] = {}
        for layer in free:
            by_weights.setdefault(layer.inputs[1] if layer.has_matrices else layer, []).append(layer)
        self._choices, size = [], dims.usual_size(dim for layer in layers for dim in layer.shape)
        for tied in by_weights.values():
            noises = []
            for layer in tied:
                readers = annotations.readers[layer.inputs[0]]
                alike = [x for x in readers if calibrator.rounding_of(x) == calibrator.rounding_of(layer)]
                noises.append(_noises(layer, alike, calibrator))
            input_noise, weight_noise = np.sum(noises, 0)
            self._choices.append(
                _Choice(
                    tied, input_noise, weight_noise, sum(_int8_time(x, size) for x in tied), self._precisions(tied[0])
                )
            )

    def _is_chosen_by_the_user(self, layer: ops.Layer) -> bool:
        config = self._calibrator.config
        own = {
            name for pattern, options in config.layer_options if matches(layer.name, [pattern]) for name, _ in options
        }
        is_named = names_a_precision(for_layer(config, layer.name)) or not own.isdisjoint(PRECISION_OPTIONS)
        return is_named or not layer.inputs[1].is_const

    def _precisions(self, layer: ops.Layer) -> list[str]:
        config = for_layer(self._calibrator.config, layer.name)
        has_groups = isinstance(layer, ops.Dense) and group_size(config)
        takes_int16 = geometry.with_matrices([layer]) and not has_groups and not names_a_precision(config)
        return [INT16, FLOAT] if takes_int16 and not ops.is_depthwise(layer) else [FLOAT]

    @property
    def all_float(self) -> Plan:
        return dict.fromkeys(self._choices, FLOAT)

    def noise(self, plan: Plan) -> float:
        """Estimates the noise at the outputs, over their signal."""
        return sum(choice.noise(plan.get(choice)) for choice in self._choices)

    def within(self, budget: float) -> Plan:
        """Returns a plan with at most that much noise. Each change removes the most noise for its time."""
        plan: dict[_Choice, str] = {}

        def worth(change: tuple[_Choice, str]) -> float:
            (choice, new), old = change, plan.get(change[0])
            return (choice.noise(old) - choice.noise(new)) / max(choice.time(new) - choice.time(old), 1)

        while self.noise(plan) > budget:
            changes = ((x, new) for x in self._choices for new in x.precisions if plan.get(x) not in (new, FLOAT))
            choice, plan[choice] = max(changes, key=worth)
        # A large gain may have made earlier, cheap changes needless.
        for choice in sorted(plan, key=lambda x: x.time(None) - x.time(plan[x])):
            cheaper: list[str | None] = [None, *choice.precisions[: choice.precisions.index(plan[choice])]]
            allowed = budget - self.noise(plan) + choice.noise(plan[choice])
            for precision in [x for x in cheaper if choice.noise(x) <= allowed][:1]:
                plan.update({choice: precision}) if precision else plan.pop(choice)
        return plan

    def realized(self, plan: Plan, goal: str) -> Quantized:
        """`goal` names the floor, for the report."""
        config = self._calibrator.config
        chosen = {layer: precision for choice, precision in plan.items() for layer in choice.layers}
        options = tuple((glob.escape(x.name), _INT16_OPTIONS) for x in chosen if chosen[x] == INT16)
        calibrator = self._calibrator.with_config(replace(config, layer_options=(*config.layer_options, *options)))
        in_float: dict[Node, str] = {x: f"it stays float to meet {goal}" for x in chosen if chosen[x] == FLOAT}
        result, widened = realize(calibrator, {**self._reasons, **in_float}), {x.name for x in chosen.keys() - in_float}
        note = f"it takes 16-bit activations to meet {goal}"
        return replace(result, records=[replace(x, note=note) if x.name in widened else x for x in result.records])
