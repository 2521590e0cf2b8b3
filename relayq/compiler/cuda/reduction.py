"""Sums, maxima and minima of an elementwise expression: a team of threads for each result."""

from __future__ import annotations

from collections.abc import Callable

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, dims, ops
from ...ir.dims import ceil_div
from ..codegen.expressions import COMBINE
from ..codegen.loops import epilogue_views
from ..fusion import Kernel
from .writer import ANCHORED, THREADS, USUAL_SIZE, WARP, Space, Writer, at_most, run_length

_THREADS_PER_PROCESSOR = 1024


def _team_size(writer: Writer, count: Dim, length: Dim, along_rows: bool) -> int:
    """Enough to fill the GPU, and to let a warp read neighbouring elements."""
    results, runs = (max(dims.estimate(x, USUAL_SIZE), 1) for x in (count, length))
    wanted = max(writer.device.processors * _THREADS_PER_PROCESSOR // results, WARP if along_rows else 1)
    most = THREADS if along_rows or results < WARP else THREADS // WARP
    return 1 << (min(wanted, runs, most).bit_length() - 1)


def _across_team(
    writer: Writer, combine: Callable[[Expr, Expr], Expr], total: Buffer, member: Expr, team: int, neighbour: int
) -> None:
    """Leaves the team's result in its first member's `total`. Members are `neighbour` threads apart."""
    b = writer.b
    partial = b.local(tir.element_dtype(tir.load(total, 0)), THREADS, "shared") if team > 1 else None
    for half in (team >> level for level in range(1, team.bit_length())):
        with b.when(tir.tir.And(half <= member, member < 2 * half)):
            b.store(partial, b.thread, tir.load(total, 0))
        b.barrier()
        with b.when(member < half):
            b.store(total, 0, combine(tir.load(partial, b.thread + half * neighbour), tir.load(total, 0)))


@ANCHORED.writes(ops.Reduction)
def write_reduction(writer: Writer, kernel: Kernel, node: ops.Reduction) -> None:
    b, [source], combine = writer.b, node.inputs, COMBINE[node.op]
    views = epilogue_views(writer, kernel) | {x: writer.views[x] for x in kernel.operands(source)}
    space = Space(writer, source.shape, views)
    pairs = list(zip(space.extents, space.strides[kernel.result], strict=True))
    kept, reduced = [n if stride else 1 for n, stride in pairs], [1 if stride else n for n, stride in pairs]
    count, along_rows = run_length(reduced[-1], 4), reduced[-1] != 1
    reduced[-1] //= count
    results, runs = dims.product(kept), dims.product(reduced)
    team = _team_size(writer, results, runs, along_rows)
    teams = THREADS // team
    writer.blocks = ceil_div(results, teams)

    if along_rows:
        (own_team, member), neighbour = writer.unravel(b.thread, [teams, team]), 1
    else:
        (member, own_team), neighbour = writer.unravel(b.thread, [team, teams]), teams
    # Teams past the end repeat the last result, since every thread must reach the barriers.
    result = b.let(b.block * teams + own_team)
    at = writer.unravel(b.let(at_most(result, writer.size(results) - 1)), kept)
    total = b.local(node.dtype, 1)
    b.store(total, 0, tir.constant(ops.identity(node.op, node.dtype), node.dtype))
    with writer.loops([ceil_div(runs, team)]) as [turn]:
        position = b.let(turn * team + member)
        with writer.below(position, runs, team):
            *steps, last = writer.unravel(position, reduced)
            start = [corner + step for corner, step in zip(at, [*steps, last * count], strict=True)]
            run = space.evaluate(kernel, source, start, count)
            with b.loop(count, "unrolled") as lane:
                b.store(total, 0, combine(run(lane), tir.load(total, 0)))

    _across_team(writer, combine, total, member, team, neighbour)
    with b.when(result < writer.size(results)), writer.below(member, 1, team):
        space.finish(kernel, at, 1, lambda lane: tir.load(total, 0))
