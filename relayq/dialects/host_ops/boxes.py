"""Builds non-maximum suppression."""

from __future__ import annotations

import math

import numpy as np

from ...ir import dims, ops
from ..tensor import Tensor, of, stack, where
from . import indexing

# ONNX suppresses above its threshold, and TVM at it too. A CPU may read a denormal one as 0.
_TINY = np.finfo("float32").tiny
_LARGEST_LIMIT = 2**31 - 1
# Beyond this many slots, it pays to drop those that no class fills before the boxes are listed.
_MANY_SLOTS = 1 << 12


def to_inclusive(overlap: float) -> float:
    """Return the threshold at which TVM suppresses the same boxes."""
    return float(max(np.nextafter(np.float32(overlap), np.float32(math.inf)), _TINY))


def from_inclusive(threshold: float) -> float:
    return float(np.nextafter(np.float32(threshold), np.float32(0))) if threshold > _TINY else 0.0


def suppress(
    boxes: Tensor,
    scores: Tensor,
    overlap: float,
    least: Tensor | None,
    limit: int | None,
    name: str,
    groups: Tensor | None = None,
) -> Tensor:
    """Apply `ops.NonMaxSuppression`, with any threshold on the scores or none."""
    if least is not None and least.is_const and least.value.item() >= 0:
        threshold = float(least.value.item())
    else:
        # TVM's op needs positive scores, and ranks are in the same order.
        count, threshold = scores.shape[-1], 0.0
        ranks = (count - indexing.argsort(indexing.best(scores, -1, count, largest=True))).astype(scores.dtype)
        scores = ranks if least is None else where(scores > least.reshape().astype(scores.dtype), ranks, 0)
    operands = tuple(x.node for x in (boxes, scores, groups) if x is not None)
    limit = None if limit is None or limit >= _LARGEST_LIMIT else limit
    return of(ops.NonMaxSuppression(operands, overlap=overlap, least=threshold, limit=limit, name=name).folded())


def listed(kept: Tensor) -> Tensor:
    """Turn the padded result of a suppression into rows of image, class and box."""
    if dims.estimate(kept.size) > _MANY_SLOTS:
        counts = (kept >= 0).astype("int32").reduce(ops.Sum, [2])
        kept = kept.slice(2, 0, counts.reduce(ops.Max, [0, 1]).astype("int64").length())
    flat = kept.reshape(kept.size)
    places = indexing.where_true(flat >= 0)
    image, kind, _ = indexing.unravel(places, kept.shape)
    return stack([image, kind, flat.take(places, 0).astype("int64")], 1)
