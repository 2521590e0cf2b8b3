"""Writes sums, maxima and minima of an elementwise expression, with a group of threads for each result."""

from __future__ import annotations

from collections.abc import Callable

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, dims, ops
from ...ir.dims import ceil_div
from ..codegen.loops import epilogue_views
from ..fusion import Kernel
from .writer import ANCHORED, THREADS, USUAL_SIZE, WARP, Space, Writer, at_most, run_length

_THREADS_PER_PROCESSOR = 1024


def _group_size(writer: Writer, count: Dim, length: Dim, along_rows: bool) -> int:
    """Returns enough threads for each result to fill the GPU, and to let a warp read neighbouring elements."""
    results, runs = (max(dims.estimate(x, USUAL_SIZE), 1) for x in (count, length))
    wanted = max(writer.device.processors * _THREADS_PER_PROCESSOR // results, WARP if along_rows else 1)
    most = THREADS if along_rows or results < WARP else THREADS // WARP
    return 1 << (min(wanted, runs, most).bit_length() - 1)


def _across_group(
    writer: Writer, combine: Callable[[Expr, Expr], Expr], total: Buffer, rank: Expr, group: int, neighbour: int
) -> None:
    """Leaves the group's result in the `total` of its first thread. Its threads are `neighbour` threads apart."""
    b = writer.b
    partial = b.local(tir.element_dtype(tir.load(total, 0)), THREADS, "shared") if group > 1 else None
    for half in (group >> level for level in range(1, group.bit_length())):
        with b.when(tir.tir.And(half <= rank, rank < 2 * half)):
            b.store(partial, b.thread, tir.load(total, 0))
        b.barrier()
        with b.when(rank < half):
            b.store(total, 0, combine(tir.load(partial, b.thread + half * neighbour), tir.load(total, 0)))


@ANCHORED.writes(ops.Reduction)
def write_reduction(writer: Writer, kernel: Kernel, node: ops.Reduction) -> None:
    b, [source], combine = writer.b, node.inputs, writer.combiner(node.op, node.dtype)
    views = epilogue_views(writer, kernel) | {x: writer.views[x] for x in kernel.operands(source)}
    space = Space(writer, source.shape, views)
    pairs = list(zip(space.extents, space.strides[kernel.result], strict=True))
    kept, reduced = [n if stride else 1 for n, stride in pairs], [1 if stride else n for n, stride in pairs]
    count, along_rows = run_length(reduced[-1], 4), reduced[-1] != 1
    reduced[-1] //= count
    results, runs = dims.product(kept), dims.product(reduced)
    group = _group_size(writer, results, runs, along_rows)
    groups = THREADS // group
    writer.blocks = ceil_div(results, groups)

    if along_rows:
        (own_group, rank), neighbour = writer.unravel(b.thread, [groups, group]), 1
    else:
        (rank, own_group), neighbour = writer.unravel(b.thread, [group, groups]), groups
    # Groups past the end repeat the last result, since every thread must reach the barriers.
    result = b.let(b.block * groups + own_group)
    at = writer.unravel(b.let(at_most(result, writer.size(results) - 1)), kept)
    total = b.local(node.dtype, 1)
    b.store(total, 0, tir.constant(ops.identity(node.op, node.dtype), node.dtype))
    with writer.loops([ceil_div(runs, group)]) as [turn]:
        position = b.let(turn * group + rank)
        with writer.below(position, runs, group):
            *offsets, last = writer.unravel(position, reduced)
            start = [corner + offset for corner, offset in zip(at, [*offsets, last * count], strict=True)]
            run = space.evaluate(kernel, source, start, count)
            with b.loop(count, "unrolled") as lane:
                b.store(total, 0, combine(run(lane), tir.load(total, 0)))

    _across_group(writer, combine, total, rank, group, neighbour)
    with b.when(result < writer.size(results)), writer.below(rank, 1, group):
        space.finish(kernel, at, 1, lambda lane: tir.load(total, 0))
