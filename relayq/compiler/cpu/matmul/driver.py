"""The driver of every matrix product on a CPU: it owns the cache blocking, the threads' tasks and the epilogue.

The rows of a result are cut into tiles, and its output channels into blocks. A task is a chunk of tiles by a span of
blocks:

    for each task:
        for each tile of its chunk (the threads divide these two loops among them):
            for each block of its span:
                multiply the tile by the block
                for each row: run the fused ops, and store the result
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array, Dim, dims
from ....ir.dims import ceil_div, is_multiple
from ....runtime.program import Packing
from ...fusion import Kernel
from ...views import View, contiguous_strides
from ..access import power_of_two_pieces
from ..space import Space
from ..writer import FirstWeights, at_most
from .prefetch import NextWeights


class Tile(NamedTuple):
    batch: Sequence[Expr]
    number: Expr
    turn: Expr  # This is its place in its chunk.
    place: Expr  # This is its place in the grid that the threads divide.


class Block(NamedTuple):
    number: Expr  # It counts through all the groups.
    group: Expr
    channel: Expr  # This is its first output channel.
    turn: Expr  # This is its place in its span.


class Row(NamedTuple):
    """This is one row of a tile, whose accumulators are ready."""

    position: Sequence[Expr]  # These are its coordinates on all axes but the channels.
    read: Callable[[range], Expr]  # It returns the accumulators of some of the block's channels.

    @staticmethod
    def stored(position: Sequence[Expr], accumulators: Buffer, start: Expr) -> Row:
        return Row(position, lambda piece: tir.load(accumulators, start + piece.start, len(piece)))


# This writes the product of one tile with a block, and yields the tile's rows, inside any loop over them.
Multiply = Callable[[Block], Iterator[Row]]


def channels_of_blocks(channels: int, width: int) -> Array:
    """Return the channels of each block, for packing weights. The last block moves back to fit."""
    return np.minimum(np.arange(0, channels, width), channels - width)[:, None] + np.arange(width)


class Matmul(ABC):
    """A subclass sets the sizes below, and says how a tile is multiplied by a block."""

    tiles: Dim
    width: int  # A block has so many channels.
    work: tuple[Dim, float]  # The whole takes so many cycles (the second) for each of so many things (the first).
    batch: Sequence[Dim] = ()  # Along these leading axes the weights change, so each is a product of its own.
    chunk: Dim = 1
    span: Dim = 1
    next_weights: NextWeights | None = None  # `weights_from` sets them, if a layer follows.
    divides_channels_first: bool = False  # A thread then keeps to its own weights, and not its own rows.

    def __init__(self, space: Space, kernel: Kernel, groups: int = 1) -> None:
        """The last axis of `space` has the output channels of all `groups`."""
        self.space, self.kernel, self.groups = space, kernel, groups
        self.writer, self.b, self.machine = space.writer, space.writer.b, space.writer.machine
        self.channels = space.extents[-1] // groups

    @abstractmethod
    def prepare(self, tile: Tile) -> Iterator[Multiply]:
        """Write what all blocks of `tile` share, and yield how to multiply it, once for each form of the code."""

    def thread_setup(self) -> contextlib.AbstractContextManager[None] | None:
        """Return what each thread must do before and after all its tasks, if anything."""
        return None

    @property
    def blocks(self) -> Dim:
        """It counts those of all the groups."""
        return self.groups * ceil_div(self.channels, self.width)

    @property
    def grid(self) -> list[Dim]:
        """The threads divide the tasks and their tiles, so that a layer with few blocks still keeps them all busy."""
        own = [ceil_div(self.tiles, self.chunk), ceil_div(self.blocks, self.span)]
        return [*self.batch, *own[:: -1 if self.divides_channels_first else 1], self.chunk]

    def weights_from(self, packed: Array, packing: Packing, first_bytes: int) -> Buffer:
        """Return the buffer of its weights, and ask the layer before it to fetch each thread's `first_bytes`."""
        view, threads = View.of_constant(packed, packing), self.machine.threads
        outer, inner = (dims.estimate(x) for x in self.grid[-3:-1])
        spans = outer if self.divides_channels_first else inner if outer == 1 else 1
        # Threads that share a span each fetch a part of it.
        stride = packed.nbytes // threads if spans > 1 else 0
        size = min(first_bytes, stride or packed.nbytes, self.machine.cache_bytes // 3)
        self.writer.first_weights = FirstWeights(view, stride, size)
        buffer = self.writer.buffer(view)
        self.next_weights = NextWeights(self.writer) if self.writer.next_weights else None
        return buffer

    def chunk_for(self, data_bytes: Dim, multiple: Dim = 1) -> Dim:
        """Return the tiles whose data stays in the cache while the weights pass, in a `multiple` of equal chunks."""
        return ceil_div(self.tiles, ceil_div(data_bytes, self.machine.cache_bytes // 2 * multiple) * multiple)

    def run_length(self, first: Expr, length: Dim, total: Dim) -> Expr:
        """Return the length of a run of `length` things from `first`, of which the last run may be short."""
        if isinstance(length, int) and is_multiple(total, length) and not self.writer.takes_sizes:
            return length
        return self.b.hidden(at_most(self.writer.size(length), self.writer.size(total) - first))

    def write(self) -> None:
        b = self.b
        with self._own_tiles() as (tile, span):
            first = b.hidden(span * self.writer.size(self.span))
            count = self.run_length(first, self.span, self.blocks)
            for multiply in self.prepare(tile):
                with b.loop(count) as turn:
                    block = self._block(b.let(first + turn), turn)
                    for row in multiply(block):
                        self._epilogue(row, block)

    def _block(self, number: Expr, turn: Expr) -> Block:
        group, own = self.writer.unravel(number, [self.groups, ceil_div(self.channels, self.width)])
        first = self.writer.dot([group], [self.channels]) + self.writer.tile_start(own, self.width, self.channels)
        return Block(number, group, self.b.let(first), turn)

    def _epilogue(self, row: Row, block: Block) -> None:
        assert self.kernel.anchor
        for piece in power_of_two_pieces(self.width, self.width):
            at, lanes = [*row.position, block.channel + piece.start], {len(row.position): len(piece)}
            self.space.finish(self.kernel, at, lanes, self.b.let(tir.cast(row.read(piece), self.kernel.anchor.dtype)))

    @contextlib.contextmanager
    def _own_tiles(self) -> Iterator[tuple[Tile, Expr]]:
        """Open the loops over the running thread's tasks and their tiles. Each tile comes with its span's number."""
        b, writer, order = self.b, self.writer, -1 if self.divides_channels_first else 1
        extents = self.grid
        with contextlib.ExitStack() as stack:
            if setup := self.thread_setup():
                own = stack.enter_context(writer.each_thread(dims.product(extents), *self.work))
                stack.enter_context(setup)
                *task, turn = writer.unravel(stack.enter_context(own), extents)
            else:
                *task, turn = stack.enter_context(writer.grid(extents, *self.work))
            chunk, span = task[-2:][::order]
            first = b.hidden(chunk * writer.size(self.chunk))
            count = self.run_length(first, self.chunk, self.tiles)
            stack.enter_context(b.when(isinstance(count, int) or turn < count))
            place = b.hidden(writer.dot([*task, turn], contiguous_strides(extents)))
            yield Tile(task[:-2], b.let(first + turn), turn, place), span
