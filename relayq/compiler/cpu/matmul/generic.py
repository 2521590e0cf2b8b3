"""A probe's float layers take their sizes from a table, so that a few kernels serve all the layers of a network."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

from ....compat import PrimFunc, tir
from ....compat.tir import Buffer, Expr
from ..access import floor_power_of_two
from ..accumulators import new_accumulators
from ..isa import MatmulKernel
from ..writer import at_most
from .driver import Block, Multiply, Row, Tile
from .dynamic import MOST_ROWS, DynamicMatmul
from .tiling import Tiling

_FEWEST_FOR_A_TILE = 3  # Fewer positions are taken one by one.


@functools.cache
def _product(micro: MatmulKernel, dtype: str, rows: int, vectors: int, tap_axes: int) -> PrimFunc:
    """Return a function that multiplies the rows at `offsets` of the data by one block of packed weights."""
    b = tir.Builder()
    results, data, offsets, weights = map(b.pointer_argument, (dtype, dtype, "int64", dtype))
    length, accumulators = b.scalar_argument("length"), new_accumulators(b, dtype, micro.lanes, rows * vectors)
    with contextlib.ExitStack() as loops:
        origin = run = tir.index(0)
        for taps, stride in [(b.scalar_argument("taps"), b.scalar_argument("stride")) for _ in range(tap_axes)]:
            tap = loops.enter_context(b.loop(taps))
            origin, run = b.hidden(origin + tap * stride), b.hidden(run * taps + tap)
        with b.loop(length) as along, b.loop(rows, "unrolled") as row:
            x = b.let(micro.load_data(data, [tir.load(offsets, row) + origin + along]))
            with b.loop(vectors, "unrolled") as vector:
                own = tir.load(weights, ((run * length + along) * vectors + vector) * micro.lanes, micro.lanes)
                slot = row * vectors + vector
                b.store(accumulators, slot, micro.multiply_add(tir.load(accumulators, slot), x, own), 1)
    with b.loop(rows * vectors, "unrolled") as slot:
        b.store(results, slot * micro.lanes, tir.load(accumulators, slot))
    return b.kernel()


class GenericMatmul(DynamicMatmul):
    """Its tile depends on little but the CPU. Rows past the end repeat the last, so there is one form of the code."""

    def _tiling(self) -> Tiling:
        lanes, registers, channels = self.micro.lanes, self.machine.registers, self.problem.channels
        vectors = floor_power_of_two(max(min(registers // 8, channels // lanes), 1))
        are_few = isinstance(self.count, int) and self.count < _FEWEST_FOR_A_TILE
        rows = 1 if are_few else min(self.micro.most_rows(registers, vectors), MOST_ROWS)
        return Tiling(1, rows, vectors, min(channels, vectors * lanes))

    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        b, writer, first = self.b, self.writer, self.b.hidden(tir.as_index(tile.number * self.rows))
        count = b.hidden(at_most(self.rows, writer.size(self.count) - first))
        places, offsets = [b.local("int64", self.rows) for _ in self.positions], b.local("int64", self.rows)
        with b.loop(self.rows) as row:
            place = writer.unravel(b.hidden(first + at_most(row, count - 1)), self.positions)
            for array, coordinate in zip(places, place, strict=True):
                b.store(array, row, tir.as_index(coordinate))
            b.store(offsets, row, tir.as_index(self.space.offset("data", [*place, 0])))
        yield functools.partial(self._multiply, places, offsets, count)

    def _multiply(self, places: list[Buffer], offsets: Buffer, count: Expr, block: Block) -> Iterator[Row]:
        b, writer, operands, vectors = self.b, self.writer, self.operands, self.tiling.vectors
        taps = map(writer.size, itertools.chain(*zip(operands.taps, operands.data_tap_strides, strict=True)))
        function = _product(self.micro, self.node.dtype, self.rows, vectors, len(operands.taps))
        results = b.local(self.node.dtype, self.rows * self.pitch)
        data = tir.address(self.space.buffer("data"), writer.dot([block.group], [self.node.inputs[1].shape[1]]))
        weights = tir.address(self.packed, block.number * writer.size(self.iterations * self.iteration_size))
        pointers = tir.address(results, 0), data, tir.address(offsets, 0), weights
        b.call_kernel(writer.name_of(function), [*pointers, writer.size(self.run), *taps])
        with b.loop(count) as row:
            yield Row.stored([b.let(tir.load(x, row)) for x in places], results, row * self.pitch)
