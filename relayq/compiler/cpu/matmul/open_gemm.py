"""Convolution, dense and matmul where the positions are open. A tile takes the next few, across any edge."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from ...fusion import Kernel
from .. import access
from ..machine import CACHE_LINE
from ..writer import Writer, at_most
from .products import TiledProduct
from .tiling import choose_tiling, tiles_per_chunk

# Each row's address takes a general register.
_MOST_ROWS = 8
# A multiple of any tile's rows, so that none seems to waste any.
_MANY_POSITIONS = 840
_FIRST_LEVEL_BYTES = 16 << 10  # of the cache, for weights


@dataclass(frozen=True)
class _Blocks:
    """Those of output channels that a tile takes in one go."""

    batch: list[Expr]
    start: Expr
    count: Expr
    turn: Expr  # of the tile in its chunk


class _OpenGemm(TiledProduct):
    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer, fewest_channels: int = 0) -> None:
        super().__init__(writer, kernel, node, fewest_channels)
        machine, self.count = writer.machine, dims.product(self.positions)
        count = self.count if isinstance(self.count, int) else _MANY_POSITIONS
        self.use(
            choose_tiling(replace(self.problem, positions=[count]), self.micro, replace(machine, threads=1), _MOST_ROWS)
        )
        self.rows = self.tiling.width
        self.tiles = ceil_div(self.count, self.rows)
        self.chunk = tiles_per_chunk(self.problem, self.micro, machine, self.count, self.tiles)
        self.together = self._blocks_together()

    def _blocks_together(self) -> Dim:
        """A tile takes as many as leaves the threads enough to share, and its chunk's weights in the cache."""
        writer, blocks = self.writer, self.operands.groups * self.blocks
        enough = max(4 * writer.machine.threads, writer.fewest_tasks) if writer.is_parallel else 1
        shared = dims.combine("max", blocks // ceil_div(enough, ceil_div(self.tiles, self.chunk)), 1)
        cached = max(_FIRST_LEVEL_BYTES // (self.steps * self.step_size * self.weight_size), 1)
        return dims.choose(dims.one_if_less(1, self.chunk), dims.combine("min", shared, cached), shared)

    def write(self) -> None:
        b, writer, blocks = self.b, self.writer, self.operands.groups * self.blocks
        counts = [*self.batch, ceil_div(self.tiles, self.chunk), ceil_div(blocks, self.together)]
        chunk_size, tiles, blocks_together = map(writer.size, (self.chunk, self.tiles, self.together))
        with (
            writer.grid(counts, *self.work) as (*batch, chunk, group),
            b.loop(at_most(chunk_size, tiles - chunk * chunk_size)) as turn,
        ):
            first = b.hidden((chunk * chunk_size + turn) * self.rows)
            places, count = self._places(first), b.hidden(at_most(self.rows, writer.size(self.count) - first))
            start = b.hidden(group * blocks_together)
            own = _Blocks(batch, start, b.hidden(at_most(blocks_together, writer.size(blocks) - start)), turn)
            with b.when(count >= self.rows):
                self._whole_tile(own, places)
            if dims.known_factor(self.count) % self.rows:
                with b.when(count < self.rows):
                    self._short_tile(own, places, count)

    def _places(self, first: Expr) -> list[Buffer]:
        """For each axis of the positions, where each row is. Rows past the end repeat the last."""
        b, writer = self.b, self.writer
        places, place = [b.local("int64", self.rows) for _ in self.positions], writer.unravel(first, self.positions)
        for row in range(self.rows):
            carry = tir.cast(tir.as_index(first + row) < writer.size(self.count), "int64") if row else 0
            for axis in reversed(range(len(place))):
                moved = b.hidden(tir.as_index(place[axis] + carry))
                if axis and row:
                    wraps = tir.tir.EQ(moved, tir.as_index(writer.size(self.positions[axis])))
                    moved, carry = b.hidden(tir.tir.Select(wraps, tir.index(0), moved)), tir.cast(wraps, "int64")
                b.store(places[axis], row, moved)
                place[axis] = moved
        return places

    def _rows(self, places: list[Buffer], height: int) -> list[list[Expr]]:
        return [[self.b.let(tir.load(x, row)) for x in places] for row in range(height)]

    def _compute(self, blocks: _Blocks, number: Expr, rows: list[list[Expr]], results: Buffer) -> None:
        b, space = self.b, self.space
        channel, group_offset = self.first_channel(block := b.let(blocks.start + number))
        at, strides = [*blocks.batch, *[0] * len(self.positions), channel], space.strides["data"][len(self.batch) : -1]
        offsets = [b.let(self.writer.dot(place, strides)) for place in rows]
        self._keep(
            self.sums(at, b.let(space.offset("data", at) + group_offset), offsets, block, blocks.turn),
            len(rows),
            results,
        )

    def _finish(self, blocks: _Blocks, number: Expr, place: list[Expr], results: Buffer, row: Expr) -> None:
        at, (channel, _) = [*blocks.batch, *place], self.first_channel(blocks.start + number)
        for piece in access.power_of_two_pieces(self.tiling.channels, 4 * self.micro.lanes):
            value = self.b.let(tir.load(results, row * self._pitch + piece.start, len(piece)))
            self.space.finish(self.kernel, [*at, channel + piece.start], {len(at): len(piece)}, value)

    def _whole_tile(self, blocks: _Blocks, places: list[Buffer]) -> None:
        b, rows = self.b, self._rows(places, self.rows)
        with b.subroutine(self.writer.name_of), b.loop(blocks.count) as number:
            self._compute(blocks, number, rows, results := b.local(self.node.dtype, self.rows * self._pitch))
            for row, place in enumerate(rows):
                self._finish(blocks, number, place, results, row)

    def _short_tile(self, blocks: _Blocks, places: list[Buffer], count: Expr) -> None:
        """Tiles of a few heights share one epilogue."""
        b, heights = self.b, sorted({self.rows - 1, self.rows // 2, 1} - {0})
        results = b.local(self.node.dtype, self.rows * self._pitch)
        with b.loop(blocks.count) as number:
            for shorter, height in zip([0, *heights], heights, strict=False):
                with b.when(tir.tir.And(count > shorter, count <= height)):
                    rows = self._rows(places, height)
                    with b.subroutine(self.writer.name_of, (results, self.node.dtype)) as [kept]:
                        self._compute(blocks, number, rows, kept)
            with b.loop(count) as row:
                self._finish(blocks, number, [b.let(tir.load(x, row)) for x in places], results, row)

    @property
    def _pitch(self) -> int:
        return self.tiling.vectors * self.micro.columns

    def _keep(self, sums: Buffer, height: int, results: Buffer) -> None:
        """Row by row."""
        micro, vectors = self.micro, self.tiling.vectors
        for row in range(height):
            slot, part = divmod(row, micro.rows)
            for vector in range(vectors):
                lanes = range(part * micro.columns, (part + 1) * micro.columns)
                value = tir.shuffle([tir.load(sums, slot * vectors + vector)], lanes)
                self.b.store(results, row * self._pitch + self.vector_start(vector), value)

    def prefetch(self, block: Expr, turn: Expr, step: Expr) -> None:
        line = CACHE_LINE // self.weight_size
        share: Dim = dims.combine("min", ceil_div(self.step_size, self.chunk), line) * dims.one_if_less(1, self.chunk)
        if share:
            ahead = (turn * self.steps + step) * self.writer.size(share)
            self.b.prefetch(
                self.packed, (block + self.writer.size(self.together)) * self.steps * self.step_size + ahead
            )


def write_open_gemm(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    if isinstance(node.shape[-1], int):
        _OpenGemm(writer, kernel, node).write()
        return
    lanes = writer.machine.lanes_for(node.dtype)
    for fewest in writer.widths(node.shape[-1], 2 * lanes, lanes // 2):
        _OpenGemm(writer, kernel, node, fewest).write()
