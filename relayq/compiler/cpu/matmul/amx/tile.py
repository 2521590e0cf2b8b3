"""One function multiplies two strips of data by a block of weights. Its sizes are arguments, so layers share it.

Where Linux refuses AMX, it multiplies with VNNI.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .....compat import PrimFunc, tir
from .....compat.tir import Expr
from ...accumulators import new_accumulators
from ...isa import MatmulKernel, amx
from ...isa.amx import ACCUMULATORS, DATA, MOST_ROWS, ROW_BYTES, WEIGHTS
from ...machine import CACHE_LINE
from ...writer import at_most
from .layout import COLUMNS, DOT

_VECTOR_ROWS = 8  # VNNI keeps the accumulators of so many rows in registers.


class Sizes(NamedTuple):
    """These arguments follow the accumulators, the data, the weights, and each run's offset in the data."""

    has_amx: Expr
    strips: Expr  # There are 1 or 2.
    second: Expr  # This is the offset of the second strip's data.
    rows: Expr
    stride: Expr
    runs: Expr
    iterations: Expr
    depth: Expr
    last: Expr  # This is the offset of a run's last k-iteration.
    ahead: Expr  # A k-iteration prefetches `lines` cache lines, so far beyond its own weights.
    lines: Expr


class _Tile:
    def __init__(self, micro: MatmulKernel, width: int) -> None:
        self.b, self.micro, self.width = (b := tir.Builder()), micro, width
        self.results, self.data, self.weights, self.runs = map(b.pointer_argument, ("int32", "uint8", "int8", "int64"))
        self.n = Sizes(*map(b.scalar_argument, Sizes._fields))

    @contextlib.contextmanager
    def _iterations(self) -> Iterator[tuple[Expr, Expr]]:
        """Open the loops over the k-iterations. Each has a position in the data and in the first columns' weights."""
        b, n = self.b, self.n
        with b.loop(n.runs) as run, b.loop(n.iterations) as iteration:
            data = b.hidden(tir.load(self.runs, run) + at_most(iteration * n.depth, n.last))
            yield data, b.hidden((run * n.iterations + iteration) * (n.depth * COLUMNS))

    def _column(self, register: Expr) -> Expr:
        return register * (self.n.runs * self.n.iterations * self.n.depth * COLUMNS)

    def _with_amx(self, strips: int, first: int) -> None:
        b, n = self.b, self.n
        places = list(itertools.product(range(strips), range(min(self.width - first, 2))))
        for strip, column in places:
            amx.zero(b, ACCUMULATORS[strip][column])
        with self._iterations() as (data, weights):
            # Each load comes just before its first use, so that it overlaps the multiply before.
            for strip, column in places:
                if not column:
                    amx.load(b, DATA[strip], self.data, data + strip * n.second, n.stride)
                if not strip:
                    amx.load(b, WEIGHTS[column], self.weights, own := weights + self._column(first + column), ROW_BYTES)
                    with b.loop(n.lines) as line:
                        b.prefetch(self.weights, own + n.ahead + line * CACHE_LINE)
                amx.multiply_add(b, ACCUMULATORS[strip][column], DATA[strip], WEIGHTS[column])
        for strip, column in places:
            place = (strip * MOST_ROWS * self.width + first + column) * COLUMNS
            amx.store(b, ACCUMULATORS[strip][column], self.results, place, self.width * ROW_BYTES)

    def _with_vnni(self, strip: Expr, register: Expr, part: Expr) -> None:
        """The packing is the same, since a row of a tile register of weights is just the vector that VNNI takes."""
        b, n, micro = self.b, self.n, self.micro
        rows = [b.hidden(at_most(part * _VECTOR_ROWS + row, n.rows - 1)) for row in range(_VECTOR_ROWS)]
        accumulators = new_accumulators(b, "int32", COLUMNS, len(rows))
        with self._iterations() as (data, weights), b.loop(n.depth // DOT) as dot:
            vector = micro.packed_weights(self.weights, weights + self._column(register) + dot * ROW_BYTES, 1)
            positions = [data + strip * n.second + row * n.stride + dot * DOT for row in rows]
            micro.accumulate(b, accumulators, self.data, positions, vector)
        for slot, row in enumerate(rows):
            place = ((strip * MOST_ROWS + row) * self.width + register) * COLUMNS
            b.store(self.results, place, tir.load(accumulators, slot))

    def write(self) -> PrimFunc:
        b, n = self.b, self.n
        for strips in (1, 2):
            with b.when(tir.tir.And(n.has_amx > 0, tir.tir.EQ(n.strips, tir.index(strips)))):
                for first in range(0, self.width, 2):
                    self._with_amx(strips, first)
        with (
            b.when(n.has_amx < 1),
            b.loop(n.strips) as strip,
            b.loop(self.width * ((n.rows + _VECTOR_ROWS - 1) // _VECTOR_ROWS)) as turn,
        ):
            self._with_vnni(strip, b.hidden(turn % self.width), b.hidden(turn // self.width))
        return b.kernel()


@functools.cache
def tile_function(micro: MatmulKernel, width: int) -> PrimFunc:
    """Return the function for blocks of `width` tile registers. It stores the accumulators as (strip, row, channel)."""
    return _Tile(micro, width).write()
