"""Writes dense layers in groups. A sub-warp takes one output of a few rows, and unpacks its weights in registers."""

from __future__ import annotations

import math

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array, dims
from ....ir.dims import ceil_div
from ....ir.passes.groups import GroupedDense
from ....ir.weight_types import weight_type
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...fusion import Kernel
from ...views import View
from .. import intrinsics
from ..writer import ANCHORED, THREADS, WARP, Space, Writer, at_most, int32
from .matvec import MOST_ROWS, own_row
from .warps import VECTOR_WORDS, Dp4a


class _Product:
    def __init__(self, writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        (self.groups, self.size, self.outputs), self.rows = node.weights.dims, dims.product(node.shape[:-1])
        self.height = min(self.rows, MOST_ROWS) if isinstance(self.rows, int) else MOST_ROWS
        self.weight_type = kind = weight_type(node.bits)
        self.bias = kind.offset if kind.is_sub_byte else 0
        # A lane reads a span of weights at a time: one group, or as many short ones as fill a packed block.
        self.span = math.lcm(self.size, kind.block_weights * Dp4a.depth)
        self.spans = ceil_div(self.groups * self.size, self.span)
        data, scales, sums = (writer.views[x] for x in node.inputs)
        self.data, self.data_scales, self.data_sums = writer.buffer(data, "int32"), *map(writer.buffer, (scales, sums))
        packing = Packing(node.weights, self._arranged, bias=self.bias, weight_type=kind, word_bytes=Dp4a.depth)
        self.weights = writer.buffer(View.of_constant(packing.packed(), packing), "int32")
        self.scales, self.zero_points = (
            writer.constant(np.ascontiguousarray(x.value[:, 0].T, dtype)) if x else None
            for x, dtype in ((node.scales, "float32"), (node.zero_points, "int8"))
        )

    def _arranged(self, weights: Array) -> Array:
        """Puts each output's weights in a row of whole spans."""
        rows = weights.reshape(-1, weights.shape[-1]).T
        return np.pad(rows, [(0, 0), (0, -rows.shape[1] % self.span)])

    def _accumulate(self, span: Expr, part: int, starts: list[Expr]) -> Buffer:
        """Multiplies group `part` of the weights' span number `span` by the data's group `starts` in each row."""
        b, writer, kind = self.b, self.writer, self.weight_type
        span_words, group_dots = self.span * kind.bits // 32, self.size // Dp4a.depth
        width = math.gcd(span_words, VECTOR_WORDS)
        # A piece is whole vector loads, and also whole blocks. It feeds `piece_dots` four-way dot products.
        piece_words = math.lcm(width, kind.block_words)
        piece_dots = min(piece_words * 8 // kind.bits, group_dots)
        accumulators = writer.filled("int32", self.height)
        with b.loop(span_words // piece_words) as piece:
            held, first = b.local("int32", piece_words), b.let(span * span_words + piece * piece_words)
            writer.copy(held, 0, self.weights, first, piece_words, width)
            words = [tir.load(held, word) for word in range(piece_words)]
            for number in range(piece_dots):
                block, weight = divmod(part * group_dots + number, kind.block_weights)
                unpacked = b.let(kind.extract(words[block * kind.block_words :], weight, int32))
                for row, start in enumerate(starts):
                    data = tir.load(self.data, start * group_dots + piece * piece_dots + number)
                    b.store(accumulators, row, intrinsics.dp4a(b, tir.load(accumulators, row), data, unpacked))
        return accumulators

    def _add_span(self, totals: Buffer, output: Expr, span: Expr, rows: list[Expr]) -> None:
        b, parts = self.b, self.span // self.size
        for part in range(parts):
            with self.writer.below(group := b.let(span * parts + part), self.groups, parts):
                starts = [b.let(row * self.groups + group) for row in rows]
                accumulators = self._accumulate(b.let(output * self.spans + span), part, starts)
                self._add_scaled(totals, accumulators, b.let(output * self.groups + group), starts)

    def _add_scaled(self, totals: Buffer, accumulators: Buffer, place: Expr, starts: list[Expr]) -> None:
        """Adds one group to `totals`. Its scale and zero point are at `place`, and those of its data at `starts`."""
        b = self.b
        zero = int32(self.bias) + (
            0 if self.zero_points is None else tir.cast(tir.load(self.zero_points, place), "int32")
        )
        for row, start in enumerate(starts):
            factor = tir.load(self.data_scales, start)
            factor = factor if self.scales is None else factor * tir.load(self.scales, place)
            centered = tir.load(accumulators, row) - zero * tir.load(self.data_sums, start)
            b.store(totals, row, tir.load(totals, row) + tir.cast(centered, "float32") * factor)

    def write(self) -> None:
        b, writer, height = self.b, self.writer, self.height
        subwarp = min(max(1 << self.spans.bit_length() - 1, MOST_ROWS), WARP)
        subwarps, rows = THREADS // subwarp, writer.size(self.rows)
        counts = [ceil_div(self.rows, height), ceil_div(self.outputs, subwarps)]
        writer.blocks = dims.product(counts)
        strip, block = writer.unravel(b.block, counts)
        own_subwarp, lane = writer.unravel(b.thread, [subwarps, subwarp])
        # Sub-warps and rows past the end repeat the last, since every lane must reach the shuffles.
        output, totals = b.let(block * subwarps + own_subwarp), writer.filled("float32", height)
        known = [b.let(at_most(strip * height + row, rows - 1)) for row in range(height)]
        with (
            b.loop(ceil_div(self.spans, subwarp)) as turn,
            writer.below(span := b.let(turn * subwarp + lane), self.spans, subwarp),
        ):
            self._add_span(totals, b.let(at_most(output, self.outputs - 1)), span, known)
        space = Space(writer, self.node.shape, epilogue_views(writer, self.kernel), separate=1)
        own = own_row(lane, [intrinsics.subwarp_sum(b, tir.load(totals, row), subwarp) for row in range(height)])
        row = b.let(strip * height + lane)
        with b.when(tir.tir.And(lane < height, row < rows)), writer.below(output, self.outputs, subwarps):
            space.finish(self.kernel, [*writer.unravel(row, space.extents[:-1]), output], 1, lambda _: own)


@ANCHORED.writes(GroupedDense)
def write_grouped_dense(writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
    _Product(writer, kernel, node).write()
