"""Writes ops that treat each row apart, such as those of a norm and the quantize after it, as one kernel.

A group of threads takes a row. Each thread has the same elements in every op, and all compute the row's reductions.
So a thread reads back only what it stored itself, and needs no barrier for that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ...compat import dtype_of, tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, dims, ops
from ...ir.dims import ceil_div
from ..codegen.expressions import COMBINE
from ..codegen.loops import epilogue_views
from ..fusion import Kernel
from ..schedule.row_groups import row_space
from . import intrinsics
from .writer import ANCHORED, THREADS, WARP, Run, Space, Writer, at_most, int32, run_length


class _ThreadGroup:
    """The threads of one row. Groups past the end repeat the last row, since all must reach the shuffles."""

    def __init__(self, writer: Writer, rows: Dim, longest: int) -> None:
        self.writer, self.size = writer, min(1 << (ceil_div(longest, 4) - 1).bit_length(), THREADS)
        writer.blocks = ceil_div(rows, groups := THREADS // self.size)
        own, self._rank = writer.unravel(writer.b.thread, [groups, self.size])
        self._row = writer.b.let(at_most(writer.b.block * groups + own, writer.size(rows) - 1))

    def at(self, space: Space, element: Expr) -> list[Expr]:
        return [*self.writer.unravel(self._row, space.extents[:-1]), element]

    @contextlib.contextmanager
    def own_runs(self, space: Space) -> Iterator[tuple[list[Expr], int]]:
        writer, length = self.writer, space.extents[-1]
        if length == 1:
            yield self.at(space, 0), 1
            return
        count = run_length(length, 4)
        with writer.loops([ceil_div(length, self.size * count)]) as [turn]:
            start = writer.b.let(int32((turn * self.size + self._rank) * count))
            with writer.below(start, length, self.size * count):
                yield self.at(space, start), count

    def _across(self, combine: Callable[[Expr, Expr], Expr], total: Buffer) -> None:
        """Reduces in place, since TVM's analyzer would expand a chain of bound maxima, in exponential time."""
        b, warps = self.writer.b, self.size // WARP
        for level in range(min(self.size, WARP).bit_length() - 1):
            b.store(total, 0, combine(own := tir.load(total, 0), intrinsics.from_partner(b, own, 1 << level)))
        if warps < 2:
            return
        partial, warp = b.local(dtype_of(tir.load(total, 0)), THREADS // WARP, "shared"), b.let(b.thread // WARP)
        with b.when(b.thread % WARP < 1):
            b.store(partial, warp, tir.load(total, 0))
        b.barrier()
        b.store(total, 0, tir.load(partial, first := b.let(warp & -warps)))
        for other in range(1, warps):
            b.store(total, 0, combine(tir.load(total, 0), tir.load(partial, first + other)))

    def reduced(self, op: str, dtype: str, space: Space, run_at: Callable[[list[Expr], int], Run]) -> Expr:
        """Reduces the row, and returns the result in every thread of the group."""
        b, total = self.writer.b, self.writer.filled(dtype, 1, ops.identity(op, dtype))
        with self.own_runs(space) as (at, count):
            run = run_at(at, count)
            with b.loop(count, "unrolled") as lane:
                b.store(total, 0, COMBINE[op](run(lane), tir.load(total, 0)))
        if space.extents[-1] != 1:
            self._across(COMBINE[op], total)
        return b.let(tir.load(total, 0))


def _rms_norm(group: _ThreadGroup, kernel: Kernel, node: ops.RmsNorm) -> None:
    writer, (data, weight) = group.writer, (group.writer.views[x] for x in node.inputs)
    space = Space(writer, node.shape, epilogue_views(writer, kernel) | {"data": data, "weight": weight}, separate=1)

    def squares(at: list[Expr], count: int) -> Run:
        x = space.load("data", at, count)
        return lambda lane: x(lane) * x(lane)

    total = group.reduced("sum", node.dtype, space, squares)
    mean = total / tir.cast(int32(writer.size(node.shape[-1])), node.dtype) + tir.like(node.epsilon, total)
    factor = writer.b.let(tir.like(1, total) / tir.tir.sqrt(mean))
    with group.own_runs(space) as (at, count):
        x, scale = space.load("data", at, count), space.load("weight", at, count)
        space.finish(kernel, at, count, lambda lane: x(lane) * factor * scale(lane))


def _reduction(group: _ThreadGroup, kernel: Kernel, node: ops.Reduction) -> None:
    writer, [source] = group.writer, node.inputs
    views = epilogue_views(writer, kernel) | {x: writer.views[x] for x in kernel.operands(source)}
    space = Space(writer, source.shape, views, separate=1)
    total = group.reduced(node.op, node.dtype, space, lambda at, count: space.evaluate(kernel, source, at, count))
    space.finish(kernel, group.at(space, 0), 1, lambda lane: total)


def write_rows(writer: Writer, kernels: Sequence[Kernel]) -> None:
    longest = max(1, *(dims.estimate(row_space(kernel)[-1]) for kernel in kernels))
    group = _ThreadGroup(writer, dims.product(row_space(kernels[0])[:-1]), longest)
    for kernel in kernels:
        if isinstance(kernel.anchor, ops.RmsNorm):
            _rms_norm(group, kernel, kernel.anchor)
        elif isinstance(kernel.anchor, ops.Reduction):
            _reduction(group, kernel, kernel.anchor)
        else:
            space = Space(writer, kernel.result.shape, epilogue_views(writer, kernel), separate=1)
            with group.own_runs(space) as (at, count):
                space.finish(kernel, at, count)


@ANCHORED.writes(ops.RmsNorm)
def write_rms_norm(writer: Writer, kernel: Kernel, node: ops.RmsNorm) -> None:
    write_rows(writer, [kernel])
