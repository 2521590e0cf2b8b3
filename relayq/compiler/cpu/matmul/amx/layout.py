"""This decides how a layer's positions, channels and weights fall into AMX's registers, and whether they fill them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .....ir import Array, Dim, dims
from .....ir.dims import ceil_div
from ...isa.amx import MOST_ROWS, ROW_BYTES
from ..driver import channels_of_blocks

DOT = 4  # One row of weights adds a dot product of this length to each accumulator.
COLUMNS = ROW_BYTES // DOT
_WIDEST_BLOCK = 4
# With its loads, a multiply takes 19 cycles on Sapphire Rapids, and 85 while the core's other hardware thread is busy.
_MULTIPLY_CYCLES = 28
_STORE_CYCLES = 24  # A register of accumulators takes these to reach the vector registers.
_SETUP_CYCLES = 600  # It takes these to ask Linux, and to configure the registers.
_VECTOR_PRODUCTS_PER_CYCLE = 110


@dataclass(frozen=True)
class Lines:
    """A tile register's rows are evenly spaced in memory, so it takes a strip of one line of positions.

    A line runs along the last axis, or on through several. It then has gaps, such as an image's padding, whose
    results are dropped. It starts and ends at a real position, so a gap is always inside the data.
    """

    outer: Sequence[Dim]  # These axes number the lines.
    inner: Sequence[Dim]  # These axes run along a line.
    pitches: Sequence[Dim]  # Along each of `inner`, neighbouring positions are so many places apart.
    stride: Dim  # Neighbouring places are so many bytes of data apart.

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
    def rows(self) -> Dim:
        """A strip has so many rows."""
        return ceil_div(self.length, self.strips_per_line)

    @property
    def expected_strips(self) -> float:
        """A dynamic line leaves half of its last strip empty, on average."""
        if isinstance(self.length, int):
            return dims.estimate(self.strips)
        return dims.estimate(dims.product(self.outer)) * (dims.estimate(self.length) / MOST_ROWS + 0.5)


def choose_lines(extents: Sequence[Dim], strides: Sequence[Dim]) -> Lines:
    """Return the lines that have the fewest strips."""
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
    """Two strips are multiplied by a block of channels, two registers at a time. That takes all eight registers.

    The last strip of a line, block of a group and k-iteration of a run all move back to fit.
    """

    lines: Lines
    groups: int
    channels: int  # Each group has so many.
    runs: int  # Each output sums over so many runs of contiguous data, of `length` bytes each.
    length: int

    @functools.cached_property
    def width(self) -> int:
        """A block has so many registers. A lone one loads as much data as a pair, and more have a cheaper epilogue."""
        widths = range(1, min(ceil_div(self.channels, COLUMNS), _WIDEST_BLOCK) + 1)
        return min(widths, key=lambda width: ceil_div(self.channels, width * COLUMNS) * (width + width % 2 / 2 + 0.5))

    @property
    def block_channels(self) -> int:
        return min(self.channels, self.width * COLUMNS)

    @property
    def blocks(self) -> int:
        """A group has so many blocks."""
        return ceil_div(self.channels, self.block_channels)

    @property
    def whole_length(self) -> int:
        """Like VNNI, a run reads on to the end of its last dot product, and multiplies that by zeros."""
        return ceil_div(self.length, DOT) * DOT

    @property
    def iterations(self) -> int:
        """A run has so many k-iterations."""
        return ceil_div(self.length, ROW_BYTES)

    @property
    def depth(self) -> int:
        """A k-iteration takes so many bytes of a run."""
        return ceil_div(self.length, DOT * self.iterations) * DOT

    @property
    def block_bytes(self) -> int:
        return self.width * self.runs * self.iterations * self.depth * COLUMNS

    @property
    def register_cycles(self) -> int:
        return self.runs * self.iterations * _MULTIPLY_CYCLES + _STORE_CYCLES

    @property
    def pays_off(self) -> bool:
        positions = dims.estimate(dims.product((*self.lines.outer, *self.lines.inner)))
        cycles = self.lines.expected_strips * self.groups * self.blocks * self.width * self.register_cycles
        products = positions * self.groups * self.channels * self.runs * self.whole_length
        return cycles + _SETUP_CYCLES < products / _VECTOR_PRODUCTS_PER_CYCLE

    def packed(self, weights: Array) -> Array:
        """Reorder (channel, input, *taps) as (group, block, register, run, k-iteration, row, column, element)."""
        runs = np.moveaxis(weights, 1, -1).reshape(self.groups, self.channels, self.runs, self.length)
        # The last k-iteration has zeros for the data that it shares with the one before.
        whole, shared = (self.iterations - 1) * self.depth, self.iterations * self.depth - self.whole_length
        runs = np.insert(runs, [whole] * shared, 0, -1)[:, channels_of_blocks(self.channels, self.block_channels)]
        spare = 0, 0, self.width * COLUMNS - self.block_channels, 0, self.whole_length - self.length
        blocks = np.ascontiguousarray(np.pad(runs, [(0, count) for count in spare]))
        dots = blocks.view(f"V{DOT * weights.itemsize}").reshape(self.groups, self.blocks, self.width, COLUMNS, -1)
        return np.ascontiguousarray(dots.swapaxes(3, 4)).view(weights.dtype)
