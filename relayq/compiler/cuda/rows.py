"""Writes ops that treat each row apart, such as those of a norm and the quantize after it, as one kernel.

A group of threads takes a row: a warp for about a thousand elements, or more threads if rows are few. Each thread has
the same elements in every op, and all compute the row's reductions. So what one op gives the next stays in registers.
Of a row that is too long for that, a thread reads back only what it stored itself, and needs no barrier.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np

from ...compat import dtype_of, tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, Node, dims, ops
from ...ir.dims import ceil_div
from ..codegen.loops import ViewKey
from ..fusion import Kernel
from ..schedule.row_groups import row_space
from ..views import View
from . import intrinsics
from .writer import ANCHORED, THREADS, USUAL_SIZE, WARP, Run, Space, Writer, at_most, int32, run_length

_RUN = 4
_THREAD_ELEMENTS = 32  # the most of one row that a thread holds
_THREAD_BYTES = 384  # of all the rows that it holds at a time
_LINE_THREADS = 8  # whose runs fill a cache line


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _place(view: View, shape: Sequence[Dim]) -> Hashable:
    """Names the elements that a kernel over `shape` sees of a view."""
    strides = view.broadcast(shape).strides
    return view.storage, view.offset, view.dtype, strides, shape[-1] if strides[-1] else 1


def _uses(views: Mapping[Node, View], kernels: Sequence[Kernel]) -> dict[Hashable, list[int]]:
    """Returns the numbers of the kernels that touch each place. An RMS norm reads its data twice."""
    uses: dict[Hashable, list[int]] = {}
    for number, kernel in enumerate(kernels):
        again = kernel.anchor.inputs[:1] if isinstance(kernel.anchor, ops.RmsNorm) else ()
        for node in (kernel.result, *kernel.reads, *again):
            uses.setdefault(_place(views[node], row_space(kernel)), []).append(number)
    return uses


class _ThreadGroup:
    """The threads of one row. Groups past the end repeat the last row, since all must reach the shuffles."""

    def __init__(self, writer: Writer, kernels: Sequence[Kernel], private: Collection[Node]) -> None:
        self.writer, self.private, rows = writer, private, dims.product(row_space(kernels[0])[:-1])
        lengths = [row_space(kernel)[-1] for kernel in kernels]
        longest = max(1, *map(dims.estimate, lengths))
        to_fill = ceil_div(writer.device.processors * THREADS, max(dims.estimate(rows, USUAL_SIZE), 1))
        wanted = max(ceil_div(longest, _THREAD_ELEMENTS), to_fill, _LINE_THREADS)
        self.size = _power_of_two(min(wanted, ceil_div(longest, _RUN), THREADS))
        writer.blocks = ceil_div(rows, groups := THREADS // self.size)
        own, self.rank = writer.unravel(writer.b.thread, [groups, self.size])
        self.row = writer.b.let(at_most(writer.b.block * groups + own, writer.size(rows) - 1))
        self.uses, self.held = _uses(writer.views, kernels), dict[Hashable, Buffer]()
        is_fixed = all(isinstance(length, int) for length in lengths)
        self.holds_rows = is_fixed and self._most_bytes(kernels) * ceil_div(longest, self.size) <= _THREAD_BYTES

    def _most_bytes(self, kernels: Sequence[Kernel]) -> int:
        """Returns the most bytes for each element that pass from one kernel to a later one. Each takes a register."""
        views, spans = self.writer.views, {}
        for kernel in kernels:
            for view in (views[x] for x in (kernel.result, *kernel.reads) if x.shape[-1:] not in ((), (1,))):
                uses = self.uses[place := _place(view, row_space(kernel))]
                spans[place] = range(uses[0], max(uses[-1], uses[0] + (len(uses) > 1))), np.dtype(view.dtype).itemsize
        live = (sum(max(size, 4) for span, size in spans.values() if n in span) for n in range(len(kernels)))
        return max(4, *live)

    def across(self, combine: Callable[[Expr, Expr], Expr], total: Buffer) -> None:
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


class _Row(Space):
    """One kernel's row. It keeps in registers what is used again, and reads there what was kept."""

    def __init__(self, group: _ThreadGroup, kernel: Kernel) -> None:
        writer, shape = group.writer, row_space(kernel)
        super().__init__(writer, shape, {x: writer.views[x] for x in (kernel.result, *kernel.reads)}, separate=1)
        self.group, self.count, self._turn = group, run_length(shape[-1], _RUN), 0
        self._places = {key: _place(view, shape) for key, view in self.views.items()}
        self._turns, self._new = ceil_div(shape[-1], group.size * self.count), dict[Hashable, Buffer]()
        for key, place in self._places.items():
            # A thread that has no element of a row loads nothing, but it does compute each result for the whole row.
            may_hold = group.holds_rows if self.strides[key][-1] else key is kernel.result
            if may_hold and len(group.uses[place]) > 1 and place not in group.held:
                size = dims.estimate(self._turns) * self.count if self.strides[key][-1] else 1
                self._new[place] = self._registers(key, size)

    def _slot(self, key: ViewKey, lane: Expr) -> Expr:
        return self._turn * self.count + lane if self.strides[key][-1] else 0

    def _keep(self, key: ViewKey, count: int, run: Run) -> None:
        if (registers := self._new.pop(self._places[key], None)) is not None:
            with self.writer.b.loop(count, "unrolled") as lane:
                self.writer.b.store(registers, self._slot(key, lane), run(lane))
            self.group.held[self._places[key]] = registers

    def _fetch(self, key: ViewKey, at: Sequence[Expr], count: int, shift: Expr, shifts: Sequence[Dim]) -> Run:
        if (registers := self.group.held.get(self._places[key])) is not None:
            return lambda lane: tir.load(registers, self._slot(key, lane))
        self._keep(key, count, run := super()._fetch(key, at, count, shift, shifts))
        return run

    def _put(self, key: ViewKey, at: Sequence[Expr], count: int, registers: Buffer) -> None:
        self._keep(key, count, lambda lane: tir.load(registers, lane))
        if not (key in self.group.private and self._places[key] in self.group.held):
            with self.writer.b.when(bool(self.strides[key][-1]) or self.group.rank < int32(1)):
                super()._put(key, at, count, registers)

    def at(self, element: Expr) -> list[Expr]:
        return [*self.writer.unravel(self.group.row, self.extents[:-1]), element]

    @contextlib.contextmanager
    def own_runs(self) -> Iterator[list[Expr]]:
        writer, group, length = self.writer, self.group, self.extents[-1]
        if length == 1:
            yield self.at(0)
            return
        with writer.loops([self._turns], "unrolled" if group.holds_rows else "serial") as [self._turn]:
            start = writer.b.let(int32((self._turn * group.size + group.rank) * self.count))
            with writer.below(start, length, group.size * self.count):
                yield self.at(start)

    def reduced(self, op: str, dtype: str, run_at: Callable[[list[Expr]], Run]) -> Expr:
        """Reduces the row, and returns the result in every thread of the group."""
        b, combine = self.writer.b, self.writer.combiner(op, dtype)
        total = self.writer.filled(dtype, 1, ops.identity(op, dtype))
        with self.own_runs() as at:
            run = run_at(at)
            with b.loop(self.count, "unrolled") as lane:
                b.store(total, 0, combine(run(lane), tir.load(total, 0)))
        if self.extents[-1] != 1:
            self.group.across(combine, total)
        return b.let(tir.load(total, 0))


def _rms_norm(row: _Row, kernel: Kernel, node: ops.RmsNorm) -> None:
    writer, (data, weight) = row.writer, node.inputs

    def squares(at: list[Expr]) -> Run:
        x = row.load(data, at, row.count)
        return lambda lane: x(lane) * x(lane)

    total = row.reduced("sum", node.dtype, squares)
    mean = total / tir.cast(int32(writer.size(node.shape[-1])), node.dtype) + tir.like(node.epsilon, total)
    factor = writer.b.let(tir.like(1, total) / tir.tir.sqrt(mean))
    with row.own_runs() as at:
        x, scale = row.load(data, at, row.count), row.load(weight, at, row.count)
        row.finish(kernel, at, row.count, lambda lane: x(lane) * factor * scale(lane))


def _reduction(row: _Row, kernel: Kernel, node: ops.Reduction) -> None:
    total = row.reduced(node.op, node.dtype, lambda at: row.evaluate(kernel, node.inputs[0], at, row.count))
    row.finish(kernel, row.at(0), 1, lambda lane: total)


def write_rows(writer: Writer, kernels: Sequence[Kernel], private: Collection[Node] = ()) -> None:
    """Only these kernels read the `private` results, which therefore need not reach memory."""
    group = _ThreadGroup(writer, kernels, private)
    for kernel in kernels:
        row = _Row(group, kernel)
        if isinstance(kernel.anchor, ops.RmsNorm):
            _rms_norm(row, kernel, kernel.anchor)
        elif isinstance(kernel.anchor, ops.Reduction):
            _reduction(row, kernel, kernel.anchor)
        else:
            with row.own_runs() as at:
                row.finish(kernel, at, row.count)


@ANCHORED.writes(ops.RmsNorm)
def write_rms_norm(writer: Writer, kernel: Kernel, node: ops.RmsNorm) -> None:
    write_rows(writer, [kernel])
