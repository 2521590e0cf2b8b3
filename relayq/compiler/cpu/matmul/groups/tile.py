"""Multiplies a few rows by a panel of weights. The number of groups is an argument, so layers share such functions."""

from __future__ import annotations

import functools

from .....compat import PrimFunc, tir
from .....compat.tir import Expr, like
from ...machine import CACHE_LINE
from .panels import QUAD, VECTORS, Form

_AHEAD = 3072  # bytes of weights


class _Tile:
    def __init__(self, form: Form, height: int) -> None:
        self.b, self.form, self.height, self.lanes = (b := tir.Builder()), form, height, form.micro.lanes
        self.totals, self.data, self.data_scales, self.data_sums = map(
            b.pointer_argument, ("float32", "int8", "float32", "int32")
        )
        self.weights, self.scales, self.zero_points = map(
            b.pointer_argument, ("uint8", form.scale_dtype or "uint8", "uint8")
        )
        # If LLVM knew the number of pairs of steps in a group, it would unroll them, and spill.
        self.groups, self.pairs = map(b.scalar_argument, ("groups", "pairs"))

    def _quads(self, pair: Expr, vector: int) -> list[Expr]:
        """The weights of two steps."""
        b, size, is_packed = self.b, QUAD * self.lanes, self.form.bits == 4
        places = [pair * VECTORS + vector] if is_packed else [(2 * pair + step) * VECTORS + vector for step in range(2)]
        loaded = [b.let(tir.load(self.weights, place * size, size)) for place in places]
        for place in places if vector * size % CACHE_LINE == 0 else ():
            b.prefetch(self.weights, place * size + _AHEAD)
        if not is_packed:
            return loaded
        words = tir.reinterpret(loaded[0], tir.vector_dtype("uint32", self.lanes))
        halves = (x & like(0x0F0F0F0F, words) for x in (words, words >> like(4, words)))
        return [b.let(tir.reinterpret(half, tir.vector_dtype("uint8", size))) for half in halves]

    def _spread(self, position: Expr) -> Expr:
        word = tir.reinterpret(tir.load(self.data, position, QUAD), "int32")
        return self.b.let(tir.reinterpret(tir.splat(word, self.lanes), tir.vector_dtype("int8", QUAD * self.lanes)))

    def _table(self, buffer: tir.Buffer, group: Expr, vector: int) -> Expr:
        return tir.load(buffer, (group * VECTORS + vector) * self.lanes, self.lanes)

    def _start(self, sums: tir.Buffer, group: Expr) -> None:
        """With what the zero points take from each sum."""
        b, form, zeros = self.b, self.form, tir.constant(0, "int32", self.lanes)
        points = [
            b.let(tir.cast(self._table(self.zero_points, group, n), "int32"))
            for n in range(VECTORS * form.has_zero_points)
        ]
        for row in range(self.height):
            lack = b.let(tir.constant(0, "int32") - tir.load(self.data_sums, row * self.groups + group))
            for vector in range(VECTORS):
                if points:
                    start = form.micro.multiply_small(points[vector], tir.splat(lack, self.lanes))
                else:
                    start = tir.splat(lack * like(form.bias, lack), self.lanes) if form.bias else zeros
                b.store(sums, row * VECTORS + vector, start, 1)

    def _add_scaled(self, sums: tir.Buffer, group: Expr) -> None:
        b, scales = self.b, [self._table(self.scales, group, n) for n in range(VECTORS * bool(self.form.scale_dtype))]
        if self.form.scale_dtype == "uint16":
            wide = (tir.cast(x, "uint32") << tir.constant(16, "uint32", self.lanes) for x in scales)
            scales = [tir.reinterpret(x, tir.vector_dtype("float32", self.lanes)) for x in wide]
        scales = list(map(b.let, scales))
        for row in range(self.height):
            factor = b.let(tir.splat(tir.load(self.data_scales, row * self.groups + group), self.lanes))
            for vector in range(VECTORS):
                slot = row * VECTORS + vector
                term = tir.cast(tir.load(sums, slot), "float32") * (factor * scales[vector] if scales else factor)
                b.store(self.totals, slot * self.lanes, term + tir.load(self.totals, slot * self.lanes, self.lanes))

    def write(self) -> PrimFunc:
        b, form, pairs = self.b, self.form, self.pairs
        for slot in range(self.height * VECTORS):
            b.store(self.totals, slot * self.lanes, tir.constant(0, "float32", self.lanes))
        with b.loop(self.groups) as group:
            self._start(sums := b.local(tir.vector_dtype("int32", self.lanes), self.height * VECTORS), group)
            with b.loop(pairs) as step:
                pair = b.let(group * pairs + step)
                weights = [self._quads(pair, vector) for vector in range(VECTORS)]
                for row in range(self.height):
                    data = [self._spread(row * self.groups * form.group + (2 * pair + n) * QUAD) for n in range(2)]
                    for slot, quads in enumerate(weights, row * VECTORS):
                        b.store(
                            sums, slot, form.micro.multiply_add_quads(tir.load(sums, slot), quads, data, form.bits), 1
                        )
            self._add_scaled(sums, group)
        return b.kernel()


@functools.cache
def tile_function(form: Form, height: int) -> PrimFunc:
    """It leaves the totals as (row, output)."""
    return _Tile(form, height).write()
