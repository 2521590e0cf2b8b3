"""Rounds a layer's weights so that their errors cancel on typical inputs, as GPTQ and LDLQ do."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...ir import Array
from . import kernels
from .observers import Moments

_DAMPING = 0.01
# With few samples for each element, part of every correlation is chance.
_SHRINKAGE = 0.3
# Not all of it: the products are float32, and their rounding must not outweigh what is left.
_MEAN_REMOVED = 0.999
_PANEL = 64


@dataclass(frozen=True)
class WeightRounder:
    """Rounds each weight to a multiple of its scale, from `lowest` to `highest` times that. All broadcast."""

    scales: Array
    lowest: Array
    highest: Array

    def rounded(self, weights: Array) -> Array:
        np.rint(quantized := weights / self.scales, out=quantized)
        np.minimum(np.maximum(quantized, self.lowest, out=quantized), self.highest, out=quantized)
        return np.multiply(quantized, self.scales, out=quantized)

    def arranged(self, arrange: Callable[[Array], Array]) -> WeightRounder:
        return WeightRounder(*(arrange(x) if x.ndim else x for x in (self.scales, self.lowest, self.highest)))


def _diagonal(blocks: Array) -> Array:
    return np.einsum("bii->bi", blocks)


def _covariance(
    moments: Moments, factors: Array, is_centered: bool, shrinkage: float = _SHRINKAGE
) -> tuple[Array, Array]:
    """Return the elements by rising variance, and their damped covariance in that order, scaled to fit float32.

    Each element is first multiplied by its one of `factors`.
    """
    rows, squares = int(moments.rows), _diagonal(moments.products).astype("float64")
    largest = (squares * factors**2).max(1, keepdims=True)
    factors = factors / np.sqrt(np.where(largest > 0, largest, 1))
    mean = moments.sums * factors * np.sqrt(_MEAN_REMOVED * is_centered / rows)
    variance = np.maximum(squares * factors**2 - mean**2, 0)
    order = np.argsort(-variance, kind="stable")[:, ::-1]
    factors, mean, variance = (np.take_along_axis(x, order, 1).astype("float32") for x in (factors, mean, variance))
    covariance = np.empty_like(moments.products, "float32")
    for products, own, target in zip(moments.products, order, covariance, strict=True):
        products.take(own, 0).take(own, 1, target, "clip")
    covariance *= factors[:, :, None]
    covariance *= factors[:, None, :]
    covariance -= mean[:, :, None] * mean[:, None, :]
    typical = variance.mean(1, keepdims=True)
    _diagonal(covariance)[:] += (
        _DAMPING * np.where(typical > 0, typical, 1) + shrinkage * len(order[0]) / rows * variance
    )
    return order, covariance


def _factorize(blocks: Array) -> None:
    """Leaves Cholesky's factor in the upper triangles. NumPy's own works in float64, and takes four times as long."""
    for start in range(0, blocks.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        rest = blocks[:, panel, start:] - blocks[:, :start, panel].swapaxes(1, 2) @ blocks[:, :start, start:]
        lower = np.linalg.cholesky(rest[:, :, :_PANEL])
        is_last = start + _PANEL >= blocks.shape[1]
        blocks[:, panel, start:] = lower.swapaxes(1, 2) if is_last else np.linalg.inv(lower) @ rest


def compensated(
    weights: Array,
    rounder: WeightRounder,
    moments: Moments,
    factors: Array,
    is_centered: bool,
    shrinkage: float = _SHRINKAGE,
) -> Array:
    """Round `weights`, which are (block, element, output), one element at a time."""
    order, factor = _covariance(moments, factors, is_centered, shrinkage)
    try:
        _factorize(factor)
    except np.linalg.LinAlgError:
        return rounder.rounded(weights)  # inputs so nearly constant that their covariance is rounding noise
    factor /= _diagonal(factor)[:, :, None].copy()
    # The inputs that vary most go first, while many weights remain to make up for them.
    # Adding `feedback[k, j]` times the error of weight j to each later weight k then best hides that error.
    order, feedback, blocks = order[:, ::-1], factor[:, ::-1, ::-1], np.arange(len(order))[:, None]
    exact, ordered = weights[blocks, order], rounder.arranged(lambda x: x[blocks, order])
    errors = np.zeros_like(exact)
    for start in range(0, exact.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = exact[:, panel] + np.ascontiguousarray(feedback[:, panel, :start]) @ errors[:, :start]
        own = ordered.arranged(operator.itemgetter((slice(None), panel)))
        alike = (np.broadcast_to(x, wanted.shape) for x in (exact[:, panel], own.scales, own.lowest, own.highest))
        arrays = [np.array(x, "float32", order="C") for x in (wanted, feedback[:, panel, panel], *alike)]
        kernels.call("errors", [*arrays, found := np.empty(wanted.shape, "float32")], wanted.shape)
        errors[:, panel] = found
    rounded = np.empty_like(exact)
    rounded[blocks, order] = np.subtract(exact, errors, out=errors)
    return rounder.rounded(rounded)
