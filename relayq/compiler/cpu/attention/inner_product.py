"""On a CPU with spare adders, int16 attention takes Winograd's inner product, and has the same results."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim
from ....ir.dims import ceil_div
from ...passes.attention import Attention
from .. import inner_products
from ..accumulators import new_accumulators
from ..inner_products import RowTerm, as_int16
from ..isa import MatmulKernel
from ..machine import Machine
from ..writer import at_most
from .float32 import BLOCK
from .int16 import KEYS_IN_A_STRETCH, Int16Attention


def fits_inner_products(node: Attention, machine: Machine) -> bool:
    return machine.has_spare_adders and node.inputs[0].dims[-1] % (2 * machine.lanes) == 0


class InnerProductAttention(Int16Attention):
    """Each of these arrays has the sums that depend on one operand alone."""

    query_sums: Buffer
    key_sums: Buffer
    term_sums: Buffer  # (stretch, query)
    value_sums: Buffer  # (stretch, part, element)

    @property
    def micro(self) -> MatmulKernel:
        micro = self.writer.machine.int16_kernel
        assert micro
        return micro

    @property
    def words(self) -> Dim:
        """They come in pairs. A key past the end has a term of zero."""
        return ceil_div(self.length, 4) * 2

    def _scratch(self) -> dict[str, tuple[str, Dim]]:
        stretches = ceil_div(self.length, KEYS_IN_A_STRETCH)
        return super()._scratch() | {
            "query_sums": ("int32", BLOCK),
            "key_sums": ("int32", self.tiles * self.tile),
            "term_sums": ("int32", stretches * BLOCK),
            "value_sums": ("int32", stretches * self.parts * self.part),
        }

    def _sum_vectors(self, sums: Buffer, place: Expr, words: Buffer, start: Expr, count: Expr, width: int) -> None:
        """Store the sums of `width` columns at `place`. They have `count` rows of words, from `start`."""
        b, firsts = self.b, range(0, width, self.lanes)
        totals = new_accumulators(b, "int32", self.lanes, len(firsts))
        with b.loop(count // 2) as pair:
            for slot, first in enumerate(firsts):
                operands = (tir.load(words, start + (2 * pair + n) * width + first, self.lanes) for n in range(2))
                b.store(totals, slot, self.micro.multiply_add(tir.load(totals, slot), *map(as_int16, operands)), 1)
        for slot, first in enumerate(firsts):
            b.store(sums, place + first, tir.like(0, total := tir.load(totals, slot)) - total)

    def _pack_head(self, head: list[Expr]) -> None:
        super()._pack_head(head)
        b, writer, words = self.b, self.writer, self.writer.size(self.words)
        with writer.loops([self.tiles]) as [tile]:
            start = b.let(tile * self.depth * self.tile)
            self._sum_vectors(self.key_sums, tile * self.tile, self.keys, start, self.depth, self.tile)
        with writer.loops([ceil_div(self.words, self.stretch), self.parts]) as (turn, part):
            place, start = (turn * self.parts + part) * self.part, (part * words + turn * self.stretch) * self.part
            count = b.hidden(at_most(self.stretch, words - turn * self.stretch))
            self._sum_vectors(self.value_sums, place, self.values, b.let(start), count, self.part)

    def _pack_query(self, at: list[Expr], row: Expr) -> None:
        super()._pack_query(at, row)
        term = RowTerm(self.b, self.micro)
        for word in range(0, self.depth, self.lanes):
            term.add(as_int16(tir.load(self.queries, row * self.depth + word, self.lanes)))
        self.b.store(self.query_sums, row, term.result())

    def _quantized_terms(self, place: Expr, first: Expr, tiles: Expr, factor: Expr) -> Iterator[tuple[Expr, Expr]]:
        term = RowTerm(self.b, self.micro)
        for tile, words in super()._quantized_terms(place, first, tiles, factor):
            term.add(as_int16(words))
            yield tile, words
        self.b.store(self.term_sums, place, term.result())

    def _start(self, row: int, columns: Expr, own: Expr) -> Expr:
        return columns - tir.splat(own, self.lanes) if inner_products.trades(row) else tir.like(0, columns)

    def _first_product(self, dtype: str, group: Expr, row: int, vector: Expr) -> Expr:
        own = tir.load(self.query_sums, group * self.rows + row)
        return self._start(row, tir.load(self.key_sums, vector * self.lanes, self.lanes), own)

    def _first_accumulator(self, turn: Expr, part: Expr, group: Expr, row: int, vector: int) -> Expr:
        columns = tir.load(self.value_sums, (turn * self.parts + part) * self.part + vector * self.lanes, self.lanes)
        return self._start(row, columns, tir.load(self.term_sums, turn * BLOCK + group * self.rows + row))

    def _add_products(
        self,
        accumulators: Buffer,
        rows: Buffer,
        starts: list[Expr],
        count: Expr,
        vectors_of: Callable[[Expr], list[Expr]],
    ) -> None:
        with self.b.loop(count // 2) as pair:
            words = [self.b.let(2 * pair + n) for n in range(2)]
            data = [[as_int16(tir.splat(tir.load(rows, start + x), self.lanes)) for x in words] for start in starts]
            vectors = [list(map(as_int16, both)) for both in zip(*map(vectors_of, words), strict=True)]
            inner_products.accumulate(self.b, self.micro, accumulators, data, vectors)
