"""3x3 convolution with up to four times fewer products, each of 16 bits, and exactly the same result."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, Node, Shape, dims, ops
from ....ir.dims import ceil_div
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...fusion import Kernel
from ..machine import CACHE_LINE, Machine
from ..writer import Space, Writer, at_most
from .winograd_forms import FORMS, Form, Transform

_VECTORS = 2  # of sums, for each tile
_WORTHWHILE = 0.8  # of the direct kernel's time; the model is rough, and larger weights crowd other layers' out
_CYCLES_PER_POINT = 2.5  # to transform one vector
_TRADED_BYTES_PER_CYCLE = 8  # between cores
_BYTES_FOR_A_TILE = 128


@dataclass(frozen=True)
class Schedule:
    form: Form
    rows: int  # the tiles whose sums are in registers together
    groups: int  # of so many tiles, transformed together
    parts: int  # into which the output channels are split, to give each thread work


def _tile_counts(shape: Shape, form: Form) -> list[Dim]:
    return [shape[0], *(ceil_div(extent, form.outputs) for extent in shape[1:3])]


def _usual_shape(node: Node) -> tuple[int, ...]:
    """An open batch is taken to be of one image."""
    return dims.estimate(node.shape[0], 1) or 1, *(max(dims.estimate(dim), 1) for dim in node.shape[1:])


def choose_schedule(node: ops.Layer, machine: Machine) -> Schedule | None:
    """None where the direct kernel is faster, or the only one."""
    weights, block, micro = node.inputs[1], _VECTORS * machine.lanes, machine.integer
    word_cycles = micro.word_cycles
    if not (word_cycles and isinstance(node, ops.Conv) and node.multiplies_bytes and node.taps == (3, 3)):
        return None
    (outputs, inputs), shape = weights.dims[:2], _usual_shape(node)
    size = math.prod(shape)
    if {*node.strides, *node.dilation, node.groups} != {1} or min(outputs, inputs) < block or inputs % 2:
        return None

    def cycles(schedule: Schedule) -> float:
        points, tiles = schedule.form.points**2, schedule.rows * schedule.groups
        blocks = ceil_div(ceil_div(outputs, block), schedule.parts)
        multiplying = blocks * tiles * _VECTORS * inputs / 2 * word_cycles * (1 + 0.6 / schedule.rows)
        transforming = tiles * (inputs / block + blocks * _VECTORS) * _CYCLES_PER_POINT
        items = ceil_div(dims.estimate(dims.product(_tile_counts(shape, schedule.form))), tiles) * schedule.parts
        turns, weight_bytes = ceil_div(items, machine.threads), points * blocks * block * inputs * 2
        fetches = 1 if weight_bytes + points * tiles * inputs * 2 < machine.cache_bytes else (1 + turns) / 2
        # Threads that share the channels trade their pixels, there and back.
        traded_bytes = 2 * (math.prod(_usual_shape(node.inputs[0])) + size) * (schedule.parts > 1)
        moving = fetches * weight_bytes / machine.far_bytes_per_cycle + traded_bytes / _TRADED_BYTES_PER_CYCLE
        return turns * points * (multiplying + transforming) + moving

    candidates = [
        Schedule(form, rows, groups, parts)
        for form in FORMS
        if min(shape[1:3]) >= form.outputs and form.holds(weights.value)
        for rows, groups, parts in itertools.product(
            range(4, 9 if machine.registers > 16 else 7), range(1, 13), {1, machine.threads}
        )
        if form.points**2 * rows * groups * (inputs * 2 + block * 4) <= machine.cache_bytes
    ]
    direct = size * 9 * inputs / (micro.lanes * micro.depth) * micro.cycles * micro.slowdown / machine.threads
    best = min(candidates, key=cycles, default=None)
    return best if best and cycles(best) < _WORTHWHILE * direct else None


def pays_off(node: ops.Layer, schedule: Schedule, machine: Machine) -> Dim:
    """1 at the sizes where it beats the direct kernel, and 0 where an image is too small to repay its weights."""
    micro, points, (outputs, inputs) = machine.integer, schedule.form.points**2, node.inputs[1].dims[:2]
    pairs = outputs * inputs // machine.threads
    per_tile = points * pairs / machine.lanes / 2 * (micro.word_cycles or 1) * (1 + 0.6 / schedule.rows)
    per_position = 9 * pairs / (micro.lanes * micro.depth) * micro.cycles * micro.slowdown
    fetching = (2 * points - 9) * pairs // machine.far_bytes_per_cycle
    tiles, positions = dims.product(_tile_counts(node.shape, schedule.form)), dims.product(node.shape[:-1])
    return dims.one_if_less(tiles * round(per_tile) + fetching, positions * round(_WORTHWHILE * per_position))


def _in_blocks(block: int, weights: np.ndarray) -> np.ndarray:
    """(output, input, *points) as (block, point, pair of inputs, output, 2)."""
    outputs, inputs = weights.shape[:2]
    starts = np.minimum(np.arange(0, outputs, block), outputs - block)
    blocks = weights[starts[:, None] + np.arange(block)].reshape(len(starts), block, inputs // 2, 2, -1)
    return np.ascontiguousarray(blocks.transpose(0, 4, 2, 1, 3))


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
        self.blocks, self.tile_counts = ceil_div(self.outputs, self.block), _tile_counts(node.shape, self.form)
        self.space = Space(writer, node.shape, epilogue_views(writer, kernel), separate=3)
        self.data = writer.views[node.inputs[0]]
        self.source, self.weights = writer.buffer(self.data), self._packed()
        # An odd number of cache lines apart, so that a tile's points fall into different sets of the cache.
        self.data_pitch = (ceil_div(self.tiles * self.inputs * 2, CACHE_LINE) | 1) * CACHE_LINE // 2
        self.sums_pitch = (self.tiles * self.block * 4 // CACHE_LINE | 1) * CACHE_LINE // 4

    def _packed(self) -> Buffer:
        weights, arrange = self.node.inputs[1], functools.partial(_in_blocks, self.block)
        packing = Packing(weights, arrange, self.form.matrix)
        return self.writer.constant(arrange(self.form.of_weights(weights.value)), packing)

    def _corner(self, tile: Expr) -> list[Expr]:
        """Tiles past the end repeat the last one. Along an open axis, the last hangs over the edge."""
        b, writer, size = self.b, self.writer, self.form.outputs
        last = writer.size(dims.product(self.tile_counts)) - 1
        sample, *plane = writer.unravel(b.let(at_most(tile, last)), self.tile_counts)
        pairs = zip(plane, self.node.shape[1:3], strict=True)
        return [sample, *(b.let(writer.tile_start(n, size, x) if isinstance(x, int) else n * size) for n, x in pairs)]

    def _within(self, axis: int, place: Expr) -> Expr | bool:
        extent = self.node.shape[axis]
        return isinstance(extent, int) or tir.as_index(place) < self.writer.size(extent)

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
        b, writer, strides, points = self.b, self.writer, self.data.strides, self.form.points
        origin = b.let(writer.dot(corner := self._corner(tile), strides[:3]))

        def offset(axis: int, step: Expr) -> Expr:
            """What is read past the edge reaches only results that aren't stored."""
            is_open = not isinstance(extent := self.data.shape[axis], int)
            return (at_most(step, writer.size(extent) - 1 - corner[axis]) if is_open else step) * writer.size(
                strides[axis]
            )

        with b.loop(ceil_div(self.inputs, self.block)) as part:
            channel = b.let(self.writer.tile_start(part, self.block, self.inputs))

            def read(row: Expr, column: Expr) -> Expr:
                return tir.cast(
                    tir.load(self.source, origin + offset(1, row) + offset(2, column) + channel, self.block), "int16"
                )

            def write(row: Expr, values: Sequence[Expr]) -> None:
                for column, value in enumerate(values):
                    b.store(self.transformed, start + (row * points + column) * self.data_pitch + channel, value)

            self._along_both_axes(self.form.of_data, read, points, tir.vector_dtype("int16", self.block), write)

    def _multiply(self, rows: int, data: Expr, weights: Expr, sums: Expr, earlier_steps: Expr, fetched: Expr) -> None:
        b, lanes, micro = self.b, self.lanes, self.writer.machine.integer
        totals: Buffer = b.local(tir.vector_dtype("int32", lanes), rows * _VECTORS)
        with b.loop(rows * _VECTORS, "unrolled") as slot:
            b.store(totals, slot, tir.constant(0, "int32", lanes), 1)
        with b.loop(self.inputs // 2) as pair:
            step = b.let(weights + pair * 2 * self.block)
            # The groups share the fetching of the next point's weights.
            ahead = (earlier_steps + pair) * fetched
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
                with b.when(self._within(1, at[1])), b.when(self._within(2, at[2])):
                    self.space.finish(self.kernel, at, {3: self.block}, b.let(form.unscaled(value)))

        self._along_both_axes(form.of_sums, read, form.outputs, tir.vector_dtype("int32", self.block), write)

    def _item(self, first_tile: Expr, tiles: Expr, part: Expr, parts: Dim) -> None:
        b, writer, rows = self.b, self.writer, self.schedule.rows
        groups, share = b.let((tiles + rows - 1) // rows), writer.size(ceil_div(self.blocks, parts))
        # Where their number is open, the last group may be short.
        short = 0 if isinstance(tiles, int) else rows // 2
        is_short = b.let(tir.cast(tiles + short <= groups * rows, "int64")) if short else 0
        with b.loop(groups * rows - is_short * short) as tile:
            self._transform_data(first_tile + tile, b.let(tile * self.inputs))
        with b.loop(at_most(share, self.blocks - part * share)) as turn:
            block = b.let(part * share + turn)
            with b.loop(self.points) as point, b.loop(groups) as group:
                operands = (
                    b.let(point * self.data_pitch + group * rows * self.inputs),
                    b.let((block * self.points + point) * self.inputs * self.block),
                    b.let(point * self.sums_pitch + group * rows * self.block),
                    b.let(group * (self.inputs // 2)),
                    b.let((2 * self.block + groups - 1) // groups),
                )
                with b.when(not short or group + is_short < groups):
                    self._multiply(rows, *operands)
                if short:
                    with b.when(group + is_short >= groups):
                        self._multiply(rows - short, *operands)
            with b.loop(tiles) as tile:
                channel = b.let(writer.tile_start(block, self.block, self.outputs))
                self._finish(first_tile + tile, b.let(tile * self.block), channel)

    def _division(self, total: Dim) -> tuple[Dim, Dim]:
        """Into how many parts the channels are split, and how many tiles an item has."""
        if isinstance(total, int):
            return self.schedule.parts, self.tiles
        threads, rows = self.writer.machine.threads, self.schedule.rows
        # Threads that would each fetch all the weights for a few tiles share the channels instead.
        has_few = dims.one_if_less(total * _BYTES_FOR_A_TILE, self.points * self.outputs * threads)
        sharing = dims.choose(has_few, 1, threads)
        items = ceil_div(total, self.tiles * sharing) * sharing
        return dims.choose(has_few, threads, 1), ceil_div(ceil_div(total, rows), items) * rows

    def write(self) -> None:
        b, writer, total = self.b, self.writer, dims.product(self.tile_counts)
        parts, size = self._division(total)
        scratch = [("int16", self.points * self.data_pitch), ("int32", self.points * self.sums_pitch)]
        with (
            writer.grid([parts * ceil_div(total, size)], dims.product(self.node.shape), self.inputs) as [item],
            writer.workspaces(scratch) as (self.transformed, self.sums),
        ):
            part, chunk = writer.unravel(item, [parts, ceil_div(total, size)])
            first = b.let(chunk * writer.size(size))
            tiles = size if isinstance(size, int) else b.let(at_most(writer.size(size), writer.size(total) - first))
            self._item(first, tiles, part, parts)


def write_winograd(writer: Writer, kernel: Kernel, node: Node, schedule: Schedule) -> None:
    _Winograd(writer, kernel, node, schedule).write()
