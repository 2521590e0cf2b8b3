"""Writes non-maximum suppression. Candidates come best first, and each is tested against vectors of the kept boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...compat import tir
from ...compat.tir import Buffer, Builder, Expr, like
from ...ir import ops
from .sorting import ordered, reversed_order, selection
from .writer import Operand, Variable, any_lane, as_count, partition, quotient, smaller

_LANES = 16
# If the best candidates don't fill the result, this many times as many are sorted.
_GROWTH = 8
_Min, _Max = tir.tir.Min, tir.tir.Max


def _fields(b: Builder, boxes: Operand, groups: Sequence[Operand], number: Expr) -> list[Expr]:
    """Return a box's two lowest and two highest coordinates, its area, and any group."""
    first, second = ([boxes.load(4 * number + start + axis) for axis in (0, 1)] for start in (0, 2))
    left, top, right, bottom = (b.let(end(*pair)) for end in (_Min, _Max) for pair in zip(first, second, strict=True))
    return [left, top, right, bottom, b.let((right - left) * (bottom - top)), *(b.let(x.load(number)) for x in groups)]


@dataclass(frozen=True)
class _Kept:
    """Holds boxes in blocks that have a vector for each field. The last is filled up with boxes of no area."""

    b: Builder
    memory: Buffer
    count: Variable

    def covers(self, box: Sequence[Expr], overlap: float) -> Expr:
        b, block, is_covered = self.b, Variable(self.b, 0), Variable(self.b, 0)
        own = [tir.splat(x, _LANES) for x in box]
        with b.repeat_while(tir.tir.And(block.now < self.count.now, is_covered.now < tir.index(1))):
            other = [tir.load(self.memory, block.now * len(box) + n * _LANES, _LANES) for n in range(len(box))]
            width, height = (_Min(own[n + 2], other[n + 2]) - _Max(own[n], other[n]) for n in (0, 1))
            shared = b.let(_Max(width, like(0, width)) * _Max(height, like(0, height)))
            is_over = shared / (other[4] + own[4] - shared) > like(overlap, shared)
            is_covered.set(
                as_count(any_lane(b, tir.tir.And(is_over, tir.tir.EQ(own[5], other[5])) if own[5:] else is_over))
            )
            block.set(block.now + _LANES)
        return is_covered.now > tir.index(0)

    def add(self, box: Sequence[Expr]) -> None:
        b, lane = self.b, self.b.let(self.count.now & tir.index(_LANES - 1))
        start = b.let((self.count.now - lane) * len(box))
        with b.when(lane < tir.index(1)):
            for n, x in enumerate(box):
                b.store(self.memory, start + n * _LANES, tir.splat(like(0, x), _LANES))
        for n, x in enumerate(box):
            b.store(self.memory, start + n * _LANES + lane, x)
        self.count.set(self.count.now + 1)


def _keys(b: Builder, score_at: Callable[[Expr, int], Expr]) -> Callable[[Expr, int], Expr]:
    return lambda position, lanes: reversed_order(ordered(b, score_at(position, lanes), nan_is_largest=False))


def write_suppression(node: ops.NonMaxSuppression, b: Builder, boxes: Operand, scores: Operand, *rest: Operand) -> None:
    *groups, result = rest
    (images, classes, count), width = scores.shape, tir.as_index(result.shape[-1])
    with (
        partition(b, images * classes, count) as (first, own),
        selection(b, scores.dtype, count, count) as best,
        b.workspace(boxes.dtype, (width + _LANES) * (5 + len(groups))) as memory,
        b.loop(own) as turn,
    ):
        row = b.let(first + turn)
        first_box, kept = b.let(quotient(row, classes) * count), _Kept(b, memory, Variable(b, 0))
        key_at = _keys(b, lambda position, lanes: scores.load(row * count + position, lanes))
        bound = _keys(b, lambda *_: tir.constant(node.least, scores.dtype))(0, 1)
        tested, wanted, has_more = Variable(b, 0), Variable(b, smaller(2 * width, count)), Variable(b, 1)
        with b.repeat_while(tir.tir.And(has_more.now > tir.index(0), kept.count.now < width)):
            found = best.select(key_at, count, b.let(wanted.now), bound)
            with b.repeat_while(tir.tir.And(tested.now < found, kept.count.now < width)):
                box = _fields(b, boxes, groups, first_box + (number := b.let(best.index(tested.now))))
                with b.when(tir.tir.Not(kept.covers(box, node.overlap))):
                    b.store(result.buffer, row * width + kept.count.now, tir.cast(number, "int32"))
                    kept.add(box)
                tested.set(tested.now + 1)
            has_more.set(as_count(tir.tir.And(found >= wanted.now, found < tir.as_index(count))))
            wanted.set(smaller(wanted.now * _GROWTH, count))
        with b.loop(width - (filled := b.let(kept.count.now))) as slot:
            b.store(result.buffer, row * width + filled + slot, tir.constant(-1, "int32"))
