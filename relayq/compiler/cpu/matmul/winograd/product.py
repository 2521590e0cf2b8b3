"""This transforms a tile's data, multiplies each point by its weights, and transforms the products back."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .....compat import tir
from .....compat.tir import Buffer, Expr
from .....ir import Array, Dim, Node, dims
from .....ir.dims import ceil_div
from .....runtime.program import Packing
from ....codegen.loops import epilogue_views
from ....fusion import Kernel
from ... import inner_products
from ...accumulators import new_accumulators
from ...machine import CACHE_LINE
from ...space import Space
from ...writer import Writer, at_most
from ..driver import Block, Matmul, Multiply, Row, Tile, channels_of_blocks
from ..prefetch import Turn
from .forms import Transform
from .schedule import VECTORS, Schedule, patch_counts, planes_of

_BYTES_FOR_A_ROW = 128
_CENTRE = 128


class Groups(NamedTuple):
    """A tile has `total` groups of rows. If `ends_short` is 1, the last has `lacking` fewer than the others."""

    total: Expr
    ends_short: Expr
    lacking: int


class Inputs(NamedTuple):
    """These are so many input `channels` from `first`, whose transformed weights are at `start` of `weights`."""

    first: Expr
    channels: int
    weights: Buffer
    start: Expr
    prefetch: Callable[[Expr], None]  # Each pair of them does this, given its number.


def in_blocks(block: int, weights: Array) -> Array:
    """Reorder (output, input, *points) as (block, point, pair of inputs, output, 2)."""
    blocks = weights[channels_of_blocks(len(weights), block)]
    blocks = blocks.reshape(len(blocks), block, weights.shape[1] // 2, 2, -1)
    return np.ascontiguousarray(blocks.transpose(0, 4, 2, 1, 3))


class WinogradMatmul(Matmul):
    """A tile's data is transformed once, and then each of its points is a matrix product with each block."""

    # These are the running thread's own, as (point, row, channel).
    transformed: Buffer
    products: Buffer
    row_terms: Buffer  # (point, row), for Winograd's inner product
    kept_tile: Buffer  # This has the number of the tile that they hold.

    def __init__(self, writer: Writer, kernel: Kernel, node: Node, schedule: Schedule) -> None:
        super().__init__(Space(writer, node.shape, epilogue_views(writer, kernel), separate=3), kernel)
        self.node, self.schedule, self.form, self.planes = node, schedule, (form := schedule.form), planes_of(node)
        self.inputs, self.width, self.points = node.inputs[1].dims[1], VECTORS * self.machine.lanes, form.points**2
        self.patch_counts, self.data = patch_counts(node.shape, form), writer.views[node.inputs[0]]
        self.rows = self.planes * dims.product(self.patch_counts)
        parts, self.height = self._division()
        self.tiles = ceil_div(self.rows, self.height)
        # A thread keeps its last tile, so a task of one block costs no more, and many threads all find work.
        self.keeps_tiles = isinstance(self.rows, int) and 1 in (parts, self.tiles)
        self.divides_channels_first = not self.keeps_tiles
        self.span = 1 if self.keeps_tiles else ceil_div(self.blocks, parts)
        self.work = dims.product(node.shape), self.inputs
        self.source = writer.buffer(self.data)
        self.trades = self.machine.has_spare_adders and self.inputs % self.width == 0
        if self.trades:
            self.weight_terms = writer.constant(inner_products.weight_terms(self._transformed_weights))
            # Unsigned bytes are centred, so that each sum of a datum and a weight fits, and this makes up for it.
            self.offsets = writer.constant(_CENTRE * node.inputs[1].value.sum((1, 2, 3), "int32"))
        self.weights = self._stored_weights()
        # The points are an odd number of cache lines apart, so that they fall into different sets of the cache.
        self.most_rows = most_rows = schedule.rows * schedule.groups
        self.data_pitch = (ceil_div(most_rows * self.inputs * 2, CACHE_LINE) | 1) * CACHE_LINE // 2
        self.product_pitch = (most_rows * self.width * 4 // CACHE_LINE | 1) * CACHE_LINE // 4

    @functools.cached_property
    def _transformed_weights(self) -> Array:
        return in_blocks(self.width, self.form.of_weights(self.node.inputs[1].value))

    def _stored_weights(self) -> Buffer:
        packing = Packing(self.node.inputs[1], functools.partial(in_blocks, self.width), self.form.matrix)
        return self.weights_from(self._transformed_weights, packing, self._transformed_weights.nbytes)

    def _division(self) -> tuple[Dim, Dim]:
        """Return into how many parts the channels are split, and how many rows a tile has."""
        schedule, threads = self.schedule, self.machine.threads
        if isinstance(self.rows, int):
            return schedule.parts, schedule.rows * schedule.groups
        # Threads that would each fetch all the weights for a few rows divide the channels instead.
        has_few = dims.one_if_less(self.rows * _BYTES_FOR_A_ROW, self.points * self.channels * threads)
        multiple = dims.choose(has_few, 1, threads)
        tiles = ceil_div(self.rows, schedule.rows * schedule.groups * multiple) * multiple
        return dims.choose(has_few, threads, 1), ceil_div(ceil_div(self.rows, schedule.rows), tiles) * schedule.rows

    @contextlib.contextmanager
    def _with_scratch(self) -> Iterator[None]:
        sizes = [("int16", self.data_pitch), ("int32", self.product_pitch), ("int32", self.most_rows)]
        with self.writer.workspaces([(dtype, self.points * size) for dtype, size in sizes]) as buffers:
            (self.transformed, self.products, self.row_terms), self.kept_tile = buffers, self.b.local("int64", 1)
            self.b.store(self.kept_tile, 0, tir.index(-1))
            yield

    def thread_setup(self) -> contextlib.AbstractContextManager[None] | None:
        return self._with_scratch() if self.keeps_tiles else None

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        b, writer, rows = self.b, self.writer, self.schedule.rows
        first = b.let(tile.number * writer.size(self.height))
        count = self.height if isinstance(self.height, int) else self.run_length(first, self.height, self.rows)
        groups = b.let((count + rows - 1) // rows)
        # Where the number of rows is dynamic, the last group may be short.
        short = 0 if isinstance(count, int) else rows // 2
        is_short = b.let(tir.cast(count + short <= groups * rows, "int64")) if short else 0

        def multiply(block: Block) -> Iterator[Row]:
            self._multiply_block(tile, block, Groups(groups, is_short, short))
            with b.loop(count // self.planes) as patch:
                yield from self._outputs(block, first // self.planes + patch, b.let(patch * self.planes * self.width))

        with contextlib.nullcontext() if self.keeps_tiles else self._with_scratch():
            with b.when(tir.tir.NE(tir.load(self.kept_tile, 0), tir.as_index(tile.number))):
                b.store(self.kept_tile, 0, tir.as_index(tile.number))
                with b.loop(groups * rows - is_short * short) as row:
                    self._transform_data(tir.as_index(first + row), b.let(row * self.inputs))
                if self.trades:
                    with b.loop(self.points) as point, b.loop(groups) as group:
                        self._find_row_terms(point, b.let(group * rows))
            yield multiply

    def _find_row_terms(self, point: Expr, first: Expr) -> None:
        b, micro = self.b, self.machine.int16_kernel
        assert micro
        terms = {n: inner_products.RowTerm(b, micro) for n in filter(inner_products.trades, range(self.schedule.rows))}
        with b.loop(self.inputs // self.width) as part:
            for row, term in terms.items():
                start = point * self.data_pitch + (first + row) * self.inputs + part * self.width
                term.add(tir.load(self.transformed, start, self.width))
        for row, term in terms.items():
            b.store(self.row_terms, point * self.most_rows + first + row, term.result())

    def _corner(self, patch: Expr) -> list[Expr]:
        """Patches past the end repeat the last one. Along a dynamic axis, the last hangs over the edge."""
        b, writer, size = self.b, self.writer, self.form.outputs
        last = writer.size(dims.product(self.patch_counts)) - 1
        sample, *image = writer.unravel(b.let(at_most(patch, last)), self.patch_counts)
        pairs = zip(image, self.node.shape[1:3], strict=True)
        return [sample, *(b.let(writer.tile_start(n, size, x) if isinstance(x, int) else n * size) for n, x in pairs)]

    def _within(self, axis: int, place: Expr) -> Expr | bool:
        extent = self.node.shape[axis]
        return isinstance(extent, int) or tir.as_index(place) < self.writer.size(extent)

    def _along_both_axes(
        self, transform: Transform, read: Callable[[Expr, Expr], Expr], size: int, dtype: str
    ) -> Callable[[Expr], list[Expr]]:
        """Transform the columns into `size` rows, and return a function that transforms one of those rows."""
        b, points = self.b, self.form.points
        halfway = b.local(tir.vector_dtype(dtype, self.width), size * points)
        with b.loop(points, "unrolled") as column:
            for row, value in enumerate(transform([b.let(read(row, column)) for row in range(points)])):
                b.store(halfway, row * points + column, value, 1)
        return lambda row: transform([b.let(tir.load(halfway, row * points + column)) for column in range(points)])

    def _transform_data(self, number: Expr, start: Expr) -> None:
        """Store the points of row `number` at `start` of the transformed data."""
        b, writer, strides, points = self.b, self.writer, self.data.strides, self.form.points
        origin = b.let(writer.dot(corner := self._corner(number // self.planes), strides[:3]))
        is_high = tir.tir.EQ(number & tir.index(self.planes - 1), tir.index(1))

        def offset(axis: int, tap: Expr) -> Expr:
            """What is read past the edge reaches only results that aren't stored."""
            if not isinstance(extent := self.data.shape[axis], int):
                tap = at_most(tap, writer.size(extent) - 1 - corner[axis])
            return tap * writer.size(strides[axis])

        def read(channel: Expr, row: Expr, column: Expr) -> Expr:
            x = tir.load(self.source, origin + offset(1, row) + offset(2, column) + channel, self.width)
            if self.planes == 1:
                return tir.cast(x, "int16")
            # The low byte is unsigned, and the high one keeps the sign.
            return tir.tir.Select(is_high, x >> tir.like(8, x), x & tir.like(255, x))

        with b.loop(ceil_div(self.inputs, self.width)) as part:
            channel = b.let(writer.tile_start(part, self.width, self.inputs))
            row_of = self._along_both_axes(self.form.of_data, functools.partial(read, channel), points, "int16")
            with b.loop(points) as row:
                values = row_of(row)
                if self.trades:
                    is_shifted = tir.tir.And(tir.tir.EQ(row, tir.index(1)), tir.tir.Not(is_high))
                    shift = tir.tir.Select(is_shifted, *(tir.like(x, values[1]) for x in (_CENTRE * self.form.gain, 0)))
                    values[1] -= shift
                for column, value in enumerate(values):
                    b.store(self.transformed, start + (row * points + column) * self.data_pitch + channel, value)

    def _later(self, tile: Tile, block: Block, done: Expr, count: Expr) -> Callable[[Expr], None]:
        """Return how a pair of inputs fetches the next layer's weights, after `done` of the block's `count` pairs."""
        if not self.next_weights:
            return lambda pair: None
        b, span = self.b, self.writer.size(self.span)
        turn = Turn.of(self.writer, tile.place, dims.product(self.grid))
        done, total = (turn.number * span + block.turn) * count + done, b.hidden(turn.count * span * count)
        stream = self.next_weights.stream(turn.thread, done, total)
        source = b.array_at(stream.address, "uint8")
        return lambda pair: b.prefetch(source, pair * stream.step)

    def _multiply_block(self, tile: Tile, block: Block, groups: Groups) -> None:
        b, pairs = self.b, self.inputs // 2
        with b.loop(self.points) as point, b.loop(groups.total) as group:
            weights = b.let((block.number * self.points + point) * self.inputs * self.width)
            later = self._later(tile, block, (point * groups.total + group) * pairs, self.points * groups.total * pairs)
            # Each group fetches part of the next point's weights.
            earlier, part = b.let(group * pairs), b.let((2 * self.width + groups.total - 1) // groups.total)

            def prefetch(pair: Expr) -> None:
                later(pair)
                b.prefetch(self.weights, weights + self.inputs * self.width + (earlier + pair) * part)

            self._multiply_group(block, point, group, groups, Inputs(0, self.inputs, self.weights, weights, prefetch))

    def _multiply_group(self, block: Block, point: Expr, group: Expr, groups: Groups, inputs: Inputs) -> None:
        b, rows, short = self.b, self.schedule.rows, groups.lacking
        with b.when(not short or group + groups.ends_short < groups.total):
            self._multiply(rows, block, point, group * rows, inputs)
        if short:
            with b.when(group + groups.ends_short >= groups.total):
                self._multiply(rows - short, block, point, group * rows, inputs)

    def _multiply(self, rows: int, block: Block, point: Expr, first: Expr, inputs: Inputs) -> None:
        """Add to the products of `rows` rows from `first`, for one point."""
        b, micro = self.b, self.machine.int16_kernel
        assert micro
        data = b.let(point * self.data_pitch + first * self.inputs + inputs.first)
        start = b.let(point * self.product_pitch + first * self.width)
        accumulators = new_accumulators(b, "int32", micro.lanes, rows * VECTORS)
        trading_rows = filter(inner_products.trades, range(rows)) if self.trades else ()
        for row, vector in itertools.product(trading_rows, range(VECTORS)):
            place = (block.number * self.points + point) * self.width + vector * micro.lanes
            own = tir.splat(tir.load(self.row_terms, point * self.most_rows + first + row), micro.lanes)
            b.store(accumulators, row * VECTORS + vector, tir.load(self.weight_terms, place, micro.lanes) - own, 1)
        if inputs.channels < self.inputs:
            with b.when(inputs.first > 0), b.loop(rows * VECTORS, "unrolled") as slot:
                b.store(accumulators, slot, tir.load(self.products, start + slot * micro.lanes, micro.lanes), 1)
        together = 2 if self.trades else 1
        with b.loop(inputs.channels // 2 // together) as turn:
            pairs = [b.let(turn * together + n) for n in range(together)]
            for pair in pairs:
                inputs.prefetch(pair)
            starts = (b.let(inputs.start + pair * 2 * self.width) for pair in pairs)
            vectors = [micro.packed_weights(inputs.weights, x, VECTORS) for x in starts]
            positions = [[data + row * self.inputs + 2 * pair for row in range(rows)] for pair in pairs]
            if self.trades:
                loaded = [[micro.load_data(self.transformed, [x]) for x in xs] for xs in zip(*positions, strict=True)]
                held = [[load(0) for load in loads] for loads in zip(*vectors, strict=True)]
                inner_products.accumulate(b, micro, accumulators, loaded, held)
            else:
                micro.accumulate(b, accumulators, self.transformed, positions[0], vectors[0])
        with b.loop(rows * VECTORS, "unrolled") as slot:
            b.store(self.products, start + slot * micro.lanes, tir.load(accumulators, slot))

    def _outputs(self, block: Block, patch: Expr, start: Expr) -> Iterator[Row]:
        """Transform a patch's products, which are at `start`, into its outputs."""
        b, form, (sample, top, left) = self.b, self.form, self._corner(patch)

        def read(plane: int, row: Expr, column: Expr) -> Expr:
            point = row * form.points + column
            return tir.load(self.products, start + point * self.product_pitch + plane * self.width, self.width)

        planes = [
            self._along_both_axes(form.of_products, functools.partial(read, plane), form.outputs, "int32")
            for plane in range(self.planes)
        ]
        with b.loop(form.outputs) as row:
            for column, scaled in enumerate(zip(*(row_of(row) for row_of in planes), strict=True)):
                with b.when(self._within(1, top + row)), b.when(self._within(2, left + column)):
                    sums = list(map(form.unscaled, scaled))
                    if self.trades:
                        sums[0] += tir.load(self.offsets, block.channel, self.width)
                    low, *high = (tir.cast(x, self.node.dtype) for x in sums)
                    total = sum((x << tir.like(8, x) for x in high), low)
                    yield Row([sample, top + row, left + column], functools.partial(tir.shuffle, [total]))
