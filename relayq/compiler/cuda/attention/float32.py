"""Writes attention in float32: for a float model, for a decoder's few queries, and where there are no tensor cores.

A sub-warp shares a few queries. Each lane holds a part of them and of their accumulators, which are rescaled whenever a
larger score turns up. Where queries are few, several sub-warps share them too, and each takes some of the keys.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import dims
from ....ir.dims import ceil_div
from ...fusion import Kernel
from ...passes.attention import Attention
from .. import intrinsics
from ..writer import WARP, Writer, at_most, int32, run_length
from .heads import LOWEST, Head, Vectors, widest

_THREADS = 128
_LANE_ELEMENTS = 16  # the most that a lane holds of a query, and of a value
_KEYS = 4  # that a sub-warp takes in each turn. Lane n of every four scores the n-th.
WIDEST = WARP * _LANE_ELEMENTS


class _Runs:
    """Reads queries, keys or values. A sub-warp's lanes take runs of each in turn, so that their loads coalesce."""

    def __init__(self, vectors: Vectors, subwarp: int, lane: Expr) -> None:
        self.vectors, self.writer, self.width = vectors, vectors.writer, vectors.width
        self.subwarp, self.lane = subwarp, lane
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
            run = self.vectors.load(at, start, self.count)
            with self.writer.b.loop(self.count, "unrolled") as n:
                yield first_slot + n, self.writer.b.let(run(n))


class Float32Attention:
    def __init__(self, writer: Writer, kernel: Kernel, node: Attention, has_few_queries: bool) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        self.subwarp = max(1 << (ceil_div(widest(node), _LANE_ELEMENTS) - 1).bit_length(), _KEYS)
        self.rows = 1 if has_few_queries else 2
        self.query_subwarps = 1 if has_few_queries else self._query_subwarps()
        self.key_subwarps = _THREADS // self.subwarp // self.query_subwarps
        self.block_rows, writer.threads = self.query_subwarps * self.rows, _THREADS
        self.head = head = Head(writer, kernel, node, self.block_rows)
        self.key_subwarp, self.query_subwarp, self.lane = writer.unravel(
            self.b.thread, [self.key_subwarps, self.query_subwarps, self.subwarp]
        )
        self.query, self.key, self.value = (
            _Runs(x, self.subwarp, self.lane) for x in (head.query, head.key, head.value)
        )
        self.maxima, self.totals = writer.filled("float32", self.rows, LOWEST), writer.filled("float32", self.rows)
        self.accumulators = writer.filled("float32", self.rows * self.value.slots)

    def _query_subwarps(self) -> int:
        """Uses all of a block's sub-warps, to read each key least often, or a warp's if that leaves the GPU idle."""
        *heads, queries, _ = (dims.estimate(dim, 1) for dim in self.node.shape)
        blocks = math.prod(heads) * (queries // (self.rows * _THREADS // self.subwarp))
        return (_THREADS if blocks >= 2 * self.writer.device.processors else WARP) // self.subwarp

    def _exp(self, x: Expr) -> Expr:
        return self.b.let(intrinsics.libdevice(self.b, "expf", x))

    def _query_at(self, row: Expr) -> list[Expr]:
        return self.head.query_at(self.query_subwarp * self.rows + row)

    def _products(self, queries: Buffer, first_key: Expr) -> Buffer:
        """Returns this lane's part of each dot product, by row and key."""
        b, parts = self.b, self.writer.filled("float32", self.rows * _KEYS)
        with (
            b.loop(_KEYS, "unrolled") as n,
            self.key.own_elements(self.head.key_at(first_key + n)) as (slot, element),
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
        product = self._own_product([tir.load(parts, row * _KEYS + n) for n in range(_KEYS)])
        key = self.b.let(first_key + (self.lane & (_KEYS - 1)))
        return self.head.score(self._query_at(row), key, product, _KEYS * self.key_subwarps)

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
            self.writer.below(first_key + n, self.head.keys, _KEYS * self.key_subwarps),
            self.value.own_elements(self.head.key_at(first_key + n)) as (slot, element),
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

    def _finish(self, maxima: Buffer, totals: Buffer, accumulators: Buffer) -> None:
        b, writer, count, width = self.b, self.writer, self.value.count, self.value.width
        head = self.head
        with b.loop(ceil_div(self.block_rows * width // count, _THREADS)) as turn:
            start = b.let((turn * _THREADS + b.thread) * count)
            row, element = b.let(tir.tir.truncdiv(start, width)), b.let(tir.tir.truncmod(start, width))
            with b.when(row < at_most(self.block_rows, writer.size(head.queries) - head.first_row)):
                each_maximum = (tir.load(maxima, n * self.block_rows + row) for n in range(self.key_subwarps))
                maximum = b.let(functools.reduce(tir.tir.Max, each_maximum))
                total, merged = writer.filled("float32", 1), writer.filled("float32", count)
                with b.loop(self.key_subwarps) as subwarp:
                    factor = self._exp(tir.load(maxima, place := b.let(subwarp * self.block_rows + row)) - maximum)
                    b.store(total, 0, factor * tir.load(totals, place) + tir.load(total, 0))
                    with b.loop(count, "unrolled") as n:
                        partial = tir.load(accumulators, place * width + element + n)
                        b.store(merged, n, factor * partial + tir.load(merged, n))
                at, divisor = [*head.own, head.first_row + row, element], tir.load(total, 0)
                head.result.finish(
                    self.kernel, at, count, lambda n: head.guarded(divisor, tir.load(merged, n) / divisor)
                )

    def write(self) -> None:
        b, queries = self.b, self.writer.filled("float32", self.rows * self.query.slots)
        with b.loop(self.rows, "unrolled") as row, self.query.own_elements(self._query_at(row)) as (slot, element):
            b.store(queries, row * self.query.slots + slot, element)
        with self.writer.loops([ceil_div(self.head.keys, self.key_subwarps * _KEYS)]) as [turn]:
            self._turn(queries, b.let(int32((turn * self.key_subwarps + self.key_subwarp) * _KEYS)))
        self._finish(*self._shared())
