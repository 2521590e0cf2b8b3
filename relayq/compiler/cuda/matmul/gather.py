"""Fetches the rows of a matrix product's operands from global memory, a vector of four words at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, dims
from ....ir.dims import is_multiple
from ...views import View
from .. import intrinsics
from ..padding import Border
from ..writer import Writer, all_of, int32, widest_access
from .warps import TILE_VECTORS, VECTOR_WORDS, MultiplyAdd


@dataclass(frozen=True)
class Matrix:
    """An operand whose rows are never laid out. Each is gathered by strides, which makes the product implicit."""

    view: View
    # This gives the offset of a row, and the corner of its window if there is a border.
    origin: Callable[[Expr], Sequence[Expr]]
    row_strides: Sequence[Dim]  # every offset is a sum of their multiples
    extents: Sequence[Dim]  # of the axes that a row walks
    strides: Sequence[Dim]
    border: Border | None = None
    # A k-iteration reads `tiles` k-tiles of each row, and this matrix stands for number `tile` of them.
    tiles: int = 1
    tile: int = 0


class Gather:
    """Loads a thread's part of `count` rows. Whatever lies outside the data gets the border's value, or 0."""

    def __init__(
        self, writer: Writer, matrix: Matrix, micro: MultiplyAdd, count: int, row: Callable[[Expr], Expr]
    ) -> None:
        self.writer, self.matrix, self.micro, self.count = writer, matrix, micro, count
        b, view, (*outer, last) = writer.b, matrix.view, matrix.strides
        self.depth = micro.depth // matrix.tiles  # the elements in a word
        multiples = (view.offset, matrix.extents[-1], *matrix.row_strides, *outer)
        width = widest_access(view.dtype, *multiples) if last == 1 else 1
        # This is zero if words must be put together from single elements.
        self.words_per_load = width // self.depth if self.depth > 1 or view.dtype == micro.word else 0
        self.bytes_per_load = self.words_per_load * np.dtype(micro.word).itemsize
        self.source = writer.buffer(view, micro.word if self.words_per_load else "")
        self.fill = self._filled_word = matrix.border.fill if matrix.border else 0
        if self.depth > 1:
            self._filled_word = int(np.full(self.depth, self.fill, view.dtype).view("int32")[0])
        self.origins = [b.local("int32", count) for _ in range(1 + len(matrix.border.axes if matrix.border else ()))]
        with b.loop(count, "unrolled") as turn:
            origin, *corner = matrix.origin(b.let(row(turn)))
            for origins, value in zip(self.origins, [self._in_source(origin), *corner], strict=True):
                b.store(origins, turn, int32(value))

    def _in_source(self, elements: Expr) -> Expr:
        """Converts an offset to the units of `source`."""
        return int32(elements) >> (self.depth.bit_length() - 1) if self.words_per_load else elements

    def _loads(self, vector: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr | bool]]:
        """Opens loops over the loads of that vector of each row.

        It yields the row's number, the load's number, its offset, and the condition that it falls on the data.
        """
        writer, b, matrix, depth = self.writer, self.writer.b, self.matrix, self.depth
        length, size = dims.product(matrix.extents), self.words_per_load * depth or 1
        if matrix.tiles > 1:
            # `vector` counts those of the weights, which have one k-tile in each k-iteration.
            within = int32(vector) & (TILE_VECTORS - 1)
            vector = b.let((vector - within) * matrix.tiles + matrix.tile * TILE_VECTORS + within)
        with b.loop(VECTOR_WORDS * depth // size, "unrolled") as load:
            element = b.let(int32(vector * (VECTOR_WORDS * depth) + load * size))
            at = writer.unravel(element, matrix.extents)
            offset = b.let(self._in_source(writer.dot(at, matrix.strides)))
            conditions = [] if is_multiple(length, self.micro.tile_depth) else [element < writer.size(length)]
            with b.loop(self.count, "unrolled") as turn:
                origin, *corner = (tir.load(origins, turn) for origins in self.origins)
                inside = matrix.border.conditions(corner, at) if matrix.border else []
                yield turn, load, b.let(origin + offset), all_of([*conditions, *inside])

    def _insert(self, registers: Buffer, first_slot: Expr, number: Expr, element: Expr) -> None:
        """Puts element `number` of a vector in its word, in place of the fill."""
        bits = 32 // self.depth
        change = (tir.cast(element, "int32") ^ int(self.fill)) & ((1 << bits) - 1)
        slot, shift = first_slot + (number >> (self.depth.bit_length() - 1)), (number & (self.depth - 1)) * bits
        self.writer.b.store(registers, slot, tir.load(registers, slot) ^ (change << shift))

    def into_registers(self, registers: Buffer, vector: Expr) -> None:
        """Loads that vector of each row."""
        b, words = self.writer.b, self.words_per_load
        self.writer.fill(registers, self.count * VECTOR_WORDS, tir.constant(self._filled_word, self.micro.word))
        for turn, load, start, is_inside in self._loads(vector):
            first_slot = turn * VECTOR_WORDS
            with b.when(is_inside):
                if words:
                    self.writer.copy(registers, first_slot + load * words, self.source, start, words, words)
                elif self.depth == 1:
                    b.store(registers, first_slot + load, tir.cast(tir.load(self.source, start), self.micro.word))
                else:
                    self._insert(registers, first_slot, load, tir.load(self.source, start))

    def into_shared(self, shared: Buffer, place_of: Callable[[Expr], Expr], vector: Expr) -> None:
        """Starts asynchronous copies of that vector of each row, which pass through no register."""
        b, words = self.writer.b, self.words_per_load
        for turn, load, start, is_inside in self._loads(vector):
            target = tir.address(shared, b.let(place_of(turn) + load * words))
            with b.when(is_inside):
                intrinsics.copy_async(b, target, tir.address(self.source, start), self.bytes_per_load)

    def fill_shared(self, shared: Buffer, place_of: Callable[[Expr], Expr], vector: Expr) -> None:
        """Stores the fill wherever `into_shared` copies nothing."""
        b, words = self.writer.b, self.words_per_load
        filled = self.writer.filled(self.micro.word, words, self._filled_word)
        for turn, load, _, is_inside in self._loads(vector):
            if is_inside is not True:
                with b.when(tir.tir.Not(is_inside)):
                    self.writer.copy(shared, b.let(place_of(turn) + load * words), filled, 0, words, words)
