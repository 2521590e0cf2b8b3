"""Sums, maxima and minima along axes, of an elementwise expression."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import ops
from ..expressions import COMBINE, identity
from ..fusion import Kernel
from ..loops import ceil_div, epilogue_views
from .access import floor_power_of_two, power_of_two_pieces
from .writer import ANCHORED, Lanes, Space, Writer, tile_start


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

    def accumulator(lanes: int) -> Buffer:
        total = b.local(tir.vector_dtype(node.dtype, lanes), 1)
        b.store(total, 0, tir.constant(identity(node.op, node.dtype), node.dtype, lanes), 1)
        return total

    def accumulate(total: Buffer, at: Sequence[Expr], lanes: Lanes) -> None:
        b.store(total, 0, combine(space.evaluate(kernel, source, at, lanes), tir.load(total, 0)), 1)

    def across_lanes(total: Buffer) -> Expr:
        value = tir.load(total, 0)
        while (half := tir.lanes_of(value) // 2) > 0:
            value = b.let(combine(tir.shuffle([value], range(half)), tir.shuffle([value], range(half, 2 * half))))
        return value

    counts = [1 if axis in reduced else extent for axis, extent in enumerate(extents)]
    counts[last] = 1 if along_lanes else ceil_div(extents[last], width)
    with writer.grid(counts, source.size * (2 + len(kernel.inlined) / 2) / writer.machine.lanes) as at:
        at[last] = 0 if along_lanes else b.let(tile_start(at[last], width, extents[last]))
        whole, rest = divmod(extents[last], width) if along_lanes else (1, 0)
        pieces = power_of_two_pieces(rest, width)
        totals = [accumulator(lanes) for lanes in (width, *map(len, pieces))]
        with writer.loops([extents[axis] for axis in outer]) as steps:
            row = [steps[outer.index(axis)] if axis in outer else at[axis] for axis in range(last)]
            with b.loop(whole) as step:
                accumulate(totals[0], [*row, at[last] + step * width], {last: width})
            for total, piece in zip(totals[1:], pieces, strict=True):
                accumulate(total, [*row, whole * width + piece.start], {last: len(piece)})
        value = across_lanes(totals[0]) if along_lanes else tir.load(totals[0], 0)
        for total in totals[1:]:
            value = b.let(combine(value, across_lanes(total)))
        space.finish(kernel, at, {} if along_lanes else {last: width}, value)
