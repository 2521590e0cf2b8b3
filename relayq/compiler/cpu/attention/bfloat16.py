"""On AMX, attention between 8-bit layers has bfloat16 products, which leave the softmax as most of the work."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from ....compat import tir
from ....compat.tir import Buffer, Expr, like
from ....ir import Dim
from ...passes.attention import Attention
from ..accumulators import across_lanes, new_accumulators
from ..isa import amx
from ..isa.amx import ACCUMULATORS, DATA, MOST_ROWS, ROW_BYTES, WEIGHTS
from ..machine import Machine
from ..vector_math import rough_exp
from ..writer import at_most
from .float32 import BLOCK, Float32Attention

_WORDS = ROW_BYTES // 4  # A row of a tile register has so many.
_PLACES = list(itertools.product(range(2), range(2)))


def fits_amx(node: Attention, machine: Machine) -> bool:
    return machine.has_amx and node.inputs[0].dims[-1] % (2 * _WORDS) == 0 and node.dims[-1] >= 2 * _WORDS


class Bfloat16Attention(Float32Attention):
    """In the softmax's terms and in the values, a word pairs key n of a tile with key n + 16."""

    values: Buffer  # (part, word, element)

    def _elements_in_a_word(self) -> int:
        return 2

    def _scratch(self) -> dict[str, tuple[str, Dim]]:
        return super()._scratch() | {"values": ("float32", self.parts * self.tiles * _WORDS * self.part)}

    def _paired(self, low: Expr, high: Expr) -> Expr:
        """A bfloat16 is the high half of a float."""
        dtype = tir.vector_dtype("uint32", tir.lanes_of(low))
        low, high = (
            self.b.let(tir.reinterpret(x, dtype) + tir.constant(0x8000, "uint32", tir.lanes_of(x))) for x in (low, high)
        )
        return tir.reinterpret(
            (low >> like(16, low)) | (high & like(0xFFFF0000, high)), tir.vector_dtype("float32", tir.lanes_of(low))
        )

    def _as_words(self, x: Expr) -> Expr:
        """In a query or a key, neighbouring elements pair up."""
        x = self.b.let(x)
        return self._paired(*(tir.shuffle([x], range(half, tir.lanes_of(x), 2)) for half in range(2)))

    def _pack_head(self, head: list[Expr]) -> None:
        b, writer, last = self.b, self.writer, self.writer.size(self.length) - 1
        super()._pack_head(head)
        with writer.loops([self.parts, self.tiles, _WORDS]) as (part, tile, word):
            keys = (b.let(at_most(tile * self.tile + half * _WORDS + word, last)) for half in range(2))
            rows = [Float32Attention._value_words(self, head, key, part)[0] for key in keys]
            b.store(
                self.values, ((part * writer.size(self.tiles) + tile) * _WORDS + word) * self.part, self._paired(*rows)
            )

    def _multiply(
        self, iterations: Dim, left: Buffer, pitch: Expr, right: Buffer, start: Expr, store: Callable[..., None]
    ) -> None:
        """Multiply a block's rows of `left` by 32 columns, whose words are at `start` of `right`."""
        b = self.b
        for row, column in _PLACES:
            amx.zero(b, ACCUMULATORS[row][column])
        with self.writer.loops([iterations]) as [iteration]:
            for row, column in _PLACES:
                if not column:
                    amx.load(b, DATA[row], left, row * MOST_ROWS * pitch + iteration * _WORDS, 4 * pitch)
                if not row:
                    amx.load(
                        b, WEIGHTS[column], right, start + (2 * iteration * _WORDS + column) * _WORDS, 2 * ROW_BYTES
                    )
                amx.multiply_add_bfloat16(b, ACCUMULATORS[row][column], DATA[row], WEIGHTS[column])
        for row, column in _PLACES:
            store(ACCUMULATORS[row][column], row * MOST_ROWS, column * _WORDS)

    def _products(self, groups: Expr) -> None:
        pitch = self.writer.size(self.pitch)
        with self.writer.loops([self.tiles]) as [tile]:

            def store(register: int, row: int, key: int) -> None:
                amx.store(self.b, register, self.weights, row * pitch + tile * self.tile + key, 4 * pitch)

            self._multiply(
                self.depth // _WORDS, self.queries, self.depth, self.keys, tile * self.depth * self.tile, store
            )

    def _score_widths(self) -> Iterator[int]:
        return self.writer.widths(self.length, self.tile)

    def _softmax(self, peak: Expr, row: Expr, start: Expr) -> Expr:
        b, tile = self.b, self.tile
        total = new_accumulators(b, "float32", tile)
        with self.writer.loops([self.tiles]) as [turn]:
            term = b.let(rough_exp(b, tir.load(self.scores, turn * tile, tile) - tir.splat(peak, tile)))
            b.store(total, 0, term + tir.load(total, 0), 1)
            halves = (tir.shuffle([term], range(first, first + _WORDS)) for first in (0, _WORDS))
            b.store(self.weights, start + turn * _WORDS, self._paired(*halves))
        return across_lanes(b, tir.tir.Add, total)

    def _mix(self, head: list[Expr], count: Expr, groups: Expr) -> None:
        size = self.writer.size
        with self.writer.loops([self.parts]) as [part]:

            def store(register: int, row: int, element: int) -> None:
                amx.store(self.b, register, self.mixed, (part * BLOCK + row) * self.part + element, 4 * self.part)

            start = part * size(self.tiles) * (_WORDS * self.part)
            self._multiply(self.tiles, self.weights, size(self.pitch), self.values, start, store)

    @contextlib.contextmanager
    def _with_scratch(self) -> Iterator[None]:
        with super()._with_scratch(), amx.configured(self.b, dict.fromkeys(range(8), (MOST_ROWS, ROW_BYTES)), True):
            yield
