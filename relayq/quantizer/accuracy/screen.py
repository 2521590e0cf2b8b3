"""Shows, with a few runs and no new program, whether a few layers are to blame for a model's error.

Calibration's program stops before some layers, and their data is quantized. That leaves out the error of the weights,
so it gives less noise than those layers make. If even that is too much without the worst few, nothing can be gained.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...ir import Array, ops
from ...ir.quantization import QuantType
from ...runtime.probes import LayerData, ProbeOnThisCpu
from ...runtime.workers import numpy_workers
from ..stages import Quantized
from .layers import Pair
from .sqnr import Reference

_MIN_GROUPS = 8
Noises = dict[ops.Layer, float]


@contextlib.contextmanager
def _rounded(type_: QuantType, data: Array) -> Iterator[None]:
    exact, storage, scale = data.copy(), type_.storage, type_.static_scale.ravel().astype("float32")
    with np.errstate(all="ignore"):
        if type_.is_static:
            lowest = storage.low - type_.static_zero_point
            scaled = np.clip(scaled := exact / scale, lowest, lowest + storage.span, out=scaled)
        else:
            even = exact / scale
            span = np.float32(even.max(-1, keepdims=True, initial=0) - even.min(-1, keepdims=True, initial=0))
            scale = np.where(span > 0, span / storage.span, np.float32(1)) * scale
            scaled = exact / scale
        np.multiply(np.rint(scaled, out=scaled), scale, out=data)
    yield
    data[...] = exact


def _can_round(pair: Pair, data: LayerData | None, quantized: Quantized) -> bool:
    """Return whether quantizing `data` does no more harm than the quantized layer does."""
    layer, type_ = pair.original, pair.record.inputs[0]
    if data is None or not layer.has_matrices or type_.group_size or 0 in data.strides:
        return False
    if data.is_residual and layer.inputs[0] not in quantized.shared:
        return False
    return (
        type_.static_scale.size in (1, data.shape[-1]) if type_.is_static else layer.channel_axis in type_.reduced_axes
    )


def screen(quantized: Quantized, pairs: Sequence[Pair], reference: Reference, few: int, most: float) -> Noises:
    """Estimate each layer's noise over the signal. All but the worst `few` get an even part of their group's.

    It stops once the others have more than `most` together. It is empty where calibration's program can't serve.
    """
    if not (taps := reference.taps) or len(pairs) <= _MIN_GROUPS:
        return {}
    first = replace(reference, feeds=reference.feeds[:1], expected=reference.expected[:1])
    if not isinstance(probe := taps.probe.probe_for(feed := first.feeds[0]).build_for(feed).local, ProbeOnThisCpu):
        return {}
    usable = [pair for pair in pairs if _can_round(pair, probe.program.layers.get(pair.record.name), quantized)]

    def noise(group: Sequence[Pair]) -> float:
        edits = {pair.record.name: functools.partial(_rounded, pair.record.inputs[0]) for pair in group}
        results = probe.run_edited(feed, edits)[len(taps.sites) :][: len(first.tensors)]
        return 10 ** (-max(first.db([results]), -300) / 10)

    # Neighbours often err alike, so a group takes layers from all over the model.
    count = max(_MIN_GROUPS, 2 * few)
    new, known = [usable[start::count] for start in range(min(count, len(usable)))], list[tuple[float, list[Pair]]]()
    with numpy_workers() as workers:
        while new:
            known = sorted([*known, *zip(workers.each(noise, new), new, strict=True)], key=lambda x: -x[0])
            if sum(noise for noise, _ in known[few:]) > most:
                break
            # The few layers are in at most as many groups. Halving those frees the others in them.
            new = [group[half::2] for _, group in known[:few] if len(group) > 1 for half in (0, 1)]
            known = [*(x for x in known[:few] if len(x[1]) == 1), *known[few:]]
    return {pair.original: noise / len(group) for noise, group in known for pair in group}
