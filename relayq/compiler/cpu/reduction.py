"""Sums, maxima and minima along axes, of an elementwise expression; and RMS norm, which sums a row and scales it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import ops
from ..expressions import COMBINE
from ..fusion import Kernel
from ..loops import ceil_div, epilogue_views
from .access import floor_power_of_two, power_of_two_pieces
from .writer import ANCHORED, Lanes, Space, Writer, tile_start


def _accumulator(b: tir.Builder, op: str, dtype: str, lanes: int) -> Buffer:
    total = b.local(tir.vector_dtype(dtype, lanes), 1)
    b.store(total, 0, tir.constant(ops.identity(op, dtype), dtype, lanes), 1)
    return total


def _across_lanes(b: tir.Builder, combine: Callable[[Expr, Expr], Expr], total: Buffer) -> Expr:
    value = tir.load(total, 0)
    while (half := tir.lanes_of(value) // 2) > 0:
        value = b.let(combine(tir.shuffle([value], range(half)), tir.shuffle([value], range(half, 2 * half))))
    return value


@ANCHORED.writes(ops.Reduction)
def write_reduction(writer: Writer, kernel: Kernel, node: ops.Reduction) -> None:
    b, [source] = writer.b, node.inputs
    # A softmax gets its NaN from the sum, so its maximum can drop them.
    combine = tir.tir.Max if isinstance(node, ops.Max) and node.in_softmax else COMBINE[node.op]
    views = epilogue_views(writer, kernel) | {x: writer.views[x] for x in kernel.operands(source)}
    space = Space(writer, source.dims, views)
    extents, last = space.extents, len(space.extents) - 1
    reduced = [axis for axis, stride in enumerate(space.strides[kernel.result]) if not stride]
    width = floor_power_of_two(min(extents[last], 4 * writer.machine.lanes))
    along_lanes = last in reduced
    outer = [axis for axis in reduced if axis != last]

    def accumulate(total: Buffer, at: Sequence[Expr], lanes: Lanes) -> None:
        b.store(total, 0, combine(space.evaluate(kernel, source, at, lanes), tir.load(total, 0)), 1)

    counts = [1 if axis in reduced else extent for axis, extent in enumerate(extents)]
    counts[last] = 1 if along_lanes else ceil_div(extents[last], width)
    with writer.grid(counts, source.size * (2 + len(kernel.inlined) / 2) / writer.machine.lanes) as at:
        at[last] = 0 if along_lanes else b.let(tile_start(at[last], width, extents[last]))
        whole, rest = divmod(extents[last], width) if along_lanes else (1, 0)
        pieces = power_of_two_pieces(rest, width)
        totals = [_accumulator(b, node.op, node.dtype, lanes) for lanes in (width, *map(len, pieces))]
        with writer.loops([extents[axis] for axis in outer]) as steps:
            row = [steps[outer.index(axis)] if axis in outer else at[axis] for axis in range(last)]
            with b.loop(whole) as step:
                accumulate(totals[0], [*row, at[last] + step * width], {last: width})
            for total, piece in zip(totals[1:], pieces, strict=True):
                accumulate(total, [*row, whole * width + piece.start], {last: len(piece)})
        value = _across_lanes(b, combine, totals[0]) if along_lanes else tir.load(totals[0], 0)
        for total in totals[1:]:
            value = b.let(combine(value, _across_lanes(b, combine, total)))
        space.finish(kernel, at, {} if along_lanes else {last: width}, value)


@ANCHORED.writes(ops.RmsNorm)
def write_rms_norm(writer: Writer, kernel: Kernel, node: ops.RmsNorm) -> None:
    b, (data, weight) = writer.b, (writer.views[x] for x in node.inputs)
    space = Space(writer, node.dims, epilogue_views(writer, kernel) | {"data": data, "weight": weight}, separate=1)
    *rows, length = space.extents
    last, width = len(rows), floor_power_of_two(min(length, 4 * writer.machine.lanes))
    with writer.grid(rows, node.size * (4 + len(kernel.inlined) / 2) / writer.machine.lanes) as row:

        def squares(start: int, lanes: int, count: int) -> Expr:
            total = _accumulator(b, "sum", node.dtype, lanes)
            with b.loop(count) as step:
                x = b.let(space.load("data", [*row, start + step * lanes], {last: lanes}))
                b.store(total, 0, x * x + tir.load(total, 0), 1)
            return _across_lanes(b, tir.tir.Add, total)

        whole, rest = divmod(length, width)
        ends = (squares(whole * width + piece.start, len(piece), 1) for piece in power_of_two_pieces(rest, width))
        total = sum(ends, squares(0, width, whole))
        factor = b.let(
            tir.like(1, total) / tir.tir.sqrt(total / tir.like(length, total) + tir.like(node.epsilon, total))
        )
        with b.loop(ceil_div(length, width)) as tile:
            at, lanes = [*row, b.let(tile_start(tile, width, length))], {last: width}
            value = space.load("data", at, lanes) * tir.splat(factor, width) * space.load("weight", at, lanes)
            space.finish(kernel, at, lanes, value)
