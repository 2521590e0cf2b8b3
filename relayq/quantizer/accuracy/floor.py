"""Finds the cheapest plan that meets a floor: of SQNR, or of the user's metric."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping

from ...config import QConfig, names_a_precision
from ...errors import QuantizationError
from ...ir import Node
from ...progress import with_progress
from ..calibration.calibrator import Calibrator
from ..stages import Quantized
from .planner import Plan, Planner
from .sqnr import noise_of

_DEFAULT_DB = 25.0
# The estimates leave out how the layers' errors interact, which on trained networks costs up to this much.
_MARGIN_DB = 2.0
# With fewer samples than this, sensitivities are measured on those that set the ranges, and miss how new data clips.
_ENOUGH_TO_HOLD_OUT, _MARGIN_WITH_FEW_DB = 16, 5.0
# A plan that misses the floor by this much may meet a model that magnifies even float's rounding, as the phase of a
# silent spectrum does. Then the default floor lets the layers add only as much noise again.
_FAR_BELOW_DB, _AS_MUCH_AGAIN_DB = 6.0, 3.0
# Each try compiles the model.
_MOST_TRIES = 4
_METRIC_STEPS_DB = range(0, 96, 3)
Measure = Callable[[Quantized], float]
# The planner sees no loop's body. This keeps them all float from now on, for the given reason.
FloatLoops = Callable[[str], None] | None


def is_given(config: QConfig) -> bool:
    return config.min_sqnr is not None or config.metric is not None


def applies(config: QConfig) -> bool:
    """Returns whether there is a floor. Options that name a precision have none, unless they give one too."""
    return is_given(config) or not names_a_precision(config)


def db_for(config: QConfig) -> float:
    return _DEFAULT_DB if config.min_sqnr is None else config.min_sqnr


def _meet_sqnr(
    planner: Planner, config: QConfig, samples: int, db_of: Measure | None, float_loops: FloatLoops
) -> tuple[Plan, Quantized]:
    """Plans by estimates, and plans again if `db_of` finds less than the floor."""
    floor = db_for(config)
    goal = f"the floor of {floor:g} dB" if config.min_sqnr is None else "min_sqnr"
    target = noise_of(floor + (_MARGIN_DB if samples >= _ENOUGH_TO_HOLD_OUT else _MARGIN_WITH_FEW_DB))
    # Estimates with no measurements behind them are too rough to leave 8 bits without a try.
    plan = planner.within(target) if planner.is_measured or not db_of else planner.unchanged
    all_float = functools.cache(lambda: planner.realized(planner.all_float, goal))
    for tries in with_progress(range(1, _MOST_TRIES + 2), "meeting the floor", "tries"):
        quantized = all_float() if plan == planner.all_float else planner.realized(plan, goal)
        if not db_of or (db := db_of(quantized)) >= floor or not planner.chooses_all:
            return plan, quantized
        if float_loops and db_of(all_float()) < floor + _AS_MUCH_AGAIN_DB:
            float_loops(f"it stays float to meet {goal}")
            return _meet_sqnr(planner, config, samples, db_of, None)
        float_loops = None
        if plan == planner.all_float:
            break
        if tries == 1 and config.min_sqnr is None and db < floor - _FAR_BELOW_DB:
            in_float = db_of(all_float())
            if in_float < floor and db >= (floor := in_float - _AS_MUCH_AGAIN_DB):
                return plan, quantized
        budget = planner.noise(plan) * min(noise_of(floor + 1 - db), 2 / 2**tries)
        plan = new if tries < _MOST_TRIES and (new := planner.within(budget)) != plan else planner.all_float
    if config.min_sqnr is not None:
        raise QuantizationError(
            f"The floor can't be met: with every layer in float, the SQNR is {db:.1f} dB, and min_sqnr is {floor:g}. "
            "Lower it."
        )
    return plan, quantized


def _meet_metric(planner: Planner, least: Plan, threshold: float, score_of: Measure) -> Quantized:
    """Bisects over ever smaller budgets of noise, from that of the plan `least`."""
    budgets = (planner.noise(least) * noise_of(step) for step in _METRIC_STEPS_DB[1:])
    plans = [least, *map(planner.within, budgets), planner.all_float]
    plans = [plan for number, plan in enumerate(plans) if plan not in plans[:number]]

    @functools.cache
    def tried(number: int) -> tuple[Quantized, float]:
        quantized = planner.realized(plans[number], "min_metric")
        return quantized, score_of(quantized)

    def is_enough(number: int) -> bool:
        return tried(number)[1] >= threshold

    found = 0 if is_enough(0) else bisect.bisect(range(len(plans)), False, 1, key=is_enough)
    if found == len(plans):
        raise QuantizationError(
            f"The floor can't be met: with every layer in float, the metric is {tried(found - 1)[1]:g}, and "
            f"min_metric is {threshold:g}. Lower it."
        )
    return tried(found)[0]


def meet(
    calibrator: Calibrator,
    reasons: Mapping[Node, str],
    db_of: Measure | None,
    build: Callable[[Quantized], object],
    float_loops: FloatLoops,
) -> Quantized:
    """`db_of` is None where there are only statistics. `build` makes the model that the metric takes."""
    config, metric = calibrator.config, calibrator.config.metric
    samples = calibrator.statistics.samples if calibrator.statistics else 0
    planner = Planner(calibrator, reasons, may_override=is_given(config))
    if metric is None or config.min_metric is None:
        return _meet_sqnr(planner, config, samples, db_of, float_loops)[1]
    least = (
        planner.unchanged if config.min_sqnr is None else _meet_sqnr(planner, config, samples, db_of, float_loops)[0]
    )
    return _meet_metric(planner, least, config.min_metric, lambda x: float(metric(build(x))))
