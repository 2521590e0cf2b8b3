"""Dense layers in groups: a team of lanes for each output and a few rows. 4-bit weights are unpacked in registers."""

from __future__ import annotations

import math

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array, dims, nibbles
from ....ir.dims import ceil_div
from ....ir.passes.groups import GroupedDense
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...fusion import Kernel
from ...views import View
from .. import intrinsics
from ..writer import ANCHORED, THREADS, WARP, Space, Writer, at_most, int32
from .matvec import MOST_ROWS
from .warps import QUAD, Dp4a

_BIAS = 8  # that makes a weight of 4 bits unsigned


class _Product:
    def __init__(self, writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        (self.groups, self.size, self.outputs), self.rows = node.weights.dims, dims.product(node.shape[:-1])
        self.height = min(self.rows, MOST_ROWS) if isinstance(self.rows, int) else MOST_ROWS
        self.bias = _BIAS * (node.bits == 4)
        data, scales, sums = (writer.views[x] for x in node.inputs)
        self.data, self.data_scales, self.data_sums = writer.buffer(data, "int32"), *map(writer.buffer, (scales, sums))
        stored = np.ascontiguousarray(self._arranged(node.weights.value)) + np.int8(self.bias)
        stored = nibbles.pack(stored) if node.bits == 4 else stored
        packing = Packing(node.weights, self._arranged, bits=node.bits, bias=self.bias)
        self.weights = writer.buffer(View.of_constant(stored, packing), "int32")
        self.scales, self.zero_points = (
            writer.constant(np.ascontiguousarray(x.value[:, 0].T, dtype)) if x else None
            for x, dtype in ((node.scales, "float32"), (node.zero_points, "int8"))
        )

    def _arranged(self, weights: Array) -> Array:
        """Each output's in a row. For 4 bits, the last axis is one byte, whose halves meet two words of data."""
        rows = weights.reshape(-1, weights.shape[-1]).T
        return rows.reshape(len(rows), -1, 2, Dp4a.depth).swapaxes(2, 3) if self.bias else rows

    def _sums(self, place: Expr, starts: list[Expr]) -> Buffer:
        """Of the group whose weights are number `place`, and whose data is number `starts`, in each row."""
        b, writer, words = self.b, self.writer, self.size * self.node.bits // 32
        width, sums = math.gcd(words, QUAD), writer.filled("int32", self.height)
        with b.loop(words // width) as piece:
            writer.copy(
                held := b.local("int32", width), 0, self.weights, b.let(place * words + piece * width), width, width
            )
            with b.loop(width, "unrolled") as slot:
                word = tir.load(held, slot)
                quads = [b.let((word >> int32(shift)) & int32(0x0F0F0F0F)) for shift in (0, 4)] if self.bias else [word]
                for row, start in enumerate(starts):
                    for number, quad in enumerate(quads):
                        data = tir.load(self.data, (start * words + piece * width + slot) * len(quads) + number)
                        b.store(sums, row, Dp4a("int32").multiply_add(tir.load(sums, row), data, quad))
        return sums

    def _add_group(self, totals: Buffer, output: Expr, group: Expr, rows: list[Expr]) -> None:
        b, place = self.b, self.b.let(output * self.groups + group)
        sums = self._sums(place, starts := [b.let(row * self.groups + group) for row in rows])
        zero = int32(self.bias) + (
            0 if self.zero_points is None else tir.cast(tir.load(self.zero_points, place), "int32")
        )
        for row, start in enumerate(starts):
            factor = tir.load(self.data_scales, start)
            factor = factor if self.scales is None else factor * tir.load(self.scales, place)
            centered = tir.load(sums, row) - zero * tir.load(self.data_sums, start)
            b.store(totals, row, tir.load(totals, row) + tir.cast(centered, "float32") * factor)

    def write(self) -> None:
        b, writer, height = self.b, self.writer, self.height
        team = min(max(1 << self.groups.bit_length() - 1, MOST_ROWS), WARP)
        teams, rows = THREADS // team, writer.size(self.rows)
        counts = [ceil_div(self.rows, height), ceil_div(self.outputs, teams)]
        writer.blocks = dims.product(counts)
        (strip, block), (own_team, member) = writer.unravel(b.block, counts), writer.unravel(b.thread, [teams, team])
        # Teams and rows past the end repeat the last, since every lane must reach the shuffles.
        output, totals = b.let(block * teams + own_team), writer.filled("float32", height)
        known = [b.let(at_most(strip * height + row, rows - 1)) for row in range(height)]
        with (
            b.loop(ceil_div(self.groups, team)) as turn,
            writer.below(group := b.let(turn * team + member), self.groups, team),
        ):
            self._add_group(totals, b.let(at_most(output, self.outputs - 1)), group, known)
        space = Space(writer, self.node.shape, epilogue_views(writer, self.kernel), separate=1)
        own = intrinsics.team_sum(b, tir.load(totals, 0), team)
        for row in range(1, height):
            own = tir.tir.Select(member < row, own, intrinsics.team_sum(b, tir.load(totals, row), team))
        row = b.let(strip * height + member)
        with b.when(tir.tir.And(member < height, row < rows)), writer.below(output, self.outputs, teams):
            space.finish(self.kernel, [*writer.unravel(row, space.extents[:-1]), output], 1, lambda lane: own)


@ANCHORED.writes(GroupedDense)
def write_grouped_dense(writer: Writer, kernel: Kernel, node: GroupedDense) -> None:
    _Product(writer, kernel, node).write()
