"""Convolution and dense on AMX's tile registers."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...codegen.operands import Product
from ...fusion import Kernel
from ...views import contiguous_strides
from .. import access
from ..machine import CACHE_LINE
from ..writer import Space, Writer, at_most
from . import instructions as tiles
from .band import Sizes, band_function
from .instructions import DATA, MOST_ROWS, ROW_BYTES, SUMS, WEIGHTS
from .layout import COLUMNS, QUAD, Layout, choose_lines


class _OnTiles:
    def __init__(self, space: Space, kernel: Kernel, node: ops.Layer, operands: Product, layout: Layout) -> None:
        self.space, self.kernel, self.node, self.operands, self.layout = space, kernel, node, operands, layout
        self.writer, self.b, self.lines = space.writer, space.writer.b, layout.lines
        self.data = space.buffer("data")
        self.weights = self.writer.constant(layout.packed(node.inputs[1].value), Packing(node.inputs[1], layout.packed))
        self.rows, self.stride = map(self.writer.size, (self.lines.rows, self.lines.stride))
        self.is_resident = node.inputs[1].size <= self.writer.machine.cache_bytes // 8
        self.chunk = 1 if self.is_resident else self._bands_per_chunk()

    def _bands_per_chunk(self) -> Dim:
        """Those that use a panel of weights before the next panel."""
        machine, weights, bands = self.writer.machine, self.node.inputs[1].size, self.lines.bands
        data, result = (
            dims.product(x.shape) * np.dtype(x.dtype).itemsize for x in (self.node.inputs[0], self.kernel.result)
        )
        # Threads share the rows, as in the steps before and after, unless the weights are more to move.
        sharing = dims.choose(dims.one_if_less(weights, data + result), machine.threads, 1)
        return ceil_div(bands, ceil_div(data, machine.cache_bytes // 2 * sharing) * sharing)

    def _strip(self, number: Expr) -> tuple[list[Expr], Expr]:
        """Its line, and its first place there."""
        writer, lines = self.writer, self.lines
        *line, along = writer.unravel(self.b.hidden(tir.as_index(number)), [*lines.outer, lines.strips_per_line])
        return line, self.b.hidden(at_most(along * self.rows, writer.size(lines.length) - self.rows))

    def _origin(self, strip: Expr, group: Expr) -> Expr:
        """Of a strip's data."""
        line, first = self._strip(strip)
        start = self.writer.dot([*line, group], [*self.space.strides["data"][: len(line)], self.node.inputs[1].dims[1]])
        return self.b.hidden(start + first * self.stride)

    def _run_offsets(self) -> Buffer:
        taps, offsets = self.operands.taps, self.b.local("int64", self.layout.runs)
        with self.writer.loops(taps) as tap:
            offset = self.writer.dot(tap, self.operands.data_tap_strides)
            self.b.store(offsets, self.writer.dot(tap, contiguous_strides(taps)), tir.as_index(offset))
        return offsets

    @contextlib.contextmanager
    def _position(self, place: Expr) -> Iterator[list[Expr]]:
        """The coordinates of a place in a line, unless it is in a gap."""
        b, size, at = self.b, self.writer.size, list[Expr]()
        with contextlib.ExitStack() as stack:
            for axis, pitch in enumerate(self.lines.pitches):
                at.append(b.hidden(tir.tir.truncdiv(place, tir.as_index(size(pitch)))))
                place = b.hidden(place - at[-1] * size(pitch))
                if axis and not dims.are_equal(self.lines.inner[axis] * pitch, self.lines.pitches[axis - 1]):
                    stack.enter_context(b.when(at[-1] < size(self.lines.inner[axis])))
            yield at

    def _finish(self, sums: Buffer, band: Expr, strips: Expr, channel: Expr) -> None:
        b, layout = self.b, self.layout
        with b.loop(strips) as strip:
            line, first = self._strip(2 * band + strip)
            with b.loop(self.rows) as row, self._position(b.hidden(first + row)) as position:
                for piece in access.power_of_two_pieces(layout.panel_channels, layout.width * COLUMNS):
                    value = tir.load(sums, (strip * MOST_ROWS + row) * layout.width * COLUMNS + piece.start, len(piece))
                    at = [*line, *position, channel + piece.start]
                    self.space.finish(self.kernel, at, {len(at) - 1: len(piece)}, b.let(value))

    def _band(self, band: Expr, group: Expr, panel: Expr, turn: Expr, runs: Buffer, has_tiles: Expr) -> None:
        b, writer, layout = self.b, self.writer, self.layout
        sums = b.local("int32", 2 * MOST_ROWS * layout.width * COLUMNS)
        strips = b.hidden(at_most(2, writer.size(self.lines.strips) - 2 * band))
        first, second = (self._origin(2 * band + strip, group) for strip in range(2))
        # Weights come from beyond the core's caches, so the bands of a chunk share the fetching of the next panel.
        lines = writer.size(ceil_div(layout.depth * COLUMNS // CACHE_LINE, self.chunk) * (not self.is_resident))
        sizes = Sizes(
            *(tir.cast(has_tiles, "int64"), strips, second - first, self.rows, self.stride),
            *(layout.runs, layout.steps, layout.depth, layout.whole_length - layout.depth),
            *(layout.panel_bytes + turn * lines * CACHE_LINE, lines),
        )
        places = (
            (sums, 0),
            (self.data, first),
            (self.weights, (group * layout.panels + panel) * layout.panel_bytes),
            (runs, 0),
        )
        name = writer.name_of(band_function(writer.machine.integer, layout.width))
        b.call_kernel(name, [*itertools.starmap(tir.address, places), *map(tir.as_index, sizes)])
        channel = group * layout.channels + writer.tile_start(panel, layout.panel_channels, layout.channels)
        self._finish(sums, band, strips, b.let(channel))

    def write(self) -> None:
        b, writer, layout, bands = self.b, self.writer, self.layout, self.lines.bands
        shapes = {
            **dict.fromkeys(itertools.chain(*SUMS), (self.rows, ROW_BYTES)),
            **dict.fromkeys(DATA, (self.rows, layout.depth)),
            **dict.fromkeys(WEIGHTS, (layout.depth // QUAD, ROW_BYTES)),
        }
        extents = [ceil_div(bands, self.chunk), layout.groups, layout.panels, self.chunk]
        # Each of a tile's results also has an epilogue. One row takes as long as a whole tile does.
        count, cycles = self.lines.strips * layout.groups * layout.panels * layout.width, layout.tile_cycles + 64
        runs = self._run_offsets()
        # An empty tensor can still have gaps.
        with (
            b.when(self.node.is_static or writer.size(dims.product(self.node.shape)) > 0),
            writer.stretches([dims.product(extents)], count, cycles) as (_, start, end),
            tiles.configured(b, shapes, has_tiles := tiles.request(b)),
            b.loop(end - start) as item,
        ):
            outer, group, panel, turn = writer.unravel(b.hidden(start + item), extents)
            band = b.hidden(tir.as_index(outer * writer.size(self.chunk) + turn))
            with b.when(tir.as_index(band) < writer.size(bands)):
                self._band(band, group, panel, turn, runs, has_tiles)


def write_on_tiles(writer: Writer, kernel: Kernel, node: ops.Layer) -> bool:
    """False, with nothing written, for a layer that is better left to the vector kernels."""
    if not (writer.machine.has_tiles and node.multiplies_bytes and node.size):
        return False
    operands = Product.of(node, *(writer.views[source] for source in node.inputs))
    space = Space(writer, node.shape, {**epilogue_views(writer, kernel), "data": operands.data}, separate=1)
    lines = choose_lines(space.extents[:-1], space.strides["data"][:-1])
    channels, length = node.inputs[1].dims[0] // operands.groups, dims.estimate(operands.length)
    layout = Layout(lines, operands.groups, channels, math.prod(operands.taps), length)
    if pays_off := length > 0 and layout.pays_off:
        _OnTiles(space, kernel, node, operands, layout).write()
    return pays_off
