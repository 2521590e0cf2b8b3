"""Measures how much the outputs suffer from errors in each dense layer's weights.

One float program adds noise to any of the layers. It runs once for each role, such as every block's first projection,
and once for each stretch of the model. A layer's part follows from those two sums, so the runs don't grow with depth.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...ir import Array, Graph, Node, ops
from ...progress import with_progress
from ...runtime.workers import numpy_workers
from ..accuracy.sqnr import Reference, noise_of
from ..annotate import Annotations
from ..branches import BranchProbe
from ..calibration.calibrator import Calibrator
from ..language_models import heads
from ..tied_tables import tied_layers

_MOST_SETS = 16  # of each kind
_RANK = 32  # of the noise. A higher one would cost time, and a lower one depend on chance.
_AMPLITUDE = 0.03  # relative to the weights, which is about what 5 bits leave
_FITTING_ROUNDS = 20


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


def _loss_of(
    calibrator: Calibrator, annotations: Annotations, layers: Sequence[ops.Dense], reference: Reference
) -> Callable[[Array], float]:
    """Return a function of the gains: a language model's KL divergence, or any other's noise over its signal."""
    vocabularies = [x.shape[-1:] for x in heads(calibrator.graph)]
    logits = next((n for n, x in enumerate(reference.tensors) if x.shape[-1:] in vocabularies), None)
    tensors = reference.tensors if logits is None else [reference.tensors[logits]]
    noisy = _with_noise(calibrator, annotations, layers, tensors)
    probe = BranchProbe(noisy, noisy.outputs, threads=1)
    if logits is None:
        return lambda gains: noise_of(reference.db(probe.run_in_place([*feed, gains]) for feed in reference.feeds))
    expected = [None if (x := values[logits]) is None else _log_probabilities(x) for values in reference.expected]

    def divergence(gains: Array) -> float:
        results = (probe.run_in_place([*feed, gains])[0] for feed in reference.feeds)
        pairs = ((p, x) for p, x in zip(expected, results, strict=True) if p is not None and x is not None)
        return sum(float(np.nansum(np.exp(p) * (p - _log_probabilities(x)), dtype="float64")) for p, x in pairs)

    return divergence


def _partitions(layers: Sequence[ops.Dense]) -> list[Array]:
    """Return ways to divide the layers into sets, each as the number of every layer's set."""
    order = np.arange(len(layers))
    if len(layers) <= 2 * _MOST_SETS:
        return [order]
    numbers: dict[object, int] = {}
    roles = [numbers.setdefault((re.sub(r"\d+", "", x.name), x.inputs[1].dims), len(numbers)) for x in layers]
    return [order * _MOST_SETS // len(layers), np.array(roles) % _MOST_SETS]


def losses(
    calibrator: Calibrator, annotations: Annotations, layers: Sequence[ops.Dense], reference: Reference | None
) -> Array:
    """Return what each layer costs the outputs, if all have the same width. With no feeds, all weights count alike."""
    found = np.array([x.inputs[1].size for x in layers], "float64")
    if not (layers and reference and reference.tensors):
        return found
    loss_of = _loss_of(calibrator, annotations, layers, reference)
    sets = [numbers == number for numbers in _partitions(layers) for number in range(numbers.max() + 1)]
    with numpy_workers() as workers:
        gains = ((members * _AMPLITUDE).astype("float32") for members in sets)
        totals = list(workers.stream(loss_of, with_progress(list(gains), "measuring sensitivity", "sets")))
    if not (np.isfinite(totals).all() and max(totals) > 0):
        return found
    # Iterative proportional fitting.
    for members, total in list(zip(sets, totals, strict=True)) * _FITTING_ROUNDS:
        found[members] *= max(total, 1e-9 * max(totals)) / found[members].sum()
    return found
