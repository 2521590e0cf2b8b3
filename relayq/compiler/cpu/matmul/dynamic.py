"""Where the positions are dynamic, a tile of a direct product takes the next few of them, across any edge."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from ...fusion import Kernel
from ..accumulators import has_long_epilogue
from ..writer import Writer, at_most
from .direct import DirectMatmul
from .driver import Block, Multiply, Row, Tile
from .tiling import Tiling, choose_tiling

# Each row's address takes a general register.
MOST_ROWS = 8
# This is a multiple of any tile's rows, so that none seems to waste any.
_MANY_POSITIONS = 840
_FIRST_LEVEL_BYTES = 16 << 10  # The weights may take so much of the first-level cache.


class Region(NamedTuple):
    """This is a box of the positions, and the number of a tile within it."""

    corner: list[Expr]
    extents: list[Expr]
    tile: Expr


class DynamicMatmul(DirectMatmul):
    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer, fewest_channels: int) -> None:
        super().__init__(writer, kernel, node, fewest_channels)
        self.count = dims.product(self.positions)
        tiling = self._tiling()
        self.rows, self.pitch = tiling.width, tiling.vectors * self.micro.columns
        tiles = self.count_tiles()
        self.are_all_whole = dims.is_multiple(self.count, self.rows) and tiles == ceil_div(self.count, self.rows)
        self.use(tiling, writer.abbreviated(tiles), self.count)
        self.chunk = writer.abbreviated(self.chunk)
        self.span = writer.abbreviated(self._longest_span())
        self.result_dtype = "int64" if self.int32_run else self.accumulator_dtype

    def _tiling(self) -> Tiling:
        problem = replace(self.problem, positions=[self.count if isinstance(self.count, int) else _MANY_POSITIONS])
        return choose_tiling(problem, self.micro, replace(self.machine, threads=1), MOST_ROWS)

    def _longest_span(self) -> Dim:
        """Return as many blocks as leave the threads enough tasks, and a chunk's weights in the cache."""
        enough = max(4 * self.machine.threads, self.writer.fewest_tasks) if self.writer.is_parallel else 1
        divided = dims.combine("max", self.blocks // ceil_div(enough, ceil_div(self.tiles, self.chunk)), 1)
        cached = max(_FIRST_LEVEL_BYTES // (self.iterations * self.iteration_size * self.weight_size), 1)
        return dims.choose(dims.one_if_less(1, self.chunk), dims.combine("min", divided, cached), divided)

    def count_tiles(self) -> Dim:
        return ceil_div(self.count, self.rows)

    def region(self, tile: Tile) -> Region:
        """Return the positions that `tile` takes some of."""
        return Region([0] * len(self.positions), list(map(self.writer.size, self.positions)), tile.number)

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        b, region = self.b, self.region(tile)
        first = b.hidden(tir.as_index(region.tile * self.rows))
        left = b.hidden(tir.as_index(math.prod(region.extents) - first))
        places, count = self._places(region, first, left), b.hidden(at_most(self.rows, left))
        if has_long_epilogue(self.kernel):
            yield functools.partial(self._multiply_some, tile, places, count, self.rows)
            return
        with b.when(count >= self.rows):
            rows = self._rows(places, self.rows)
            with b.subroutine(self.writer.name_of):
                yield functools.partial(self._multiply_whole, tile, rows)
        if not self.are_all_whole:
            with b.when(count < self.rows):
                yield functools.partial(self._multiply_some, tile, places, count, self.rows - 1)

    def _places(self, region: Region, first: Expr, left: Expr) -> list[Buffer]:
        """Return each row's coordinate, for each axis of the positions. Rows past those `left` repeat the last."""
        b, extents = self.b, list(map(tir.as_index, region.extents))
        places, place = [b.local("int64", self.rows) for _ in extents], [first] * len(extents)
        for axis in reversed(range(1, len(extents))):
            place[axis - 1] = b.hidden(tir.tir.truncdiv(place[axis], extents[axis]))
            place[axis] = b.hidden(place[axis] - place[axis - 1] * extents[axis])
        for row in range(self.rows):
            carry = tir.cast(left > row, "int64") if row else 0
            for axis in reversed(range(len(place))):
                moved = b.hidden(tir.as_index(place[axis] + carry))
                if axis and row:
                    wraps = tir.tir.EQ(moved, extents[axis])
                    moved, carry = b.hidden(tir.tir.Select(wraps, tir.index(0), moved)), tir.cast(wraps, "int64")
                b.store(places[axis], row, region.corner[axis] + moved)
                place[axis] = moved
        return places

    def _rows(self, places: list[Buffer], height: int) -> list[list[Expr]]:
        return [[self.b.let(tir.load(x, row)) for x in places] for row in range(height)]

    def _compute(self, tile: Tile, block: Block, rows: list[list[Expr]], results: Buffer) -> None:
        """Store the accumulators of `rows` in `results`, row by row."""
        strides, columns = self.space.strides["data"][len(self.batch) : -1], self.micro.columns
        offsets = [self.b.let(self.writer.dot(place, strides)) for place in rows]
        accumulators = self.accumulate(tile, block, [0] * len(self.positions), offsets)
        for row in range(len(rows)):
            for start in map(self.vector_start, range(self.tiling.vectors)):
                self.b.store(
                    results, row * self.pitch + start, self.read_row(accumulators, row, range(start, start + columns))
                )

    def _multiply_whole(self, tile: Tile, rows: list[list[Expr]], block: Block) -> Iterator[Row]:
        self._compute(tile, block, rows, results := self.b.local(self.result_dtype, self.rows * self.pitch))
        for row, place in enumerate(rows):
            yield Row.stored([*tile.batch, *place], results, row * self.pitch)

    def _multiply_some(self, tile: Tile, places: list[Buffer], count: Expr, most: int, block: Block) -> Iterator[Row]:
        """The tile has one of a few heights up to `most`, which share one epilogue."""
        b, heights = self.b, sorted({most, self.rows - 1, self.rows // 2, 1} - {0})
        results = b.local(self.result_dtype, self.rows * self.pitch)
        for shorter, height in zip([0, *heights], heights, strict=False):
            with b.when(tir.tir.And(count > shorter, count <= height)):
                rows = self._rows(places, height)
                with b.subroutine(self.writer.name_of, (results, self.result_dtype)) as [kept]:
                    self._compute(tile, block, rows, kept)
        with b.loop(count) as row:
            yield Row.stored([*tile.batch, *(b.let(tir.load(x, row)) for x in places)], results, row * self.pitch)
