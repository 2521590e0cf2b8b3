"""In a small image of dynamic size, each edge has tiles of its own, which skip the taps that meet only zeros."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from ..writer import at_most
from .direct import Iteration
from .driver import Tile
from .dynamic import DynamicMatmul, Region
from .zero_borders import WIDEST, has_zero_borders


class _Rectangle(NamedTuple):
    top: Dim
    left: Dim
    height: Dim
    width: Dim


class BorderedMatmul(DynamicMatmul):
    """A layer that can't skip taps is written as its base class writes it."""

    node: ops.Conv
    _taps: list[tuple[Expr, Expr]]  # On each axis, these are the tile's first tap and its number of taps.

    @functools.cached_property
    def _rectangles(self) -> list[_Rectangle]:
        """Return the edges and the inside of the result. A large image is all inside, so that its rows stay whole."""
        if not (self.has_image_rows and has_zero_borders(self.node, self.micro.depth)):
            return []
        height, width = self.node.shape[1:3]
        ends = [dims.one_if_less(*pair) for size in (height, width) for pair in ((2, size), (size, WIDEST + 1))]
        first = self.writer.abbreviated(dims.product(ends))
        # With a stride, the last window seldom meets the padding.
        last = first if self.node.strides == (1, 1) else 0
        inner_height, inner_width = height - first - last, width - first - last
        rectangles = [
            _Rectangle(0, 0, first, width),
            _Rectangle(first, 0, inner_height, first),
            _Rectangle(first, first, inner_height, inner_width),
            _Rectangle(first, width - last, inner_height, last),
            _Rectangle(height - last, 0, last, width),
        ]
        return [x for x in rectangles if x.height != 0 and x.width != 0]

    @functools.cached_property
    def _tile_counts(self) -> list[Dim]:
        images = self.positions[:-2]
        return [ceil_div(dims.product([*images, x.height, x.width]), self.rows) for x in self._rectangles]

    def count_tiles(self) -> Dim:
        return dims.chained("+", counts) if (counts := self._tile_counts) else super().count_tiles()

    def region(self, tile: Tile) -> Region:
        if not (rectangles := self._rectangles):
            self._taps = []
            return super().region(tile)
        b, writer, number = self.b, self.writer, tir.as_index(tile.number)
        chosen = [tir.index(0)] * 5
        starts = itertools.accumulate(map(writer.size, self._tile_counts), initial=tir.index(0))
        for rectangle, start in zip(rectangles, starts, strict=False):
            own = [b.hidden(start), *(tir.as_index(writer.size(x)) for x in rectangle)]
            chosen = [b.hidden(tir.tir.Select(number >= own[0], *pair)) for pair in zip(own, chosen, strict=True)]
        first_tile, *corner, height, width = chosen
        self._taps = [self._taps_of(*axis) for axis in zip((1, 2), corner, (height, width), strict=True)]
        images = [writer.size(x) for x in self.positions[:-2]]
        return Region([*[0] * len(images), *corner], [*images, height, width], number - first_tile)

    def _taps_of(self, axis: int, first: Expr, count: Expr) -> tuple[Expr, Expr]:
        """Return the first tap with which any of `count` outputs from `first` meets the image, and their number."""
        b, pad, stride = self.b, self.node.inputs[0], self.node.strides[axis - 1]
        assert isinstance(pad, ops.Pad)
        before, after = pad.pad_width[axis]
        start = b.hidden(tir.tir.Max(before - (first + count - 1) * stride, tir.index(0)))
        end = at_most(self.writer.size(pad.shape[axis] - after) - first * stride, self.node.taps[axis - 1])
        return start, b.hidden(end - start)

    def walk(self, at: list[Expr]) -> Iterator[Iteration]:
        if not self._taps:
            yield from super().walk(at)
            return
        b, ((top, rows), (left, columns)), length = self.b, self._taps, self.run // self.node.taps[1]
        with b.loop(rows) as row, b.loop(columns) as column, self.writer.loops([length]) as [along]:
            yield [top + row], (left + column) * length + along, None
