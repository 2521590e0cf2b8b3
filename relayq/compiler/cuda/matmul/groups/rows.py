"""Reads the rows of a grouped layer's data, and stores those of its results."""

from __future__ import annotations

import math

from .....compat import tir
from .....compat.tir import Buffer, Expr
from .....ir import dims
from .....ir.dims import ceil_div
from ....codegen.loops import epilogue_views
from ....fusion import Kernel
from ...writer import WARP, Run, Space, Writer, at_most, int32, run_length
from .panels import DOT, PARTS, QUAD, VECTOR, Panels
from .weights import LaneWeights, load_vector

_WARPS_PER_PROCESSOR, _FEWEST_WARPS, _MOST_WARPS = 16, 2, 8


class Rows:
    """Gives a block its `height` rows and `width` channels.

    Rows and groups past the end repeat the last. Such groups meet weights of zero, and such rows are not stored.
    """

    def __init__(
        self, writer: Writer, kernel: Kernel, panels: Panels, height: int, width: int, has_all: bool = False
    ) -> None:
        """With `has_all`, the layer has no more rows than one block takes."""
        self.writer, self.kernel, self.panels, self.height, self.width = writer, kernel, panels, height, width
        self._count, self._is_single = dims.product(panels.node.shape[:-1]), has_all and height == 1
        # Neighbouring blocks have the same weights, and so find them in the cache.
        counts = [ceil_div(panels.channels, width), 1 if has_all else ceil_div(self._count, height)]
        writer.blocks = dims.product(counts) * (dims.one_if_less(0, self._count) if has_all else 1)
        column, strip = writer.unravel(writer.b.block, counts)
        self.first_channel, self._first_row = column * width, strip * height
        self._data, self._scales, self._sums = (writer.views[x] for x in panels.node.inputs)
        self.load_words = math.gcd(dims.known_factor(self._data.byte_offset) // DOT, VECTOR)

    def _start(self, row: Expr) -> Expr:
        """Returns the number of the row's first group."""
        known = 0 if self._is_single else at_most(self._first_row + row, self.writer.size(self._count) - 1)
        return known * self.panels.groups

    def vector_at(self, row: Expr, iteration: Expr, vector: Expr, width: int) -> tuple[Buffer, Expr]:
        """Locates a vector of `width` words in a k-iteration, by its number among all such vectors."""
        panels, in_a_group = self.panels, self.panels.group_size // DOT // width
        vector = iteration * (panels.iteration_groups * in_a_group) + vector
        if panels.groups % panels.iteration_groups:
            vector = at_most(vector, panels.groups * in_a_group - 1)
        return self.writer.buffer(self._data, "int32"), self._start(row) * in_a_group + vector

    def group_at(self, row: Expr, iteration: Expr, group: Expr, is_sum: bool = False) -> tuple[Buffer, Expr]:
        """Locates the scale or the sum of a group of a k-iteration."""
        group = iteration * self.panels.iteration_groups + group
        if self.panels.groups % self.panels.iteration_groups:
            group = at_most(group, self.panels.groups - 1)
        return self.writer.buffer(self._sums if is_sum else self._scales), self._start(row) + group

    def part(self, row: Expr, iteration: Expr, chunk: Expr, part: Expr) -> Buffer:
        """Loads a lane's part of a chunk."""
        b, count = self.writer.b, self.panels.chunk_words
        words, width = b.local("int32", count), min(count, self.load_words)
        with b.loop(count // width, "unrolled") as n:
            source = self.vector_at(row, iteration, (chunk * PARTS + part) * (count // width) + n, width)
            load_vector(self.writer, words, n, *source, width)
        return words

    def finish(self, row: Expr, channel: Expr, quad: Run) -> None:
        """Runs the epilogue on four channels of a row, both counted within the block."""
        writer, b, channels = self.writer, self.writer.b, self.panels.channels
        space = Space(writer, self.panels.node.shape, epilogue_views(writer, self.kernel), separate=1)
        row, count = 0 if self._is_single else b.let(int32(self._first_row + row)), run_length(channels, QUAD)
        with writer.below(row, self._count, self.height), b.loop(QUAD // count, "unrolled") as run:
            start = b.let(int32(self.first_channel + channel + run * count))
            with writer.below(start, channels, self.width):
                at = [*writer.unravel(int32(row), space.extents[:-1]), start]
                space.finish(self.kernel, at, count, lambda n: quad(run * count + n))

    def partial_sums(self) -> Buffer:
        """Returns shared memory for each warp's share of the block's results, as (warp, row, channel)."""
        return self.writer.b.local("float32", self.writer.threads // WARP * self.height * self.width, "shared")

    def finish_sums(self, partial_sums: Buffer, weights: LaneWeights) -> None:
        """Adds up the warps' shares, in a fixed order."""
        writer, b, size = self.writer, self.writer.b, self.height * self.width
        b.barrier()
        with b.loop(ceil_div(size // QUAD, writer.threads)) as turn:
            place = b.let((turn * writer.threads + b.thread) * QUAD)
            with writer.below(place, size, writer.threads * QUAD):
                totals, share = writer.filled("float32", QUAD), b.local("float32", QUAD)
                with b.loop(writer.threads // WARP, "unrolled") as warp:
                    writer.copy(share, 0, partial_sums, warp * size + place, QUAD, QUAD)
                    with b.loop(QUAD, "unrolled") as n:
                        b.store(totals, n, tir.load(totals, n) + tir.load(share, n))
                row, channel = writer.unravel(place, [self.height, self.width])
                self.finish(row, channel, lambda n: weights.result(tir.load(totals, n)))


def sharing_warps(rows: Rows, at_once: int) -> int:
    """Returns the warps that should share a block's k-iterations: enough to fill the GPU, with equal work for each.

    A warp takes `at_once` k-iterations in each turn.
    """
    writer, turns = rows.writer, ceil_div(rows.panels.iterations, at_once)
    wanted = ceil_div(writer.device.processors * _WARPS_PER_PROCESSOR, max(dims.estimate(writer.blocks, 1), 1))
    return ceil_div(turns, ceil_div(turns, min(max(wanted, _FEWEST_WARPS), _MOST_WARPS)))
