"""Attention for a block of queries at a time: their scores, masks and softmax stay in a thread's own memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import dims
from ..attention import Attention
from ..fusion import Kernel
from ..loops import ViewKey, ceil_div, epilogue_views
from ..views import View
from .access import floor_power_of_two
from .reduction import accumulator, across_lanes
from .vector_math import narrow_exp
from .writer import ANCHORED, Space, Writer, at_most

_ROWS = 4  # the queries whose sums are in registers together, two vectors for each
_BLOCK = 32  # the queries that share one pass over the keys and the values
_VALUE_BYTES = 16 << 10  # that stay in the first-level cache while those pass by
_SQUARE = 4  # keys are transposed in squares of this side


class _Attention:
    queries: Buffer  # (query, word)
    keys: Buffer  # (tile, word, key)
    weights: Buffer  # (query, key): the products, and then the softmax's terms
    scores: Buffer  # of one query
    mixed: Buffer  # (part, query, element)

    def __init__(self, writer: Writer, kernel: Kernel, node: Attention) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        query, key, value, *others = (writer.views[x] for x in node.inputs)
        self.lanes = writer.machine.lanes_for("float32")
        has_pairs = writer.machine.integer.word_cycles and not node.inputs[0].is_float
        self.packing = 2 if has_pairs and node.inputs[0].dims[-1] % 2 == 0 else 1  # elements in a word
        self.tile, self.depth, self.length = 2 * self.lanes, node.inputs[0].dims[-1] // self.packing, key.shape[-1]
        self.part = floor_power_of_two(min(node.dims[-1], self.tile))  # of a value, summed together
        self.parts, self.tiles = ceil_div(node.dims[-1], self.part), ceil_div(self.length, self.tile)
        # With room for a vector past the end, and off the powers of two at which rows share the cache's sets.
        self.pitch = self.tiles * self.tile + self.lanes

        def space(shape: Sequence[dims.Dim], views: dict[ViewKey, View]) -> Space:
            return Space(writer, (1, *shape), views, separate=node.rank)

        self.query, self.key, self.value = (space(x.shape, {"data": x}) for x in (query, key, value))
        raw, *operands = node.scores.inputs
        self.operands = space(raw.shape, dict(zip(operands, others, strict=True)))
        self.expression = Kernel(node.scores.outputs[0], raw, frozenset(x for x in node.scores.nodes if not x.is_leaf))
        self.result = space(node.shape, epilogue_views(writer, kernel))

    def _as_words(self, x: Expr) -> Expr:
        """What the products are taken of: floats, or pairs of 16-bit integers, held as floats."""
        if self.packing == 1:
            return tir.cast(x, "float32")
        return tir.reinterpret(tir.cast(x, "int16"), tir.vector_dtype("float32", tir.lanes_of(x) // 2))

    def _pack_keys(self, head: list[Expr]) -> None:
        """Those past the end repeat the last."""
        b, writer, last, side = self.b, self.writer, len(head), floor_power_of_two(min(self.depth, 2 * _SQUARE))
        with writer.loops([self.tiles, self.tile // _SQUARE, ceil_div(self.depth, side)]) as (tile, square, part):
            word, first = b.let(writer.tile_start(part, side, self.depth)), b.let(square * _SQUARE)
            places = (at_most(tile * self.tile + first + n, writer.size(self.length) - 1) for n in range(_SQUARE))
            loaded = (
                self.key.load("data", [*head, word * self.packing, b.let(x)], {last: side * self.packing})
                for x in places
            )
            rows = [b.let(self._as_words(x)) for x in loaded]
            for n in range(side):
                column = tir.shuffle(rows, range(n, _SQUARE * side, side))
                b.store(self.keys, (tile * self.depth + word + n) * self.tile + first, column)

    def _pack_queries(self, head: list[Expr], first: Expr, count: Expr, groups: Expr) -> None:
        b, writer, width = self.b, self.writer, floor_power_of_two(min(self.depth, self.tile))
        with b.loop(groups * _ROWS) as row, b.loop(ceil_div(self.depth, width)) as part:
            word = b.let(writer.tile_start(part, width, self.depth))
            at = [*head, b.let(first + at_most(row, count - 1)), word * self.packing]
            b.store(
                self.queries,
                row * self.depth + word,
                self._as_words(self.query.load("data", at, {len(at) - 1: width * self.packing})),
            )

    def _multiply_add(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        spread = tir.splat(scalar, self.lanes)
        if self.packing == 1:
            return spread * vector + total
        words = (tir.reinterpret(x, tir.vector_dtype("int16", 2 * self.lanes)) for x in (spread, vector))
        return self.writer.machine.integer.multiply_add_words(total, *words)

    def _products(self, groups: Expr) -> None:
        b, writer, dtype = self.b, self.writer, "float32" if self.packing == 1 else "int32"
        slots = list(itertools.product(range(_ROWS), range(2)))
        with writer.loops([self.tiles]) as [tile], b.loop(groups) as group:
            totals = b.local(tir.vector_dtype(dtype, self.lanes), len(slots))
            for slot in range(len(slots)):
                b.store(totals, slot, tir.constant(0, dtype, self.lanes), 1)
            with b.loop(self.depth) as word:
                start = (tile * self.depth + word) * self.tile
                keys = [b.let(tir.load(self.keys, start + half * self.lanes, self.lanes)) for half in range(2)]
                for slot, (row, half) in enumerate(slots):
                    query = tir.load(self.queries, (group * _ROWS + row) * self.depth + word)
                    b.store(totals, slot, self._multiply_add(tir.load(totals, slot), query, keys[half]), 1)
            for slot, (row, half) in enumerate(slots):
                place = (group * _ROWS + row) * writer.size(self.pitch) + tile * self.tile + half * self.lanes
                b.store(self.weights, place, tir.cast(tir.load(totals, slot), "float32"))

    def _softmax(self, at: list[Expr], start: Expr) -> Expr:
        """Leaves a query's terms in the place of its products, from `start` on, and gives their sum."""
        b, writer, lanes = self.b, self.writer, self.lanes
        for width in writer.widths(self.length, lanes, _SQUARE):
            with writer.loops([ceil_div(self.length, width)]) as [step]:
                key = b.let(writer.tile_start(step, width, self.length))
                product = tir.cast(tir.load(self.weights, start + key, width), self.node.scores.inputs[0].dtype)
                score = self.operands.evaluate(
                    self.expression, self.expression.result, [*at, key], {len(at): width}, product
                )
                b.store(self.scores, key, score)
        b.store(self.scores, writer.size(self.length), tir.constant(-math.inf, "float32", lanes))
        peaks, total = (accumulator(b, op, "float32", lanes) for op in ("max", "sum"))
        with writer.loops([ceil_div(self.length, lanes)]) as [step]:
            b.store(peaks, 0, tir.tir.Max(tir.load(self.scores, step * lanes, lanes), tir.load(peaks, 0)), 1)
        peak = b.let(tir.splat(across_lanes(b, tir.tir.Max, peaks), lanes))
        if self.node.zero_rows == "masked":
            peak = b.let(tir.tir.Max(peak, tir.like(float(np.finfo("float32").min), peak)))
        with writer.loops([ceil_div(self.length, lanes)]) as [step]:
            term = b.let(narrow_exp(b, tir.load(self.scores, step * lanes, lanes) - peak))
            b.store(self.weights, start + step * lanes, term)
            b.store(total, 0, term + tir.load(total, 0), 1)
        return across_lanes(b, tir.tir.Add, total)

    def _mix(self, head: list[Expr], count: Expr, groups: Expr) -> None:
        b, writer, pitch = self.b, self.writer, self.writer.size(self.pitch)
        stretch = max(_VALUE_BYTES // (4 * self.node.dims[-1]), 1)
        with writer.loops([self.parts]) as [part], b.loop(groups * _ROWS) as row:
            b.store(self.mixed, (part * _BLOCK + row) * self.part, tir.constant(0, "float32", self.part))
        with writer.loops([ceil_div(self.length, stretch), self.parts]) as (turn, part), b.loop(groups) as group:
            first, element = b.let(turn * stretch), b.let(writer.tile_start(part, self.part, self.node.dims[-1]))
            starts = [b.let(at_most(group * _ROWS + row, count - 1) * pitch + first) for row in range(_ROWS)]
            places = [(part * _BLOCK + group * _ROWS + row) * self.part for row in range(_ROWS)]
            totals = b.local(tir.vector_dtype("float32", self.part), _ROWS)
            for row, place in enumerate(places):
                b.store(totals, row, tir.load(self.mixed, place, self.part), 1)
            with b.loop(at_most(stretch, writer.size(self.length) - first)) as key:
                value = b.let(self.value.load("data", [*head, first + key, element], {len(head) + 1: self.part}))
                for row, start in enumerate(starts):
                    weight = tir.splat(tir.load(self.weights, start + key), self.part)
                    b.store(totals, row, weight * value + tir.load(totals, row), 1)
            for row, place in enumerate(places):
                b.store(self.mixed, place, tir.load(totals, row))

    def _finish(self, at: list[Expr], row: Expr, total: Expr) -> None:
        b, writer = self.b, self.writer
        # With no keys at all, the sum is 0, and so is the result.
        factor = b.let(tir.splat(tir.like(1, total) / tir.tir.Max(tir.like(1e-30, total), total), self.part))
        with writer.loops([self.parts]) as [part]:
            value = tir.load(self.mixed, (part * _BLOCK + row) * self.part, self.part) * factor
            if self.node.zero_rows == "nan":
                value = tir.tir.Select(tir.tir.EQ(total, total), value, tir.like(0, value))
            element = b.let(writer.tile_start(part, self.part, self.node.dims[-1]))
            self.result.finish(self.kernel, [*at, element], {len(at): self.part}, b.let(value))

    def _block(self, head: list[Expr], shared: list[Expr], first: Expr) -> None:
        b, writer = self.b, self.writer
        count, totals = b.let(at_most(_BLOCK, writer.size(self.node.shape[-2]) - first)), b.local("float32", _BLOCK)
        self._pack_queries(head, first, count, groups := b.let(tir.tir.truncdiv(count + _ROWS - 1, _ROWS)))
        self._products(groups)
        with b.loop(count) as row:
            b.store(totals, row, self._softmax([*head, first + row], b.let(row * writer.size(self.pitch))))
        self._mix(shared, count, groups)
        with b.loop(count) as row:
            self._finish([*head, first + row], row, tir.load(totals, row))

    def write(self) -> None:
        b, writer, (*heads, queries, _) = self.b, self.writer, self.node.shape
        packed = _BLOCK * self.depth, self.tiles * self.tile * self.depth
        sizes = *packed, _BLOCK * self.pitch, self.pitch, self.parts * _BLOCK * self.part
        work = self.node.macs + dims.product(self.node.shape), 1 / self.lanes
        with (
            writer.stretches([1, *heads, ceil_div(queries, _BLOCK)], *work) as (head, start, end),
            writer.workspaces([("float32", size) for size in sizes]) as buffers,
        ):
            self.queries, self.keys, self.weights, self.scores, self.mixed = buffers
            shared = [*head[:-1], b.let(head[-1] // self.node.group)]
            self._pack_keys(shared)
            with b.loop(end - start) as turn:
                self._block(head, shared, b.let((start + turn) * _BLOCK))


@ANCHORED.writes(Attention)
def write_attention(writer: Writer, kernel: Kernel, node: Attention) -> None:
    _Attention(writer, kernel, node).write()
