"""How a layer's positions, channels and weights fall into AMX's tiles, and whether they fill enough of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....ir import Array, Dim, dims
from ....ir.dims import ceil_div
from .instructions import MOST_ROWS, ROW_BYTES

QUAD = 4  # the products that one row of weights adds to a sum
COLUMNS = ROW_BYTES // QUAD
_WIDEST_PANEL = 4
# With its loads, on Sapphire Rapids: 19 cycles alone, and 85 while the core's other hardware thread is busy.
_MULTIPLY_CYCLES = 28
_STORE_CYCLES = 24  # for a tile of sums to reach the vector registers
_SETUP_CYCLES = 600  # to ask Linux, and to configure the tiles
_VECTOR_PRODUCTS_PER_CYCLE = 110


@dataclass(frozen=True)
class Lines:
    """A tile's rows are evenly spaced in memory, so it takes a strip of one line of positions.

    A line runs along the last axis, or on through several. It then has gaps, such as an image's padding, whose sums
    are dropped. It starts and ends at a real position, so a gap is always inside the data.
    """

    outer: Sequence[Dim]  # the extents of the axes that number the lines
    inner: Sequence[Dim]  # and of those along one
    pitches: Sequence[Dim]  # the places in a line from one position to the next, for each of `inner`
    stride: Dim  # the bytes of data from one place to the next

    @functools.cached_property
    def length(self) -> Dim:
        return sum((extent - 1) * pitch for extent, pitch in zip(self.inner, self.pitches, strict=True)) + 1

    @functools.cached_property
    def strips_per_line(self) -> Dim:
        return ceil_div(self.length, MOST_ROWS)

    @functools.cached_property
    def strips(self) -> Dim:
        return dims.product(self.outer) * self.strips_per_line

    @functools.cached_property
    def bands(self) -> Dim:
        """Of two strips."""
        return ceil_div(self.strips, 2)

    @functools.cached_property
    def rows(self) -> Dim:
        """Of a strip."""
        return ceil_div(self.length, self.strips_per_line)

    @property
    def expected_strips(self) -> float:
        """An open line leaves half of its last strip empty, on average."""
        if isinstance(self.length, int):
            return dims.estimate(self.strips)
        return dims.estimate(dims.product(self.outer)) * (dims.estimate(self.length) / MOST_ROWS + 0.5)


def choose_lines(extents: Sequence[Dim], strides: Sequence[Dim]) -> Lines:
    """Those with the fewest strips."""
    candidates = [lines := Lines(extents[:-1], extents[-1:], [1], strides[-1])]
    for axis in reversed(range(len(extents) - 1)):
        pitch = dims.exact_quotient(strides[axis], lines.stride)
        if pitch is None or dims.estimate(pitch) < dims.estimate(lines.length):
            break
        # Rows of a tensor never overlap, but whether strided planes do depends on their size.
        if len(lines.inner) > 1 and not isinstance(pitch - lines.length, int):
            break
        candidates.append(lines := Lines(extents[:axis], extents[axis:], [pitch, *lines.pitches], lines.stride))
    return min(candidates, key=lambda lines: lines.expected_strips)


@dataclass(frozen=True)
class Layout:
    """A band of two strips is multiplied by a panel of channels, two tiles at a time. That takes all eight registers.

    The last strip of a line, panel of a group and step of a run all move back to fit.
    """

    lines: Lines
    groups: int
    channels: int  # in a group
    runs: int  # of contiguous data, for each sum
    length: int  # of a run

    @functools.cached_property
    def width(self) -> int:
        """The tiles in a panel. A lone one loads as much data as a pair, and a wide panel has a cheaper epilogue."""
        widths = range(1, min(ceil_div(self.channels, COLUMNS), _WIDEST_PANEL) + 1)
        return min(widths, key=lambda width: ceil_div(self.channels, width * COLUMNS) * (width + width % 2 / 2 + 0.5))

    @property
    def panel_channels(self) -> int:
        return min(self.channels, self.width * COLUMNS)

    @property
    def panels(self) -> int:
        """Of a group."""
        return ceil_div(self.channels, self.panel_channels)

    @property
    def whole_length(self) -> int:
        """Like VNNI, a run reads on to the end of its last quad, and multiplies that by zeros."""
        return ceil_div(self.length, QUAD) * QUAD

    @property
    def steps(self) -> int:
        """In a run."""
        return ceil_div(self.length, ROW_BYTES)

    @property
    def depth(self) -> int:
        """The bytes of a run that one step takes."""
        return ceil_div(self.length, QUAD * self.steps) * QUAD

    @property
    def panel_bytes(self) -> int:
        return self.width * self.runs * self.steps * self.depth * COLUMNS

    @property
    def tile_cycles(self) -> int:
        return self.runs * self.steps * _MULTIPLY_CYCLES + _STORE_CYCLES

    @property
    def pays_off(self) -> bool:
        positions = dims.estimate(dims.product((*self.lines.outer, *self.lines.inner)))
        cycles = self.lines.expected_strips * self.groups * self.panels * self.width * self.tile_cycles
        products = positions * self.groups * self.channels * self.runs * self.whole_length
        return cycles + _SETUP_CYCLES < products / _VECTOR_PRODUCTS_PER_CYCLE

    def packed(self, weights: Array) -> Array:
        """(group, panel, tile, run, step, row, column, quad), from (channel, input, *taps)."""
        runs = np.moveaxis(weights, 1, -1).reshape(self.groups, self.channels, self.runs, self.length)
        starts = np.minimum(np.arange(self.panels) * self.panel_channels, self.channels - self.panel_channels)
        shape = self.groups, self.panels, self.width * COLUMNS, self.runs, self.steps * self.depth
        panels = np.zeros(shape, weights.dtype)
        # The last step has zeros for the data that it shares with the one before.
        whole, shared = (self.steps - 1) * self.depth, self.steps * self.depth - self.whole_length
        for panel, start in enumerate(starts):
            source, target = runs[:, start : start + self.panel_channels], panels[:, panel, : self.panel_channels]
            target[..., :whole] = source[..., :whole]
            target[..., whole + shared : self.length + shared] = source[..., whole:]
        quads = panels.view(f"V{QUAD * weights.itemsize}").reshape(self.groups, self.panels, self.width, COLUMNS, -1)
        return np.ascontiguousarray(quads.swapaxes(3, 4)).view(weights.dtype)
