"""These kernels visit each element once: elementwise expressions, gathers, copies and fills."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...compat import tir
from ...compat.tir import Expr
from ...ir import dims, ops
from ...ir.dims import ceil_div
from ...ir.types import BYTE_DTYPES
from ..codegen.expressions import limited
from ..codegen.loops import ViewKey, epilogue_views, memory_order
from ..codegen.operands import take_views
from ..fusion import Kernel
from ..passes.interpolation import Interpolation
from ..views import View
from .expressions import rounded_product
from .machine import CACHE_LINE
from .space import Lanes, Space
from .writer import ANCHORED, PARTS, Writer, at_most

_SHORT_ROW = 8
_TRANSPOSED_ROWS = 8
_SHARED_FILL = 24_000  # So many elements repay starting the threads.
_FILLING = 0.25  # ops for each element


def _transposed_axis(space: Space) -> int | None:
    """Return a fixed axis other than the last along which an operand is contiguous, if there is one."""
    for strides in space.strides.values():
        if strides[-1] not in (0, 1) and 1 in strides and isinstance(space.extents[axis := strides.index(1)], int):
            return axis
    return None


def _space(writer: Writer, target: View, views: Mapping[ViewKey, View]) -> Space:
    """Its loops are in the order that the target has in memory."""
    return Space(writer, target.shape, views, memory_order(target))


def _vectors(space: Space, ops_per_element: float, widest: int = 4) -> Iterator[tuple[list[Expr], Lanes]]:
    """Yield the place and the lanes of a vector, once for each form that the code takes."""
    writer, extents, last, vector = space.writer, space.extents, len(space.extents) - 1, space.writer.machine.lanes
    # One width suits most tensors of a probe, which then share their kernels.
    most = vector if writer.machine.compiles_quickly else widest * vector
    choices: Iterable[Lanes] = ({last: width} for width in writer.widths(extents[last], most, vector))
    if last and isinstance(row := extents[last], int) and row < _SHORT_ROW and not writer.rows:
        # A vector holds several whole rows that are as short as an image's three channels.
        choices = ({last - 1: width, last: row} for width in writer.widths(extents[last - 1], vector))
    elif widest > 1 and not writer.rows and (axis := _transposed_axis(space)) is not None:
        rows = dims.estimate(space.extents[axis])
        rows = rows if rows < _TRANSPOSED_ROWS else _TRANSPOSED_ROWS
        choices = ({axis: rows, last: width} for width in writer.widths(extents[last], vector))
    for lanes in choices:
        sizes = [lanes.get(axis, 1) for axis in range(len(extents))]
        with writer.grid(list(map(ceil_div, extents, sizes)), dims.product(extents), ops_per_element / vector) as tiles:
            yield [writer.b.let(writer.tile_start(*axis)) for axis in zip(tiles, sizes, extents, strict=True)], lanes


def _ops_per_element(space: Space, kernel: Kernel | None = None) -> float:
    is_strided = any(strides[-1] not in (0, 1) for strides in space.strides.values())
    return 2 + 16 * is_strided + (len(kernel.inlined) / 2 if kernel else 0)


def write_elementwise(writer: Writer, kernel: Kernel) -> None:
    space = _space(writer, writer.views[kernel.result], epilogue_views(writer, kernel))
    for at, lanes in _vectors(space, _ops_per_element(space, kernel)):
        space.finish(kernel, at, lanes)


def write_copy(writer: Writer, source: View, target: View) -> None:
    space = _space(writer, target, {"source": source, "target": target})
    for at, lanes in _vectors(space, _ops_per_element(space)):
        space.store("target", at, lanes, writer.b.let(space.load("source", at, lanes)))


def _is_for_memset(space: Space, value: float) -> bool:
    is_one_byte = value == 0 or space.views["target"].dtype in BYTE_DTYPES
    return is_one_byte and space.strides["target"][-1] == 1 and dims.estimate(space.extents[-1]) >= CACHE_LINE


def _fill_run(space: Space, at: Sequence[Expr], value: float) -> None:
    """LLVM calls memset for this loop, which can take a cache line from another core without reading it."""
    with space.writer.loops(space.extents[-1:]) as along:
        space.store("target", [*at, *along], {}, tir.constant(value, space.views["target"].dtype))


def _fill_own_part(writer: Writer, spaces: Sequence[Space], value: float) -> None:
    """Each thread fills the runs in its part of the tensor, which it is likely to read next."""
    with writer.b.each_thread(PARTS) as (start, end):
        for space in spaces:
            view = space.views["target"]
            with writer.loops(space.extents[:-1]) as at:
                offset = (writer.size(view.offset) + space.offset("target", [*at, 0])) * np.dtype(view.dtype).itemsize
                part = at_most(tir.tir.truncdiv(offset * PARTS, writer.size(view.storage.size)), PARTS - 1)
                with writer.b.when(tir.tir.And(start <= (part := writer.b.hidden(part)), part < end)):
                    _fill_run(space, at, value)


def write_fill(writer: Writer, value: float, targets: Sequence[View]) -> None:
    spaces = [_space(writer, target, {"target": target}) for target in targets]
    sizes = [dims.product(target.shape) for target in targets]
    is_large = all(isinstance(size, int) for size in sizes) and sum(map(dims.estimate, sizes)) >= _SHARED_FILL
    if writer.is_parallel and is_large and all(_is_for_memset(space, value) for space in spaces):
        _fill_own_part(writer, spaces, value)
        return
    for space, target, size in zip(spaces, targets, sizes, strict=True):
        if _is_for_memset(space, value):
            outer = space.extents[:-1]
            with writer.grid(outer or [1], size, _FILLING / writer.machine.lanes) as at:
                _fill_run(space, at[: len(outer)], value)
        else:
            for at, lanes in _vectors(space, _FILLING):
                space.store("target", at, lanes, tir.constant(value, target.dtype, math.prod(lanes.values())))


def _gathered(space: Space, indices: ViewKey, data: View, axis: int, at: Sequence[Expr], lanes: Lanes) -> Expr:
    writer = space.writer
    if any(space.strides[indices][along] for along, count in lanes.items() if count > 1):
        steps = (dict(zip(lanes, step, strict=True)) for step in itertools.product(*map(range, lanes.values())))
        places = ([start + step.get(a, 0) for a, start in enumerate(at)] for step in steps)
        parts = [_gathered(space, indices, data, axis, place, {}) for place in places]
        return tir.shuffle(parts, range(len(parts)))
    index = limited("max", tir.cast(space.load(indices, at, {}), "int64"), tir.index(0))
    index = writer.b.let(at_most(index, writer.size(data.shape[axis]) - 1))
    return space.load("data", at, lanes, index * writer.size(data.strides[axis]))


def _gathering_vectors(space: Space, indices: ViewKey) -> Iterator[tuple[list[Expr], Lanes]]:
    return _vectors(space, 16, 1) if space.strides[indices][-1] else _vectors(space, 2)


@ANCHORED.writes(ops.Take)
def write_take(writer: Writer, kernel: Kernel, node: ops.Take) -> None:
    data, indices = (writer.views[source] for source in node.inputs)
    views = {**epilogue_views(writer, kernel), **take_views(node, data, indices)}
    space = _space(writer, writer.views[kernel.result], views)
    for at, lanes in _gathering_vectors(space, "indices"):
        space.finish(kernel, at, lanes, _gathered(space, "indices", data, node.axis, at, lanes))


@ANCHORED.writes(Interpolation)
def write_interpolation(writer: Writer, kernel: Kernel, node: Interpolation) -> None:
    data, *vectors = (writer.views[source] for source in node.inputs)
    views = {**epilogue_views(writer, kernel), "data": take_views(node, data, vectors[0])["data"]}
    views |= {f"vector{n}": take_views(node, data, vector)["indices"] for n, vector in enumerate(vectors)}
    space = _space(writer, writer.views[kernel.result], views)
    for at, lanes in _gathering_vectors(space, "vector0"):
        rows = (_gathered(space, f"vector{n}", data, node.axis, at, lanes) for n in range(0, len(vectors), 2))
        terms = (rounded_product(row, space.load(f"vector{2 * n + 1}", at, lanes)) for n, row in enumerate(rows))
        space.finish(kernel, at, lanes, functools.reduce(tir.tir.Add, terms))


@ANCHORED.writes(ops.Count)
def write_count(writer: Writer, kernel: Kernel, node: ops.Count) -> None:
    space = Space(writer, node.shape, epilogue_views(writer, kernel))
    with writer.loops(space.extents) as at:
        space.finish(kernel, at, {}, tir.as_index(at[0] + writer.size(node.start)))
