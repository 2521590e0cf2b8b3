"""Measures how much the outputs suffer from errors in each dense layer's weights.

One float program adds noise to any of the layers. It runs once for each role, such as every block's first projection,
and once for each stretch of the model. A layer's part follows from those two sums, so the runs don't grow with depth.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...ir import Array, Graph, Node, ops
from ...ir.graph import topological
from ...progress import with_progress
from ...runtime.workers import numpy_workers
from ..accuracy.sqnr import Reference, noise_of
from ..annotate import Annotations
from ..branches import BranchProbe
from ..calibration.calibrator import Calibrator
from ..calibration.dataset import Feed
from ..language_models import heads
from ..tied_tables import tied_layers

_MOST_SETS = 16  # of each kind
_RANK = 32  # of the noise. A higher one would cost time, and a lower one depend on chance.
_AMPLITUDE = 0.03  # relative to the weights, which is about what 5 bits leave
_FITTING_ROUNDS = 20
_NO_LOSS = 1e-9  # of the largest


def _errors(layer: ops.Dense, smoothing: Array | None, seed: int) -> tuple[Node, Node]:
    """Return two matrices, whose product is random errors that are as large as the smoothed weights."""
    # A plain seed could draw the very numbers that made a synthetic dataset.
    weights, rng = layer.inputs[1].value, np.random.default_rng([seed, _RANK])
    scales = np.ones(weights.shape[1], "float32") if smoothing is None else smoothing.astype("float32")
    sizes = np.sqrt(np.einsum("oe,oe,e->o", weights, weights, scales**2) / (_RANK * len(scales)))
    down = ops.const(rng.standard_normal((_RANK, len(scales))) / scales, "float32")
    up = ops.const(rng.standard_normal((len(sizes), _RANK)) * sizes[:, None], "float32")
    return up, down


def _with_noise(
    calibrator: Calibrator, annotations: Annotations, layers: Sequence[ops.Dense], tensors: Sequence[Node]
) -> Graph:
    """Return a graph of `tensors`, whose last input has a gain for each layer's noise."""
    gains, tied = ops.var("relayq_gains", (len(layers),)), tied_layers(calibrator.graph)
    numbers: dict[Node, int] = {layer: number for number, layer in enumerate(layers)}

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if (number := numbers.get(tied.get(node, node))) is None:
            return new
        layer, gain = layers[number], ops.slice_axis(gains, 0, range(number, number + 1))
        up, down = _errors(layer, calibrator.smoothing_of(layer, annotations.readers[layer.inputs[0]]), number)
        if node in tied:
            return ops.add(new, ops.dense(ops.multiply(ops.take(up, inputs[1], 0), gain), ops.swap_last_axes(down)))
        return ops.add(new, ops.dense(ops.multiply(ops.dense(inputs[0], down), gain), up))

    inputs = (*calibrator.graph.inputs, gains)
    taps = replace(calibrator.graph, inputs=inputs, outputs=tuple(tensors), structure=tuple(range(len(tensors))))
    return taps.rewrite(visit, keep=inputs)


def _log_probabilities(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _divergence(probe: BranchProbe, feeds: Sequence[Feed], layers: int) -> Callable[[Array], float]:
    """Return the KL divergence as a function of the gains, for a probe of logits."""

    def log_probabilities(gains: Array) -> Iterator[Array | None]:
        for [logits] in (probe.run_in_place([*feed, gains]) for feed in feeds):
            yield None if logits is None else _log_probabilities(logits)

    def divergence(gains: Array) -> float:
        pairs = (
            (p, q) for p, q in zip(expected, log_probabilities(gains), strict=True) if p is not None and q is not None
        )
        # A masked token's logit is minus infinity in both.
        return sum(float(np.sum(np.exp(p) * (p - q), dtype="float64", where=np.isfinite(p))) for p, q in pairs)

    expected = list(log_probabilities(np.zeros(layers, "float32")))
    return divergence


def _partitions(layers: Sequence[ops.Dense]) -> list[Array]:
    """Return ways to divide the layers into sets, each as the number of every layer's set."""
    order = np.arange(len(layers))
    if len(layers) <= 2 * _MOST_SETS:
        return [order]
    numbers: dict[object, int] = {}
    roles = [numbers.setdefault((re.sub(r"\d+", "", x.name), x.inputs[1].dims), len(numbers)) for x in layers]
    return [order * _MOST_SETS // len(layers), np.array(roles) % _MOST_SETS]


def _measured(layers: Sequence[ops.Dense], loss_of: Callable[[Array], float]) -> dict[Node, float]:
    sets = [numbers == number for numbers in _partitions(layers) for number in range(numbers.max() + 1)]
    with numpy_workers() as workers:
        gains = [(members * _AMPLITUDE).astype("float32") for members in sets]
        totals = list(workers.stream(loss_of, with_progress(gains, "measuring sensitivity", "sets")))
    if not (np.isfinite(totals).all() and max(totals) > 0):
        return {}
    found = np.array([x.inputs[1].size for x in layers], "float64")
    # Iterative proportional fitting.
    for members, total in list(zip(sets, totals, strict=True)) * _FITTING_ROUNDS:
        found[members] *= max(total, _NO_LOSS * max(totals)) / found[members].sum()
    # No effect at all means that the feeds didn't reach a layer, as in a branch, and not that it is harmless.
    is_reached = np.all(
        [~members | (total > _NO_LOSS * max(totals)) for members, total in zip(sets, totals, strict=True)], 0
    )
    return {layer: loss for layer, loss, is_known in zip(layers, found, is_reached, strict=True) if is_known}


def losses(
    calibrator: Calibrator, annotations: Annotations, layers: Sequence[ops.Dense], reference: Reference | None
) -> Array:
    """Return what each layer costs the outputs, if all have the same width. With no feeds, all weights count alike."""
    graph, sizes = calibrator.graph, np.array([x.inputs[1].size for x in layers], "float64")
    if not (reference and reference.tensors):
        return sizes
    vocabularies = [x.shape[-1:] for x in heads(graph)]
    logits = [x for x in graph.outputs if x.is_float and x.shape[-1:] in vocabularies][:1]
    # Noise in a layer that comes after an argmax or NMS doesn't reach the tensors that are compared.
    upstream = set(topological(tensors := logits or reference.tensors))
    if not (seen := [x for x in layers if x in upstream]):
        return sizes
    noisy = _with_noise(calibrator, annotations, seen, tensors)
    probe = BranchProbe(noisy, noisy.outputs, threads=1)

    def noise(gains: Array) -> float:
        return noise_of(reference.db(probe.run_in_place([*feed, gains]) for feed in reference.feeds))

    found = _measured(seen, _divergence(probe, reference.feeds, len(seen)) if logits else noise)
    if not found:
        return sizes
    usual = np.median([loss / x.inputs[1].size for x, loss in found.items()])
    return np.array([found.get(x, usual * size) for x, size in zip(layers, sizes, strict=True)])
