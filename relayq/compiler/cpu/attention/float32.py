"""These are the stages of attention, with float32 products. Queries and keys of bytes are multiplied exactly."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim, dims
from ....ir.dims import ceil_div
from ...codegen.loops import ViewKey, epilogue_views
from ...fusion import Kernel
from ...passes.attention import Attention
from ...views import View
from ..access import floor_power_of_two
from ..accumulators import across_lanes, new_accumulators
from ..inner_products import as_int16
from ..isa.micro_kernels import opaque
from ..space import Lanes, Space
from ..vector_math import narrow_exp
from ..writer import Writer, at_most

BLOCK = 32  # So many queries share one pass over the keys and the values.
_VALUE_BYTES = 16 << 10  # So much of the values stays in the first-level cache while a block's queries pass.
_SQUARE = 4  # Keys are transposed in squares of this side.


class _ScaledRows(Space):
    """It loads floats from a KV cache of int8. A vector must lie within one key or value."""

    def __init__(self, writer: Writer, data: View, codes: View, table: Buffer) -> None:
        super().__init__(writer, (1, *data.shape), {"data": data, "codes": codes}, separate=len(data.shape))
        self.table = table

    def load(self, key: ViewKey, at: Sequence[Expr], lanes: Lanes, shift: Expr = 0) -> Expr:
        elements, code = super().load(key, at, lanes, shift), super().load("codes", at, {})
        scale = tir.load(self.table, tir.cast(code, "int64") + 128)
        return tir.cast(tir.cast(elements, "int32"), "float32") * tir.splat(scale, tir.lanes_of(elements))


class Float32Attention:
    """A word is the 32 bits that a lane multiplies in a k-iteration: a float32, or two 16-bit values held as one."""

    queries: Buffer  # (query, word)
    keys: Buffer  # (tile, word, key)
    weights: Buffer  # (query, key). It holds the products, and then the softmax's terms.
    scores: Buffer  # (key), for one query
    mixed: Buffer  # (part, query, element)

    accumulator_dtype, keys_in_a_word = "float32", 1

    def __init__(self, writer: Writer, kernel: Kernel, node: Attention) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        query, key, value, *others = (writer.views[x] for x in node.inputs)
        self.lanes = writer.machine.lanes_for("float32")
        self.rows = writer.machine.registers // 8 * 2  # So many queries each have two vectors of accumulators.
        self.packing = self._elements_in_a_word()
        self.tile, self.depth, self.length = 2 * self.lanes, node.inputs[0].dims[-1] // self.packing, key.shape[-1]
        self.part = floor_power_of_two(min(node.dims[-1], self.tile))  # So much of a value is summed together.
        self.parts, self.tiles = ceil_div(node.dims[-1], self.part), ceil_div(self.length, self.tile)
        # A row has space for a tile past its end, and avoids the powers of two at which rows share the cache's sets.
        self.pitch = (self.tiles + 1) * self.tile + self.lanes

        def space(shape: Sequence[dims.Dim], views: dict[ViewKey, View]) -> Space:
            return Space(writer, (1, *shape), views, separate=node.rank)

        self.query, self.key, self.value = (space(x.shape, {"data": x}) for x in (query, key, value))
        if node.row_scales:
            table = writer.constant(node.row_scales.value)
            *others, key_codes, value_codes = others
            self.key = _ScaledRows(writer, key, key_codes, table)
            self.value = _ScaledRows(writer, value, value_codes, table)
        raw, *operands = node.scores.inputs
        self.operands = space(raw.shape, dict(zip(operands, others, strict=True)))
        self.expression = Kernel(node.scores.outputs[0], raw, frozenset(x for x in node.scores.nodes if not x.is_leaf))
        self.result = space(node.shape, epilogue_views(writer, kernel))

    def _elements_in_a_word(self) -> int:
        query = self.node.inputs[0]
        return 2 if self.writer.machine.int16_kernel and not query.is_float and query.dims[-1] % 2 == 0 else 1

    def _scratch(self) -> dict[str, tuple[str, Dim]]:
        """Return the dtype and size of each array, by the attribute that it becomes."""
        return {
            "queries": ("float32", BLOCK * self.depth),
            "keys": ("float32", self.tiles * self.tile * self.depth),
            "weights": ("float32", BLOCK * self.pitch),
            "scores": ("float32", self.pitch),
            "mixed": ("float32", self.parts * BLOCK * self.part),
        }

    def _as_words(self, x: Expr) -> Expr:
        if self.packing == 1:
            return tir.cast(x, "float32")
        return tir.reinterpret(tir.cast(x, "int16"), tir.vector_dtype("float32", tir.lanes_of(x) // 2))

    def _key_words(self, elements: Expr, key: Expr) -> Expr:
        return self._as_words(elements)

    def _pack_head(self, head: list[Expr]) -> None:
        """Keys past the end repeat the last."""
        b, writer, last, side = self.b, self.writer, len(head), floor_power_of_two(min(self.depth, 2 * _SQUARE))
        with writer.loops([self.tiles, self.tile // _SQUARE, ceil_div(self.depth, side)]) as (tile, square, part):
            word, first = b.let(writer.tile_start(part, side, self.depth)), b.let(square * _SQUARE)
            rows = []
            for n in range(_SQUARE):
                key = b.let(at_most(tile * self.tile + first + n, writer.size(self.length) - 1))
                elements = self.key.load("data", [*head, word * self.packing, key], {last: side * self.packing})
                rows.append(b.let(self._key_words(elements, key)))
            for n in range(side):
                column = tir.shuffle(rows, range(n, _SQUARE * side, side))
                b.store(self.keys, (tile * self.depth + word + n) * self.tile + first, column)

    def _pack_query(self, at: list[Expr], row: Expr) -> None:
        b, width = self.b, floor_power_of_two(min(self.depth, self.tile))
        with b.loop(ceil_div(self.depth, width)) as part:
            word = b.let(self.writer.tile_start(part, width, self.depth))
            elements = self.query.load("data", [*at, word * self.packing], {len(at): width * self.packing})
            b.store(self.queries, row * self.depth + word, self._as_words(elements))

    def _multiply_add(self, total: Expr, word: Expr, vector: Expr) -> Expr:
        spread = tir.splat(word, tir.lanes_of(total))
        if tir.element_dtype(total) == "float32":
            return spread * vector + total
        micro = self.writer.machine.int16_kernel
        assert micro
        return micro.multiply_add(total, as_int16(spread), as_int16(vector))

    def _add_products(
        self,
        accumulators: Buffer,
        rows: Buffer,
        starts: list[Expr],
        count: Expr,
        vectors_of: Callable[[Expr], list[Expr]],
    ) -> None:
        """Multiply `count` words from each of `starts` by their vectors, with an accumulator for each pair."""
        b, together = self.b, self.writer.machine.isa.selectable_lanes
        whole = b.let(count // together) if together > 1 else count
        rest = [(1, whole * together, count - whole * together)] * (together > 1)
        for length, first, turns in [(together, 0, whole), *rest]:
            with b.loop(turns) as turn:
                word = b.let(first + turn * length)
                loaded = [tir.load(rows, start + word, length) for start in starts]
                # Without the fence, LLVM would load each lane by itself.
                held = [b.let(opaque(x)) for x in loaded] if length > 1 else loaded
                for lane in range(length):
                    pairs = itertools.product(held, list(map(b.let, vectors_of(word + lane))))
                    for slot, (words, vector) in enumerate(pairs):
                        total = self._multiply_add(tir.load(accumulators, slot), tir.shuffle([words], [lane]), vector)
                        b.store(accumulators, slot, total, 1)

    def _first_product(self, dtype: str, group: Expr, row: int, vector: Expr) -> Expr:
        """Return the accumulator that a row of a group starts from, for a vector of keys."""
        return tir.constant(0, dtype, self.lanes)

    def _products(self, groups: Expr) -> None:
        b, writer, dtype = self.b, self.writer, "float32" if self.packing == 1 else "int32"
        slots = list(itertools.product(range(self.rows), range(2)))
        with writer.loops([self.tiles]) as [tile], b.loop(groups) as group:
            accumulators = b.local(tir.vector_dtype(dtype, self.lanes), len(slots))
            for slot, (row, half) in enumerate(slots):
                b.store(accumulators, slot, self._first_product(dtype, group, row, tile * 2 + half), 1)

            def keys(word: Expr) -> list[Expr]:
                start = (tile * self.depth + word) * self.tile
                return [tir.load(self.keys, start + half * self.lanes, self.lanes) for half in range(2)]

            starts = [(group * self.rows + row) * self.depth for row in range(self.rows)]
            self._add_products(accumulators, self.queries, starts, self.depth, keys)
            for slot, (row, half) in enumerate(slots):
                place = (group * self.rows + row) * writer.size(self.pitch) + tile * self.tile + half * self.lanes
                b.store(self.weights, place, tir.cast(tir.load(accumulators, slot), "float32"))

    def _product(self, stored: Expr, row: Expr, key: Expr) -> Expr:
        return tir.cast(stored, self.node.scores.inputs[0].dtype)

    def _score_widths(self) -> Iterator[int]:
        return self.writer.widths(self.length, self.tile, self.lanes, _SQUARE)

    def _scores(self, at: list[Expr], row: Expr, start: Expr) -> Expr:
        """Store the scores of a query whose products are at `start`, and return the largest."""
        b, writer, peak = self.b, self.writer, new_accumulators(self.b, "float32", 1, op="max")
        for width in self._score_widths():
            peaks = new_accumulators(b, "float32", width, op="max")
            with writer.loops([ceil_div(self.length, width)]) as [turn]:
                key = b.let(writer.tile_start(turn, width, self.length))
                product = self._product(tir.load(self.weights, start + key, width), row, key)
                root, lanes = self.expression.result, {len(at): width}
                b.store(
                    self.scores, key, score := self.operands.evaluate(self.expression, root, [*at, key], lanes, product)
                )
                b.store(peaks, 0, tir.tir.Max(score, tir.load(peaks, 0)), 1)
            b.store(peak, 0, across_lanes(b, tir.tir.Max, peaks))
        b.store(self.scores, writer.size(self.length), tir.constant(-math.inf, "float32", self.tile))
        lowest = float(np.finfo("float32").min) if self.node.zero_rows == "masked" else -math.inf
        return b.let(tir.tir.Max(tir.load(peak, 0), tir.constant(lowest, "float32")))

    def _softmax(self, peak: Expr, row: Expr, start: Expr) -> Expr:
        """Leave a query's terms in the place of its products, and return what the mixed values are divided by."""
        b, lanes = self.b, self.lanes
        total = new_accumulators(b, "float32", lanes)
        with self.writer.loops([ceil_div(self.length, lanes)]) as [turn]:
            term = b.let(narrow_exp(b, tir.load(self.scores, turn * lanes, lanes) - tir.splat(peak, lanes)))
            b.store(self.weights, start + turn * lanes, term)
            b.store(total, 0, term + tir.load(total, 0), 1)
        return across_lanes(b, tir.tir.Add, total)

    def _value_words(self, head: list[Expr], word: Expr, part: Expr) -> list[Expr]:
        """Return the vectors of one part of the values."""
        element = self.writer.tile_start(part, self.part, self.node.dims[-1])
        return [self.value.load("data", [*head, word, element], {len(head) + 1: self.part})]

    @property
    def stretch(self) -> int:
        """So many words of the values are summed in registers at a time."""
        return _VALUE_BYTES // (4 * self.part)

    @property
    def words(self) -> Dim:
        """So many words hold one element of all the values."""
        return ceil_div(self.length, self.keys_in_a_word)

    def _first_accumulator(self, turn: Expr, part: Expr, group: Expr, row: int, vector: int) -> Expr:
        """Return the accumulator that stretch `turn` starts from, for a row of a group and a vector of a part."""
        return tir.load(self.mixed, (part * BLOCK + group * self.rows + row) * self.part, self.part)

    def _mixed_after(self, accumulator: Expr, place: Expr, row: Expr, turn: Expr) -> Expr:
        """Return what `place` in `mixed` holds once stretch `turn` of the query `row` has given `accumulator`."""
        return accumulator

    def _mix(self, head: list[Expr], count: Expr, groups: Expr) -> None:
        b, writer, pitch = self.b, self.writer, self.writer.size(self.pitch)
        words, stretch = self.words, self.stretch
        width = self.part if self.keys_in_a_word == 1 else self.lanes
        slots = list(itertools.product(range(self.rows), range(self.part // width)))
        with writer.loops([self.parts]) as [part], b.loop(groups * self.rows) as row:
            b.store(self.mixed, (part * BLOCK + row) * self.part, tir.constant(0, "float32", self.part))
        with writer.loops([ceil_div(words, stretch), self.parts]) as (turn, part), b.loop(groups) as group:
            first, place = b.let(turn * stretch), b.let((part * BLOCK + group * self.rows) * self.part)
            rows = [b.let(at_most(group * self.rows + row, count - 1)) for row in range(self.rows)]
            starts = [b.let(row * pitch + first) for row in rows]
            accumulators = b.local(tir.vector_dtype(self.accumulator_dtype, width), len(slots))
            for slot, (row, vector) in enumerate(slots):
                b.store(accumulators, slot, self._first_accumulator(turn, part, group, row, vector), 1)
            length = b.let(at_most(stretch, writer.size(words) - first))
            self._add_products(
                accumulators, self.weights, starts, length, lambda word: self._value_words(head, first + word, part)
            )
            for slot, (row, _) in enumerate(slots):
                own = place + slot * width
                b.store(self.mixed, own, self._mixed_after(tir.load(accumulators, slot), own, rows[row], turn))

    def _finish(self, at: list[Expr], row: Expr, total: Expr) -> None:
        b, writer = self.b, self.writer
        # With no keys at all, the sum is 0, and so is the result.
        factor = b.let(tir.splat(tir.like(1, total) / tir.tir.Max(tir.like(1e-30, total), total), self.part))
        with writer.loops([self.parts]) as [part]:
            value = tir.load(self.mixed, (part * BLOCK + row) * self.part, self.part) * factor
            if self.node.zero_rows == "nan":
                value = tir.tir.Select(tir.tir.EQ(total, total), value, tir.like(0, value))
            element = b.let(writer.tile_start(part, self.part, self.node.dims[-1]))
            self.result.finish(self.kernel, [*at, element], {len(at): self.part}, b.let(value))

    def _block(self, head: list[Expr], shared: list[Expr], first: Expr) -> None:
        b, writer = self.b, self.writer
        count, accumulators = b.let(at_most(BLOCK, writer.size(self.node.shape[-2]) - first)), b.local("float32", BLOCK)
        groups = b.let(tir.tir.truncdiv(count + self.rows - 1, self.rows))
        with b.loop(groups * self.rows) as row:
            self._pack_query([*head, b.let(first + at_most(row, count - 1))], row)
        self._products(groups)
        with b.loop(count) as row:
            start = b.let(row * writer.size(self.pitch))
            b.store(accumulators, row, self._softmax(self._scores([*head, first + row], row, start), row, start))
        self._mix(shared, count, groups)
        with b.loop(count) as row:
            self._finish([*head, first + row], row, tir.load(accumulators, row))

    @contextlib.contextmanager
    def _with_scratch(self) -> Iterator[None]:
        with self.writer.workspaces(list((arrays := self._scratch()).values())) as buffers:
            vars(self).update(zip(arrays, buffers, strict=True))
            yield

    @property
    def cycles(self) -> float:
        """Each product takes so many cycles."""
        return 1 / self.lanes

    def write(self) -> None:
        b, (*heads, queries, _) = self.b, self.node.shape
        work = self.node.macs + dims.product(self.node.shape), self.cycles
        extents = [1, *heads, blocks := ceil_div(queries, BLOCK)]
        with self.writer.each_thread(dims.product(extents), *work) as tasks, self._with_scratch():
            b.store(packed := b.local("int64", 1), 0, tir.index(-1))
            with tasks as task:
                *head, block = self.writer.unravel(task, extents)
                shared = [*head[:-1], b.let(head[-1] // self.node.group)]
                number = b.hidden(tir.tir.truncdiv(task, self.writer.size(blocks * self.node.group)))
                with b.when(tir.tir.NE(number, tir.load(packed, 0))):
                    self._pack_head(shared)
                    b.store(packed, 0, number)
                self._block(head, shared, b.let(block * BLOCK))
