"""Selects and sorts the best elements of a row, for top-k and for non-maximum suppression."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Builder, Expr, like
from ...ir import ops
from .writer import Operand, Variable, any_lane, as_count, partition, smaller

_BLOCK = 32  # elements that one test can pass over
_FEW = 40  # Up to this many keys, comparing all pairs is quicker than a radix sort.
_DIGITS = 256


def key_dtype(dtype: str) -> str:
    return dtype.replace("float", "int")


def ordered(b: Builder, x: Expr, nan_is_largest: bool = True) -> Expr:
    """Return integers in the order of `x`. Both zeros give the same one, as all NaN do."""
    if "float" not in (dtype := tir.element_dtype(x)):
        return x
    bits = b.let(tir.reinterpret(x, tir.vector_dtype(key_dtype(dtype), tir.lanes_of(x))))
    largest, infinity = np.iinfo(key_dtype(dtype)).max, np.array(np.inf, dtype).view(key_dtype(dtype)).item()
    size = b.let(bits & like(largest, bits))
    signed = tir.tir.Select(bits < like(0, bits), like(0, bits) - size, size)
    return tir.tir.Select(size > like(infinity, bits), like(largest if nan_is_largest else -largest, bits), signed)


def reversed_order(key: Expr) -> Expr:
    return key ^ like(-1, key)


@dataclass(frozen=True)
class Selection:
    """Holds keys and their indices. Each array has two halves of `capacity`, between which a sort moves them."""

    b: Builder
    dtype: str
    keys: Buffer
    indices: Buffer
    capacity: Expr

    def _move(self, source: Expr, target: Expr) -> None:
        for array in (self.keys, self.indices):
            self.b.store(array, target, tir.load(array, source))

    def _sort_by_counting(self, count: Expr, start: Variable) -> None:
        b = self.b
        with b.loop(count) as own:
            key, rank = b.let(tir.load(self.keys, own)), Variable(b, tir.constant(0, "int32"))
            with b.loop(own) as earlier:
                rank.set(rank.now + tir.cast(tir.load(self.keys, earlier) <= key, "int32"))
            with b.loop(count - own) as later:
                rank.set(rank.now + tir.cast(tir.load(self.keys, own + later) < key, "int32"))
            self._move(own, b.let(self.capacity + tir.cast(rank.now, "int64")))
        start.set(self.capacity)

    def _sort_by_radix(self, count: Expr, start: Variable) -> None:
        b, size = self.b, np.dtype(self.dtype).itemsize
        places = b.local("int32", size * _DIGITS)

        def slot(position: Expr, byte: Expr) -> Expr:
            unsigned = tir.cast(tir.load(self.keys, position), "int64") ^ tir.index(-(1 << (8 * size - 1)))
            return b.hidden(byte * _DIGITS + ((unsigned >> tir.as_index(byte * 8)) & tir.index(_DIGITS - 1)))

        def step(at: Expr) -> None:
            b.store(places, at, tir.load(places, at) + tir.constant(1, "int32"))

        with b.loop(size * _DIGITS) as at:
            b.store(places, at, tir.constant(0, "int32"))
        with b.loop(count) as position:
            for byte in range(size):
                step(slot(position, byte))
        with b.loop(size) as byte:
            source = b.let(start.now)
            # A byte that all keys share changes no order.
            with b.when(tir.cast(tir.load(places, slot(source, byte)), "int64") < count):
                start.set(self.capacity - source)
                total = Variable(b, tir.constant(0, "int32"))
                with b.loop(_DIGITS) as digit:
                    own = b.let(tir.load(places, byte * _DIGITS + digit))
                    b.store(places, byte * _DIGITS + digit, total.now)
                    total.set(total.now + own)
                with b.loop(count) as position:
                    at = slot(source + position, byte)
                    self._move(source + position, b.let(start.now + tir.cast(tir.load(places, at), "int64")))
                    step(at)

    def _keep_smallest(self, held: Variable, count: Expr) -> None:
        """Sort the keys, with equal ones in their order, and drop all but the first `count`."""
        b, start, total = self.b, Variable(self.b, 0), self.b.let(held.now)
        with b.when(total <= tir.index(_FEW)):
            self._sort_by_counting(total, start)
        with b.when(total > tir.index(_FEW)):
            self._sort_by_radix(total, start)
        held.set(smaller(total, count))
        with b.when(start.now > tir.index(0)), b.loop(b.let(held.now)) as position:
            self._move(self.capacity + position, position)

    def select(self, key_at: Callable[[Expr, int], Expr], length: Expr, count: Expr, below: Expr = None) -> Expr:
        """Leave in `indices` those of the `count` smallest of `length` keys, in order, and return their number.

        `key_at` takes a position and a number of lanes. With `below`, only smaller keys count. Once `count` keys are
        held, so does only what beats the last of them, and most blocks have nothing that does.
        """
        b, length, count = self.b, tir.as_index(length), tir.as_index(count)
        position, held, takes_all = Variable(b, 0), Variable(b, 0), Variable(b, int(below is None))
        bound, room = Variable(b, tir.constant(0, self.dtype) if below is None else below), _room(length, count)
        with b.repeat_while(position.now < length):
            with b.repeat_while(tir.tir.And(position.now < length, held.now < room)):
                first, is_needed = b.let(position.now), Variable(b, 1)
                with b.when(tir.tir.And(takes_all.now < tir.index(1), first + _BLOCK <= length)):
                    is_needed.set(as_count(any_lane(b, key_at(first, _BLOCK) < tir.splat(bound.now, _BLOCK))))
                position.set(smaller(first + _BLOCK, length))
                with b.when(is_needed.now > tir.index(0)), b.loop(b.let(position.now - first)) as lane:
                    b.store(self.keys, held.now, key := b.let(key_at(first + lane, 1)))
                    b.store(self.indices, held.now, tir.cast(tir.as_index(first + lane), "int32"))
                    held.set(held.now + (as_count(key < bound.now) | takes_all.now))
            self._keep_smallest(held, count)
            with b.when(held.now >= count):
                bound.set(tir.load(self.keys, count - 1))
                takes_all.set(0)
        return b.let(held.now)

    def index(self, rank: Expr) -> Expr:
        return tir.cast(tir.load(self.indices, rank), "int64")


def _room(length: Expr, count: Expr) -> Expr:
    """Return how many keys are gathered before they are sorted."""
    return smaller(length, 2 * count + _BLOCK)


@contextlib.contextmanager
def selection(b: Builder, dtype: str, length: Expr, count: Expr) -> Iterator[Selection]:
    """Give the running thread the memory to select up to `count` of `length` elements of `dtype`."""
    capacity = b.let(_room(length, count) + _BLOCK)
    with b.workspace(key_dtype(dtype), 2 * capacity) as keys, b.workspace("int32", 2 * capacity) as indices:
        yield Selection(b, key_dtype(dtype), keys, indices, capacity)


def write_top_k(node: ops.TopK, b: Builder, x: Operand, result: Operand) -> None:
    """It works along the last axis, and the result's shape says how many it selects."""
    (rows, length, _), count = x.around(len(x.shape) - 1), result.shape[-1]
    with partition(b, rows, length) as (first, own), selection(b, x.dtype, length, count) as best, b.loop(own) as turn:

        def key_at(position: Expr, lanes: int) -> Expr:
            key = ordered(b, x.load((first + turn) * length + position, lanes))
            return reversed_order(key) if node.largest else key

        found, start = best.select(key_at, length, count), b.let((first + turn) * count)
        with b.loop(found) as rank:
            b.store(result.buffer, start + rank, best.index(rank))
        with b.loop(count - found) as rank:
            b.store(result.buffer, start + found + rank, tir.index(0))
