"""Writes a matrix product in tiles, through shared memory. Where they are too few to fill the GPU, it uses split-K."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from ...fusion import Kernel
from .. import intrinsics
from ..writer import ANCHORED, COUNTERS, WARP, Writer, int32, run_length
from . import matvec
from .product import Operands
from .staging import Stage, pipeline
from .tiling import Tiling
from .warps import LANE_CHANNELS, VECTOR_WORDS, WARP_CHANNELS, SharedTiles


class Gemm:
    """Writes one layer's kernel with a given tiling."""

    def __init__(self, operands: Operands, tiling: Tiling) -> None:
        self.operands, self.writer, self.b, self.block = operands, operands.writer, operands.writer.b, tiling.block
        rows, channels = ceil_div(operands.rows, self.block.rows), ceil_div(operands.channels, self.block.channels)
        self.counts = [*operands.batch, rows, operands.product.groups, channels]
        self.results_per_thread = 2 * self.block.tiles * LANE_CHANNELS
        tiles = dims.product(self.counts)
        self.splits: Dim = tiling.splits
        if isinstance(tiles, int):
            self.writer.blocks = self.most_split_blocks = tiles * tiling.splits
        else:
            self.most_split_blocks = min(self.writer.device.processors, COUNTERS)
            self.splits = self._splits_at_run_time(tiles)
            self.writer.blocks = dims.Binary("*", tiles, self.splits)
        self.writer.threads = self.block.threads

    def _splits_at_run_time(self, tiles: Dim) -> Dim:
        """Splits as often as one row of tiles would, if there are enough idle multiprocessors."""
        narrowest = replace(self.operands.problem, rows=1, repeats=self.operands.product.groups)
        most = next(tiling.splits for tiling in narrowest.choices() if tiling.block == self.block)
        if most == 1 or not isinstance(self.operands.iterations, int):
            return 1
        available = dims.Binary("//", self.most_split_blocks, dims.Binary("max", tiles, 1))
        return dims.Binary("max", dims.Binary("min", available, most), 1)

    def write(self) -> None:
        writer, b, block, operands, micro = self.writer, self.b, self.block, self.operands, self.operands.micro
        tile, first, count, most = b.block, 0, writer.size(operands.iterations), operands.iterations
        if self.splits != 1:
            splits = writer.size(self.splits)
            tile, split = b.let(tir.tir.truncdiv(b.block, splits)), b.let(tir.tir.truncmod(b.block, splits))
            first, end = (b.let(tir.tir.truncdiv((split + n) * count, splits)) for n in (0, 1))
            count, most = b.let(end - first), ceil_div(most, self.splits) if isinstance(self.splits, int) else most
        *batch, row_block, own_group, channel_block = writer.unravel(tile, self.counts)
        group, first_row, first_channel = [*batch, own_group], row_block * block.rows, channel_block * block.channels
        row_warp, channel_warp, lane = writer.unravel(b.thread, [block.row_warps, block.channel_warps, WARP])
        row, channel = row_warp * 16 * block.tiles, channel_warp * WARP_CHANNELS
        accumulators = [writer.filled(micro.word, self.results_per_thread) for _ in range(micro.planes)]

        ahead = operands.problem.ahead(block)
        ahead, slots = (min(n, most) if isinstance(most, int) else n for n in (ahead, ahead + 1))
        stage = functools.partial(Stage, writer, slots=slots, micro=micro)
        data = [stage(matrix, block.rows) for matrix in operands.data(group, first_row)]
        weights = stage(operands.weights(group, first_channel), block.channels)
        for slot in pipeline(writer, (*data, weights), ahead, first, count, most):
            starts = slot * data[0].size, slot * weights.size
            shared = SharedTiles([x.shared for x in data], weights.shared, *starts, row, channel, lane)
            micro.multiply_tiles(writer, accumulators, shared, block.tiles)
        with self._splits_added(accumulators, tile):
            own_channel = first_channel + channel + LANE_CHANNELS * (lane & 3)
            self._finish(accumulators, group, first_row + row + (lane >> 2), own_channel)

    @contextlib.contextmanager
    def _splits_added(self, accumulators: Sequence[Buffer], tile: Expr) -> Iterator[None]:
        """The last block of a tile adds up all its splits, in a fixed order, so that floats are reproducible."""
        if self.splits == 1:
            yield
            return
        writer, b, word, planes = self.writer, self.b, self.operands.micro.word, len(accumulators)
        vectors = self.results_per_thread // VECTOR_WORDS
        splits, is_last = int32(writer.size(self.splits)), writer.filled("int32", 1, 1)
        partial = writer.scratch(self.most_split_blocks * planes * self.block.rows * self.block.channels, word)

        def place(block: Expr, plane: int, vector: Expr) -> Expr:
            number = (block * planes + plane) * vectors + vector
            return tir.address(partial, (number * writer.threads + b.thread) * VECTOR_WORDS)

        def add_block(block: Expr, plane: int) -> None:
            with b.loop(vectors, "unrolled") as vector:
                part = b.local(word, VECTOR_WORDS)
                intrinsics.collect(b, tir.address(part, 0), place(block, plane, vector))
                with b.loop(VECTOR_WORDS, "unrolled") as n:
                    slot = vector * VECTOR_WORDS + n
                    b.store(accumulators[plane], slot, tir.load(accumulators[plane], slot) + tir.load(part, n))

        with b.when(isinstance(self.splits, int) or splits > 1):
            for plane, own in enumerate(accumulators):
                with b.loop(vectors, "unrolled") as vector:
                    intrinsics.publish(b, place(b.block, plane, vector), tir.address(own, vector * VECTOR_WORDS))
            b.store(is_last, 0, intrinsics.is_last(b, tir.address(writer.buffer(writer.counters), tile), splits))
            with b.when(tir.load(is_last, 0) > 0):
                for own in accumulators:
                    writer.fill(own, self.results_per_thread, tir.constant(0, word))
                with b.loop(splits) as split:
                    for plane in range(planes):
                        add_block(tile * splits + split, plane)
        with b.when(tir.load(is_last, 0) > 0):
            yield

    def _finish(
        self, accumulators: Sequence[Buffer], group: Sequence[Expr], first_row: Expr, first_channel: Expr
    ) -> None:
        b, writer, block, operands = self.b, self.writer, self.block, self.operands
        count = run_length(operands.channels, LANE_CHANNELS)

        def result(slot: Expr) -> Expr:
            return operands.micro.joined([tir.load(x, slot) for x in accumulators], operands.node.dtype)

        with writer.loops([2 * block.tiles, LANE_CHANNELS // count], "unrolled") as (i, run):
            row, channel = b.let(first_row + 8 * i), b.let(first_channel + run * count)
            with (
                writer.below(row, operands.rows, block.rows),
                writer.below(channel, operands.channels, block.channels),
            ):
                slot, at = LANE_CHANNELS * i + run * count, operands.at(group, row, channel)
                operands.space.finish(operands.kernel, at, count, lambda lane: result(slot + lane))


@ANCHORED.writes(ops.Layer)
def write_layer(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    for own, has_few_rows in writer.either(matvec.suits(node)):
        operands = Operands(own, kernel, node)
        if has_few_rows:
            matvec.write(operands)
        else:
            Gemm(operands, operands.problem.choices()[0]).write()
