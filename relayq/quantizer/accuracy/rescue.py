"""Finds the few layers that ruin a model, such as the Fourier transform of an audio front end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...config import for_layer
from ...ir import ops
from ..calibration.calibrator import Calibrator
from ..stages import Quantized, realize
from .layers import Pair, output_db_by_layer, pair_layers
from .screen import Noises, screen
from .sqnr import Reference

RUINED_DB = 25.0
_GOOD_DB, _MIN_GAIN_DB = 33.0, 10.0
_FEW, _FEW_FRACTION = 4, 0.05
# Float takes four times as long. Where the result is usable, whether to pay much for a better one is the user's choice.
_USABLE_DB, _CHEAP_MACS = 20.0, 100_000_000
# A layer isn't to blame unless its noise stands this far above that of a typical one among the rest.
_STANDS_OUT_DB = 10.0
# If the rounding of data makes this much of the noise, it ranks the layers, which then need no program of their own.
_EXPLAINED = 0.8
_REASON = "in 8 bits it would ruin the result"


def _most(layers: int) -> int:
    return min(max(_FEW, int(_FEW_FRACTION * layers)), layers - 1)


def _noise(db: float) -> float:
    return 10 ** (-max(db, -300) / 10)


def _culprits(by_layer: Noises, may_return: set[ops.Layer]) -> list[ops.Layer]:
    """Return the fewest that leave a good result, or else the most that stand out. Layers' noises add up."""
    order = sorted(by_layer, key=by_layer.__getitem__, reverse=True)
    noises = [by_layer[layer] for layer in order]
    count = 0
    for worst in range(_most(len(order))):
        rest = noises[worst + 1 :]
        if order[worst] not in may_return:
            break
        if noises[worst] > np.median(rest) * 10 ** (_STANDS_OUT_DB / 10):
            count = worst + 1
            if sum(rest) < 10 ** (-_GOOD_DB / 10):
                break
    return order[:count] if sum(noises[count:]) < sum(noises) * 10 ** (-_MIN_GAIN_DB / 10) else []


def _are_expensive(layers: Sequence[ops.Layer], pairs: Sequence[Pair]) -> bool:
    whole = sum(pair.original.macs for pair in pairs)
    return sum(layer.macs for layer in layers) > max(_FEW_FRACTION * whole, _CHEAP_MACS)


def rescue(
    quantized: Quantized, calibrator: Calibrator, reference: Reference, db: float, db_of: Callable[[Quantized], float]
) -> tuple[Quantized, float, list[ops.Layer]]:
    """Return the model with those layers in float, its SQNR, and the layers, which are none if many share the error."""
    pairs = [pair for pair in pair_layers(quantized.original, quantized.graph, quantized.records) if pair.record.inputs]
    few, most = _most(len(pairs)), _noise(db + _MIN_GAIN_DB)
    noises = screen(quantized, pairs, reference, few, most)
    if len(pairs) < 2 or sum(sorted(noises.values(), reverse=True)[few:]) > most:
        return quantized, db, []
    if sum(noises.values()) < _EXPLAINED * _noise(db):
        noises = {x: _noise(own) for x, own in output_db_by_layer(quantized.original, pairs, reference).items()}
    # Options of its own say that the user chose a layer's precision.
    usual = {pair.original for pair in pairs if for_layer(calibrator.config, pair.record.name) == calibrator.config}
    if not (culprits := _culprits(noises, usual)) or (db >= _USABLE_DB and _are_expensive(culprits, pairs)):
        return quantized, db, []
    better = realize(calibrator, {**quantized.reasons, **dict.fromkeys(culprits, _REASON)})
    new_db = db_of(better)
    is_worth_it = new_db >= db + _MIN_GAIN_DB and new_db > -math.inf
    return (better, new_db, culprits) if is_worth_it else (quantized, db, [])
