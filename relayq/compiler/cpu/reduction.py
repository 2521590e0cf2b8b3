"""These kernels reduce an elementwise expression along axes. RMS norm is here too, since it sums a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, dims, ops
from ...ir.dims import ceil_div
from ..codegen.expressions import COMBINE
from ..codegen.loops import epilogue_views
from ..fusion import Kernel
from .access import floor_power_of_two, power_of_two_pieces
from .accumulators import across_lanes, new_accumulators
from .space import Space
from .writer import ANCHORED, Writer


@dataclass(frozen=True)
class _Run:
    start: Expr
    lanes: int
    count: Expr  # It has so many vectors.


def _runs(writer: Writer, length: Dim) -> list[_Run]:
    """They cover a row once, each with narrower vectors than the last."""
    vector = writer.machine.lanes
    if isinstance(length, int) and not writer.takes_sizes:
        whole, rest = divmod(length, width := floor_power_of_two(min(length, 4 * vector)))
        ends = (_Run(whole * width + piece.start, len(piece), 1) for piece in power_of_two_pieces(rest, width))
        return [_Run(0, width, whole), *ends]
    runs, size, done = list[_Run](), writer.size(length), 0
    for lanes in (4 * vector, vector, 1):
        runs.append(_Run(done, lanes, count := writer.b.let(tir.tir.truncdiv(size - done, lanes))))
        if writer.relies_on_multiple(length, lanes):
            break
        done = writer.b.let(done + count * lanes)
    return runs


@ANCHORED.writes(ops.Reduction)
def write_reduction(writer: Writer, kernel: Kernel, node: ops.Reduction) -> None:
    b, [source], vector = writer.b, node.inputs, writer.machine.lanes
    # A softmax gets its NaN from the sum, so its maximum can drop them.
    combine = tir.tir.Max if isinstance(node, ops.Max) and node.in_softmax else COMBINE[node.op]
    views = epilogue_views(writer, kernel) | {x: writer.views[x] for x in kernel.operands(source)}
    space = Space(writer, source.shape, views)
    extents, last = space.extents, len(space.extents) - 1
    reduced = [axis for axis, stride in enumerate(space.strides[kernel.result]) if not stride]
    outer = [axis for axis in reduced if axis != last]
    counts = [1 if axis in reduced else extent for axis, extent in enumerate(extents)]
    work = dims.product(source.shape), (2 + len(kernel.inlined) / 2) / vector

    def totals_of(at: Sequence[Expr], runs: Sequence[_Run]) -> list[Buffer]:
        totals = [new_accumulators(b, node.dtype, run.lanes, op=node.op) for run in runs]
        with writer.loops([extents[axis] for axis in outer]) as turns:
            row = [turns[outer.index(axis)] if axis in outer else at[axis] for axis in range(last)]
            for total, run in zip(totals, runs, strict=True):
                with b.loop(run.count) as turn:
                    value = space.evaluate(kernel, source, [*row, run.start + turn * run.lanes], {last: run.lanes})
                    b.store(total, 0, combine(value, tir.load(total, 0)), 1)
        return totals

    if last in reduced:
        with writer.grid(counts, *work) as at:
            first, *others = totals_of(at, _runs(writer, extents[last]))
            value = across_lanes(b, combine, first)
            for total in others:
                value = b.let(combine(value, across_lanes(b, combine, total)))
            space.finish(kernel, at, {}, value)
        return
    for width in writer.widths(extents[last], 4 * vector, vector):
        with writer.grid([*counts[:-1], ceil_div(extents[last], width)], *work) as at:
            at[last] = b.let(writer.tile_start(at[last], width, extents[last]))
            [total] = totals_of(at, [_Run(at[last], width, 1)])
            space.finish(kernel, at, {last: width}, tir.load(total, 0))


@ANCHORED.writes(ops.RmsNorm)
def write_rms_norm(writer: Writer, kernel: Kernel, node: ops.RmsNorm) -> None:
    b, (data, weight), vector = writer.b, (writer.views[x] for x in node.inputs), writer.machine.lanes
    space = Space(writer, node.shape, epilogue_views(writer, kernel) | {"data": data, "weight": weight}, separate=1)
    *rows, length = space.extents
    last = len(rows)
    with writer.grid(rows, dims.product(node.shape), (4 + len(kernel.inlined) / 2) / vector) as row:

        def squares(run: _Run) -> Expr:
            total = new_accumulators(b, node.dtype, run.lanes)
            with b.loop(run.count) as turn:
                x = b.let(space.load("data", [*row, run.start + turn * run.lanes], {last: run.lanes}))
                b.store(total, 0, x * x + tir.load(total, 0), 1)
            return across_lanes(b, tir.tir.Add, total)

        first, *others = map(squares, _runs(writer, length))
        mean = sum(others, first) / tir.cast(tir.as_index(writer.size(length)), node.dtype)
        factor = b.let(tir.like(1, mean) / tir.tir.sqrt(mean + tir.like(node.epsilon, mean)))
        for width in writer.widths(length, 4 * vector, vector):
            with writer.loops([ceil_div(length, width)]) as [tile]:
                at, lanes = [*row, b.let(writer.tile_start(tile, width, length))], {last: width}
                value = space.load("data", at, lanes) * tir.splat(factor, width) * space.load("weight", at, lanes)
                space.finish(kernel, at, lanes, value)
