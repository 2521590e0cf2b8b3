"""Winograd's 3x3 convolution does up to four times fewer products, each of int16, and has exactly the same result.

Only bytes still fit in int16 once they are transformed. So int16 data is split into two planes, its low and its high
bytes, which are convolved apart. A patch is the outputs of one transform, and a row is one plane of one patch.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array, Dim, Node, Shape, dims, ops
from ....ir.dims import ceil_div
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...fusion import Kernel
from .. import inner_products
from ..accumulators import new_accumulators
from ..isa import MatmulKernel
from ..machine import CACHE_LINE, Machine
from ..space import Space
from ..writer import Writer, at_most
from .driver import Block, Matmul, Multiply, Row, Tile, channels_of_blocks
from .prefetch import Turn
from .winograd_forms import FORMS, Form, Transform

_VECTORS = 2  # Each row has so many vectors of accumulators.
# It must take under this fraction of the direct kernel's time, since its larger weights crowd other layers' out.
_WORTHWHILE = 0.8
_CYCLES_PER_POINT = 2.5  # It takes these to transform one vector.
_TRADED_BYTES_PER_CYCLE = 8  # Cores pass each other their data at this rate.
_BYTES_FOR_A_ROW = 128


@dataclass(frozen=True)
class Schedule:
    form: Form
    rows: int  # The accumulators of so many rows are in registers together.
    groups: int  # A tile has so many groups of those, which are transformed together.
    parts: int  # The output channels are split into these, to give each thread work.


def _planes(node: Node) -> int:
    return np.dtype(node.inputs[0].dtype).itemsize


def _patch_counts(shape: Shape, form: Form) -> list[Dim]:
    return [shape[0], *(ceil_div(extent, form.outputs) for extent in shape[1:3])]


def _usual_shape(node: Node) -> tuple[int, ...]:
    """A dynamic batch is taken to be of one image."""
    return dims.estimate(node.shape[0], 1) or 1, *(max(dims.estimate(dim), 1) for dim in node.shape[1:])


def _direct_cycles(node: Node, machine: Machine) -> float:
    """Return what the direct kernel takes for one position, one input channel and one output channel."""
    return 9 / machine.micro_kernel(MatmulKernel, node.inputs[0].dtype, "int8").products_per_cycle


def _cycles_of_a_product(machine: Machine, schedule: Schedule) -> float:
    """Return what one vector of accumulators takes for a pair of input channels."""
    assert machine.int16_kernel
    saving = inner_products.TIME_TAKEN if machine.has_spare_adders else 1
    return machine.int16_kernel.cycles * saving * (1 + 0.6 / schedule.rows)


def choose_schedule(node: ops.Layer, machine: Machine) -> Schedule | None:
    """Return None where the direct kernel is faster, or the only one."""
    weights, block, micro = node.inputs[1], _VECTORS * machine.lanes, machine.int16_kernel
    is_quantized = node.multiplies_bytes or node.multiplies_int16
    if not (micro and isinstance(node, ops.Conv) and is_quantized and node.taps == (3, 3)):
        return None
    (outputs, inputs), shape, planes = weights.dims[:2], _usual_shape(node), _planes(node)
    size = math.prod(shape)
    if {*node.strides, *node.dilation, node.groups} != {1} or min(outputs, inputs) < block or inputs % 2:
        return None

    def cycles(schedule: Schedule) -> float:
        points, rows = schedule.form.points**2, schedule.rows * schedule.groups
        blocks = ceil_div(ceil_div(outputs, block), schedule.parts)
        multiplying = blocks * rows * _VECTORS * inputs / 2 * _cycles_of_a_product(machine, schedule)
        transforming = rows * (inputs / block + blocks * _VECTORS) * _CYCLES_PER_POINT
        tasks = (
            ceil_div(planes * dims.estimate(dims.product(_patch_counts(shape, schedule.form))), rows) * schedule.parts
        )
        turns, weight_bytes = ceil_div(tasks, machine.threads), points * blocks * block * inputs * 2
        fetches = 1 if weight_bytes + points * rows * inputs * 2 < machine.cache_bytes else (1 + turns) / 2
        # Threads that divide the channels trade their pixels, there and back.
        traded_bytes = 2 * planes * (math.prod(_usual_shape(node.inputs[0])) + size) * (schedule.parts > 1)
        moving = fetches * weight_bytes / machine.far_bytes_per_cycle + traded_bytes / _TRADED_BYTES_PER_CYCLE
        return turns * points * (multiplying + transforming) + moving

    candidates = [
        Schedule(form, rows, groups, parts)
        for form in FORMS
        if min(shape[1:3]) >= form.outputs and form.holds(weights.value, node.inputs[0].dtype)
        for rows, groups, parts in itertools.product(
            range(4, 9 if machine.registers > 16 else 7, planes), range(1, 13), {1, machine.threads}
        )
        if form.points**2 * rows * groups * (inputs * 2 + block * 4) <= machine.cache_bytes
    ]
    direct = size * inputs * _direct_cycles(node, machine) / machine.threads
    best = min(candidates, key=cycles, default=None)
    return best if best and cycles(best) < _WORTHWHILE * direct else None


def pays_off(node: ops.Layer, schedule: Schedule, machine: Machine) -> Dim:
    """Return 1 at the sizes where it beats the direct kernel, and 0 where an image is too small for its weights."""
    points, (outputs, inputs) = schedule.form.points**2, node.inputs[1].dims[:2]
    pairs = outputs * inputs // machine.threads
    per_patch = _planes(node) * points * pairs / machine.lanes / 2 * _cycles_of_a_product(machine, schedule)
    per_position = pairs * _direct_cycles(node, machine)
    fetching = (2 * points - 9) * pairs // machine.far_bytes_per_cycle
    patches, positions = dims.product(_patch_counts(node.shape, schedule.form)), dims.product(node.shape[:-1])
    return dims.one_if_less(patches * round(per_patch) + fetching, positions * round(_WORTHWHILE * per_position))


def _in_blocks(block: int, weights: Array) -> Array:
    """Reorder (output, input, *points) as (block, point, pair of inputs, output, 2)."""
    blocks = weights[channels_of_blocks(len(weights), block)]
    blocks = blocks.reshape(len(blocks), block, weights.shape[1] // 2, 2, -1)
    return np.ascontiguousarray(blocks.transpose(0, 4, 2, 1, 3))


class WinogradMatmul(Matmul):
    """A tile's data is transformed once, and then each of its points is a matrix product with each block."""

    divides_channels_first = True

    # These are the running thread's own, as (point, row, channel).
    transformed: Buffer
    products: Buffer
    row_terms: Buffer  # (point, row), for Winograd's inner product

    def __init__(self, writer: Writer, kernel: Kernel, node: Node, schedule: Schedule) -> None:
        super().__init__(Space(writer, node.shape, epilogue_views(writer, kernel), separate=3), kernel)
        self.node, self.schedule, self.form, self.planes = node, schedule, (form := schedule.form), _planes(node)
        self.inputs, self.width, self.points = node.inputs[1].dims[1], _VECTORS * self.machine.lanes, form.points**2
        self.patch_counts, self.data = _patch_counts(node.shape, form), writer.views[node.inputs[0]]
        self.rows = self.planes * dims.product(self.patch_counts)
        parts, self.height = self._division()
        self.tiles, self.span = ceil_div(self.rows, self.height), ceil_div(self.blocks, parts)
        self.work = dims.product(node.shape), self.inputs
        weights, arrange = node.inputs[1], functools.partial(_in_blocks, self.width)
        self.source = writer.buffer(self.data)
        packed = arrange(transformed := form.of_weights(weights.value))
        self.trades = self.machine.has_spare_adders and self.inputs % self.width == 0 and form.sums_fit(transformed)
        if self.trades:
            self.weight_terms = writer.constant(inner_products.weight_terms(packed))
        self.weights = self.weights_from(packed, Packing(weights, arrange, form.matrix), packed.nbytes)
        # The points are an odd number of cache lines apart, so that they fall into different sets of the cache.
        self.most_rows = most_rows = schedule.rows * schedule.groups
        self.data_pitch = (ceil_div(most_rows * self.inputs * 2, CACHE_LINE) | 1) * CACHE_LINE // 2
        self.product_pitch = (most_rows * self.width * 4 // CACHE_LINE | 1) * CACHE_LINE // 4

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

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        b, writer, rows = self.b, self.writer, self.schedule.rows
        first = b.let(tile.number * writer.size(self.height))
        count = self.height if isinstance(self.height, int) else self.run_length(first, self.height, self.rows)
        groups = b.let((count + rows - 1) // rows)
        # Where the number of rows is dynamic, the last group may be short.
        short = 0 if isinstance(count, int) else rows // 2
        is_short = b.let(tir.cast(count + short <= groups * rows, "int64")) if short else 0

        def multiply(block: Block) -> Iterator[Row]:
            with b.loop(self.points) as point, b.loop(groups) as group:
                with b.when(not short or group + is_short < groups):
                    self._multiply(rows, tile, block, point, group, groups)
                if short:
                    with b.when(group + is_short >= groups):
                        self._multiply(rows - short, tile, block, point, group, groups)
            with b.loop(count // self.planes) as patch:
                yield from self._outputs(first // self.planes + patch, b.let(patch * self.planes * self.width))

        scratch = [("int16", self.points * self.data_pitch), ("int32", self.points * self.product_pitch)]
        scratch.append(("int32", self.points * self.most_rows))
        with writer.workspaces(scratch) as (self.transformed, self.products, self.row_terms):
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
            is_high = tir.tir.EQ(number & tir.index(1), tir.index(1))
            return tir.tir.Select(is_high, x >> tir.like(8, x), x & tir.like(255, x))

        with b.loop(ceil_div(self.inputs, self.width)) as part:
            channel = b.let(writer.tile_start(part, self.width, self.inputs))
            row_of = self._along_both_axes(self.form.of_data, functools.partial(read, channel), points, "int16")
            with b.loop(points) as row:
                for column, value in enumerate(row_of(row)):
                    b.store(self.transformed, start + (row * points + column) * self.data_pitch + channel, value)

    def _later(self, tile: Tile, block: Block, done: Expr, count: Expr) -> tuple[Buffer, Expr] | None:
        """Return where the next layer's weights are fetched, after `done` of the block's `count` products."""
        if not self.next_weights:
            return None
        b, span, pairs = self.b, self.writer.size(self.span), self.inputs // 2
        turn = Turn.of(self.writer, tile.place, dims.product(self.grid))
        done, total = (turn.number * span + block.turn) * count + done, b.hidden(turn.count * span * count * pairs)
        stream = self.next_weights.stream(turn.thread, done * pairs, total)
        return b.array_at(stream.address, "uint8"), stream.step

    def _multiply(self, rows: int, tile: Tile, block: Block, point: Expr, group: Expr, groups: Expr) -> None:
        """Multiply `rows` rows of one group by the block's weights for one point."""
        b, micro, first = self.b, self.machine.int16_kernel, group * self.schedule.rows
        assert micro
        data = b.let(point * self.data_pitch + first * self.inputs)
        weights = b.let((block.number * self.points + point) * self.inputs * self.width)
        # Each group fetches part of the next point's weights.
        earlier, part = b.let(group * (self.inputs // 2)), b.let((2 * self.width + groups - 1) // groups)
        accumulators = new_accumulators(b, "int32", micro.lanes, rows * _VECTORS)
        later = self._later(tile, block, point * groups + group, groups * self.points)
        for row, vector in itertools.product(filter(inner_products.trades, range(rows * self.trades)), range(_VECTORS)):
            place = (block.number * self.points + point) * self.width + vector * micro.lanes
            own = tir.splat(tir.load(self.row_terms, point * self.most_rows + first + row), micro.lanes)
            b.store(accumulators, row * _VECTORS + vector, tir.load(self.weight_terms, place, micro.lanes) - own, 1)
        with b.loop(self.inputs // 2 // (together := 1 + self.trades)) as turn:
            pairs = [b.let(turn * together + n) for n in range(together)]
            for pair in pairs:
                if later:
                    b.prefetch(later[0], pair * later[1])
                b.prefetch(self.weights, weights + self.inputs * self.width + (earlier + pair) * part)
            vectors = [micro.packed_weights(self.weights, b.let(weights + x * 2 * self.width), _VECTORS) for x in pairs]
            positions = [[data + row * self.inputs + 2 * pair for row in range(rows)] for pair in pairs]
            if self.trades:
                loaded = [[micro.load_data(self.transformed, [x]) for x in xs] for xs in zip(*positions, strict=True)]
                held = [[load(0) for load in loads] for loads in zip(*vectors, strict=True)]
                inner_products.accumulate(b, micro, accumulators, loaded, held)
            else:
                micro.accumulate(b, accumulators, self.transformed, positions[0], vectors[0])
        start = b.let(point * self.product_pitch + first * self.width)
        with b.loop(rows * _VECTORS, "unrolled") as slot:
            b.store(self.products, start + slot * micro.lanes, tir.load(accumulators, slot))

    def _outputs(self, patch: Expr, start: Expr) -> Iterator[Row]:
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
                    low, *high = (tir.cast(form.unscaled(x), self.node.dtype) for x in scaled)
                    total = sum((x << tir.like(8, x) for x in high), low)
                    yield Row([sample, top + row, left + column], functools.partial(tir.shuffle, [total]))
