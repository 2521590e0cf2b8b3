"""Work stealing: a thread that has done its own tasks takes the last ones of the thread before it.

Cores differ in speed, and so does one core while its other hardware thread is busy. With fixed partitions every layer
would wait for the slowest.

A task gives the same bytes if two threads run it, even at once. So the claims need no atomics, which TIR lacks, and
the code suits any thread pool.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir.dims import ceil_div

_OFFERED, _CLAIMED = 1, 2
_LINE = 64
_CLAIM_BYTES = 512  # Few tasks lie apart in so many, so that threads seldom write to one cache line.


@dataclass(frozen=True)
class Thread:
    """The running thread's own tasks are those from `start` to `end`."""

    b: tir.Builder
    start: Expr
    end: Expr
    total: Expr
    claims: Buffer
    pitch: int

    def _has(self, task: Expr, state: int) -> Expr:
        return tir.tir.EQ(tir.load(self.claims, task * self.pitch), tir.constant(state, "uint8"))

    def _set(self, task: Expr, state: int) -> None:
        self.b.store(self.claims, task * self.pitch, tir.constant(state, "uint8"))

    def _before(self, task: Expr) -> Expr:
        return self.b.hidden(tir.tir.Select(task > tir.index(0), task, self.total) - 1)

    @contextlib.contextmanager
    def tasks(self) -> Iterator[Expr]:
        """Loop over its own tasks from the first, and then over its neighbour's from the last, up to a claimed one."""
        b, none = self.b, tir.index(-1)
        upcoming, is_own = b.local("int64", 1), b.local("int64", 1)
        b.store(upcoming, 0, self.start)
        b.store(is_own, 0, tir.index(1))
        self._set(self.end - 1, _OFFERED)
        with b.while_loop(tir.load(upcoming, 0) > none):
            self._set(task := b.let(tir.load(upcoming, 0)), _CLAIMED)
            yield task
            goes_forward = b.let(tir.load(is_own, 0)) > tir.index(0)
            is_last = tir.tir.And(goes_forward, task + 1 >= self.end)
            following = b.hidden(tir.tir.Select(goes_forward, tir.tir.Min(task + 1, self.end - 1), self._before(task)))
            b.store(upcoming, 0, tir.tir.Select(self._has(following, _CLAIMED), none, following))
            with b.when(is_last):
                # A neighbour that has not begun may have no core, which is for the pool to handle.
                stolen = self._before(self.start)
                b.store(upcoming, 0, tir.tir.Select(self._has(stolen, _OFFERED), stolen, none))
                b.store(is_own, 0, tir.index(0))


@contextlib.contextmanager
def each_thread(b: tir.Builder, total: Expr | int, most: int) -> Iterator[Thread]:
    """Run the block on each thread that gets any of `total` tasks, of which there are at most `most`."""
    pitch = min(max(_CLAIM_BYTES // most, 1), _LINE)
    claims = b.local("uint8", (lines := ceil_div(most * pitch, _LINE)) * _LINE)
    with b.loop(lines) as line:
        b.store(claims, line * _LINE, tir.constant(0, "uint8", _LINE))
    with b.each_thread(total) as (start, end), b.when(start < end):
        yield Thread(b, start, end, tir.as_index(total), claims, pitch)
