"""Kernels that visit each element once: elementwise expressions, gathers, copies and fills."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ...compat import tir
from ...compat.tir import Expr
from ...ir import ops
from ..expressions import clamp
from ..fusion import Kernel
from ..loops import ViewKey, ceil_div, epilogue_views, memory_order
from ..operands import take_views
from ..views import View
from .access import floor_power_of_two
from .writer import ANCHORED, Lanes, Space, Writer, tile_start

_SHORT_ROW = 8


def _space(writer: Writer, target: View, views: Mapping[ViewKey, View]) -> Space:
    """Loops in the order that the target has in memory."""
    return Space(writer, target.shape, views, memory_order(target))


@contextlib.contextmanager
def _vectors(space: Space, ops_per_element: float, widest: int = 4) -> Iterator[tuple[list[Expr], Lanes]]:
    extents, last, vector = space.extents, len(space.extents) - 1, space.writer.machine.lanes
    lanes = {last: floor_power_of_two(min(extents[last], widest * vector))}
    if last and extents[last] < _SHORT_ROW:
        # Such as an image's three channels: a vector then holds several whole rows.
        lanes = {last - 1: floor_power_of_two(min(extents[last - 1], vector)), last: extents[last]}
    sizes = [lanes.get(axis, 1) for axis in range(len(extents))]
    cycles = math.prod(extents) * ops_per_element / vector
    with space.writer.grid(list(map(ceil_div, extents, sizes)), cycles) as tiles:
        yield [space.writer.b.let(tile_start(*axis)) for axis in zip(tiles, sizes, extents, strict=True)], lanes


def _ops_per_element(space: Space, kernel: Kernel | None = None) -> float:
    is_strided = any(strides[-1] not in (0, 1) for strides in space.strides.values())
    return 2 + 16 * is_strided + (len(kernel.inlined) / 2 if kernel else 0)


def write_elementwise(writer: Writer, kernel: Kernel) -> None:
    space = _space(writer, writer.views[kernel.result], epilogue_views(writer, kernel))
    with _vectors(space, _ops_per_element(space, kernel)) as (at, lanes):
        space.finish(kernel, at, lanes)


def write_copy(writer: Writer, source: View, target: View) -> None:
    space = _space(writer, target, {"source": source, "target": target})
    with _vectors(space, _ops_per_element(space)) as (at, lanes):
        space.store("target", at, lanes, writer.b.let(space.load("source", at, lanes)))


def write_fill(writer: Writer, value: float, targets: Sequence[View]) -> None:
    for target in targets:
        space = _space(writer, target, {"target": target})
        with _vectors(space, 0.25) as (at, lanes):
            space.store("target", at, lanes, tir.constant(value, target.dtype, math.prod(lanes.values())))


@ANCHORED.writes(ops.Take)
def write_take(writer: Writer, kernel: Kernel, node: ops.Take) -> None:
    data, indices = (writer.views[source] for source in node.inputs)
    axis, views = node.axis, {**epilogue_views(writer, kernel), **take_views(node, data, indices)}
    space = _space(writer, writer.views[kernel.result], views)

    def gathered(at: Sequence[Expr], lanes: Lanes) -> Expr:
        index = clamp(tir.cast(space.load("indices", at, {}), "int64"), 0, data.shape[axis] - 1)
        return space.load("data", at, lanes, writer.b.let(index) * data.strides[axis])

    along_indices = bool(space.strides["indices"][-1])
    with _vectors(space, 16 if along_indices else 2, 1 if along_indices else 4) as (at, lanes):
        if any(space.lane_offsets("indices", lanes)):
            steps = (dict(zip(lanes, step, strict=True)) for step in itertools.product(*map(range, lanes.values())))
            parts = [gathered([start + step.get(a, 0) for a, start in enumerate(at)], {}) for step in steps]
            value = tir.shuffle(parts, range(len(parts)))
        else:
            value = gathered(at, lanes)
        space.finish(kernel, at, lanes, value)
