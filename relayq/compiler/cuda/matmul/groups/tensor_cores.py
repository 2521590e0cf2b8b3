"""Multiplies groups with `mma`. A warp takes one panel, and tiles of 8 rows, which are the instruction's columns.

Lane `4 * quad + part` supplies its part of row `quad` of a tile, and gets the sums of rows `2 * part` and the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .....compat import tir
from .....compat.tir import Buffer, Expr
from .....ir.dims import ceil_div
from ... import intrinsics
from ...writer import WARP, at_most, int32
from .panels import DOT, PANEL, PARTS, QUAD
from .rows import Rows, sharing_warps
from .weights import LaneWeights, load_vector

_TILE, _PAIR = 8, 2
_SLOTS = 3  # k-iterations of data in shared memory


class _Data:
    """Reads a k-iteration's data where it lies."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.writer, self.b = rows, rows.writer, rows.writer.b

    def part(self, row: Expr, iteration: Expr, chunk: Expr, part: Expr) -> Buffer:
        return self.rows.part(row, iteration, chunk, part)

    def pair(self, pair: Expr, iteration: Expr, group: Expr, is_sum: bool = False) -> Buffer:
        """Loads the scales or the sums of a group in a pair of rows."""
        values = self.b.local("int32" if is_sum else "float32", _PAIR)
        with self.b.loop(_PAIR, "unrolled") as n:
            self.b.store(values, n, tir.load(*self.rows.group_at(pair * _PAIR + n, iteration, group, is_sum)))
        return values


class _SharedData(_Data):
    """Holds data as (slot, chunk, row, word), and scales and sums as (slot, group, row), so no read has a conflict."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        panels = rows.panels
        self._size, self._groups = rows.height * panels.depth // DOT, rows.height * panels.iteration_groups
        self._words = self.b.local("int32", _SLOTS * self._size, "shared")
        kinds = {False: "float32", True: "int32"} if panels.zero_points else {False: "float32"}
        self._by_group = {key: self.b.local(dtype, _SLOTS * self._groups, "shared") for key, dtype in kinds.items()}
        self._slot: Expr = 0
        for early in range(_SLOTS - 1):
            if early < panels.iterations:
                self._fetch(early, early)
            intrinsics.commit_copies(self.b)

    @contextlib.contextmanager
    def _own(self, count: int) -> Iterator[Expr]:
        """Opens a loop over this thread's share of `count` copies."""
        step = self.writer.threads
        with self.b.loop(ceil_div(count, step), "unrolled") as turn:
            place = self.b.let(turn * step + self.b.thread)
            with self.writer.below(place, count, step):
                yield place

    def _fetch(self, iteration: Expr, slot: Expr) -> None:
        b, rows, run = self.b, self.rows, self.rows.load_words
        with self._own(self._size // run) as place:
            in_a_chunk = rows.panels.chunk // DOT // run
            chunk, row, vector = self.writer.unravel(
                place, [rows.panels.depth // rows.panels.chunk, rows.height, in_a_chunk]
            )
            data, number = rows.vector_at(row, iteration, chunk * in_a_chunk + vector, run)
            target = tir.address(self._words, slot * self._size + place * run)
            intrinsics.copy_async(b, target, tir.address(data, number * run), run * DOT)
        with self._own(self._groups) as place:
            group, row = self.writer.unravel(place, [rows.panels.iteration_groups, rows.height])
            for is_sum, shared in self._by_group.items():
                source = tir.address(*rows.group_at(row, iteration, group, is_sum))
                intrinsics.copy_async(b, tir.address(shared, slot * self._groups + place), source, 4)

    def advance(self, iteration: Expr) -> None:
        """Waits for this k-iteration's data, and starts to fetch a later one's in place of the last one's."""
        b, later = self.b, int32(iteration + _SLOTS - 1)
        intrinsics.wait_for_copies(b, _SLOTS - 2)
        b.barrier()
        with b.when(later < self.rows.panels.iterations):
            self._fetch(later, b.let(tir.tir.truncmod(later, _SLOTS)))
        intrinsics.commit_copies(b)
        self._slot = b.let(tir.tir.truncmod(iteration, _SLOTS))

    def part(self, row: Expr, iteration: Expr, chunk: Expr, part: Expr) -> Buffer:
        count = self.rows.panels.chunk_words
        vector = self._slot * (self._size // count) + (chunk * self.rows.height + row) * PARTS + part
        load_vector(self.writer, words := self.b.local("int32", count), 0, self._words, vector, count)
        return words

    def pair(self, pair: Expr, iteration: Expr, group: Expr, is_sum: bool = False) -> Buffer:
        values = self.b.local("int32" if is_sum else "float32", _PAIR)
        vector = self._slot * (self._groups // _PAIR) + group * (self.rows.height // _PAIR) + pair
        load_vector(self.writer, values, 0, self._by_group[is_sum], vector, _PAIR)
        return values


class _Warp:
    """Holds totals as (tile, channel, row of the pair)."""

    def __init__(self, rows: Rows, panel: Expr) -> None:
        self.rows, self.writer, self.b, self.tiles = rows, rows.writer, rows.writer.b, rows.height // _TILE
        lane = self.b.let(self.b.thread % WARP)
        self.quad, self.part = self.writer.unravel(lane, [PANEL // QUAD, PARTS])
        self.weights = LaneWeights(self.writer, rows.panels, panel, lane)
        self.totals = self.writer.filled("float32", self.tiles * QUAD * _PAIR)

    def _multiply_chunk(self, sums: Buffer, data: Buffer, chunk: Expr) -> None:
        """An instruction takes two words of each lane, or for a group of 16 one and a zero."""
        words = self.rows.panels.chunk_words
        taken, zero = range(min(words, 2)), [int32(0)] * (words == 1)
        with self.writer.loops([ceil_div(words, 2), QUAD // 2], "unrolled") as (half, pair):
            weights = [self.weights.dot(chunk, 2 * half + k, 2 * pair + n) for k in taken for n in (0, 1)]
            upper, lower = (tir.address(sums, (2 * pair + n) * _PAIR) for n in (0, 1))
            columns = [tir.load(data, 2 * half + k) for k in taken]
            intrinsics.mma(self.b, upper, lower, weights + 2 * zero, columns + zero, is_unsigned=False)

    def multiply(self, data: _Data, iteration: Expr) -> None:
        writer, b, panels, weights = self.writer, self.b, self.rows.panels, self.weights
        chunks = panels.group_size // panels.chunk
        with writer.loops([panels.iteration_groups, self.tiles], "unrolled") as (group, tile):
            sums, pair = b.local("int32", QUAD * _PAIR), tile * PARTS + self.part
            data_sums = data.pair(pair, iteration, group, is_sum=True) if panels.zero_points else None
            with writer.loops([QUAD, _PAIR], "unrolled") as (channel, n):
                data_sum = None if data_sums is None else tir.load(data_sums, n)
                b.store(sums, channel * _PAIR + n, weights.first_sum(group, channel, data_sum))
            with b.loop(chunks, "unrolled") as within:
                chunk = group * chunks + within
                self._multiply_chunk(sums, data.part(tile * _TILE + self.quad, iteration, chunk, self.part), chunk)
            scales = data.pair(pair, iteration, group)
            with writer.loops([QUAD, _PAIR], "unrolled") as (channel, n):
                slot, own = (tile * QUAD + channel) * _PAIR + n, tir.load(sums, channel * _PAIR + n)
                weights.add(self.totals, slot, own, group, channel, tir.load(scales, n))

    @contextlib.contextmanager
    def own_rows(self) -> Iterator[tuple[Expr, Buffer]]:
        """Opens a loop over this lane's rows, and yields each with its four totals."""
        with self.writer.loops([self.tiles, _PAIR], "unrolled") as (tile, n):
            quad = self.b.local("float32", QUAD)
            with self.b.loop(QUAD, "unrolled") as channel:
                self.b.store(quad, channel, tir.load(self.totals, (tile * QUAD + channel) * _PAIR + n))
            yield tile * _TILE + self.part * _PAIR + n, quad


def write_one_panel(rows: Rows) -> None:
    """The warps share the panel's k-iterations, so that a short prompt fills the GPU. No two read the same data."""
    writer, b, warps = rows.writer, rows.writer.b, sharing_warps(rows, 1)
    writer.threads, number = warps * WARP, b.let(b.thread // WARP)
    warp = _Warp(rows, rows.first_channel // PANEL)
    for iteration in warp.weights.iterations(number, warps):
        warp.multiply(_Data(rows), iteration)
    shared = rows.partial_sums()
    with warp.own_rows() as (row, quad):
        writer.copy(shared, (number * rows.height + row) * PANEL + warp.quad * QUAD, quad, 0, QUAD, QUAD)
    rows.finish_sums(shared, warp.weights)


def write_panels(rows: Rows) -> None:
    """Each warp has a panel of its own, and all share the data."""
    writer, b = rows.writer, rows.writer.b
    writer.threads, first = rows.width // PANEL * WARP, b.let(b.thread // WARP * PANEL)
    warp = _Warp(rows, b.let(at_most((rows.first_channel + first) // PANEL, rows.panels.count - 1)))
    data = _SharedData(rows)
    for iteration in warp.weights.iterations(0, 1):
        data.advance(iteration)
        warp.multiply(data, iteration)
    with warp.own_rows() as (row, quad):
        rows.finish(row, first + warp.quad * QUAD, lambda n: warp.weights.result(tir.load(quad, n)))
