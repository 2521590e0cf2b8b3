"""Returns the fewest and cheapest layers to float that bring a model up to a threshold of SQNR or of a metric."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable

from ...errors import QuantizationError
from ...ir import Graph, ops
from ..calibration.calibrator import Calibrator
from ..stages import Quantized, realize
from .layers import output_db_by_layer, pair_layers
from .sqnr import Reference

# Each try compiles the model, so only the likeliest are made.
_MAX_TRIES = 6
_macs = operator.attrgetter("macs")
Layers = frozenset[ops.Layer]
Builder = Callable[[Graph], object]  # of the Model that `metric` takes


def _shortfall(candidate: Quantized, reference: Reference, calibrator: Calibrator, build: Builder) -> str:
    """Say which threshold the candidate misses, or return "" if it meets all."""
    config = calibrator.config
    if config.min_sqnr is not None:
        db = reference.db_of(candidate.graph, list(map(candidate.counterpart, reference.tensors)))
        if not db >= config.min_sqnr:
            return f"its SQNR is {db:.1f} dB, and min_sqnr is {config.min_sqnr:g}"
    if config.metric and config.min_metric is not None:
        score = float(config.metric(build(candidate.graph)))
        if not score >= config.min_metric:
            return f"its metric is {score:g}, and min_metric is {config.min_metric:g}"
    return ""


def _cheapened(chosen: Layers, order: list[ops.Layer], is_enough: Callable[[Layers], bool]) -> Layers:
    """Drop the expensive layers that aren't needed, then trade the least harmful one for a cheaper one."""
    for layer in sorted(chosen, key=_macs, reverse=True)[:_MAX_TRIES]:
        if is_enough(chosen - {layer}):
            chosen -= {layer}
    last = max(chosen, key=order.index)
    cheaper = [layer for layer in order if layer not in chosen and layer.macs < last.macs][:_MAX_TRIES]
    trades = ((chosen - {last}) | {layer} for layer in sorted(cheaper, key=_macs))
    return next(filter(is_enough, trades), chosen)


def meet_threshold(quantized: Quantized, calibrator: Calibrator, reference: Reference, build: Builder) -> Quantized:
    reason = "returned to float to meet " + ("min_metric" if calibrator.config.min_sqnr is None else "min_sqnr")

    def without(layers: Layers) -> Quantized:
        return realize(calibrator, {**quantized.reasons, **dict.fromkeys(layers, reason)})

    @functools.cache
    def shortfall(layers: Layers) -> str:
        return _shortfall(without(layers), reference, calibrator, build)

    if not shortfall(frozenset()):
        return quantized
    pairs = [pair for pair in pair_layers(quantized.original, quantized.graph, quantized.records) if pair.record.inputs]
    db = output_db_by_layer(quantized.original, pairs, reference) if pairs else {}
    order = sorted(db, key=lambda layer: (db[layer], layer.macs))
    count = bisect.bisect(range(len(order)), False, 1, key=lambda count: not shortfall(frozenset(order[:count])))
    if count >= len(order):
        if problem := shortfall(frozenset(order)):
            raise QuantizationError(f"The threshold can't be met: with every layer in float, {problem}. Lower it.")
        raise QuantizationError(
            "The threshold can't be met with any layer in 8 bits: with only the best one, "
            f"{shortfall(frozenset(order[:-1]))}. Lower it, or use the float model."
        )
    return without(_cheapened(frozenset(order[:count]), order, lambda layers: not shortfall(layers)))
