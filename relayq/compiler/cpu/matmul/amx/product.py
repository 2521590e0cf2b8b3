"""On AMX, a tile of the driver is two strips of positions, each of which fills a tile register."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from .....compat import tir
from .....compat.tir import Expr
from .....ir import dims, ops
from .....ir.dims import ceil_div
from .....runtime.program import Packing
from ....codegen.loops import epilogue_views
from ....codegen.operands import Product
from ....fusion import Kernel
from ....views import contiguous_strides
from ...isa import amx
from ...isa.amx import ACCUMULATORS, DATA, MOST_ROWS, ROW_BYTES, WEIGHTS
from ...machine import CACHE_LINE
from ...space import Space
from ...writer import Writer, at_most
from ..driver import Block, Matmul, Multiply, Row, Tile
from .layout import COLUMNS, DOT, Layout, choose_lines
from .tile import Sizes, tile_function


class AmxMatmul(Matmul):
    has_amx: Expr  # This tells whether Linux lets the running thread use AMX.

    def __init__(self, space: Space, kernel: Kernel, node: ops.Layer, operands: Product, layout: Layout) -> None:
        super().__init__(space, kernel, layout.groups)
        self.node, self.layout, self.lines, (data, weights) = node, layout, layout.lines, node.inputs
        self.data = space.buffer("data")
        self.weights = self.writer.constant(layout.packed(weights.value), Packing(weights, layout.packed))
        self.rows, self.stride = map(self.writer.size, (self.lines.rows, self.lines.stride))
        self.tiles, self.width = ceil_div(self.lines.strips, 2), layout.block_channels
        # Each accumulator register also has an epilogue. One row takes as long as a whole register does.
        self.work = self.lines.strips * self.blocks * layout.width, layout.register_cycles + 64
        self.is_resident = weights.size <= self.machine.cache_bytes // 8
        if not self.is_resident:
            read, written = (dims.product(x.shape) * np.dtype(x.dtype).itemsize for x in (data, kernel.result))
            # Threads divide the rows, as in the kernels before and after, unless the weights are more to move.
            multiple = dims.choose(dims.one_if_less(weights.size, read + written), self.machine.threads, 1)
            self.chunk = self.chunk_for(read, multiple)
        self.runs = self.b.local("int64", layout.runs)  # It holds each run's offset in the data.
        with self.writer.loops(operands.taps) as tap:
            offset = tir.as_index(self.writer.dot(tap, operands.data_tap_strides))
            self.b.store(self.runs, self.writer.dot(tap, contiguous_strides(operands.taps)), offset)

    def write(self) -> None:
        # An empty tensor can still have gaps.
        with self.b.when(self.node.is_static or self.writer.size(dims.product(self.node.shape)) > 0):
            super().write()

    @contextlib.contextmanager
    def thread_setup(self) -> Iterator[None]:
        shapes = {
            **dict.fromkeys(itertools.chain(*ACCUMULATORS), (self.rows, ROW_BYTES)),
            **dict.fromkeys(DATA, (self.rows, self.layout.depth)),
            **dict.fromkeys(WEIGHTS, (self.layout.depth // DOT, ROW_BYTES)),
        }
        self.has_amx = amx.request(self.b)
        with amx.configured(self.b, shapes, self.has_amx):
            yield

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        yield functools.partial(self._multiply, tile)

    def _strip(self, number: Expr) -> tuple[list[Expr], Expr]:
        """Return a strip's line, and its first place there."""
        writer, lines = self.writer, self.lines
        *line, along = writer.unravel(self.b.hidden(tir.as_index(number)), [*lines.outer, lines.strips_per_line])
        return line, self.b.hidden(at_most(along * self.rows, writer.size(lines.length) - self.rows))

    def _origin(self, strip: Expr, group: Expr) -> Expr:
        """Return the position of a strip's data."""
        line, first = self._strip(strip)
        start = self.writer.dot([*line, group], [*self.space.strides["data"][: len(line)], self.node.inputs[1].dims[1]])
        return self.b.hidden(start + first * self.stride)

    @contextlib.contextmanager
    def _position(self, place: Expr) -> Iterator[list[Expr]]:
        """Give the coordinates of a place in a line, and skip the code inside if it is in a gap."""
        b, size, at = self.b, self.writer.size, list[Expr]()
        with contextlib.ExitStack() as stack:
            for axis, pitch in enumerate(self.lines.pitches):
                at.append(b.hidden(tir.tir.truncdiv(place, tir.as_index(size(pitch)))))
                place = b.hidden(place - at[-1] * size(pitch))
                if axis and not dims.are_equal(self.lines.inner[axis] * pitch, self.lines.pitches[axis - 1]):
                    stack.enter_context(b.when(at[-1] < size(self.lines.inner[axis])))
            yield at

    def _multiply(self, tile: Tile, block: Block) -> Iterator[Row]:
        b, writer, layout, pitch = self.b, self.writer, self.layout, self.layout.width * COLUMNS
        accumulators = b.local("int32", 2 * MOST_ROWS * pitch)
        strips = b.hidden(at_most(2, writer.size(self.lines.strips) - 2 * tile.number))
        first, second = (self._origin(2 * tile.number + strip, block.group) for strip in range(2))
        # Weights come from beyond the core's caches, so the tiles of a chunk each fetch part of the next block.
        lines = writer.size(ceil_div(layout.depth * COLUMNS // CACHE_LINE, self.chunk) * (not self.is_resident))
        sizes = Sizes(
            *(tir.cast(self.has_amx, "int64"), strips, second - first, self.rows, self.stride),
            *(layout.runs, layout.iterations, layout.depth, layout.whole_length - layout.depth),
            *(layout.block_bytes + tile.turn * lines * CACHE_LINE, lines),
        )
        places = (
            (accumulators, 0),
            (self.data, first),
            (self.weights, block.number * layout.block_bytes),
            (self.runs, 0),
        )
        name = writer.name_of(tile_function(self.machine.isa.byte_kernel, layout.width))
        b.call_kernel(name, [*itertools.starmap(tir.address, places), *map(tir.as_index, sizes)])
        with b.loop(strips) as strip:
            line, start = self._strip(2 * tile.number + strip)
            with b.loop(self.rows) as row, self._position(b.hidden(start + row)) as position:
                yield Row.stored([*line, *position], accumulators, (strip * MOST_ROWS + row) * pitch)


def on_amx(writer: Writer, kernel: Kernel, node: ops.Layer) -> AmxMatmul | None:
    """Return None for a layer that is better left to the vector kernels."""
    if not (writer.machine.has_amx and node.multiplies_bytes and node.size):
        return None
    operands = Product.of(node, *(writer.views[source] for source in node.inputs))
    space = Space(writer, node.shape, {**epilogue_views(writer, kernel), "data": operands.data}, separate=1)
    lines = choose_lines(space.extents[:-1], space.strides["data"][:-1])
    channels, length = node.inputs[1].dims[0] // operands.groups, dims.estimate(operands.length)
    layout = Layout(lines, operands.groups, channels, math.prod(operands.taps), length)
    return AmxMatmul(space, kernel, node, operands, layout) if length > 0 and layout.pays_off else None
