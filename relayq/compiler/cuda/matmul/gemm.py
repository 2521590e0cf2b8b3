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
from .warps import LANE_CHANNELS, TILE_WORDS, VECTOR_WORDS, WARP_CHANNELS, SharedTiles


def _within(count: int, most: Dim) -> int:
    return min(count, most) if isinstance(most, int) else count


class Gemm:
    """Writes one layer's kernel with a given tiling."""

    def __init__(self, operands: Operands, tiling: Tiling) -> None:
        self.operands, self.writer, self.b, self.block = operands, operands.writer, operands.writer.b, tiling.block
        rows, channels = ceil_div(operands.rows, self.block.rows), ceil_div(operands.channels, self.block.channels)
        self.counts = [*operands.batch, rows, operands.product.groups, channels]
        self.results_per_thread = 2 * self.block.tiles * self.block.strips * LANE_CHANNELS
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

    def _own_iterations(self, operands: Operands, split: Expr) -> tuple[Expr, Expr, Dim]:
        """Returns the first k-iteration of that split, their count, and a bound on the count that is known now."""
        b, count, most = self.b, self.writer.size(operands.iterations), operands.iterations
        if self.splits == 1:
            return 0, count, most
        first, end = (
            b.let(self.writer.divided("div", (split + n) * count, self.writer.size(self.splits))) for n in (0, 1)
        )
        return first, b.let(end - first), ceil_div(most, self.splits) if isinstance(self.splits, int) else most

    def write(self) -> None:
        writer, b, block, micro = self.writer, self.b, self.block, self.operands.micro
        tile, split = b.block, 0
        if self.splits != 1:
            tile, split = (b.let(writer.divided(op, b.block, writer.size(self.splits))) for op in ("div", "mod"))
        *batch, row_block, own_group, channel_block = writer.unravel(tile, self.counts)
        group, first_row, first_channel = [*batch, own_group], row_block * block.rows, channel_block * block.channels
        row_warp, channel_warp, lane = writer.unravel(b.thread, [block.row_warps, block.channel_warps, WARP])
        row, channel = row_warp * 16 * block.tiles, channel_warp * WARP_CHANNELS * block.strips

        layers = {x: self._own_iterations(x, split) for x in (self.operands, *self.operands.partners)}
        ahead = self.operands.problem.ahead(block)
        slots = max(_within(ahead + 1, most) for *_, most in layers.values())
        heights = [*[block.rows] * micro.planes, block.channels]
        arrays = b.shared_arrays(micro.word, [slots * height * TILE_WORDS for height in heights])
        results: list[list[Buffer]] = []
        for operands, (first, count, most) in layers.items():
            if results:
                # Slower warps may still be reading the last layer's k-tiles.
                b.barrier()
            results.append([writer.filled(micro.word, self.results_per_thread) for _ in range(micro.planes)])
            matrices = [*operands.data(group, first_row), operands.weights(group, first_channel)]
            stages = [Stage(writer, *x, micro) for x in zip(matrices, heights, arrays, strict=True)]
            for slot in pipeline(writer, stages, _within(ahead, most), first, count, most):
                starts = slot * stages[0].size, slot * stages[-1].size
                shared = SharedTiles(arrays[:-1], arrays[-1], *starts, row, channel, lane, block.strips)
                micro.multiply_tiles(writer, results[-1], shared, block.tiles)
        with self._splits_added(results[0], tile):
            own_channel = first_channel + channel + LANE_CHANNELS * (lane & 3)
            self._finish(results, group, first_row + row + (lane >> 2), own_channel)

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
        self, results: Sequence[Sequence[Buffer]], group: Sequence[Expr], first_row: Expr, first_channel: Expr
    ) -> None:
        """`results` has the accumulators of each plane of each layer."""
        b, writer, block, operands = self.b, self.writer, self.block, self.operands
        count = run_length(operands.channels, LANE_CHANNELS)

        def result(accumulators: Sequence[Buffer], slot: Expr, lane: Expr) -> Expr:
            return operands.micro.joined([tir.load(x, slot + lane) for x in accumulators], operands.node.dtype)

        for strip in range(block.strips):
            # ptxas would load the operands of both strips early, and spill, but moves no load out of a branch.
            with (
                b.when(strip == 0 or first_row < writer.size(operands.rows)),
                writer.loops([2 * block.tiles, LANE_CHANNELS // count], "unrolled") as (i, run),
                writer.below(row := b.let(first_row + 8 * i), operands.rows, block.rows),
            ):
                channel = b.let(first_channel + strip * WARP_CHANNELS + run * count)
                with writer.below(channel, operands.channels, block.channels):
                    slot = LANE_CHANNELS * (2 * block.tiles * strip + i) + run * count
                    runs = (functools.partial(result, x, slot) for x in results)
                    operands.space.finish(operands.kernel, operands.at(group, row, channel), count, *runs)


@ANCHORED.writes(ops.Layer)
def write_layer(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    for own, has_few_rows in writer.either(matvec.suits(node)):
        operands = Operands(own, kernel, node)
        if has_few_rows:
            matvec.write(operands)
        else:
            Gemm(operands, operands.problem.choices()[0]).write()
