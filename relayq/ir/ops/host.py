"""Defines the ops whose work or addresses follow from their data: sorts, running totals, scatters and box ops.

No result's shape does, so a list that may be shorter is padded. `dialects.host_ops` reads and writes them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .. import dims
from ..node import Interval, Node, Op
from ..types import Array, TensorType, Type

_REDUCERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
SCATTER_REDUCTIONS = ("update", *_REDUCERS)
# RoiAlign takes no more samples than this along each side of a bin, so that an absurd region can't stall it.
MOST_SAMPLES = 256


class HostOp(Op):
    """Its kernel runs on the CPU whatever the device, and nothing fuses with it. No operand is boolean."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TopK(HostOp, op="relayq.top_k"):
    """Gives the indices of the `count` best along an axis, or of all, best first. Beyond the axis's end they are 0.

    Of equal elements the earlier comes first, and NaN is the largest.
    """

    axis: int
    largest: bool
    count: int | None

    def infer_type(self) -> Type:
        shape = list(self.inputs[0].shape)
        shape[self.axis] = shape[self.axis] if self.count is None else self.count
        return TensorType(tuple(shape), "int64")

    def reference(self, args: Sequence[Array]) -> Array:
        x = np.moveaxis(args[0], self.axis, -1)
        length = x.shape[-1]
        order = (
            length - 1 - x[..., ::-1].argsort(kind="stable")[..., ::-1] if self.largest else x.argsort(kind="stable")
        )
        padded = np.pad(order, [*[(0, 0)] * (x.ndim - 1), (0, self.count or 0)])
        return np.moveaxis(padded[..., : length if self.count is None else self.count], -1, self.axis)

    def bounds(self, args: Sequence[Interval]) -> Interval | None:
        length = self.inputs[0].shape[self.axis]
        return (0, max(length - 1, 0)) if isinstance(length, int) else None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cumulative(HostOp):
    axis: int

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, self.inputs[0].dtype)


class CumSum(Cumulative, op="relayq.cumsum"):
    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].cumsum(self.axis)


class CumProd(Cumulative, op="relayq.cumprod"):
    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].cumprod(self.axis)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scatter(HostOp, op="relayq.scatter"):
    """Takes a matrix, a vector of its row numbers, which it clips, and a row for each. They are applied in order."""

    reduction: str

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, self.inputs[0].dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        result, rows = args[0].copy(), args[1].clip(0, len(args[0]) - 1)
        if self.reduction == "update":
            result[rows] = args[2]
        else:
            _REDUCERS[self.reduction].at(result, rows, args[2])
        return result

    def folded(self) -> Node:
        return self.inputs[0] if 0 in self.inputs[2].shape else super().folded()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NonMaxSuppression(HostOp, op="relayq.nms"):
    """Takes boxes (image, box, 4) by two opposite corners, and scores (image, class, box).

    For each image and class, it gives the numbers of the boxes that it keeps, best first, and then -1. A third
    operand (image, box) puts the boxes in groups, and then a box suppresses only those of its own.
    """

    overlap: float  # a box with more intersection over union than this is suppressed
    least: float  # a box needs a higher score than this, which is not negative
    limit: int | None  # of the boxes that it keeps in a class

    def infer_type(self) -> Type:
        images, classes, count = self.inputs[1].shape
        width = count if self.limit is None else dims.combine("min", count, self.limit)
        return TensorType((images, classes, width), "int32")

    def _kept(self, boxes: Array, scores: Array, groups: Array) -> list[int]:
        low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
        areas, kept = (high - low).prod(1), list[int]()
        for box in (n for n in np.argsort(-scores, kind="stable") if scores[n] > scores.dtype.type(self.least)):
            shared = (np.minimum(high[kept], high[box]) - np.maximum(low[kept], low[box])).clip(0).prod(1)
            is_covered = shared / (areas[kept] + areas[box] - shared) > boxes.dtype.type(self.overlap)
            if not (is_covered & (groups[kept] == groups[box])).any():
                kept.append(box)
        return kept

    def reference(self, args: Sequence[Array]) -> Array:
        boxes, scores = args[:2]
        groups, result = args[2] if len(args) > 2 else np.zeros(boxes.shape[:2]), np.full(scores.shape, -1)
        for image, kind in np.ndindex(*scores.shape[:2]):
            kept = self._kept(boxes[image], scores[image, kind], groups[image])
            result[image, kind, : len(kept)] = kept
        return result[..., : self.limit]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnRegions(HostOp):
    """Takes images, and regions as rows of (image, left, top, right, bottom). It clips an image's number."""

    pooled_size: tuple[int, ...]
    spatial_scale: float

    def infer_type(self) -> Type:
        x, regions = self.inputs
        return TensorType((regions.shape[0], x.shape[1], *self.pooled_size), x.dtype)

    def pooled(self, image: Array, corners: Array, cell: tuple[int, ...]) -> Array | float:
        """Return one bin's channels. `corners` has the region's start and end for the height, and for the width."""
        raise NotImplementedError

    def reference(self, args: Sequence[Array]) -> Array:
        x, regions = args
        result = np.empty((len(regions), x.shape[1], *self.pooled_size), x.dtype)
        for (number, region), cell in itertools.product(enumerate(regions), np.ndindex(*self.pooled_size)):
            corners = region[[[2, 4], [1, 3]]] * x.dtype.type(self.spatial_scale)
            result[number, :, cell[0], cell[1]] = self.pooled(x[int(region[0].clip(0, len(x) - 1))], corners, cell)
        return result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RoiAlign(OnRegions, op="relayq.roi_align"):
    sample_ratio: int  # the samples along each side of a bin, or 0 for one in each pixel
    mode: str  # "avg" or "max", of the interpolated samples
    may_be_thin: bool  # or else a region is at least one pixel long

    def _weights(self, start: Array, end: Array, bins: int, cell: int, length: int) -> Array:
        """Return the weight of each pixel of one axis, for each sample."""
        size = (end - start if self.may_be_thin else np.maximum(end - start, 1)) / bins
        count = self.sample_ratio or min(math.ceil(size), MOST_SAMPLES)
        places = (start + cell * size + (np.arange(count) + 0.5) * size / count)[:, None]
        weights = (1 - abs(places.clip(0, length - 1) - np.arange(length))).clip(0)
        return weights * ((places >= -1) & (places <= length))

    def pooled(self, image: Array, corners: Array, cell: tuple[int, ...]) -> Array | float:
        rows, columns = map(self._weights, *corners.T, self.pooled_size, cell, image.shape[1:])
        if not (samples := rows @ image @ columns.T).size:
            return 0
        return samples.max((1, 2)) if self.mode == "max" else samples.mean((1, 2))


class RoiPool(OnRegions, op="relayq.roi_pool"):
    """Gives the maximum of each bin's whole pixels, or 0 if it has none."""

    def pooled(self, image: Array, corners: Array, cell: tuple[int, ...]) -> Array | float:
        first, last = np.trunc(corners + np.copysign(0.5, corners)).astype("int64").T
        length, place = np.maximum(last - first + 1, 1), np.array(cell)
        top, left = (first + place * length // self.pooled_size).clip(0)
        bottom, right = (first - (-(place + 1) * length) // self.pooled_size).clip(0)
        pixels = image[:, top:bottom, left:right]
        return pixels.max((1, 2)) if pixels.size else 0
