"""Convolution, dense and matmul as one kernel. Where the positions are fixed, a tile is a rectangle of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import ops
from ....ir.dims import ceil_div
from ...fusion import Kernel
from ...views import contiguous_strides
from .. import access
from ..amx.products import write_on_tiles
from ..epilogues import for_epilogue
from ..machine import CACHE_LINE
from ..writer import ANCHORED, Writer
from . import winograd
from .open_gemm import write_open_gemm
from .products import Stretch, TiledProduct
from .tiling import choose_tiling
from .zero_borders import zero_borders


class _Gemm(TiledProduct):
    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
        super().__init__(writer, kernel, node)
        # A tile can then be a row of the image, and a row of a window is one run.
        has_rows = self.micro.rows == len(self.operands.taps) == 1 and tuple(self.positions[-2:]) == node.shape[1:3]
        self.borders = zero_borders(node, self.micro.depth) if has_rows else None
        problem = replace(self.problem, whole_row_share=math.prod(x.share for x in self.borders or ()))
        self.use(tiling := choose_tiling(problem, self.micro, writer.machine))
        self.tile = [*[1] * len(self.positions), tiling.height, tiling.width][2:]
        self.tile_counts = list(map(ceil_div, self.problem.positions, self.tile))
        self.rows = list(itertools.product(*map(range, self.tile)))

    def write(self) -> None:
        b, writer, tiling, tiles = self.b, self.writer, self.tiling, math.prod(self.tile_counts)
        counts = [*self.batch, ceil_div(tiles, tiling.chunk), self.operands.groups * self.blocks]
        rows = [writer.dot(row, self.space.strides["data"][len(self.batch) : -1]) for row in self.rows]
        with writer.grid(counts, *self.work) as (*batch, chunk, block):
            channel, group_offset = self.first_channel(block)
            count = tiling.chunk
            if tiles % tiling.chunk:
                count = tir.tir.Min(tir.index(tiling.chunk), tiles - chunk * tiling.chunk)
            with b.loop(count) as turn:
                tile = writer.unravel(b.let(chunk * tiling.chunk + turn), self.tile_counts)
                corner = [b.let(writer.tile_start(*axis)) for axis in zip(tile, self.tile, self.positions, strict=True)]
                at = [*batch, *corner, channel]
                self._finish(self.sums(at, b.let(self.space.offset("data", at) + group_offset), rows, block, turn), at)

    def walk(self, at: list[Expr]) -> Iterator[Stretch]:
        if not self.borders or self.tile[-2:] != [1, self.positions[-1]]:
            yield from super().walk(at)
            return
        b, (rows, columns) = self.b, self.borders
        (first, end), steps = map(b.let, rows.taps_of(at[-3])), self.run_steps // columns.taps
        with b.loop(end - first) as row:
            for column in range(columns.taps):
                with self.writer.loops([steps]) as [step]:
                    yield [first + row], column * steps + step, columns.outputs_of(column)

    def prefetch(self, block: Expr, turn: Expr, step: Expr) -> None:
        if self.tiling.chunk == 1:
            return
        line = CACHE_LINE // self.weight_size
        share = ceil_div(self.step_size, self.tiling.chunk)
        first = (block + 1) * self.steps * self.step_size + (turn * self.steps + step) * share
        for offset in range(0, share, line):
            self.b.prefetch(self.packed, first + offset)

    def _finish(self, sums: Buffer, at: list[Expr]) -> None:
        b, micro, vectors = self.b, self.micro, self.tiling.vectors
        lane_of = {
            self.vector_start(vector) + column: vector * micro.lanes + column
            for vector in range(vectors)
            for column in range(micro.columns)
        }
        # Unrolling in TIR keeps Python's share small, but needs each row to have vectors of its own.
        rows: Sequence[Sequence[Expr]] = self.rows
        sums, kind = (
            for_epilogue(self.writer, self.kernel, sums, len(rows) * vectors) if micro.rows == 1 else (sums, "")
        )
        with self.writer.loops(self.tile if micro.rows == 1 else (), kind) as unrolled:
            for row in [unrolled] if micro.rows == 1 else rows:
                index = self.writer.dot(row, contiguous_strides(self.tile))
                slot, part = (index, 0) if micro.rows == 1 else divmod(index, micro.rows)
                values = [tir.load(sums, slot * vectors + vector) for vector in range(vectors)]
                corner = [start + step for start, step in zip(at[:-1], [*[0] * len(self.batch), *row], strict=True)]
                for piece in access.power_of_two_pieces(self.tiling.channels, 4 * micro.lanes):
                    value = b.let(tir.shuffle(values, [lane_of[channel] + part * micro.columns for channel in piece]))
                    self.space.finish(self.kernel, [*corner, at[-1] + piece.start], {len(at) - 1: len(piece)}, value)


@ANCHORED.writes(ops.Layer)
def write_gemm(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    if write_on_tiles(writer, kernel, node):
        return
    schedule = winograd.choose_schedule(node, writer.machine)
    if schedule and node.is_static:
        winograd.write_winograd(writer, kernel, node, schedule)
    elif node.is_static:
        _Gemm(writer, kernel, node).write()
    elif not schedule:
        write_open_gemm(writer, kernel, node)
    else:
        choice = tir.as_index(writer.size(winograd.pays_off(node, schedule, writer.machine)))
        with writer.b.when(choice > 0):
            winograd.write_winograd(writer, kernel, node, schedule)
        with writer.b.when(choice < 1):
            write_open_gemm(writer, kernel, node)
