"""One function multiplies a few rows by a panel. The number of groups is an argument, so layers share it."""

from __future__ import annotations

import functools

from .....compat import PrimFunc, tir
from .....compat.tir import Expr, like
from ...machine import CACHE_LINE
from .panels import DOT, PAIR, VECTORS, Form

_AHEAD = 3072  # The weights are prefetched so many bytes ahead.


class _Tile:
    def __init__(self, form: Form, height: int) -> None:
        self.b, self.form, self.height, self.lanes = (b := tir.Builder()), form, height, form.micro.lanes
        self.totals, self.data, self.data_scales, self.data_sums = map(
            b.pointer_argument, ("float32", "int8", "float32", "int32")
        )
        self.weights, self.scales, self.zero_points = map(
            b.pointer_argument, ("uint8", form.scale_dtype or "uint8", "uint8")
        )
        # If LLVM knew the number of k-iterations in a group, it would unroll them, and spill.
        self.groups, self.iterations = map(b.scalar_argument, ("groups", "iterations"))

    def _words(self, iteration: Expr) -> list[Expr]:
        """Load the packed weights of one k-iteration."""
        b, size = self.b, self.form.word_bytes
        count = self.form.pairs * PAIR * VECTORS * self.form.weight_type.bits // 8
        places = [(iteration * count + word) * size for word in range(count)]
        words = [b.let(tir.load(self.weights, place, size)) for place in places]
        for place in places[:: CACHE_LINE // size]:
            b.prefetch(self.weights, place + _AHEAD)
        return [tir.reinterpret(word, tir.vector_dtype("uint32", self.lanes)) for word in words]

    def _unpacked(self, words: list[Expr], pair: int, vector: int) -> list[Expr]:
        """Unpack one vector's weights for a pair of dot products."""
        kind, first, result = self.form.weight_type, (pair * VECTORS + vector) * PAIR, []
        for number in range(first, first + PAIR):
            block, weight = divmod(number, kind.block_weights)
            unpacked = kind.extract(words[block * kind.block_words :], weight, lambda x: like(x, words[0]))
            result.append(self.b.let(tir.reinterpret(unpacked, tir.vector_dtype("uint8", self.form.word_bytes))))
        return result

    def _table(self, buffer: tir.Buffer, group: Expr, vector: int) -> Expr:
        return tir.load(buffer, (group * VECTORS + vector) * self.lanes, self.lanes)

    def _start(self, accumulators: tir.Buffer, group: Expr) -> None:
        """Start each of a group's accumulators with the correction for the weights' zero points."""
        b, form, zeros = self.b, self.form, tir.constant(0, "int32", self.lanes)
        points = [
            b.let(tir.cast(self._table(self.zero_points, group, n), "int32"))
            for n in range(VECTORS * form.has_zero_points)
        ]
        # The stored zero points already include the weight type's offset.
        bias = form.bias - form.weight_type.offset if points else form.bias
        for row in range(self.height):
            lack = b.let(tir.constant(0, "int32") - tir.load(self.data_sums, row * self.groups + group))
            for vector in range(VECTORS):
                start = tir.splat(lack * like(bias, lack), self.lanes) if bias else zeros
                if points:
                    start += form.micro.multiply_small(points[vector], tir.splat(lack, self.lanes))
                b.store(accumulators, row * VECTORS + vector, start, 1)

    def _multiply(self, accumulators: tir.Buffer, iteration: Expr) -> None:
        b, form, words = self.b, self.form, self._words(iteration)
        for pair in range(form.pairs):
            weights = [self._unpacked(words, pair, vector) for vector in range(VECTORS)]
            for row in range(self.height):
                start = row * self.groups * form.group + (iteration * form.pairs + pair) * (PAIR * DOT)
                data = list(map(b.let, form.micro.load_data(self.data, start)))
                for slot, own in enumerate(weights, row * VECTORS):
                    total = form.micro.multiply_add(tir.load(accumulators, slot), data, own)
                    b.store(accumulators, slot, total, 1)

    def _add_scaled(self, accumulators: tir.Buffer, group: Expr) -> None:
        b, scales = self.b, [self._table(self.scales, group, n) for n in range(VECTORS * bool(self.form.scale_dtype))]
        if self.form.scale_dtype == "uint16":
            wide = (tir.cast(x, "uint32") << tir.constant(16, "uint32", self.lanes) for x in scales)
            scales = [tir.reinterpret(x, tir.vector_dtype("float32", self.lanes)) for x in wide]
        scales = list(map(b.let, scales))
        for row in range(self.height):
            factor = b.let(tir.splat(tir.load(self.data_scales, row * self.groups + group), self.lanes))
            for vector in range(VECTORS):
                slot = row * VECTORS + vector
                term = tir.cast(tir.load(accumulators, slot), "float32") * (
                    factor * scales[vector] if scales else factor
                )
                b.store(self.totals, slot * self.lanes, term + tir.load(self.totals, slot * self.lanes, self.lanes))

    def write(self) -> PrimFunc:
        b = self.b
        for slot in range(self.height * VECTORS):
            b.store(self.totals, slot * self.lanes, tir.constant(0, "float32", self.lanes))
        with b.loop(self.groups) as group:
            self._start(accumulators := b.local(tir.vector_dtype("int32", self.lanes), self.height * VECTORS), group)
            with b.loop(self.iterations) as iteration:
                self._multiply(accumulators, b.let(group * self.iterations + iteration))
            self._add_scaled(accumulators, group)
        return b.kernel()


@functools.cache
def tile_function(form: Form, height: int) -> PrimFunc:
    """Return the function for `height` rows. It stores the totals as (row, output)."""
    return _Tile(form, height).write()
