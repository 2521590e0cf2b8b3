"""Shows, with a few runs and no new program, whether a few layers are to blame for a model's error.

Calibration's program stops before some layers, and their data is rounded. That leaves out the error of the weights,
so it gives less noise than those layers make. If even that is too much without the worst few, nothing can be gained.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...formats.metadata import InputRecord
from ...ir import Array, ops
from ...numerics.values import Grid
from ...runtime.probes import LayerData, ProbeOnThisCpu
from ...runtime.workers import numpy_workers
from ..stages import Quantized
from .layers import Pair
from .sqnr import Reference

_FEWEST_GROUPS = 8
Noises = dict[ops.Layer, float]


@contextlib.contextmanager
def _rounded(record: InputRecord, data: Array) -> Iterator[None]:
    exact, grid = data.copy(), Grid(np.ones(()), 0, record.bits, record.dtype)
    with np.errstate(all="ignore"):
        if isinstance(record.scale, str):
            shares = np.float32(1) if record.shares is None else record.shares.ravel().astype("float32")
            even = exact / shares
            span = np.float32(even.max(-1, keepdims=True, initial=0) - even.min(-1, keepdims=True, initial=0))
            scale = np.where(span > 0, span / grid.steps, np.float32(1)) * shares
            levels = exact / scale
        else:
            scale, lowest = record.scale.ravel().astype("float32"), grid.low - int(record.zero_point)
            levels = np.clip(levels := exact / scale, lowest, lowest + grid.steps, out=levels)
        np.multiply(np.rint(levels, out=levels), scale, out=data)
    yield
    data[...] = exact


def _can_round(pair: Pair, data: LayerData | None, quantized: Quantized) -> bool:
    """Whether rounding `data` does no more harm than the quantized layer does."""
    layer, record = pair.original, pair.record.inputs[0]
    if data is None or not layer.has_matrices or record.group or 0 in data.strides:
        return False
    if data.is_residual and layer.inputs[0] not in quantized.shared:
        return False
    return (
        layer.channel_axis in record.axes if isinstance(record.scale, str) else record.scale.size in (1, data.shape[-1])
    )


def screen(quantized: Quantized, pairs: Sequence[Pair], reference: Reference, few: int, most: float) -> Noises:
    """The noise of each layer's data, over the signal. All but the worst `few` get an even share of their group's.

    It stops once the others have more than `most` together. It is empty where calibration's program can't serve.
    """
    if not (taps := reference.taps) or len(pairs) <= _FEWEST_GROUPS:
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
    count = max(_FEWEST_GROUPS, 2 * few)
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
