"""Fetches pieces of a product's rows from global memory, four words at a time."""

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
from .warps import QUAD, SLAB, MultiplyAdd


@dataclass(frozen=True)
class Matrix:
    """Rows that are never laid out: each is gathered by strides, which is what makes the product implicit."""

    view: View
    # The offset of a row, and the corner of its window if there is a border.
    origin: Callable[[Expr], Sequence[Expr]]
    row_strides: Sequence[Dim]  # every offset is a sum of their multiples
    extents: Sequence[Dim]  # of the axes that a row walks
    strides: Sequence[Dim]
    border: Border | None = None


class Gather:
    """A thread's part of a few rows. What lies in the border, or past the end of a row, is the border's value or 0."""

    def __init__(
        self, writer: Writer, matrix: Matrix, micro: MultiplyAdd, count: int, row: Callable[[Expr], Expr]
    ) -> None:
        self.writer, self.matrix, self.micro, self.count = writer, matrix, micro, count
        b, view, (*outer, last) = writer.b, matrix.view, matrix.strides
        multiples = (view.offset, matrix.extents[-1], *matrix.row_strides, *outer)
        width = widest_access(view.dtype, *multiples) if last == 1 else 1
        # Zero if words must be put together from single elements.
        self.words_per_load = width // micro.depth if micro.depth > 1 or view.dtype == micro.word else 0
        self.bytes_per_load = self.words_per_load * np.dtype(micro.word).itemsize
        self.source = writer.buffer(view, micro.word if self.words_per_load else "")
        self.fill = matrix.border.fill if matrix.border else 0
        self._filled_word = int(np.full(4, self.fill, "int8").view("int32")[0]) if micro.depth > 1 else self.fill
        self.origins = [b.local("int32", count) for _ in range(1 + len(matrix.border.axes if matrix.border else ()))]
        with b.loop(count, "unrolled") as turn:
            for origins, value in zip(self.origins, matrix.origin(b.let(row(turn))), strict=True):
                b.store(origins, turn, int32(value))

    def _pieces(self, quad: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr | bool]]:
        """Opens loops over the loads of that quad of each row. Gives a row, a load, its offset, and whether it is."""
        writer, b, matrix, depth = self.writer, self.writer.b, self.matrix, self.micro.depth
        length, size = dims.product(matrix.extents), self.words_per_load * depth or 1
        with b.loop(QUAD * depth // size, "unrolled") as piece:
            element = b.let(int32(quad * (QUAD * depth) + piece * size))
            at = writer.unravel(element, matrix.extents)
            offset = b.let(writer.dot(at, matrix.strides))
            conditions = [] if is_multiple(length, SLAB * depth) else [element < writer.size(length)]
            with b.loop(self.count, "unrolled") as turn:
                origin, *corner = (tir.load(origins, turn) for origins in self.origins)
                inside = matrix.border.conditions(corner, at) if matrix.border else []
                position = b.let(origin + offset)
                start = position >> (depth.bit_length() - 1) if self.words_per_load else position
                yield turn, piece, start, all_of([*conditions, *inside])

    def into_registers(self, registers: Buffer, quad: Expr) -> None:
        """A quad for each row."""
        b, words = self.writer.b, self.words_per_load
        self.writer.fill(registers, self.count * QUAD, tir.constant(self._filled_word, self.micro.word))
        for turn, piece, start, is_there in self._pieces(quad):
            with b.when(is_there):
                if words:
                    self.writer.copy(registers, turn * QUAD + piece * words, self.source, start, words, words)
                elif self.micro.depth == 1:
                    b.store(registers, turn * QUAD + piece, tir.cast(tir.load(self.source, start), self.micro.word))
                else:
                    change = (tir.cast(tir.load(self.source, start), "int32") ^ int(self.fill)) & 0xFF
                    slot = turn * QUAD + (piece >> 2)
                    b.store(registers, slot, tir.load(registers, slot) ^ (change << (piece & 3) * 8))

    def into_shared(self, shared: Buffer, place_of: Callable[[Expr], Expr], quad: Expr) -> None:
        """Starts the copies, which pass through no register."""
        b, words = self.writer.b, self.words_per_load
        filled = self.writer.filled(self.micro.word, words, self._filled_word)
        for turn, piece, start, is_there in self._pieces(quad):
            place = b.let(place_of(turn) + piece * words)
            with b.when(is_there):
                intrinsics.copy_async(
                    b, tir.address(shared, place), tir.address(self.source, start), self.bytes_per_load
                )
            if is_there is not True:
                with b.when(tir.tir.Not(is_there)):
                    self.writer.copy(shared, place, filled, 0, words, words)
