"""A layer fetches the weights that the next one starts with, so that the multipliers never wait for memory."""

from __future__ import annotations

from typing import NamedTuple

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Dim
from ..machine import CACHE_LINE
from ..writer import Writer, at_most


class Stream(NamedTuple):
    """K-iteration `n` prefetches the bytes at `n * step` from `address`."""

    address: Expr
    step: Expr

    def unless(self, b: tir.Builder, condition: Expr, other: Stream) -> Stream:
        # TVM can't select between pointers.
        b.store_pointer(slot := b.local("int64", 1), self.address)
        with b.when(condition):
            b.store_pointer(slot, other.address)
        return Stream(b.load_pointer(slot), tir.tir.Select(condition, other.step, tir.as_index(self.step)))


class Turn(NamedTuple):
    """This places a tile among those of its thread, if there are as many threads as the code is tuned for."""

    thread: Expr
    number: Expr
    count: Expr

    @staticmethod
    def of(writer: Writer, place: Expr, places: Dim) -> Turn:
        b, threads, total = writer.b, writer.machine.threads, tir.as_index(writer.size(places))
        count = b.hidden(tir.tir.truncdiv(total + (threads - 1), threads))
        thread = b.hidden(tir.tir.truncdiv(tir.as_index(place), count))
        first = b.hidden(thread * count)
        return Turn(thread, b.hidden(place - first), b.hidden(at_most(count, total - first)))


class NextWeights:
    """They are arguments of the kernel, so that layers of one shape still share their code."""

    def __init__(self, writer: Writer) -> None:
        assert writer.next_weights
        self.b, (view, stride, size) = writer.b, writer.next_weights
        self.buffer: Buffer = writer.own_argument(view)
        self.stride, self.size = writer.own_argument(stride), writer.own_argument(size)

    def stream(self, thread: Expr, done: Expr, total: Expr) -> Stream:
        """Spread them over `total` k-iterations, of which `done` are past."""
        step = self.b.hidden(at_most(tir.tir.truncdiv(self.size + total - 1, total), CACHE_LINE))
        return Stream(tir.address(self.buffer, thread * self.stride + done * step), step)
