"""Views every layer with constant weights as matrices that multiply vectors of its input."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from ...ir import Array, Node, ops

# Correlations are kept within blocks of this many elements. Longer ones cost time, and few samples can't fill them.
_LONGEST_BLOCK = 1152
_MIN_VECTORS, _MAX_VECTORS = 16, 256  # of a sample
_DEPTHWISE_VECTORS = 20
_FEW_TAPS = 25
# Several stages ask for these, and each would read all the weights again.
_gains: weakref.WeakKeyDictionary[Node, Array] = weakref.WeakKeyDictionary()


def with_matrices(nodes: Iterable[Node]) -> list[ops.Layer]:
    """Return the layers with weight matrices. A batched product has other weights for each batch, so is left out."""
    return [node for node in nodes if isinstance(node, ops.Layer) and node.has_matrices]


def _groups(layer: ops.Layer) -> int:
    return layer.groups if isinstance(layer, ops.Conv) else 1


def input_channels(layer: ops.Layer) -> int:
    return _groups(layer) * layer.inputs[1].dims[1]


def grouped_weights(layer: ops.Layer) -> Array:
    """Return the weights as (group, output, input channel, tap)."""
    weight, groups = layer.inputs[1].value, _groups(layer)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def channel_gains(layer: ops.Layer) -> Array:
    """Return the energy of the weights that multiply each input channel."""
    if layer not in _gains:
        weights = grouped_weights(layer)
        _gains[layer] = np.einsum("goct,goct->gc", weights, weights, dtype="float64").ravel()
    return _gains[layer]


def tap_peaks(layer: ops.Layer) -> Array:
    """Return the largest magnitude among the taps, as (group, output, input channel)."""
    magnitudes = np.abs(grouped_weights(layer))
    if magnitudes.shape[3] > _FEW_TAPS:
        return magnitudes.max(3)
    # NumPy's own reduction would pay for each short run of taps.
    return functools.reduce(np.maximum, np.moveaxis(magnitudes, 3, 0))


def importance(readers: Sequence[Node], channels: int) -> Array:
    """Return how much an error in each input channel shows in the readers' results, with a mean of 1."""
    total = np.zeros(channels)
    for layer in with_matrices(readers):
        energy = channel_gains(layer)
        total += energy / (energy.mean() or 1) if len(energy) == channels else 1
    return total / total.mean() if total.any() else np.ones(channels)


def to_blocks(vectors: Array, fill: float = 0) -> Array:
    """Reshape (..., group, element) to (..., block, element), with `fill` where a group's last block ends early."""
    length = vectors.shape[-1]
    count = math.ceil(length / _LONGEST_BLOCK)
    size = math.ceil(length / count)
    if count * size > length:
        vectors = np.pad(vectors, [*[(0, 0)] * (vectors.ndim - 1), (0, count * size - length)], constant_values=fill)
    return vectors.reshape(*vectors.shape[:-2], vectors.shape[-2] * count, size)


def _some_of(count: int, layer: ops.Layer, rng: np.random.Generator) -> Array:
    outputs, *vector = layer.inputs[1].dims
    length = math.prod(vector)
    # Their products should take less time than the layer itself did. Short vectors have few correlations to estimate.
    affordable = count * outputs // _groups(layer) // min(length, _LONGEST_BLOCK)
    # A window's vector spans several positions, so half as many serve.
    affordable //= 2 if length > vector[0] else 1
    most = min(
        max(affordable, _MIN_VECTORS), _MAX_VECTORS, _DEPTHWISE_VECTORS if ops.is_depthwise(layer) else 4 * length
    )
    return np.sort(rng.choice(count, min(count, most), replace=False))


def _windows(layer: ops.Conv, data: Array, rng: np.random.Generator) -> Array:
    """Return a few windows as (row, channel, tap), without the cost of padding all of `data`."""
    rank, sizes = len(layer.taps), data.shape[1:-1]
    axes = zip(sizes, layer.padding[:rank], layer.padding[rank:], layer.spans, layer.strides, strict=True)
    positions = [len(data), *((size + before + after - span) // step + 1 for size, before, after, span, step in axes)]
    sample, *corners = np.unravel_index(_some_of(math.prod(positions), layer, rng), positions)
    place, is_padding = sample[:, None], np.zeros((1, 1), bool)
    for axis, taps in enumerate(np.indices(layer.taps).reshape(rank, -1)):
        at = corners[axis][:, None] * layer.strides[axis] + (taps * layer.dilation[axis] - layer.padding[axis])
        place, is_padding = place * sizes[axis] + at, is_padding | (at < 0) | (at >= sizes[axis])
    if not data.size:
        return np.zeros((len(place), data.shape[-1], place.shape[1]), data.dtype)
    picked = data.reshape(-1, data.shape[-1]).take(place, 0, mode="clip")
    picked[is_padding] = 0
    if ops.is_depthwise(layer):
        # Each channel's rows then lie together, as its products want them.
        return np.ascontiguousarray(picked.transpose(2, 0, 1)).swapaxes(0, 1)
    # NumPy's own transpose would pay for each short run of taps.
    return np.stack(list(picked.swapaxes(0, 1)), -1)


def input_vectors(layer: ops.Layer, data: Array, rng: np.random.Generator) -> Array:
    """Sample the vectors that `layer` multiplies, as (row, block, element). `data` has channels last."""
    if isinstance(layer, ops.Conv) and (math.prod((*layer.taps, *layer.strides)) > 1 or any(layer.padding)):
        picked = _windows(layer, data, rng)
    else:
        rows = data.reshape(-1, data.shape[-1])
        picked = rows[_some_of(len(rows), layer, rng)]
    return to_blocks(picked.reshape(len(picked), _groups(layer), math.prod(picked.shape[1:]) // _groups(layer)))
