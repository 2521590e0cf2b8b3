"""Attention between 8-bit layers has int16 products, which take half the time of float32 ones, at about 70 dB.

Each query and key is scaled to a fixed Euclidean length, and each value to a fixed peak. That bounds every sum, and
keeps a masked token from changing how any other is rounded. The softmax's terms get a scale for each stretch of keys,
and the stretches are added in float32, so that no number of keys costs precision.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from ....compat import tir
from ....compat.tir import Buffer, Expr, like
from ....ir import Dim, dims
from ....ir.dims import ceil_div
from ...passes.attention import Attention
from ..access import power_of_two_pieces
from ..accumulators import across_lanes, new_accumulators
from ..isa import MatmulKernel
from ..machine import Machine
from ..space import Space
from ..vector_math import ROUNDER, rough_exp
from ..writer import at_most
from .float32 import BLOCK, Float32Attention

# With a margin for the roundings, a query's element plus a key's fits in int16, and so does a term plus a value.
_LENGTH, _LARGEST_TERM = 16350, 28700
KEYS_IN_A_STRETCH = 256
# Rounding adds at most 1 to each term of a stretch, and the product of the two must fit in 32 bits.
_LARGEST_VALUE, _SUM_OF_TERMS = 4000, 530_000
_FEWEST_QUERIES = 64  # Fewer don't repay quantizing the keys and the values.
_TINY = 1e-30


def pays_off(node: Attention, machine: Machine) -> Dim:
    """Return 1 at the sizes where it is the kernel to use."""
    query, key, *_ = node.inputs
    fits = query.is_float and query.dims[-1] % 2 == 0 and node.dims[-1] >= machine.lanes
    is_faster = machine.int16_kernel and machine.int16_kernel.cycles < 2 * MatmulKernel.cycles
    if not (node.follows_bytes and fits and is_faster):
        return 0
    return dims.one_if_less(_FEWEST_QUERIES - 1, query.shape[-2]) * dims.one_if_less(0, key.shape[-1])


def _magnitude_bits(x: Expr) -> Expr:
    """They are ordered as the magnitudes are, with NaN above all, where a maximum of floats might drop it."""
    bits = tir.reinterpret(x, tir.vector_dtype("int32", tir.lanes_of(x)))
    return bits & like(0x7FFFFFFF, bits)


def _dither(lanes: int) -> Expr:
    """Return offsets that are spread evenly between -0.5 and 0.5, with neighbours far apart."""
    stride = round(0.618 * lanes) | 1
    offsets = [tir.constant((lane * stride % lanes + 0.5) / lanes - 0.5, "float32") for lane in range(lanes)]
    return tir.shuffle(offsets, range(lanes))


def _nearest(x: Expr) -> Expr:
    """Return the nearest integers, in the low halves of 32-bit lanes."""
    return tir.reinterpret(x + like(ROUNDER, x), tir.vector_dtype("int32", tir.lanes_of(x)))


def _rounded(x: Expr, factor: Expr) -> Expr:
    return _nearest(x * tir.splat(factor, tir.lanes_of(x)))


class Int16Attention(Float32Attention):
    values: Buffer  # (part, pair of keys, element)
    query_scales: Buffer
    key_scales: Buffer
    value_scales: Buffer
    term_scales: Buffer  # (stretch, query)

    accumulator_dtype, keys_in_a_word = "int32", 2

    def _elements_in_a_word(self) -> int:
        return 2

    def _scratch(self) -> dict[str, tuple[str, Dim]]:
        return super()._scratch() | {
            "values": ("int32", self.parts * self.words * self.part),
            "query_scales": ("float32", BLOCK),
            "key_scales": ("float32", self.pitch),
            "value_scales": ("float32", self.pitch),
            "term_scales": ("float32", ceil_div(self.length, KEYS_IN_A_STRETCH) * BLOCK),
        }

    def _reduced(self, op: str, space: Space, at: list[Expr], axis: int, term: Callable[[Expr], Expr]) -> Expr:
        """Return the sum or the maximum of `term` over the vector that starts at `at`, along `axis`."""
        b, totals, combine = self.b, dict[int, Buffer](), {"sum": tir.tir.Add, "max": tir.tir.Max}[op]
        for piece in power_of_two_pieces(dims.estimate(space.extents[axis]), self.lanes):
            x = term(b.let(space.load("data", [*at[:axis], piece.start, *at[axis + 1 :]], {axis: len(piece)})))
            if len(piece) not in totals:
                totals[len(piece)] = new_accumulators(b, tir.element_dtype(x), len(piece), op=op)
            b.store(totals[len(piece)], 0, combine(x, tir.load(totals[len(piece)], 0)), 1)
        return functools.reduce(combine, (across_lanes(b, combine, total) for total in totals.values()))

    def _scale(self, space: Space, at: list[Expr], axis: int) -> Expr:
        """Return the scale that gives a query or a key its fixed length."""
        squares = self._reduced("sum", space, at, axis, lambda x: x * x)
        return self.b.let(tir.tir.sqrt(squares + like(_TINY, squares)) * like(1 / _LENGTH, squares))

    def _value_scale(self, at: list[Expr], axis: int) -> Expr:
        peak = tir.reinterpret(self._reduced("max", self.value, at, axis, _magnitude_bits), "float32")
        return self.b.let(peak * like(1 / _LARGEST_VALUE, peak) + like(_TINY, peak))

    def _key_words(self, elements: Expr, key: Expr) -> Expr:
        return self._as_words(_rounded(elements, tir.load(self.scores, key)))

    def _pack_head(self, head: list[Expr]) -> None:
        b, writer, axis, length = self.b, self.writer, len(head), self.writer.size(self.length)
        with b.loop(length) as key:
            b.store(self.key_scales, key, scale := self._scale(self.key, [*head, 0, key], axis))
            b.store(self.scores, key, like(1, scale) / scale)  # There are no scores yet.
            b.store(self.value_scales, key, self._value_scale([*head, key, 0], axis + 1))
        b.store(self.value_scales, length, tir.constant(0, "float32", self.tile))
        super()._pack_head(head)
        with writer.loops([pairs := self.words]) as [pair]:
            keys = [b.let(at_most(2 * pair + n, length - 1)) for n in range(2)]
            factors = [b.let(like(1, scale) / tir.load(self.value_scales, key)) for key in keys]
            with b.loop(self.parts) as part:
                rows = (Float32Attention._value_words(self, head, key, part) for key in keys)
                low, high = (b.let(_rounded(row, factor)) for [row], factor in zip(rows, factors, strict=True))
                words = (low & like(0xFFFF, low)) | (high << like(16, high))
                b.store(self.values, (part * writer.size(pairs) + pair) * self.part, words)

    def _pack_query(self, at: list[Expr], row: Expr) -> None:
        b = self.b
        b.store(self.query_scales, row, scale := self._scale(self.query, [*at, 0], len(at)))
        factor = b.let(like(1, scale) / scale)
        for piece in power_of_two_pieces(2 * self.depth, self.tile):
            elements = self.query.load("data", [*at, piece.start], {len(at): len(piece)})
            b.store(self.queries, row * self.depth + piece.start // 2, self._as_words(_rounded(elements, factor)))

    def _score_widths(self) -> Iterator[int]:
        return self.writer.widths(self.length, self.tile)

    def _product(self, stored: Expr, row: Expr, key: Expr) -> Expr:
        width = tir.lanes_of(stored)
        return stored * tir.load(self.key_scales, key, width) * tir.splat(tir.load(self.query_scales, row), width)

    @contextlib.contextmanager
    def _stretches(self, row: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the stretches. Each has a place in `term_scales`, a first tile, and a number of tiles."""
        b, most = self.b, KEYS_IN_A_STRETCH // self.tile
        with self.writer.loops([ceil_div(self.length, KEYS_IN_A_STRETCH)]) as [turn]:
            first = b.let(turn * most)
            yield turn * BLOCK + row, first, b.let(at_most(most, self.writer.size(self.tiles) - first))

    def _softmax(self, peak: Expr, row: Expr, start: Expr) -> Expr:
        """It takes two passes, so that no stretch waits for its own scale to be found."""
        b, total = self.b, new_accumulators(self.b, "float32", self.tile)
        with self._stretches(row) as (place, first, tiles):
            b.store(self.term_scales, place, self._terms(peak, first, tiles, total))
        with self._stretches(row) as (place, first, tiles):
            factor = b.let(tir.splat(like(1, peak) / tir.load(self.term_scales, place), self.tile))
            for tile, words in self._quantized_terms(place, first, tiles, factor):
                b.store(self.weights, start + tile * self.lanes, words)
        return across_lanes(b, tir.tir.Add, total)

    def _quantized_terms(self, place: Expr, first: Expr, tiles: Expr, factor: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the tiles of the stretch at `place`, each with its words."""
        with self.b.loop(tiles) as turn:
            # Beside one dominant key, the others' terms are all under half their scale, and would round to zero.
            scaled = tir.load(self.scores, (first + turn) * self.tile, self.tile) * factor + _dither(self.tile)
            yield first + turn, self.b.let(self._as_words(_nearest(self.b.let(scaled))))

    def _terms(self, peak: Expr, first: Expr, tiles: Expr, total: Buffer) -> Expr:
        """Replace a stretch of scores by their terms times their values' scales, and add the terms to `total`.

        It returns the finest scale for those at which no accumulator can overflow.
        """
        b, width = self.b, self.tile
        scaled, largest = (new_accumulators(b, "float32", width, op=op) for op in ("sum", "max"))
        with b.loop(tiles) as tile:
            place = b.let((first + tile) * width)
            term = b.let(rough_exp(b, tir.load(self.scores, place, width) - tir.splat(peak, width)))
            b.store(total, 0, term + tir.load(total, 0), 1)
            b.store(self.scores, place, term := b.let(term * tir.load(self.value_scales, place, width)))
            b.store(scaled, 0, term + tir.load(scaled, 0), 1)
            b.store(largest, 0, tir.tir.Max(term, tir.load(largest, 0)), 1)
        by_sum = across_lanes(b, tir.tir.Add, scaled) * like(1 / _SUM_OF_TERMS, peak)
        by_largest = across_lanes(b, tir.tir.Max, largest) * like(1 / _LARGEST_TERM, peak)
        return b.let(tir.tir.Max(by_largest, by_sum) + like(_TINY, peak))

    @property
    def stretch(self) -> int:
        return KEYS_IN_A_STRETCH // self.keys_in_a_word

    def _first_accumulator(self, turn: Expr, part: Expr, group: Expr, row: int, vector: int) -> Expr:
        return tir.constant(0, "int32", self.lanes)

    def _mixed_after(self, accumulator: Expr, place: Expr, row: Expr, turn: Expr) -> Expr:
        scale = tir.splat(tir.load(self.term_scales, turn * BLOCK + row), width := tir.lanes_of(accumulator))
        return tir.cast(accumulator, "float32") * scale + tir.load(self.mixed, place, width)

    def _value_words(self, head: list[Expr], word: Expr, part: Expr) -> list[Expr]:
        start = (part * self.writer.size(self.words) + word) * self.part
        return [tir.load(self.values, start + first, self.lanes) for first in range(0, self.part, self.lanes)]
