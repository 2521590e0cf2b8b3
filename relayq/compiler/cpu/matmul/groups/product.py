"""A grouped layer's block is a panel of weights. One row, as a decoder has for a new token, reads each weight once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from .....compat import tir
from .....compat.tir import Expr
from .....ir import dims
from .....ir.dims import ceil_div
from .....ir.passes.groups import GroupedDense
from ....codegen.loops import epilogue_views
from ....fusion import Kernel
from ...space import Space
from ...writer import Writer
from ..driver import Block, Matmul, Multiply, Row, Tile
from .panels import DOT, PAIR, Form, Panels
from .tile import tile_function

_BYTES_PER_CYCLE = 6  # Weights come from memory at this rate.


class GroupedMatmul(Matmul):
    def __init__(self, writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
        super().__init__(Space(writer, node.shape, epilogue_views(writer, kernel), separate=1), kernel)
        self.form = form = Form.of(node, self.machine)
        self.rows, self.groups_per_row = dims.product(node.shape[:-1]), node.weights.dims[0]
        self.operands = [writer.buffer(writer.views[x]) for x in node.inputs]
        weights = writer.constant((panels := Panels(node, form)).weights, panels.packing)
        scales = writer.constant(panels.scales, panels.scale_packing) if node.scales else weights
        points = writer.constant(panels.zero_points, panels.zero_point_packing) if node.zero_points else weights
        self.tables = weights, scales, points
        most = self.machine.registers // form.micro.registers_per_row if self.machine.registers > 8 else 1
        self.heights = [x for x in (8, 4, 2, 1) if x <= most and not (isinstance(self.rows, int) and x > self.rows)]
        depth = self.groups_per_row * form.group
        self.tiles, self.width = ceil_div(self.rows, self.heights[0]), min(form.width, node.weights.dims[2])
        self.chunk = self.chunk_for(self.rows * depth)
        self.work = dims.product(node.shape), depth * form.weight_type.bits / 8 / _BYTES_PER_CYCLE

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        first = self.b.hidden(tir.as_index(tile.number * self.heights[0]))
        yield functools.partial(self._multiply, first, tir.as_index(self.run_length(first, self.heights[0], self.rows)))

    def _multiply(self, first: Expr, count: Expr, block: Block) -> Iterator[Row]:
        """The `count` rows from `first` take one call for each bit of their number."""
        b, form, groups, done = self.b, self.form, self.groups_per_row, tir.index(0)
        totals, table = b.local("float32", self.heights[0] * form.width), block.number * (groups * form.width)
        weights = table * (form.group * form.weight_type.bits // 8)
        sizes = list(map(tir.index, (groups, form.group // (form.pairs * PAIR * DOT))))
        for height in self.heights:
            row = (first + done) * groups
            places = [done * form.width, row * form.group, row, row, weights, table, table]
            pointers = itertools.starmap(tir.address, zip((totals, *self.operands, *self.tables), places, strict=True))
            with b.when((count & tir.index(height)) > 0):
                b.call_kernel(self.writer.name_of(tile_function(form, height)), [*pointers, *sizes])
            done = b.hidden(done + (count & tir.index(height)))
        with b.loop(count) as row:
            position = self.writer.unravel(b.hidden(first + row), self.space.extents[:-1])
            yield Row.stored(position, totals, row * form.width)
