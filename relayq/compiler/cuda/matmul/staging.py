"""Brings the slabs of a product's operands into shared memory, a few steps before they are multiplied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Dim
from .. import intrinsics
from ..writer import Writer, int32, widest_access
from .gather import Gather, Matrix
from .warps import QUAD, SLAB, MultiplyAdd, slab_position

_LEAST_ASYNC_BYTES = 4


class Stage:
    """One operand's `slots` slabs. Where `cp.async` can't fetch them, they pass through registers."""

    def __init__(self, writer: Writer, matrix: Matrix, rows: int, slots: int, micro: MultiplyAdd) -> None:
        self.writer, self.size, self.word = writer, rows * SLAB, micro.word
        self.shared = writer.b.local(micro.word, slots * self.size, "shared")
        self._rows_per_turn = writer.threads // (SLAB // QUAD)
        self._first_row, self._quad = writer.unravel(writer.b.thread, [self._rows_per_turn, SLAB // QUAD])
        self._gather = Gather(writer, matrix, micro, rows // self._rows_per_turn, self._row)
        self.is_async = writer.device.copies_async and self._gather.bytes_per_load >= _LEAST_ASYNC_BYTES
        self._registers = None if self.is_async else writer.b.local(micro.word, self._gather.count * QUAD)

    def _row(self, turn: Expr) -> Expr:
        return self._first_row + turn * self._rows_per_turn

    def _place(self, slot: Expr, turn: Expr) -> Expr:
        return slot * self.size + slab_position(self.writer.b.let(self._row(turn)), self._quad)

    def start(self, step: Expr, slot: Expr) -> None:
        quad = step * (SLAB // QUAD) + self._quad
        if self.is_async:
            self._gather.into_shared(self.shared, lambda turn: self._place(slot, turn), quad)
        else:
            self._gather.into_registers(self._registers, quad)

    def finish(self, slot: Expr) -> None:
        if not self.is_async:
            with self.writer.b.loop(self._gather.count, "unrolled") as turn:
                place, width = self.writer.b.let(self._place(slot, turn)), widest_access(self.word, QUAD)
                self.writer.copy(self.shared, place, self._registers, turn * QUAD, QUAD, width)


def pipeline(
    writer: Writer, stages: Sequence[Stage], ahead: int, first: Expr, count: Expr, most: Dim
) -> Iterator[Expr]:
    """Opens the loop over `count` steps from `first`, of which there are at `most`. Gives the slot that is ready."""
    b, is_async = writer.b, any(stage.is_async for stage in stages)

    def exists(turn: Expr | int) -> Expr | bool:
        return True if isinstance(turn + count, int) else int32(turn) < count

    def commit() -> None:
        if is_async:
            intrinsics.commit_copies(b)

    for early in range(ahead):
        with b.when(exists(early)):
            for stage in stages:
                stage.start(first + early, early)
            for stage in stages:
                stage.finish(early)
        commit()
    with b.loop(count) as turn:
        if is_async:
            intrinsics.wait_for_copies(b, ahead - 1)
        # Now every warp has this turn's slabs, and is done with the last turn's, which the next fetch replaces.
        b.barrier()
        later, fetches = turn + ahead, stages if most != ahead else ()
        slot, ready = (b.let(tir.tir.truncmod(int32(x), ahead + 1)) for x in (later, turn))
        with b.when(exists(later)):
            for stage in fetches:
                stage.start(first + later, slot)
        commit()
        yield ready
        with b.when(exists(later)):
            for stage in fetches:
                stage.finish(slot)
