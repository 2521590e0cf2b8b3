"""A direct product keeps a tile of positions by output channels in registers, and reads its data where that lies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array, Dim, dims, ops
from ....ir.dims import ceil_div
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...codegen.operands import Product, batch_and_positions
from ...fusion import Kernel
from ...views import contiguous_strides
from ..access import floor_power_of_two
from ..accumulators import longest_int32_run, new_accumulators
from ..isa import MatmulKernel, Weights
from ..machine import CACHE_LINE
from ..space import Space
from ..writer import Writer, at_most
from .driver import Block, Matmul, Tile
from .packing import ExtraIterations, pack_weights
from .prefetch import Stream, Turn
from .tiling import Problem, Tiling

_LONGEST_UNROLLED_RUN = 8
# A k-iteration has a tap, a place along that tap's run, and the rows of the tile that need it, unless all do.
Iteration = tuple[list[Expr], Expr, Sequence[int] | None]


def _arranged(shape: Sequence[int], micro: MatmulKernel, tiling: Tiling, weights: Array) -> Array:
    return pack_weights(np.moveaxis(weights, 1, -1).reshape(shape), micro, tiling, may_split=False)[0]


class DirectMatmul(Matmul):
    """A subclass chooses the register tile, and says which positions each tile has."""

    tiling: Tiling

    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer, fewest_channels: int = 0) -> None:
        """If the number of output channels is dynamic, the code may rely on `fewest_channels`."""
        data, weights = (writer.views[source] for source in node.inputs)
        self.node, self.is_packed, self.operands = (
            node,
            node.has_matrices,
            (operands := Product.of(node, data, weights)),
        )
        views = {**epilogue_views(writer, kernel), "data": operands.data, "weights": operands.weights}
        super().__init__(Space(writer, node.shape, views, separate=1), kernel, operands.groups)
        self.batch, self.positions = batch_and_positions(self.space)
        channels = self.channels if isinstance(self.channels, int) else fewest_channels
        if node.multiplies_bytes or node.multiplies_int16:
            micro, self.accumulator_dtype = self.machine.micro_kernel(MatmulKernel, data.dtype, "int8"), "int32"
        else:
            lanes = self.machine.lanes_for(node.dtype)
            micro = MatmulKernel(lanes if self.is_packed else floor_power_of_two(min(channels, lanes)))
            self.accumulator_dtype = node.dtype
        self.micro, self.run = micro, ceil_div(operands.length, micro.depth)  # Each tap has `run` k-iterations.
        self.iterations = math.prod(operands.taps) * dims.estimate(self.run)  # This is exact for packed weights.
        self.weight_dtype = micro.packed_dtype or weights.dtype
        self.weight_size = np.dtype(self.weight_dtype).itemsize
        elements, rows = (max(dims.estimate(dims.product(shape)), 1) for shape in (data.shape, node.shape[:-1]))
        self.problem = Problem(
            [max(dims.estimate(extent), 1) for extent in self.positions] or [1],
            dims.estimate(dims.product(self.batch)) * operands.groups,
            channels,
            self.iterations,
            elements * np.dtype(data.dtype).itemsize // rows // operands.groups or 1,
            micro.columns * micro.depth * self.weight_size,
        )
        cycles = (self.iterations + 8) * micro.cycles / micro.lanes
        self.work = dims.product(node.shape), max(cycles, node.inputs[1].size / 16 / node.size)
        self.extra: ExtraIterations | None = None
        self.int32_run: int | None = None  # The accumulators are added to int64 ones after so many k-iterations.

    @property
    def has_image_rows(self) -> bool:
        """Tell whether the positions end in an image's two axes, and a row of a window is one run."""
        return len(self.operands.taps) == 1 and tuple(self.positions[-2:]) == self.node.shape[1:3]

    def use(self, tiling: Tiling, tiles: Dim, positions: Dim) -> None:
        """Set the blocking for `tiles` register tiles, which have `positions` in all, and pack the weights for them."""
        self.tiling, self.tiles, self.width = tiling, tiles, tiling.channels
        self.iteration_size = tiling.vectors * self.micro.columns * self.micro.depth
        weight_bytes, data_bytes = self.problem.weight_bytes(self.micro), positions * self.problem.row_bytes
        # If all the weights stay in a thread's cache, it keeps its rows from layer to layer.
        # But each thread then fetches them all, and more threads have fewer rows to repay that.
        are_few = dims.one_if_less(weight_bytes * max(self.machine.threads, 2) // 2, 2 * data_bytes)
        are_resident = are_few * (weight_bytes <= self.machine.cache_bytes // 3)
        self.chunk = dims.choose(are_resident, 1, self.chunk_for(data_bytes))
        if not self.is_packed:
            return
        source = self.node.inputs[1]
        shape = self.groups, self.problem.channels, -1, dims.estimate(self.operands.length)
        runs = np.moveaxis(source.value.astype(self.weight_dtype, copy=False), 1, -1).reshape(shape)
        packed, self.extra = pack_weights(runs, self.micro, tiling)
        first_bytes = packed.nbytes // (self.blocks if dims.estimate(self.chunk) > 1 else 1)
        packing = Packing(source, functools.partial(_arranged, shape, self.micro, tiling))
        self.packed = self.weights_from(packed, packing, dims.estimate(first_bytes))
        if self.accumulator_dtype != self.node.dtype:
            self.int32_run = longest_int32_run(runs, self.micro.depth)

    def _prefetcher(self, tile: Tile, block: Block) -> Callable[[Expr], None]:
        """Return what a k-iteration does to prefetch.

        Weights come from beyond the core's caches, so the tiles of a chunk each fetch part of the next span. A thread
        that has no more of its own to fetch turns to the next layer's.
        """
        b, writer, size = self.b, self.writer, self.writer.size
        iteration_bytes, has_chunks = self.iteration_size * self.weight_size, dims.one_if_less(1, self.chunk)
        if has_chunks == 0 and not self.next_weights:
            return lambda iteration: None
        part = ceil_div(iteration_bytes, self.chunk) * has_chunks
        part = part if isinstance(part, int) else dims.combine("min", part, CACHE_LINE)
        start = (block.number + size(self.span)) * self.iterations * self.iteration_size
        start += tile.turn * self.iterations * size(part) // self.weight_size
        stream = Stream(tir.address(self.packed, start), size(part))
        if self.next_weights:
            turn, is_chunked = Turn.of(writer, tile.place, dims.product(self.grid)), size(has_chunks)
            # So many of a thread's last tiles do that. It may have fewer than a chunk.
            rounds = b.hidden(at_most(turn.count, turn.count * (1 - is_chunked) + size(self.chunk * has_chunks)))
            past = b.hidden(turn.number + rounds - turn.count)
            total = b.hidden(rounds * size(self.span) * self.iterations)
            later = self.next_weights.stream(
                turn.thread, (past * size(self.span) + block.turn) * self.iterations, total
            )
            stream = later if has_chunks == 0 else stream.unless(b, past >= tir.index(0), later)
        source, step = b.array_at(stream.address, "uint8"), b.hidden(stream.step)

        def prefetch(iteration: Expr) -> None:
            for offset in range(0, max(part, 1), CACHE_LINE) if isinstance(part, int) else [0]:
                b.prefetch(source, iteration * step + offset)

        return prefetch

    def walk(self, at: list[Expr]) -> Iterator[Iteration]:
        """Open the loops over the k-iterations of the tile at `at`."""
        if self.micro.spills_if_unrolled and not self.operands.taps and isinstance(self.run, int) and self.run > 1:
            with self.b.loop(self.writer.own_argument(self.run)) as along:
                yield [], along, None
            return
        is_short = self.operands.taps and dims.estimate(self.run) <= _LONGEST_UNROLLED_RUN
        with (
            self.writer.loops(self.operands.taps) as tap,
            self.writer.loops([self.run], "unrolled" if is_short else "serial") as [along],
        ):
            yield tap, along, None

    def accumulate(self, tile: Tile, block: Block, corner: Sequence[Expr], rows: Sequence[Expr]) -> Buffer:
        """Return the accumulators of a register tile, whose rows of data are `rows` beyond the position `corner`."""
        b, writer, micro, operands, vectors = self.b, self.writer, self.micro, self.operands, self.tiling.vectors
        at, slots = [*tile.batch, *corner, block.channel], ceil_div(len(rows), micro.rows) * vectors
        origin = b.let(self.space.offset("data", at) + writer.dot([block.group], [self.node.inputs[1].shape[1]]))
        if self.is_packed:
            prefetch = self._prefetcher(tile, block)

        def iterate(accumulators: Buffer, tap: list[Expr], along: Expr, needed: Sequence[int] | None = None) -> None:
            if self.is_packed:
                iteration = b.let(writer.dot(tap, contiguous_strides(operands.taps)) * self.run + along)
                prefetch(iteration)
                start = (block.number * self.iterations + iteration) * self.iteration_size
                weights = micro.packed_weights(self.packed, start, vectors)
            else:
                shift = writer.dot([*tap, along], operands.weight_strides)
                weights = [self._strided_weights(at, vector, shift) for vector in range(vectors)]
            position = b.let(origin + writer.dot(tap, operands.data_tap_strides) + along * micro.depth)
            positions = [position + rows[row] for row in needed or range(len(rows))]
            own_slots = needed and [row * vectors for row in needed]
            micro.accumulate(b, accumulators, self.space.buffer("data"), positions, weights, own_slots)

        if self.int32_run:
            totals = new_accumulators(b, "int64", micro.lanes, slots)
            with writer.loops([*operands.taps, ceil_div(self.run, self.int32_run)]) as (*tap, part):
                partial, first = new_accumulators(b, "int32", micro.lanes, slots), b.let(part * self.int32_run)
                with b.loop(self.run_length(first, self.int32_run, self.run)) as along:
                    iterate(partial, tap, first + along)
                with b.loop(slots, "unrolled") as slot:
                    b.store(totals, slot, tir.load(totals, slot) + tir.cast(tir.load(partial, slot), "int64"), 1)
            return totals
        accumulators = new_accumulators(b, self.accumulator_dtype, micro.lanes, slots)
        for iteration in self.walk(at):
            iterate(accumulators, *iteration)
        if self.extra:
            self._extra_iterations(accumulators, origin, rows, block, self.extra)
        return accumulators

    def vector_start(self, vector: int) -> int:
        """Weights that aren't packed have no padding, so their last vector moves back to fit."""
        start = vector * self.micro.columns
        return start if self.is_packed else min(start, self.width - self.micro.columns)

    def read_row(self, accumulators: Buffer, row: Expr, channels: range) -> Expr:
        """Return the accumulators of some of the block's channels, in one row of a register tile."""
        micro, vectors = self.micro, self.tiling.vectors
        slot, part = (row, 0) if micro.rows == 1 else divmod(row, micro.rows)
        lane_of = {
            self.vector_start(vector) + column: vector * micro.lanes + part * micro.columns + column
            for vector in range(vectors)
            for column in range(micro.columns)
        }
        values = [tir.load(accumulators, slot * vectors + vector) for vector in range(vectors)]
        return tir.shuffle(values, [lane_of[channel] for channel in channels])

    def _strided_weights(self, at: list[Expr], vector: int, shift: Expr) -> Weights:
        first = [*at[:-1], at[-1] + self.vector_start(vector)]
        return lambda _: self.space.load("weights", first, {len(at) - 1: self.micro.lanes}, shift)

    def _extra_offsets(self, iterations: Array) -> dict[Dim, Array]:
        """Return where each of `iterations` finds its data, as a multiple of each stride."""
        operands = self.operands
        *taps, along = np.unravel_index(iterations, [*operands.taps, dims.estimate(self.run)])
        offsets: dict[Dim, Array] = {1: along * self.micro.depth}
        for tap, stride in zip(taps, operands.data_tap_strides, strict=True):
            unit, factor = (1, stride) if isinstance(stride, int) else (stride, 1)
            offsets[unit] = offsets.get(unit, 0) + tap * factor
        return offsets

    def _extra_iterations(
        self, accumulators: Buffer, origin: Expr, rows: Sequence[Expr], block: Block, extra: ExtraIterations
    ) -> None:
        b, writer, micro, vectors = self.b, self.writer, self.micro, self.tiling.vectors
        starts, weights, data = writer.constant(extra.starts), writer.constant(extra.weights), self.space.buffer("data")
        offsets = {unit: writer.constant(x.astype("int32")) for unit, x in self._extra_offsets(extra.numbers).items()}
        for vector in range(vectors):
            own, slots = block.number * vectors + vector, range(vector, len(rows) * vectors, vectors)
            first, end = (b.let(tir.cast(tir.load(starts, own + n), "int64")) for n in (0, 1))
            with b.loop(end - first) as turn:
                counts = [tir.cast(tir.load(table, first + turn), "int64") for table in offsets.values()]
                position = b.let(origin + writer.dot(counts, list(offsets)))
                remainder = micro.packed_weights(weights, (first + turn) * (self.iteration_size // vectors), 1)
                micro.accumulate(b, accumulators, data, [position + row for row in rows], remainder, slots)
