"""Brings the k-tiles of a product's operands into shared memory, a few k-iterations before they are multiplied."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim
from .. import intrinsics
from ..writer import Writer, int32, widest_access
from .gather import Gather, Matrix
from .warps import SWIZZLE_ROWS, TILE_VECTORS, TILE_WORDS, VECTOR_WORDS, MultiplyAdd, swizzled

_LEAST_ASYNC_BYTES = 4


class Stage:
    """Brings k-tiles of one operand into slots of `shared`. Where `cp.async` can't, they pass through registers."""

    def __init__(self, writer: Writer, matrix: Matrix, rows: int, shared: Buffer, micro: MultiplyAdd) -> None:
        self.writer, self.size, self.word, self.shared = writer, rows * TILE_WORDS, micro.word, shared
        self._rows_per_turn = writer.threads // TILE_VECTORS
        self._first_row, self._vector = writer.unravel(writer.b.thread, [self._rows_per_turn, TILE_VECTORS])
        self._gather = Gather(writer, matrix, micro, rows // self._rows_per_turn, self._row)
        self.is_async = writer.device.copies_async and self._gather.bytes_per_load >= _LEAST_ASYNC_BYTES
        self._registers = None if self.is_async else writer.b.local(micro.word, self._gather.count * VECTOR_WORDS)

    def _row(self, turn: Expr) -> Expr:
        return self._first_row + turn * self._rows_per_turn

    def _place(self, slot: Expr, turn: Expr) -> Expr:
        """Whole periods of the swizzle are a constant apart, which costs no instruction."""
        rows = int32(turn * self._rows_per_turn)
        first = swizzled(self.writer.b.let(self._first_row + (rows & (SWIZZLE_ROWS - 1))), self._vector)
        return slot * self.size + first + (rows & -SWIZZLE_ROWS) * TILE_WORDS

    def start(self, iteration: Expr, slot: Expr) -> None:
        """Starts to fetch the k-tile of that k-iteration."""
        vector = iteration * TILE_VECTORS + self._vector
        if self.is_async:
            self._gather.into_shared(self.shared, functools.partial(self._place, slot), vector)
        else:
            self._gather.into_registers(self._registers, vector)

    def fill(self, iteration: Expr, slot: Expr) -> None:
        """Stores what lies outside the data. ptxas pads a `cp.async` that follows a store, so these come after all."""
        if self.is_async:
            vector = iteration * TILE_VECTORS + self._vector
            self._gather.fill_shared(self.shared, functools.partial(self._place, slot), vector)

    def finish(self, slot: Expr) -> None:
        """Stores the k-tile that `start` fetched, if it is waiting in registers."""
        if not self.is_async:
            with self.writer.b.loop(self._gather.count, "unrolled") as turn:
                place, width = self.writer.b.let(self._place(slot, turn)), widest_access(self.word, VECTOR_WORDS)
                self.writer.copy(self.shared, place, self._registers, turn * VECTOR_WORDS, VECTOR_WORDS, width)


def pipeline(
    writer: Writer, stages: Sequence[Stage], ahead: int, first: Expr, count: Expr, most: Dim
) -> Iterator[Expr]:
    """Opens the loop over `count` k-iterations from `first`, and yields the slot that is ready.

    `most` is a bound on `count` that is known now.
    """
    b, is_async = writer.b, any(stage.is_async for stage in stages)

    def exists(turn: Expr | int) -> Expr | bool:
        return True if isinstance(turn + count, int) else int32(turn) < count

    def start(own: Sequence[Stage], turn: Expr | int, slot: Expr | int) -> None:
        for step in (Stage.start, Stage.fill):
            for stage in own:
                step(stage, first + turn, slot)

    def commit() -> None:
        if is_async:
            intrinsics.commit_copies(b)

    for early in range(ahead):
        with b.when(exists(early)):
            start(stages, early, early)
            for stage in stages:
                stage.finish(early)
        commit()
    free = writer.filled("int32", 1, ahead)
    with b.loop(count) as turn:
        if is_async:
            intrinsics.wait_for_copies(b, ahead - 1)
        # Now every warp has this turn's k-tiles, and is done with the last turn's, which the next fetch replaces.
        b.barrier()
        later, fetches = turn + ahead, stages if most != ahead else ()
        slot = b.let(tir.load(free, 0))
        b.store(free, 0, ready := b.let(tir.tir.Select(slot < ahead, slot + 1, int32(0))))
        with b.when(exists(later)):
            start(fetches, later, slot)
        commit()
        yield ready
        with b.when(exists(later)):
            for stage in fetches:
                stage.finish(slot)
