"""Convolution, dense and matmul as one kernel: a register tile of positions by output channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import ops
from ..fusion import Kernel
from ..loops import ceil_div, dot, epilogue_views, unravel
from ..operands import Product, batch_and_positions
from ..views import contiguous_strides
from . import access, winograd
from .isa import MicroKernel, Weights
from .machine import CACHE_LINE
from .packing import ExtraSteps, pack_weights
from .tiling import Problem, choose_tiling
from .writer import ANCHORED, Space, Writer, tile_start

_LONGEST_UNROLLED_RUN = 8


class _Gemm:
    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        machine, (data, weights) = writer.machine, (writer.views[source] for source in node.inputs)
        self.is_packed = node.has_matrices
        self.operands = operands = Product.of(node, data, weights)
        self.channels = node.dims[-1] // operands.groups
        widest = machine.lanes_for(node.dtype)
        lanes = widest if self.is_packed else access.floor_power_of_two(min(self.channels, widest))
        self.micro = micro = machine.integer if node.multiplies_bytes else MicroKernel(lanes)
        views = {**epilogue_views(writer, kernel), "data": operands.data, "weights": operands.weights}
        self.space = space = Space(writer, node.dims, views, separate=1)

        self.batch, self.positions = batch_and_positions(space)
        self.run_steps = ceil_div(operands.length, micro.depth)
        self.steps = math.prod(operands.taps) * self.run_steps
        self.weight_dtype = micro.weight_dtype if node.multiplies_bytes else weights.dtype
        self.weight_size = np.dtype(self.weight_dtype).itemsize
        problem = Problem(
            self.positions or [1],
            math.prod(self.batch) * operands.groups,
            self.channels,
            self.steps,
            math.prod(data.shape) * np.dtype(data.dtype).itemsize // math.prod(node.dims[:-1]) // operands.groups or 1,
            micro.columns * micro.depth * self.weight_size,
        )
        self.tiling = tiling = choose_tiling(problem, micro, machine)
        self.blocks = ceil_div(self.channels, tiling.channels)
        self.tile = [*[1] * len(self.positions), tiling.height, tiling.width][2:]
        self.tile_counts = list(map(ceil_div, self.positions, self.tile))
        self.rows = list(itertools.product(*map(range, self.tile)))
        self.step_size = tiling.vectors * micro.columns * micro.depth
        self.extra: ExtraSteps | None = None
        if self.is_packed:
            self._pack(node.inputs[1].value.astype(self.weight_dtype, copy=False))

    def _pack(self, weights: np.ndarray) -> None:
        operands = self.operands
        runs = np.moveaxis(weights, 1, -1).reshape(operands.groups, self.channels, -1, operands.length)
        offsets = [dot(tap, operands.data_tap_strides) for tap in itertools.product(*map(range, operands.taps))]
        packed, self.extra = pack_weights(runs, np.array(offsets), self.micro, self.tiling)
        self.packed = self.writer.constant(packed)

    def write(self) -> None:
        b, tiling, tiles = self.b, self.tiling, math.prod(self.tile_counts)
        counts = [*self.batch, ceil_div(tiles, tiling.chunk), self.operands.groups * self.blocks]
        cycles = self.node.size * (self.steps + 8) * self.micro.cycles / self.micro.lanes
        with self.writer.grid(counts, max(cycles, self.node.inputs[1].size / 16)) as (*batch, chunk, block):
            group, block_in_group = unravel(b, block, [self.operands.groups, self.blocks])
            channel = b.let(group * self.channels + tile_start(block_in_group, tiling.channels, self.channels))
            count = tiling.chunk
            if tiles % tiling.chunk:
                count = tir.tir.Min(tir.index(tiling.chunk), tiles - chunk * tiling.chunk)
            with b.loop(count) as turn:
                tile = unravel(b, b.let(chunk * tiling.chunk + turn), self.tile_counts)
                corner = [b.let(tile_start(*axis)) for axis in zip(tile, self.tile, self.positions, strict=True)]
                self._tile([*batch, *corner, channel], group, block, turn)

    def _tile(self, at: list[Expr], group: Expr, block: Expr, turn: Expr) -> None:
        b, micro, operands, vectors = self.b, self.micro, self.operands, self.tiling.vectors
        slots = ceil_div(len(self.rows), micro.rows) * vectors
        sums = b.local(tir.vector_dtype(self.node.dtype, micro.lanes), slots)
        with b.loop(slots, "unrolled") as slot:
            b.store(sums, slot, tir.constant(0, self.node.dtype, micro.lanes), 1)
        origin = b.let(self.space.offset("data", at) + group * self.node.inputs[1].dims[1] * (operands.groups > 1))

        kind = "unrolled" if operands.taps and self.run_steps <= _LONGEST_UNROLLED_RUN else "serial"
        with self.writer.loops(operands.taps) as tap, b.loop(self.run_steps, kind) as along:
            if self.is_packed:
                step = b.let(dot(tap, contiguous_strides(operands.taps)) * self.run_steps + along)
                self._prefetch_next_block(block, turn, step)
                weights = micro.packed_weights(self.packed, (block * self.steps + step) * self.step_size, vectors)
            else:
                shift = dot([*tap, along], operands.weight_strides)
                weights = [self._strided_weights(at, vector, shift) for vector in range(vectors)]
            position = origin + dot(tap, operands.data_tap_strides) + along * micro.depth
            self._multiply_add(sums, b.let(position), weights)
        if self.extra:
            self._extra_steps(sums, origin, block, self.extra)
        self._finish(sums, at)

    def _vector_start(self, vector: int) -> int:
        """Weights that aren't packed have no padding, so their last vector moves back to fit."""
        start = vector * self.micro.columns
        return start if self.is_packed else min(start, self.tiling.channels - self.micro.columns)

    def _strided_weights(self, at: list[Expr], vector: int, shift: Expr) -> Weights:
        first = [*at[:-1], at[-1] + self._vector_start(vector)]
        return lambda _: self.space.load("weights", first, {len(at) - 1: self.micro.lanes}, shift)

    def _prefetch_next_block(self, block: Expr, turn: Expr, step: Expr) -> None:
        """Weights come from beyond the core's caches, so the tiles of one block share the fetching of the next."""
        if self.tiling.chunk == 1:
            return
        line = CACHE_LINE // self.weight_size
        share = ceil_div(self.step_size, self.tiling.chunk)
        first = (block + 1) * self.steps * self.step_size + (turn * self.steps + step) * share
        for offset in range(0, share, line):
            self.b.prefetch(self.packed, first + offset)

    def _multiply_add(self, sums: Buffer, position: Expr, vectors: Sequence[Weights], first_vector: int = 0) -> None:
        b, micro, buffer = self.b, self.micro, self.space.buffer("data")
        strides = self.space.strides["data"][len(self.batch) : -1]
        # A micro-kernel of two rows repeats the last when their number is odd.
        positions = [position + dot(row, strides) for row in (*self.rows, self.rows[-1])]
        rows = (micro.load_data(buffer, positions[n : n + micro.rows]) for n in range(0, len(self.rows), micro.rows))
        for row, vector, data, weights in micro.operands(b, rows, vectors):
            slot = row * self.tiling.vectors + first_vector + vector
            b.store(sums, slot, micro.multiply_add(tir.load(sums, slot), data, weights), 1)

    def _extra_steps(self, sums: Buffer, origin: Expr, block: Expr, extra: ExtraSteps) -> None:
        b, vectors = self.b, self.tiling.vectors
        starts, offsets, weights = map(self.writer.constant, (extra.starts, extra.data_offsets, extra.weights))
        for vector in range(vectors):
            first, end = (b.let(tir.cast(tir.load(starts, block * vectors + vector + n), "int64")) for n in (0, 1))
            with b.loop(end - first) as step:
                position = b.let(origin + tir.cast(tir.load(offsets, first + step), "int64"))
                start = (first + step) * (self.step_size // vectors)
                self._multiply_add(sums, position, self.micro.packed_weights(weights, start, 1), vector)

    def _finish(self, sums: Buffer, at: list[Expr]) -> None:
        b, micro, vectors = self.b, self.micro, self.tiling.vectors
        lane_of = {
            self._vector_start(vector) + column: vector * micro.lanes + column
            for vector in range(vectors)
            for column in range(micro.columns)
        }
        # Unrolling in TIR keeps Python's share small, but needs each row to have vectors of its own.
        rows: Sequence[Sequence[Expr]] = self.rows
        with self.writer.loops(self.tile if micro.rows == 1 else (), "unrolled") as unrolled:
            for row in [unrolled] if micro.rows == 1 else rows:
                index = dot(row, contiguous_strides(self.tile))
                slot, part = (index, 0) if micro.rows == 1 else divmod(index, micro.rows)
                values = [tir.load(sums, slot * vectors + vector) for vector in range(vectors)]
                corner = [start + step for start, step in zip(at[:-1], [*[0] * len(self.batch), *row], strict=True)]
                for piece in access.power_of_two_pieces(self.tiling.channels, 4 * micro.lanes):
                    value = b.let(tir.shuffle(values, [lane_of[channel] + part * micro.columns for channel in piece]))
                    self.space.finish(self.kernel, [*corner, at[-1] + piece.start], {len(at) - 1: len(piece)}, value)


@ANCHORED.writes(ops.Layer)
def write_gemm(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    if schedule := winograd.choose_schedule(node, writer.machine):
        winograd.write_winograd(writer, kernel, node, schedule)
    else:
        _Gemm(writer, kernel, node).write()
