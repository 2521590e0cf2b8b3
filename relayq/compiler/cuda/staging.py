"""Brings one operand of a product from global memory, through registers, into shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...compat import tir
from ...compat.tir import Expr
from ...ir import Dim, dims
from ..views import View
from .warps import QUAD, SLAB, MultiplyAdd, slab_position
from .writer import Writer, widest_access


@dataclass(frozen=True)
class Matrix:
    """Rows that are never laid out: each is gathered by strides, which is what makes the product implicit."""

    view: View
    origin: Callable[[Expr], Expr]  # of a row of the block
    row_strides: Sequence[Dim]  # every origin is a sum of their multiples
    extents: Sequence[Dim]  # of the axes that a row walks
    strides: Sequence[Dim]


class Stage:
    """Holds two slabs, so that the next is fetched while this one is multiplied."""

    def __init__(self, writer: Writer, matrix: Matrix, rows: int, micro: MultiplyAdd) -> None:
        self.writer, self.matrix, self.rows, self.micro = writer, matrix, rows, micro
        b, view, (*outer, last) = writer.b, matrix.view, matrix.strides
        multiples = (view.offset, matrix.extents[-1], *matrix.row_strides, *outer)
        width = widest_access(view.dtype, *multiples) if last == 1 else 1
        # Zero if words must be put together from single elements.
        self.words_per_load = width // micro.depth if micro.depth > 1 or view.dtype == micro.word else 0
        self.source = writer.buffer(view, micro.word if self.words_per_load else "")
        self.shared = b.local(micro.word, 2 * rows * SLAB, "shared")
        self.rows_per_turn = writer.threads // (SLAB // QUAD)
        self.turns = rows // self.rows_per_turn
        self.row, self.quad = writer.unravel(b.thread, [self.rows_per_turn, SLAB // QUAD])
        self.registers, self.origins = b.local(micro.word, self.turns * QUAD), b.local("int32", self.turns)
        with b.loop(self.turns, "unrolled") as turn:
            origin = matrix.origin(b.let(self.row + turn * self.rows_per_turn))
            b.store(self.origins, turn, tir.constant(origin, "int32") if isinstance(origin, int) else origin)

    def fetch(self, step: Expr) -> None:
        """Elements past the end of a row are zeros."""
        b, matrix, depth = self.writer.b, self.matrix, self.micro.depth
        length, size = dims.product(matrix.extents), self.words_per_load * depth or 1
        with b.loop(self.turns * QUAD, "unrolled") as slot:
            b.store(self.registers, slot, tir.constant(0, self.micro.word))
        with b.loop(QUAD * depth // size, "unrolled") as piece:
            element = b.let((step * SLAB + self.quad * QUAD) * depth + piece * size)
            with self._within(element, length):
                offset = b.let(self.writer.dot(self.writer.unravel(element, matrix.extents), matrix.strides))
                with b.loop(self.turns, "unrolled") as turn:
                    self._fetch_piece(turn, piece, b.let(tir.load(self.origins, turn) + offset))

    def _within(self, element: Expr, length: Dim) -> contextlib.AbstractContextManager[None]:
        """The first slab is fetched even of an empty row."""
        if isinstance(length, int):
            return self.writer.below(element, length, SLAB * self.micro.depth)
        return self.writer.b.when(element < self.writer.size(length))

    def _fetch_piece(self, turn: Expr, piece: Expr, position: Expr) -> None:
        b, depth, words = self.writer.b, self.micro.depth, self.words_per_load
        if words:
            start = position >> (depth.bit_length() - 1)
            self.writer.copy(self.registers, turn * QUAD + piece * words, self.source, start, words, words)
        elif depth == 1:
            b.store(self.registers, turn * QUAD + piece, tir.cast(tir.load(self.source, position), self.micro.word))
        else:
            slot, byte = turn * QUAD + (piece >> 2), tir.cast(tir.load(self.source, position), "int32") & 0xFF
            b.store(self.registers, slot, tir.load(self.registers, slot) | (byte << (piece & 3) * 8))

    def commit(self, slab: Expr) -> None:
        b = self.writer.b
        with b.loop(self.turns, "unrolled") as turn:
            position = b.let(slab_position(b.let(slab * self.rows + self.row + turn * self.rows_per_turn), self.quad))
            width = widest_access(self.micro.word, QUAD)
            self.writer.copy(self.shared, position, self.registers, turn * QUAD, QUAD, width)
