"""Where the positions are fixed, a tile of a direct product is a rectangle of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ....compat.tir import Expr
from ....ir import ops
from ....ir.dims import ceil_div
from ...fusion import Kernel
from ...views import contiguous_strides
from ..accumulators import for_epilogue
from ..writer import Writer
from .direct import DirectMatmul, Iteration
from .driver import Block, Multiply, Row, Tile
from .tiling import choose_tiling
from .zero_borders import zero_borders


class FixedMatmul(DirectMatmul):
    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
        super().__init__(writer, kernel, node)
        self.borders = zero_borders(node, self.micro.depth) if self.has_image_rows and self.micro.rows == 1 else None
        problem = replace(self.problem, whole_row_fraction=math.prod(x.fraction for x in self.borders or ()))
        tiling = choose_tiling(problem, self.micro, self.machine)
        self.shape = [*[1] * len(self.positions), tiling.height, tiling.width][2:]
        self.tile_counts = list(map(ceil_div, problem.positions, self.shape))
        self.rows = list(itertools.product(*map(range, self.shape)))
        self.use(tiling, math.prod(self.tile_counts), math.prod(problem.positions))

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        axes = zip(self.writer.unravel(tile.number, self.tile_counts), self.shape, self.positions, strict=True)
        yield functools.partial(self._multiply, tile, [self.b.let(self.writer.tile_start(*axis)) for axis in axes])

    def _multiply(self, tile: Tile, corner: list[Expr], block: Block) -> Iterator[Row]:
        writer, micro, strides = self.writer, self.micro, self.space.strides["data"][len(self.batch) : -1]
        accumulators, kind = self.accumulate(tile, block, corner, [writer.dot(row, strides) for row in self.rows]), ""
        # Unrolling in TIR takes less time than in Python, but needs each row to have vectors of its own.
        if micro.rows == 1:
            accumulators, kind = for_epilogue(writer, self.kernel, accumulators, len(self.rows) * self.tiling.vectors)
        with writer.loops(self.shape if micro.rows == 1 else (), kind) as unrolled:
            for row in [unrolled] if micro.rows == 1 else self.rows:
                position = [*tile.batch, *(start + offset for start, offset in zip(corner, row, strict=True))]
                number = writer.dot(row, contiguous_strides(self.shape))
                yield Row(position, functools.partial(self.read_row, accumulators, number))

    def walk(self, at: list[Expr]) -> Iterator[Iteration]:
        if not self.borders or self.shape[-2:] != [1, self.positions[-1]]:
            yield from super().walk(at)
            return
        b, (rows, columns) = self.b, self.borders
        (first, end), length = map(b.let, rows.taps_of(at[-3])), self.run // columns.taps
        with b.loop(end - first) as row:
            for column in filter(columns.outputs_of, range(columns.taps)):
                with self.writer.loops([length]) as [along]:
                    yield [first + row], column * length + along, columns.outputs_of(column)
