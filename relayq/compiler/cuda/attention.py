"""Attention in one pass over the keys, in float32. A team of lanes shares a few queries, and stores no score.

Each lane holds a part of its team's queries and of their mixed values. Those are scaled down whenever a larger score
turns up. Where queries are few, several teams share them too, and each takes some of the keys.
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
_KEYS = 4  # that a team takes in each turn. Lane n of every four scores the n-th.
_FEW_QUERIES = 4
_LOWEST = float(np.finfo("float32").min)


def _widest(node: Node) -> int:
    return max(node.inputs[0].dims[-1], node.dims[-1])


def _float(value: float) -> Expr:
    return tir.constant(value, "float32")


class _Vectors:
    """Queries, keys or values. A team's lanes take runs of each in turn, so that they read neighbouring memory."""

    def __init__(self, writer: Writer, view: View, team: int, member: Expr) -> None:
        self.writer, self.team, self.member, self.width = writer, team, member, dims.estimate(view.shape[-1])
        self.space = Space(writer, (1, *view.shape), {"data": view}, separate=len(view.shape))
        self.count = run_length(self.width, 4)
        self.turns = ceil_div(self.width // self.count, team)
        self.slots = self.turns * self.count

    @contextlib.contextmanager
    def own_runs(self) -> Iterator[tuple[Expr, Expr]]:
        """The first element of each, and its first slot."""
        with self.writer.b.loop(self.turns, "unrolled") as turn:
            start = self.writer.b.let((turn * self.team + self.member) * self.count)
            with self.writer.below(start, self.width, self.team * self.count):
                yield start, turn * self.count

    @contextlib.contextmanager
    def own_elements(self, at: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
        """The slot and the value of each."""
        with self.own_runs() as (start, first_slot):
            run = self.space.load("data", [*at, start], self.count)
            with self.writer.b.loop(self.count, "unrolled") as lane:
                yield first_slot + lane, self.writer.b.let(tir.cast(run(lane), "float32"))


class _Attention:
    def __init__(self, writer: Writer, kernel: Kernel, node: Attention, has_few_queries: bool) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        query, key, value, *others = (writer.views[x] for x in node.inputs)
        self.team = max(1 << (ceil_div(_widest(node), _LANE_ELEMENTS) - 1).bit_length(), _KEYS)
        self.rows, self.length = 1 if has_few_queries else 2, key.shape[-1]
        self.query_teams = 1 if has_few_queries else self._query_teams()
        self.key_teams, self.block_rows = _THREADS // self.team // self.query_teams, self.query_teams * self.rows
        counts = [1, *node.shape[:-2], ceil_div(node.shape[-2], self.block_rows)]
        writer.blocks, writer.threads = dims.product(counts), _THREADS
        *self.head, block = writer.unravel(self.b.block, counts)
        self.first_row, self.shared_head = block * self.block_rows, [*self.head[:-1], self.head[-1] // node.group]
        self.key_team, self.query_team, self.member = writer.unravel(
            self.b.thread, [self.key_teams, self.query_teams, self.team]
        )
        key = key.transposed([*range(node.rank - 2), node.rank - 1, node.rank - 2])
        self.query, self.key, self.value = (_Vectors(writer, x, self.team, self.member) for x in (query, key, value))
        raw, *operands = node.scores.inputs
        self.operands = self._space(raw.shape, dict(zip(operands, others, strict=True)))
        self.expression = Kernel(node.scores.outputs[0], raw, frozenset(x for x in node.scores.nodes if not x.is_leaf))
        self.peaks, self.totals = writer.filled("float32", self.rows, _LOWEST), writer.filled("float32", self.rows)
        self.mixed = writer.filled("float32", self.rows * self.value.slots)

    def _space(self, shape: Sequence[Dim], views: dict[ViewKey, View]) -> Space:
        return Space(self.writer, (1, *shape), views, separate=len(shape))

    def _query_teams(self) -> int:
        """A block's, which read each key the fewest times, or a warp's if that would leave processors idle."""
        *heads, queries, _ = (dims.estimate(dim, 1) for dim in self.node.shape)
        blocks = math.prod(heads) * (queries // (self.rows * _THREADS // self.team))
        return (_THREADS if blocks >= 2 * self.writer.device.processors else WARP) // self.team

    def _exp(self, x: Expr) -> Expr:
        return self.b.let(intrinsics.libdevice(self.b, "expf", x))

    def _query_at(self, row: Expr) -> list[Expr]:
        """Queries and keys past the end repeat the last, since every lane must reach the shuffles."""
        query = self.first_row + self.query_team * self.rows + row
        return [*self.head, self.b.let(at_most(query, self.writer.size(self.node.shape[-2]) - 1))]

    def _known(self, key: Expr) -> Expr:
        return self.b.let(at_most(key, self.writer.size(self.length) - 1))

    def _products(self, queries: Buffer, first_key: Expr) -> Buffer:
        """This lane's part of each, by row and key."""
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
            is_first, pairs = (self.member & flip) < 1, zip(parts[::2], parts[1::2], strict=True)
            trades = [(tir.tir.Select(is_first, x, y), tir.tir.Select(is_first, y, x)) for x, y in pairs]
            parts, flip = [b.let(kept + intrinsics.from_partner(b, given, flip)) for kept, given in trades], 2 * flip
        return intrinsics.team_sum(b, parts[0], self.team, _KEYS)

    def _score(self, parts: Buffer, row: Expr, first_key: Expr) -> Expr:
        key, raw = self.b.let(first_key + (self.member & (_KEYS - 1))), self.node.scores.inputs[0]
        product = tir.cast(self._own_product([tir.load(parts, row * _KEYS + n) for n in range(_KEYS)]), raw.dtype)
        at = [*self._query_at(row), self._known(key)]
        score = self.operands.evaluate(self.expression, self.expression.result, at, 1, lambda lane: product)(0)
        return self.b.let(tir.tir.Select(key < self.writer.size(self.length), score, _float(-math.inf)))

    def _raise_peak(self, row: Expr, score: Expr) -> None:
        """A NaN is never the peak, and spoils the total instead."""
        b, peak = self.b, score
        for flip in (1, 2):
            peak = b.let(tir.tir.Max(peak, intrinsics.from_partner(b, peak, flip)))
        with b.when(peak > tir.load(self.peaks, row)):
            factor = self._exp(tir.load(self.peaks, row) - peak)
            b.store(self.peaks, row, peak)
            b.store(self.totals, row, tir.load(self.totals, row) * factor)
            with b.loop(self.value.slots, "unrolled") as slot:
                place = row * self.value.slots + slot
                b.store(self.mixed, place, tir.load(self.mixed, place) * factor)

    def _turn(self, queries: Buffer, first_key: Expr) -> None:
        b, parts, terms = self.b, self._products(queries, first_key), self.b.local("float32", self.rows * _KEYS)
        with b.loop(self.rows, "unrolled") as row:
            self._raise_peak(row, score := self._score(parts, row, first_key))
            own = self._exp(score - tir.load(self.peaks, row))
            for n in range(_KEYS):
                b.store(terms, row * _KEYS + n, term := intrinsics.from_member(b, own, n, _KEYS))
                b.store(self.totals, row, tir.load(self.totals, row) + term)
        with (
            b.loop(_KEYS, "unrolled") as n,
            self.writer.below(first_key + n, self.length, _KEYS * self.key_teams),
            self.value.own_elements([*self.shared_head, first_key + n]) as (slot, element),
            b.loop(self.rows, "unrolled") as row,
        ):
            place = row * self.value.slots + slot
            b.store(self.mixed, place, tir.load(terms, row * _KEYS + n) * element + tir.load(self.mixed, place))

    def _shared(self) -> list[Buffer]:
        """Every team's peaks, totals and mixed values, by its keys and then its row."""
        b, count, width = self.b, self.key_teams * self.block_rows, self.value.width
        peaks, totals, mixed = (b.local("float32", count * size, "shared") for size in (1, 1, width))
        with b.loop(self.rows, "unrolled") as row:
            place = b.let(int32(self.key_team * self.block_rows + self.query_team * self.rows + row))
            with b.when(self.member < 1):
                b.store(peaks, place, tir.load(self.peaks, row))
                b.store(totals, place, tir.load(self.totals, row))
            with self.value.own_runs() as (start, slot):
                run = self.value.count
                self.writer.copy(mixed, place * width + start, self.mixed, row * self.value.slots + slot, run, run)
        b.barrier()
        return [peaks, totals, mixed]

    def _normalized(self, total: Expr, value: Expr) -> Expr:
        """With no keys at all, the result is 0."""
        is_zero = int32(self.writer.size(self.length)) < 1
        if self.node.zero_rows:
            is_zero = tir.tir.Not(total > _float(0)) if self.node.zero_rows == "nan" else total <= _float(0)
        return tir.tir.Select(is_zero, _float(0), value / total)

    def _finish(self, peaks: Buffer, totals: Buffer, mixed: Buffer) -> None:
        b, writer, count, width = self.b, self.writer, self.value.count, self.value.width
        result = self._space(self.node.shape, epilogue_views(writer, self.kernel))
        with b.loop(ceil_div(self.block_rows * width // count, _THREADS)) as turn:
            start = b.let((turn * _THREADS + b.thread) * count)
            row, element = b.let(tir.tir.truncdiv(start, width)), b.let(tir.tir.truncmod(start, width))
            with b.when(row < at_most(self.block_rows, writer.size(self.node.shape[-2]) - self.first_row)):
                teams_peaks = (tir.load(peaks, team * self.block_rows + row) for team in range(self.key_teams))
                peak = b.let(functools.reduce(tir.tir.Max, teams_peaks))
                total, sums = writer.filled("float32", 1), writer.filled("float32", count)
                with b.loop(self.key_teams) as team:
                    factor = self._exp(tir.load(peaks, place := b.let(team * self.block_rows + row)) - peak)
                    b.store(total, 0, factor * tir.load(totals, place) + tir.load(total, 0))
                    with b.loop(count, "unrolled") as lane:
                        b.store(
                            sums, lane, factor * tir.load(mixed, place * width + element + lane) + tir.load(sums, lane)
                        )
                at = [*self.head, self.first_row + row, element]
                result.finish(self.kernel, at, count, lambda n: self._normalized(tir.load(total, 0), tir.load(sums, n)))

    def write(self) -> None:
        b, queries = self.b, self.writer.filled("float32", self.rows * self.query.slots)
        with b.loop(self.rows, "unrolled") as row, self.query.own_elements(self._query_at(row)) as (slot, element):
            b.store(queries, row * self.query.slots + slot, element)
        with self.writer.loops([ceil_div(self.length, self.key_teams * _KEYS)]) as [turn]:
            self._turn(queries, b.let(int32((turn * self.key_teams + self.key_team) * _KEYS)))
        self._finish(*self._shared())


@ANCHORED.writes(Attention, when=lambda node: _widest(node) <= WARP * _LANE_ELEMENTS)
def write_attention(writer: Writer, kernel: Kernel, node: Attention) -> None:
    for own, has_few_queries in writer.either(dims.one_if_less(node.shape[-2], _FEW_QUERIES + 1)):
        _Attention(own, kernel, node, has_few_queries).write()
