"""Chooses how each layer is quantized, so that the model's noise stays within a budget at the least cost in time.

A layer keeps its 8 bits and its range, clips that range, finds one at run time, takes 16-bit activations, or stays
float. The noises of all layers add up. Times are those of a reference CPU, so every machine makes the same plan.
"""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.cpu.costs import layer_cycles
from ...config import PRECISION_OPTIONS, for_layer, group_size, matches, names_a_precision
from ...ir import Node, dims, ops
from ..annotate import annotate
from ..calibration import geometry
from ..calibration.calibrator import Calibrator
from ..calibration.equalize import Reader
from ..calibration.observers import Alternatives, Ranges, Sensitivity
from ..stages import Quantized, realize
from .alternatives import has_own_range

UNCHANGED, CLIPPED, DYNAMIC, INT16, FLOAT = "unchanged", "clipped", "dynamic", "int16", "float"
_INT16_OPTIONS = (("nbit_input", 16), ("dtype_input", "int16"), ("calibrate_mode", "minmax"))
# These stand in for what was not measured: a layer's own noise, and the part of it that reaches the outputs.
_USUAL_NOISE, _USUAL_GAIN = 1e-4, 1.0
_NOISE_OF_INT16 = 4.0**-6
# Another range must leave at most this part of the noise, or its gain may be the luck of a few samples.
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class _Choice:
    """One way to quantize a unit, with the noise that it adds to the outputs, over their signal."""

    kind: str
    noise: float
    cycles: float
    fraction: float = 1  # of the calibrated range, that it keeps


@dataclass(frozen=True, eq=False)
class _Unit:
    """Layers that share their weights, and so their choice. The first choice changes nothing, and the last is float."""

    layers: Sequence[ops.Layer]
    choices: Sequence[_Choice]


Plan = Mapping[_Unit, _Choice]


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
            own_weights = reader.noise(scales[None] / scales.max(), np.zeros((1, site.channels))).item()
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
        self._annotations = annotations = annotate(calibrator.graph, reasons, calibrator.config)
        layers = [x for x in annotations.of_op if isinstance(x, ops.Layer) and x.inputs[0] in annotations.readers]
        free = [x for x in layers if may_override or not self._is_chosen_by_the_user(x)]
        self.chooses_all = len(free) == len(layers)
        statistics = calibrator.statistics
        self.is_measured = any(statistics and statistics._has(Sensitivity, layer.name) for layer in layers)
        by_weights: dict[Node, list[ops.Layer]] = {}
        for layer in free:
            by_weights.setdefault(layer.inputs[1] if layer.has_matrices else layer, []).append(layer)
        self._size = dims.usual_size(dim for layer in layers for dim in layer.shape)
        self._units = [_Unit(tied, list(self._choices(tied))) for tied in by_weights.values()]

    def _is_chosen_by_the_user(self, layer: ops.Layer) -> bool:
        config = self._calibrator.config
        own = {
            name for pattern, options in config.layer_options if matches(layer.name, [pattern]) for name, _ in options
        }
        is_named = names_a_precision(for_layer(config, layer.name)) or not own.isdisjoint(PRECISION_OPTIONS)
        return is_named or not layer.inputs[1].is_const

    def _readers_like(self, layer: ops.Layer) -> list[Node]:
        rounding_of = self._calibrator.rounding_of
        return [x for x in self._annotations.readers[layer.inputs[0]] if rounding_of(x) == rounding_of(layer)]

    def _choices(self, tied: Sequence[ops.Layer]) -> Iterator[_Choice]:
        calibrator, first = self._calibrator, tied[0]
        input_noise, weight_noise = np.sum([_noises(x, self._readers_like(x), calibrator) for x in tied], 0)
        is_dynamic = calibrator.static_type(first.inputs[0], self._readers_like(first)) is None

        def cycles(precision: str, is_dynamic: bool) -> float:
            return sum(layer_cycles(x, precision, is_dynamic, self._size) for x in tied)

        yield (unchanged := _Choice(UNCHANGED, input_noise + weight_noise, cycles("int8", is_dynamic)))
        if seen := self._alternatives(first):
            # Another range has other scales for its channels, which the weights absorb.
            if (left := float(seen.clipped.min() / seen.calibrated)) < _WORTHWHILE:
                own = _noises(first, [first], calibrator.with_ranges({}, {first: seen.best_fraction}))[1]
                yield _Choice(CLIPPED, left * input_noise + own, unchanged.cycles, seen.best_fraction)
            if (left := float(seen.dynamic / seen.calibrated)) < _WORTHWHILE:
                own = _noises(first, [first], calibrator.with_ranges({first: DYNAMIC}, {}))[1]
                yield _Choice(DYNAMIC, left * input_noise + own, cycles("int8", True))
        if self._takes_int16(first):
            yield _Choice(INT16, _NOISE_OF_INT16 * input_noise + weight_noise, cycles("int16", is_dynamic))
        yield _Choice(FLOAT, 0, cycles("float32", False))

    def _alternatives(self, layer: ops.Layer) -> Alternatives | None:
        """They were measured with the default ranges, and say nothing about those that the user asks for."""
        statistics, config = self._calibrator.statistics, for_layer(self._calibrator.config, layer.name)
        is_usual = config.calibrate_mode == "minmax" and config.equalize and config.token_ranges
        if not (statistics and statistics._has(Alternatives, layer.name) and is_usual) or names_a_precision(config):
            return None
        is_free = has_own_range(layer, self._calibrator, self._annotations)
        return statistics._get(Alternatives, layer.name) if is_free else None

    def _takes_int16(self, layer: ops.Layer) -> bool:
        """A depthwise kernel widens its operands anyway, so it is as fast in float."""
        config = for_layer(self._calibrator.config, layer.name)
        has_groups = isinstance(layer, ops.Dense) and group_size(config)
        is_possible = geometry.with_matrices([layer]) and not has_groups and not names_a_precision(config)
        return bool(is_possible) and not ops.is_depthwise(layer)

    @property
    def unchanged(self) -> Plan:
        return {unit: unit.choices[0] for unit in self._units}

    @property
    def all_float(self) -> Plan:
        return {unit: unit.choices[-1] for unit in self._units}

    @staticmethod
    def noise(plan: Plan) -> float:
        """Estimates the noise at the outputs, over their signal."""
        return sum(choice.noise for choice in plan.values())

    def within(self, budget: float) -> Plan:
        """Returns a plan with at most that much noise. Each change removes the most noise for its time."""
        plan = dict(self.unchanged)

        def worth(change: tuple[_Unit, _Choice]) -> float:
            old, new = plan[change[0]], change[1]
            return (old.noise - new.noise) / max(new.cycles - old.cycles, 1)

        while self.noise(plan) > budget:
            changes = ((unit, new) for unit, old in plan.items() for new in unit.choices if new.noise < old.noise)
            unit, plan[unit] = max(changes, key=worth)
        # A large gain may have made earlier, cheap changes needless.
        for unit in sorted(plan, key=lambda x: x.choices[0].cycles - plan[x].cycles):
            old, spare = plan[unit], budget - self.noise(plan)
            faster = (x for x in unit.choices if 0 < x.noise - old.noise <= spare and x.cycles < old.cycles)
            plan[unit] = min(faster, key=lambda x: (x.cycles, x.noise), default=old)
        return plan

    def realized(self, plan: Plan, goal: str) -> Quantized:
        """`goal` names the floor, for the report."""
        config = self._calibrator.config
        chosen: dict[Node, _Choice] = {layer: choice for unit, choice in plan.items() for layer in unit.layers}

        def why(kind: str, what: str) -> dict[Node, str]:
            return {layer: f"{what} to meet {goal}" for layer, choice in chosen.items() if choice.kind == kind}

        widened, clipped = why(INT16, "it takes 16-bit activations"), why(CLIPPED, "its range is clipped")
        options = tuple((glob.escape(x.name), _INT16_OPTIONS) for x in widened)
        calibrator = self._calibrator.with_config(replace(config, layer_options=(*config.layer_options, *options)))
        calibrator = calibrator.with_ranges(why(DYNAMIC, "it is dynamic"), {x: chosen[x].fraction for x in clipped})
        result = realize(calibrator, {**self._reasons, **why(FLOAT, "it stays float")})
        notes = {layer.name: note for layer, note in {**widened, **clipped}.items()}
        return replace(result, records=[replace(x, note=notes.get(x.name, x.note)) for x in result.records])
