"""3x3 convolution with up to four times fewer products, each of 16 bits, and exactly the same result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Node, ops
from ..fusion import Kernel
from ..loops import ceil_div, dot, epilogue_views, unravel
from .machine import CACHE_LINE, Machine
from .winograd_forms import FORMS, Form, Transform
from .writer import Space, Writer, tile_start

_VECTORS = 2  # of sums, for each tile
_WORTHWHILE = 0.8  # of the direct kernel's time; the model is rough, and larger weights crowd other layers' out
_CYCLES_PER_POINT = 2.5  # to transform one vector
# From beyond the core's caches. Transformed weights are up to eight times as large.
_BYTES_PER_CYCLE = 8


@dataclass(frozen=True)
class Schedule:
    form: Form
    rows: int  # the tiles whose sums are in registers together
    groups: int  # of so many tiles, transformed together
    parts: int  # into which the output channels are split, to give each thread work


def _tile_counts(node: Node, form: Form) -> list[int]:
    return [node.dims[0], *(ceil_div(extent, form.outputs) for extent in node.dims[1:3])]


def choose_schedule(node: ops.Layer, machine: Machine) -> Schedule | None:
    """None where the direct kernel is faster, or the only one."""
    weights, block, micro = node.inputs[1], _VECTORS * machine.lanes, machine.integer
    word_cycles = micro.word_cycles
    if not (word_cycles and isinstance(node, ops.Conv) and node.multiplies_bytes and node.taps == (3, 3)):
        return None
    outputs, inputs = weights.dims[:2]
    if {*node.strides, *node.dilation, node.groups} != {1} or min(outputs, inputs) < block or inputs % 2:
        return None

    def cycles(schedule: Schedule) -> float:
        points, tiles = schedule.form.points**2, schedule.rows * schedule.groups
        blocks = ceil_div(ceil_div(outputs, block), schedule.parts)
        multiplying = blocks * tiles * _VECTORS * inputs / 2 * word_cycles * (1 + 0.6 / schedule.rows)
        transforming = tiles * (inputs / block + blocks * _VECTORS) * _CYCLES_PER_POINT
        items = ceil_div(math.prod(_tile_counts(node, schedule.form)), tiles) * schedule.parts
        turns, weight_bytes = ceil_div(items, machine.threads), points * blocks * block * inputs * 2
        fetches = 1 if weight_bytes + points * tiles * inputs * 2 < machine.cache_bytes else (1 + turns) / 2
        # Threads that share the channels trade their pixels, there and back.
        traded_bytes = 2 * (node.inputs[0].size + node.size) * (schedule.parts > 1)
        return (
            turns * points * (multiplying + transforming) + (fetches * weight_bytes + traded_bytes) / _BYTES_PER_CYCLE
        )

    candidates = [
        Schedule(form, rows, groups, parts)
        for form in FORMS
        if min(node.dims[1:3]) >= form.outputs and form.holds(weights.value)
        for rows, groups, parts in itertools.product(
            range(4, 9 if machine.registers > 16 else 7), range(1, 13), {1, machine.threads}
        )
        if form.points**2 * rows * groups * (inputs * 2 + block * 4) <= machine.cache_bytes
    ]
    direct = node.size * 9 * inputs / (micro.lanes * micro.depth) * micro.cycles * micro.slowdown / machine.threads
    best = min(candidates, key=cycles, default=None)
    return best if best and cycles(best) < _WORTHWHILE * direct else None


class _Winograd:
    transformed: Buffer  # the running thread's, like the sums
    sums: Buffer

    def __init__(self, writer: Writer, kernel: Kernel, node: Node, schedule: Schedule) -> None:
        self.writer, self.b, self.kernel, self.node, self.schedule = writer, writer.b, kernel, node, schedule
        self.form, self.lanes = schedule.form, writer.machine.lanes
        self.outputs, self.inputs = node.inputs[1].dims[:2]
        self.block, self.points, self.tiles = (
            _VECTORS * self.lanes,
            self.form.points**2,
            schedule.rows * schedule.groups,
        )
        self.blocks, self.tile_counts = ceil_div(self.outputs, self.block), _tile_counts(node, self.form)
        self.space = Space(writer, node.dims, epilogue_views(writer, kernel), separate=3)
        self.data = writer.views[node.inputs[0]]
        self.source, self.weights = writer.buffer(self.data), writer.constant(self._packed())
        # An odd number of cache lines apart, so that a tile's points fall into different sets of the cache.
        self.data_pitch = (ceil_div(self.tiles * self.inputs * 2, CACHE_LINE) | 1) * CACHE_LINE // 2
        self.sums_pitch = (self.tiles * self.block * 4 // CACHE_LINE | 1) * CACHE_LINE // 4

    def _packed(self) -> np.ndarray:
        """(block, point, pair of inputs, output, 2)."""
        starts = np.minimum(np.arange(0, self.outputs, self.block), self.outputs - self.block)
        blocks = self.form.of_weights(self.node.inputs[1].value)[starts[:, None] + np.arange(self.block)]
        return np.ascontiguousarray(
            blocks.reshape(self.blocks, self.block, -1, 2, self.points).transpose(0, 4, 2, 1, 3)
        )

    def _corner(self, tile: Expr) -> list[Expr]:
        """Tiles past the end repeat the last one."""
        b, last = self.b, math.prod(self.tile_counts) - 1
        sample, *plane = unravel(b, b.let(tir.tir.Min(tir.as_index(tile), tir.index(last))), self.tile_counts)
        pairs = zip(plane, self.node.dims[1:3], strict=True)
        return [sample, *(b.let(tile_start(index, self.form.outputs, extent)) for index, extent in pairs)]

    def _along_both_axes(
        self,
        transform: Transform,
        read: Callable[[Expr, Expr], Expr],
        size: int,
        dtype: str,
        write: Callable[[Expr, Sequence[Expr]], None],
    ) -> None:
        """`write` gets each of the `size` rows of the result."""
        b, points = self.b, self.form.points
        halfway = b.local(dtype, size * points)
        with b.loop(points, "unrolled") as column:
            for row, value in enumerate(transform([b.let(read(row, column)) for row in range(points)])):
                b.store(halfway, row * points + column, value, 1)
        with b.loop(size) as row:
            write(row, transform([b.let(tir.load(halfway, row * points + column)) for column in range(points)]))

    def _transform_data(self, tile: Expr, start: Expr) -> None:
        b, strides, points = self.b, self.data.strides, self.form.points
        origin = b.let(dot(self._corner(tile), strides[:3]))
        with b.loop(ceil_div(self.inputs, self.block)) as part:
            channel = b.let(tile_start(part, self.block, self.inputs))

            def read(row: Expr, column: Expr) -> Expr:
                return tir.cast(
                    tir.load(self.source, origin + dot([row, column], strides[1:3]) + channel, self.block), "int16"
                )

            def write(row: Expr, values: Sequence[Expr]) -> None:
                for column, value in enumerate(values):
                    b.store(self.transformed, start + (row * points + column) * self.data_pitch + channel, value)

            self._along_both_axes(self.form.of_data, read, points, tir.vector_dtype("int16", self.block), write)

    def _multiply(self, data: Expr, weights: Expr, sums: Expr, group: Expr) -> None:
        b, rows, lanes, micro = self.b, self.schedule.rows, self.lanes, self.writer.machine.integer
        totals: Buffer = b.local(tir.vector_dtype("int32", lanes), rows * _VECTORS)
        with b.loop(rows * _VECTORS, "unrolled") as slot:
            b.store(totals, slot, tir.constant(0, "int32", lanes), 1)
        with b.loop(self.inputs // 2) as pair:
            step = b.let(weights + pair * 2 * self.block)
            # The groups share the fetching of the next point's weights.
            ahead = (group * (self.inputs // 2) + pair) * ceil_div(2 * self.block, self.schedule.groups)
            b.prefetch(self.weights, weights + self.inputs * self.block + ahead)
            vectors = [b.let(tir.load(self.weights, step + 2 * lanes * n, 2 * lanes)) for n in range(_VECTORS)]
            with b.loop(rows, "unrolled") as row:
                word = tir.reinterpret(tir.load(self.transformed, data + row * self.inputs + 2 * pair, 2), "int32")
                operand = b.let(tir.reinterpret(tir.splat(word, lanes), tir.vector_dtype("int16", 2 * lanes)))
                for n, vector in enumerate(vectors):
                    slot = row * _VECTORS + n
                    b.store(totals, slot, micro.multiply_add_words(tir.load(totals, slot), operand, vector), 1)
        with b.loop(rows * _VECTORS, "unrolled") as slot:
            b.store(self.sums, sums + slot * lanes, tir.load(totals, slot))

    def _finish(self, tile: Expr, start: Expr, channel: Expr) -> None:
        b, form, (sample, top, left) = self.b, self.form, self._corner(tile)

        def read(row: Expr, column: Expr) -> Expr:
            return tir.load(self.sums, start + (row * form.points + column) * self.sums_pitch, self.block)

        def write(row: Expr, values: Sequence[Expr]) -> None:
            for column, value in enumerate(values):
                at = [sample, top + row, left + column, channel]
                self.space.finish(self.kernel, at, {3: self.block}, b.let(form.unscaled(value)))

        self._along_both_axes(form.of_sums, read, form.outputs, tir.vector_dtype("int32", self.block), write)

    def _item(self, first_tile: Expr, part: Expr) -> None:
        b, schedule = self.b, self.schedule
        with b.loop(self.tiles) as tile:
            self._transform_data(first_tile + tile, b.let(tile * self.inputs))
        share = ceil_div(self.blocks, schedule.parts)
        with b.loop(tir.tir.Min(tir.index(share), tir.as_index(self.blocks - part * share))) as turn:
            block = b.let(part * share + turn)
            with self.writer.loops([self.points, schedule.groups]) as (point, group):
                self._multiply(
                    b.let(point * self.data_pitch + group * schedule.rows * self.inputs),
                    b.let((block * self.points + point) * self.inputs * self.block),
                    b.let(point * self.sums_pitch + group * schedule.rows * self.block),
                    group,
                )
            with b.loop(self.tiles) as tile:
                self._finish(
                    first_tile + tile,
                    b.let(tile * self.block),
                    b.let(tile_start(block, self.block, self.outputs)),
                )

    def write(self) -> None:
        counts = [self.schedule.parts, ceil_div(math.prod(self.tile_counts), self.tiles)]
        scratch = {"int16": self.points * self.data_pitch, "int32": self.points * self.sums_pitch}
        with self.writer.tasks(math.prod(counts), scratch) as (item, (self.transformed, self.sums)):
            part, chunk = unravel(self.b, item, counts)
            self._item(chunk * self.tiles, part)


def write_winograd(writer: Writer, kernel: Kernel, node: Node, schedule: Schedule) -> None:
    _Winograd(writer, kernel, node, schedule).write()
