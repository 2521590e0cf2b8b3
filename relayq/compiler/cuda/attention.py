"""Writes attention in one pass over the keys, in float32, with an online softmax that stores no score.

A sub-warp shares a few queries. Each lane holds a part of them and of their accumulators, which are rescaled whenever a
larger score turns up. Where queries are few, several sub-warps share them too, and each takes some of the keys.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, Node, dims
from ...ir.dims import ceil_div
from ..codegen.loops import ViewKey, epilogue_views
from ..fusion import Kernel
from ..passes.attention import Attention
from ..views import View
from . import intrinsics
from .writer import ANCHORED, WARP, Space, Writer, at_most, int32, run_length

_THREADS = 128
_LANE_ELEMENTS = 16  # the most that a lane holds of a query, and of a value
_KEYS = 4  # that a sub-warp takes in each turn. Lane n of every four scores the n-th.
_FEW_QUERIES = 4
_LOWEST = float(np.finfo("float32").min)


def _widest(node: Node) -> int:
    return max(node.inputs[0].dims[-1], node.dims[-1])


def _float(value: float) -> Expr:
    return tir.constant(value, "float32")


class _Vectors:
    """Reads queries, keys or values. A sub-warp's lanes take runs of each in turn, so that their loads coalesce."""

    def __init__(self, writer: Writer, view: View, subwarp: int, lane: Expr) -> None:
        self.writer, self.subwarp, self.lane, self.width = writer, subwarp, lane, dims.estimate(view.shape[-1])
        self.space = Space(writer, (1, *view.shape), {"data": view}, separate=len(view.shape))
        self.count = run_length(self.width, 4)
        self.turns = ceil_div(self.width // self.count, subwarp)
        self.slots = self.turns * self.count

    @contextlib.contextmanager
    def own_runs(self) -> Iterator[tuple[Expr, Expr]]:
        """Opens a loop over this lane's runs, and yields the first element of each and its first register."""
        with self.writer.b.loop(self.turns, "unrolled") as turn:
            start = self.writer.b.let((turn * self.subwarp + self.lane) * self.count)
            with self.writer.below(start, self.width, self.subwarp * self.count):
                yield start, turn * self.count

    @contextlib.contextmanager
    def own_elements(self, at: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
        """Opens loops over this lane's elements, and yields the register and the value of each."""
        with self.own_runs() as (start, first_slot):
            run = self.space.load("data", [*at, start], self.count)
            with self.writer.b.loop(self.count, "unrolled") as n:
                yield first_slot + n, self.writer.b.let(tir.cast(run(n), "float32"))


class _Attention:
    def __init__(self, writer: Writer, kernel: Kernel, node: Attention, has_few_queries: bool) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        query, key, value, *others = (writer.views[x] for x in node.inputs)
        self.subwarp = max(1 << (ceil_div(_widest(node), _LANE_ELEMENTS) - 1).bit_length(), _KEYS)
        self.rows, self.length = 1 if has_few_queries else 2, key.shape[-1]
        self.query_subwarps = 1 if has_few_queries else self._query_subwarps()
        self.key_subwarps = _THREADS // self.subwarp // self.query_subwarps
        self.block_rows = self.query_subwarps * self.rows
        counts = [1, *node.shape[:-2], ceil_div(node.shape[-2], self.block_rows)]
        writer.blocks, writer.threads = dims.product(counts), _THREADS
        *self.head, block = writer.unravel(self.b.block, counts)
        self.first_row, self.shared_head = block * self.block_rows, [*self.head[:-1], self.head[-1] // node.group]
        self.key_subwarp, self.query_subwarp, self.lane = writer.unravel(
            self.b.thread, [self.key_subwarps, self.query_subwarps, self.subwarp]
        )
        key = key.transposed([*range(node.rank - 2), node.rank - 1, node.rank - 2])
        self.query, self.key, self.value = (_Vectors(writer, x, self.subwarp, self.lane) for x in (query, key, value))
        raw, *operands = node.scores.inputs
        self.operands = self._space(raw.shape, dict(zip(operands, others, strict=True)))
        self.expression = Kernel(node.scores.outputs[0], raw, frozenset(x for x in node.scores.nodes if not x.is_leaf))
        self.maxima, self.totals = writer.filled("float32", self.rows, _LOWEST), writer.filled("float32", self.rows)
        self.accumulators = writer.filled("float32", self.rows * self.value.slots)

    def _space(self, shape: Sequence[Dim], views: dict[ViewKey, View]) -> Space:
        return Space(self.writer, (1, *shape), views, separate=len(shape))

    def _query_subwarps(self) -> int:
        """Uses all of a block's sub-warps, to read each key least often, or a warp's if that leaves the GPU idle."""
        *heads, queries, _ = (dims.estimate(dim, 1) for dim in self.node.shape)
        blocks = math.prod(heads) * (queries // (self.rows * _THREADS // self.subwarp))
        return (_THREADS if blocks >= 2 * self.writer.device.processors else WARP) // self.subwarp

    def _exp(self, x: Expr) -> Expr:
        return self.b.let(intrinsics.libdevice(self.b, "expf", x))

    def _query_at(self, row: Expr) -> list[Expr]:
        """Queries and keys past the end repeat the last, since every lane must reach the shuffles."""
        query = self.first_row + self.query_subwarp * self.rows + row
        return [*self.head, self.b.let(at_most(query, self.writer.size(self.node.shape[-2]) - 1))]

    def _known(self, key: Expr) -> Expr:
        return self.b.let(at_most(key, self.writer.size(self.length) - 1))

    def _products(self, queries: Buffer, first_key: Expr) -> Buffer:
        """Returns this lane's part of each dot product, by row and key."""
        b, parts = self.b, self.writer.filled("float32", self.rows * _KEYS)
        with (
            b.loop(_KEYS, "unrolled") as n,
            self.key.own_elements([*self.shared_head, self._known(first_key + n)]) as (slot, element),
            b.loop(self.rows, "unrolled") as row,
        ):
            query = tir.load(queries, row * self.query.slots + slot)
            b.store(parts, row * _KEYS + n, query * element + tir.load(parts, row * _KEYS + n))
        return parts

    def _own_product(self, parts: list[Expr]) -> Expr:
        """Partners trade the halves that they won't score, which takes fewer shuffles than summing all in each."""
        b, flip = self.b, 1
        while len(parts) > 1:
            is_first, pairs = (self.lane & flip) < 1, zip(parts[::2], parts[1::2], strict=True)
            trades = [(tir.tir.Select(is_first, x, y), tir.tir.Select(is_first, y, x)) for x, y in pairs]
            parts, flip = [b.let(kept + intrinsics.from_partner(b, given, flip)) for kept, given in trades], 2 * flip
        return intrinsics.subwarp_sum(b, parts[0], self.subwarp, _KEYS)

    def _score(self, parts: Buffer, row: Expr, first_key: Expr) -> Expr:
        key, raw = self.b.let(first_key + (self.lane & (_KEYS - 1))), self.node.scores.inputs[0]
        product = tir.cast(self._own_product([tir.load(parts, row * _KEYS + n) for n in range(_KEYS)]), raw.dtype)
        at = [*self._query_at(row), self._known(key)]
        score = self.operands.evaluate(self.expression, self.expression.result, at, 1, lambda n: product)(0)
        return self.b.let(tir.tir.Select(key < self.writer.size(self.length), score, _float(-math.inf)))

    def _raise_maximum(self, row: Expr, score: Expr) -> None:
        """A NaN is never the maximum, and spoils the total instead."""
        b, maximum = self.b, score
        for flip in (1, 2):
            maximum = b.let(tir.tir.Max(maximum, intrinsics.from_partner(b, maximum, flip)))
        with b.when(maximum > tir.load(self.maxima, row)):
            factor = self._exp(tir.load(self.maxima, row) - maximum)
            b.store(self.maxima, row, maximum)
            b.store(self.totals, row, tir.load(self.totals, row) * factor)
            with b.loop(self.value.slots, "unrolled") as slot:
                place = row * self.value.slots + slot
                b.store(self.accumulators, place, tir.load(self.accumulators, place) * factor)

    def _turn(self, queries: Buffer, first_key: Expr) -> None:
        b, parts, terms = self.b, self._products(queries, first_key), self.b.local("float32", self.rows * _KEYS)
        with b.loop(self.rows, "unrolled") as row:
            self._raise_maximum(row, score := self._score(parts, row, first_key))
            own = self._exp(score - tir.load(self.maxima, row))
            for n in range(_KEYS):
                b.store(terms, row * _KEYS + n, term := intrinsics.from_lane(b, own, n, _KEYS))
                b.store(self.totals, row, tir.load(self.totals, row) + term)
        with (
            b.loop(_KEYS, "unrolled") as n,
            self.writer.below(first_key + n, self.length, _KEYS * self.key_subwarps),
            self.value.own_elements([*self.shared_head, first_key + n]) as (slot, element),
            b.loop(self.rows, "unrolled") as row,
        ):
            place = row * self.value.slots + slot
            weighted = tir.load(terms, row * _KEYS + n) * element
            b.store(self.accumulators, place, weighted + tir.load(self.accumulators, place))

    def _shared(self) -> list[Buffer]:
        """Puts every sub-warp's maxima, totals and accumulators in shared memory, by its keys and then its row."""
        b, count, width = self.b, self.key_subwarps * self.block_rows, self.value.width
        maxima, totals, accumulators = (b.local("float32", count * size, "shared") for size in (1, 1, width))
        with b.loop(self.rows, "unrolled") as row:
            place = b.let(int32(self.key_subwarp * self.block_rows + self.query_subwarp * self.rows + row))
            with b.when(self.lane < 1):
                b.store(maxima, place, tir.load(self.maxima, row))
                b.store(totals, place, tir.load(self.totals, row))
            with self.value.own_runs() as (start, slot):
                run, first = self.value.count, row * self.value.slots + slot
                self.writer.copy(accumulators, place * width + start, self.accumulators, first, run, run)
        b.barrier()
        return [maxima, totals, accumulators]

    def _normalized(self, total: Expr, value: Expr) -> Expr:
        """With no keys at all, the result is 0."""
        is_zero = int32(self.writer.size(self.length)) < 1
        if self.node.zero_rows:
            is_zero = tir.tir.Not(total > _float(0)) if self.node.zero_rows == "nan" else total <= _float(0)
        return tir.tir.Select(is_zero, _float(0), value / total)

    def _finish(self, maxima: Buffer, totals: Buffer, accumulators: Buffer) -> None:
        b, writer, count, width = self.b, self.writer, self.value.count, self.value.width
        result = self._space(self.node.shape, epilogue_views(writer, self.kernel))
        with b.loop(ceil_div(self.block_rows * width // count, _THREADS)) as turn:
            start = b.let((turn * _THREADS + b.thread) * count)
            row, element = b.let(tir.tir.truncdiv(start, width)), b.let(tir.tir.truncmod(start, width))
            with b.when(row < at_most(self.block_rows, writer.size(self.node.shape[-2]) - self.first_row)):
                each_maximum = (tir.load(maxima, n * self.block_rows + row) for n in range(self.key_subwarps))
                maximum = b.let(functools.reduce(tir.tir.Max, each_maximum))
                total, merged = writer.filled("float32", 1), writer.filled("float32", count)
                with b.loop(self.key_subwarps) as subwarp:
                    factor = self._exp(tir.load(maxima, place := b.let(subwarp * self.block_rows + row)) - maximum)
                    b.store(total, 0, factor * tir.load(totals, place) + tir.load(total, 0))
                    with b.loop(count, "unrolled") as n:
                        partial = tir.load(accumulators, place * width + element + n)
                        b.store(merged, n, factor * partial + tir.load(merged, n))
                at, divisor = [*self.head, self.first_row + row, element], tir.load(total, 0)
                result.finish(self.kernel, at, count, lambda n: self._normalized(divisor, tir.load(merged, n)))

    def write(self) -> None:
        b, queries = self.b, self.writer.filled("float32", self.rows * self.query.slots)
        with b.loop(self.rows, "unrolled") as row, self.query.own_elements(self._query_at(row)) as (slot, element):
            b.store(queries, row * self.query.slots + slot, element)
        with self.writer.loops([ceil_div(self.length, self.key_subwarps * _KEYS)]) as [turn]:
            self._turn(queries, b.let(int32((turn * self.key_subwarps + self.key_subwarp) * _KEYS)))
        self._finish(*self._shared())


@ANCHORED.writes(Attention, when=lambda node: _widest(node) <= WARP * _LANE_ELEMENTS)
def write_attention(writer: Writer, kernel: Kernel, node: Attention) -> None:
    for own, has_few_queries in writer.either(dims.one_if_less(node.shape[-2], _FEW_QUERIES + 1)):
        _Attention(own, kernel, node, has_few_queries).write()
