"""The kernel of a grouped layer. One row, as a decoder has for each new token, reads each weight once, in order."""

from __future__ import annotations

import itertools

from .....compat import tir
from .....compat.tir import Buffer, Expr
from .....ir import dims
from .....ir.dims import ceil_div
from .....ir.passes.groups import GroupedDense
from ....codegen.loops import epilogue_views
from ....fusion import Kernel
from ... import access
from ...writer import ANCHORED, Space, Writer, at_most
from .panels import PAIR, QUAD, Form, Panels
from .tile import tile_function

_BYTES_PER_CYCLE = 6  # of weights, from memory
_DATA_BYTES = 256 << 10  # that stay in the cache while the panels pass by


class _Product:
    def __init__(self, writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        self.form = form = Form.of(node, writer.machine.for_groups)
        self.space = Space(writer, node.shape, epilogue_views(writer, kernel), separate=1)
        self.rows, (self.groups, _, self.outputs) = dims.product(node.shape[:-1]), node.weights.dims
        self.operands = [writer.buffer(writer.views[x]) for x in node.inputs]
        weights = writer.constant((panels := Panels(node, form)).weights, panels.packing)
        scales = writer.constant(panels.scales) if node.scales else weights
        self.tables = weights, scales, writer.constant(panels.zero_points) if node.zero_points else weights
        most = 8 if writer.machine.registers > 16 else 4 if writer.machine.registers > 8 else 1
        self.heights = [x for x in (8, 4, 2, 1) if x <= most and not (isinstance(self.rows, int) and x > self.rows)]

    def _multiply(self, totals: Buffer, height: int, first: Expr, panel: Expr, done: Expr) -> None:
        form, groups, bits = self.form, self.groups, self.form.weight_type.bits
        row, table = (first + done) * groups, panel * (groups * form.width)
        places = [done * form.width, row * form.group, row, row, table * (form.group * bits // 8), table, table]
        pointers = itertools.starmap(tir.address, zip((totals, *self.operands, *self.tables), places, strict=True))
        self.b.call_kernel(
            self.writer.name_of(tile_function(form, height)),
            [*pointers, *map(tir.index, (groups, form.group // (form.pairs * PAIR * QUAD)))],
        )

    def _finish(self, totals: Buffer, row: Expr, place: Expr, panel: Expr) -> None:
        b, width, (whole, rest) = self.b, self.form.width, divmod(self.outputs, self.form.width)
        at = self.writer.unravel(b.hidden(row), self.space.extents[:-1])
        for count, condition in [(width, panel < whole)] * bool(whole) + [(rest, panel >= whole)] * bool(rest):
            with b.when(not (whole and rest) or condition):
                for piece in access.power_of_two_pieces(count, width):
                    value = b.let(tir.load(totals, place * width + piece.start, len(piece)))
                    self.space.finish(self.kernel, [*at, panel * width + piece.start], {len(at): len(piece)}, value)

    def write(self) -> None:
        b, writer, form, tallest = self.b, self.writer, self.form, self.heights[0]
        depth, rows = self.groups * form.group, writer.size(self.rows)
        chunk = max(_DATA_BYTES // depth // tallest, 1) * tallest
        counts = [ceil_div(self.rows, chunk), ceil_div(self.outputs, form.width)]
        cycles = depth * form.weight_type.bits / 8 / _BYTES_PER_CYCLE
        with writer.grid(counts, self.rows * self.outputs, cycles) as (part, panel):
            totals, start = b.local("float32", tallest * form.width), b.hidden(tir.as_index(part * chunk))
            with b.loop((at_most(chunk, rows - start) + tallest - 1) // tallest) as turn:
                first = b.hidden(start + turn * tallest)
                count, done = b.hidden(at_most(tallest, rows - first)), tir.index(0)
                # The heights are the bits of the count.
                for height in self.heights:
                    with b.when((count & tir.index(height)) > 0):
                        self._multiply(totals, height, first, panel, done)
                    done = b.hidden(done + (count & tir.index(height)))
                with b.loop(count) as row:
                    self._finish(totals, first + row, row, tir.as_index(panel))


@ANCHORED.writes(GroupedDense)
def write_grouped_dense(writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
    _Product(writer, kernel, node).write()
