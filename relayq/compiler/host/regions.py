"""Writes RoiAlign and ROI pooling. Images and results are channels-last, so the loops over channels vectorize."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...compat import tir
from ...compat.tir import Builder, Expr, like
from ...ir import ops
from ..codegen.expressions import clamp, limited
from .writer import Operand, larger, partition, quotient, smaller

_FARTHEST = 2.0**30


def _whole(b: Builder, x: Expr, low: float, high: float) -> Expr:
    """Truncate within bounds. NaN gives one of them."""
    return b.hidden(larger(smaller(tir.cast(clamp(x, low, high, keeps_nan=False), "int64"), int(high)), int(low)))


@dataclass(frozen=True)
class _Side:
    """Describes one axis of a bin."""

    start: Expr  # of its region, in pixels
    end: Expr
    bins: int
    cell: Expr
    length: Expr  # of the image


@dataclass(frozen=True)
class _Bin:
    b: Builder
    x: Operand
    result: Operand
    image: Expr
    position: Expr  # of its first channel in the result
    sides: tuple[_Side, ...]

    def pixel(self, row: Expr, column: Expr) -> Expr:
        _, height, width, channels = self.x.shape
        return self.b.hidden(((self.image * height + row) * width + column) * channels)

    def update(self, new: Callable[[Expr, Expr], Expr]) -> None:
        """`new` takes a channel's number and its value so far."""
        with self.b.loop(self.x.shape[-1]) as channel:
            at = self.position + channel
            self.b.store(self.result.buffer, at, new(channel, self.result.load(at)))

    def begin(self, is_maximum: bool, counts: list[Expr]) -> None:
        has_samples = smaller(*counts) > tir.index(0)
        lowest, zero = (tir.constant(x, self.x.dtype) for x in (float("-inf"), 0))
        self.update(lambda *_: tir.tir.Select(has_samples, lowest, zero) if is_maximum else zero)


@contextlib.contextmanager
def _each_bin(node: ops.OnRegions, b: Builder, x: Operand, regions: Operand, result: Operand) -> Iterator[_Bin]:
    (rows, columns), channels = node.pooled_size, x.shape[-1]
    with (
        b.when(smaller(x.shape[0], smaller(*x.shape[1:3])) > tir.index(0)),
        partition(b, regions.shape[0], rows * columns * channels) as (first, own),
        b.loop(own) as turn,
    ):
        number, scale = b.let(first + turn), tir.constant(node.spatial_scale, x.dtype)
        image = b.hidden(smaller(_whole(b, regions.load(5 * number), 0, _FARTHEST), x.shape[0] - 1))
        left, top, right, bottom = (b.let(regions.load(5 * number + n) * scale) for n in range(1, 5))
        with b.loop(rows) as row, b.loop(columns) as column:
            sides = _Side(top, bottom, rows, row, x.shape[1]), _Side(left, right, columns, column, x.shape[2])
            yield _Bin(b, x, result, image, b.let(((number * rows + row) * columns + column) * channels), sides)


def _real(x: Expr | int, other: Expr) -> Expr:
    return tir.cast(tir.as_index(x), tir.element_dtype(other))


def _taps(b: Builder, side: _Side, size: Expr, count: Expr, sample: Expr) -> list[tuple[Expr, Expr]]:
    """Return the two pixels beside a sample along one axis, with their weights."""
    offset = (_real(sample, size) + like(0.5, size)) * size / _real(count, size)
    place = b.let(side.start + _real(side.cell, size) * size + offset)
    is_near = tir.tir.And(place >= like(-1, place), place <= _real(side.length, place))
    below = b.hidden(smaller(_whole(b, place, 0, _FARTHEST), side.length - 1))
    fraction = b.let(clamp(place - _real(below, place), 0, 1))
    weights = (b.let(tir.tir.Select(is_near, x, like(0, x))) for x in (like(1, place) - fraction, fraction))
    return list(zip((below, b.hidden(smaller(below + 1, side.length - 1))), weights, strict=True))


def write_roi_align(node: ops.RoiAlign, b: Builder, x: Operand, regions: Operand, result: Operand) -> None:
    with _each_bin(node, b, x, regions, result) as cell:
        extents = [side.end - side.start for side in cell.sides]
        extents = extents if node.may_be_thin else [limited("max", y, like(1, y)) for y in extents]
        sizes = [b.let(y / like(side.bins, y)) for y, side in zip(extents, cell.sides, strict=True)]
        counts = [node.sample_ratio or _whole(b, tir.tir.ceil(size), 0, ops.MOST_SAMPLES) for size in sizes]
        share = b.let(like(1, sizes[0]) / _real(larger(counts[0] * counts[1], 1), sizes[0]))
        cell.begin(node.mode == "max", counts)
        with b.loop(counts[0]) as row:
            rows = _taps(b, cell.sides[0], sizes[0], counts[0], row)
            with b.loop(counts[1]) as column:
                corners = itertools.product(rows, _taps(b, cell.sides[1], sizes[1], counts[1], column))
                taps = [
                    (cell.pixel(down, across), b.let(first * second)) for (down, first), (across, second) in corners
                ]

                def new(channel: Expr, old: Expr) -> Expr:
                    first, *others = (x.load(start + channel) * weight for start, weight in taps)
                    sample = sum(others, first)
                    return tir.tir.Max(old, sample) if node.mode == "max" else old + sample * share

                cell.update(new)


def _pixels(b: Builder, side: _Side) -> tuple[Expr, Expr]:
    """Return a bin's first pixel along one axis, and the number of its pixels."""
    halves = ((x, tir.tir.Select(x < like(0, x), like(-0.5, x), like(0.5, x))) for x in (side.start, side.end))
    first, last = (_whole(b, x + half, -_FARTHEST, _FARTHEST) for x, half in halves)
    length = b.hidden(larger(last - first + 1, 1))
    ends = (first + quotient(x, side.bins) for x in (length * side.cell, length * (side.cell + 1) + side.bins - 1))
    start, end = (b.hidden(smaller(larger(x, 0), side.length)) for x in ends)
    return start, end - start


def write_roi_pool(node: ops.RoiPool, b: Builder, x: Operand, regions: Operand, result: Operand) -> None:
    with _each_bin(node, b, x, regions, result) as cell:
        (top, rows), (left, columns) = (_pixels(b, side) for side in cell.sides)
        cell.begin(True, [rows, columns])
        with b.loop(rows) as row, b.loop(columns) as column:
            start = cell.pixel(top + row, left + column)
            cell.update(lambda channel, old: tir.tir.Max(old, x.load(start + channel)))
