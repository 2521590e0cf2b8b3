"""A probe's float layers take their sizes from a table, so that a few kernels serve all the layers of a network."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ..access import floor_power_of_two
from ..accumulators import new_accumulators
from ..writer import at_most
from .driver import Block, Multiply, Row, Tile
from .dynamic import MOST_ROWS, DynamicMatmul
from .tiling import Tiling

_FEWEST_FOR_A_TILE = 3  # Fewer positions are taken one by one.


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
        b, writer, micro, operands, vectors = self.b, self.writer, self.micro, self.operands, self.tiling.vectors
        accumulators = new_accumulators(b, self.accumulator_dtype, micro.lanes, self.rows * vectors)
        with writer.loops(operands.taps) as tap:
            strides = [*operands.data_tap_strides, self.node.inputs[1].shape[1]]
            origin = b.hidden(writer.dot([*tap, block.group], strides))
            run = block.number
            for number, taps in zip(tap, operands.taps, strict=True):
                run = run * writer.size(taps) + number
            first = b.hidden(run * writer.size(self.run))
            with writer.loops([self.run]) as [along], b.loop(self.rows, "unrolled") as row:
                data = micro.load_data(self.space.buffer("data"), [tir.load(offsets, row) + origin + along])
                with b.loop(vectors, "unrolled") as vector:
                    weights = tir.load(self.packed, ((first + along) * vectors + vector) * micro.lanes, micro.lanes)
                    slot = row * vectors + vector
                    b.store(accumulators, slot, micro.multiply_add(tir.load(accumulators, slot), data, weights), 1)
        results = b.local(self.accumulator_dtype, self.rows * self.pitch)
        with b.loop(self.rows * vectors, "unrolled") as slot:
            b.store(results, slot * micro.lanes, tir.load(accumulators, slot))
        with b.loop(count) as row:
            yield Row.stored([b.let(tir.load(x, row)) for x in places], results, row * self.pitch)
