"""What the kernels of convolution, dense and matmul share: a register tile of positions by output channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array, Dim, dims, ops
from ....ir.dims import ceil_div
from ....runtime.program import Packing
from ...codegen.loops import epilogue_views
from ...codegen.operands import Product, batch_and_positions
from ...fusion import Kernel
from ...views import contiguous_strides
from .. import access
from ..isa import MicroKernel, Weights
from ..writer import Space, Writer
from .packing import ExtraSteps, pack_weights
from .tiling import Problem, Tiling

_LONGEST_UNROLLED_RUN = 8
# A tap, a step along its run, and the rows of the tile that need it, unless all do.
Stretch = tuple[list[Expr], Expr, Sequence[int] | None]


def _arranged(shape: Sequence[int], micro: MicroKernel, tiling: Tiling, weights: Array) -> Array:
    return pack_weights(np.moveaxis(weights, 1, -1).reshape(shape), micro, tiling, may_split=False)[0]


class TiledProduct:
    """A subclass chooses the tiles, and finishes their sums."""

    tiling: Tiling

    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer, fewest_channels: int = 0) -> None:
        """If the number of output channels is open, the code may rely on `fewest_channels`."""
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        machine, (data, weights) = writer.machine, (writer.views[source] for source in node.inputs)
        self.is_packed = node.has_matrices
        self.operands = operands = Product.of(node, data, weights)
        self.channels = node.shape[-1] // operands.groups
        channels = self.channels if isinstance(self.channels, int) else fewest_channels
        widest = machine.lanes_for(node.dtype)
        lanes = widest if self.is_packed else access.floor_power_of_two(min(channels, widest))
        self.micro = micro = machine.integer if node.multiplies_bytes else MicroKernel(lanes)
        views = {**epilogue_views(writer, kernel), "data": operands.data, "weights": operands.weights}
        self.space = Space(writer, node.shape, views, separate=1)

        self.batch, self.positions = batch_and_positions(self.space)
        self.run_steps = ceil_div(operands.length, micro.depth)
        self.steps = math.prod(operands.taps) * dims.estimate(self.run_steps)  # exact where the weights are packed
        self.weight_dtype = micro.weight_dtype if node.multiplies_bytes else weights.dtype
        self.weight_size = np.dtype(self.weight_dtype).itemsize
        elements, rows = (max(dims.estimate(dims.product(shape)), 1) for shape in (data.shape, node.shape[:-1]))
        self.problem = Problem(
            [max(dims.estimate(extent), 1) for extent in self.positions] or [1],
            dims.estimate(dims.product(self.batch)) * operands.groups,
            channels,
            self.steps,
            elements * np.dtype(data.dtype).itemsize // rows // operands.groups or 1,
            micro.columns * micro.depth * self.weight_size,
        )
        self.extra: ExtraSteps | None = None

    def use(self, tiling: Tiling) -> None:
        self.tiling, self.blocks = tiling, ceil_div(self.channels, tiling.channels)
        self.step_size = tiling.vectors * self.micro.columns * self.micro.depth
        if self.is_packed:
            operands, weights = self.operands, self.node.inputs[1].value.astype(self.weight_dtype, copy=False)
            shape = operands.groups, self.problem.channels, -1, dims.estimate(operands.length)
            packed, self.extra = pack_weights(np.moveaxis(weights, 1, -1).reshape(shape), self.micro, tiling)
            arrange = functools.partial(_arranged, shape, self.micro, tiling)
            self.packed = self.writer.constant(packed, Packing(self.node.inputs[1], arrange))

    @property
    def work(self) -> tuple[Dim, float]:
        """A number of results, and the cycles for each."""
        cycles = (self.steps + 8) * self.micro.cycles / self.micro.lanes
        return dims.product(self.node.shape), max(cycles, self.node.inputs[1].size / 16 / self.node.size)

    def first_channel(self, block: Expr) -> tuple[Expr, Expr]:
        """Of a block, and the offset of its group's data."""
        writer, groups = self.writer, self.operands.groups
        group, block_in_group = writer.unravel(block, [groups, self.blocks])
        channel = writer.dot([group], [self.channels]) + writer.tile_start(
            block_in_group, self.tiling.channels, self.channels
        )
        return self.b.let(channel), writer.dot([group], [self.node.inputs[1].shape[1]])

    def prefetch(self, block: Expr, turn: Expr, step: Expr) -> None:
        """Weights come from beyond the core's caches, so the tiles of one block share the fetching of the next."""
        raise NotImplementedError

    def walk(self, at: list[Expr]) -> Iterator[Stretch]:
        """Opens the loops over the steps of the tile at `at`."""
        is_short = self.operands.taps and dims.estimate(self.run_steps) <= _LONGEST_UNROLLED_RUN
        with (
            self.writer.loops(self.operands.taps) as tap,
            self.writer.loops([self.run_steps], "unrolled" if is_short else "serial") as [along],
        ):
            yield tap, along, None

    def sums(self, at: list[Expr], origin: Expr, rows: Sequence[Expr], block: Expr, turn: Expr) -> Buffer:
        """Of a tile, whose rows of data start at `origin` plus each of `rows`."""
        b, writer, micro, operands, vectors = self.b, self.writer, self.micro, self.operands, self.tiling.vectors
        slots = ceil_div(len(rows), micro.rows) * vectors
        sums = b.local(tir.vector_dtype(self.node.dtype, micro.lanes), slots)
        with b.loop(slots, "unrolled") as slot:
            b.store(sums, slot, tir.constant(0, self.node.dtype, micro.lanes), 1)
        for tap, along, needed in self.walk(at):
            if self.is_packed:
                step = b.let(writer.dot(tap, contiguous_strides(operands.taps)) * self.run_steps + along)
                self.prefetch(block, turn, step)
                weights = micro.packed_weights(self.packed, (block * self.steps + step) * self.step_size, vectors)
            else:
                shift = writer.dot([*tap, along], operands.weight_strides)
                weights = [self._strided_weights(at, vector, shift) for vector in range(vectors)]
            position = origin + writer.dot(tap, operands.data_tap_strides) + along * micro.depth
            self._multiply_add(sums, b.let(position), rows, weights, needed=needed)
        if self.extra:
            self._extra_steps(sums, origin, rows, block, self.extra)
        return sums

    def vector_start(self, vector: int) -> int:
        """Weights that aren't packed have no padding, so their last vector moves back to fit."""
        start = vector * self.micro.columns
        return start if self.is_packed else min(start, self.tiling.channels - self.micro.columns)

    def _strided_weights(self, at: list[Expr], vector: int, shift: Expr) -> Weights:
        first = [*at[:-1], at[-1] + self.vector_start(vector)]
        return lambda _: self.space.load("weights", first, {len(at) - 1: self.micro.lanes}, shift)

    def _multiply_add(
        self,
        sums: Buffer,
        position: Expr,
        rows: Sequence[Expr],
        vectors: Sequence[Weights],
        first_vector: int = 0,
        needed: Sequence[int] | None = None,
    ) -> None:
        b, micro, buffer = self.b, self.micro, self.space.buffer("data")
        # A micro-kernel of two rows repeats the last when their number is odd.
        positions = [position + row for row in (*rows, rows[-1])]
        starts = range(0, len(rows), micro.rows) if needed is None else needed
        loaded = (micro.load_data(buffer, positions[n : n + micro.rows]) for n in starts)
        for row, vector, data, weights in micro.operands(b, loaded, vectors):
            slot = starts[row] // micro.rows * self.tiling.vectors + first_vector + vector
            b.store(sums, slot, micro.multiply_add(tir.load(sums, slot), data, weights), 1)

    def _extra_offsets(self, steps: np.ndarray) -> dict[Dim, np.ndarray]:
        """Where each of `steps` finds its data: so many times each stride."""
        operands = self.operands
        *taps, along = np.unravel_index(steps, [*operands.taps, dims.estimate(self.run_steps)])
        offsets: dict[Dim, np.ndarray] = {1: along * self.micro.depth}
        for tap, stride in zip(taps, operands.data_tap_strides, strict=True):
            unit, factor = (1, stride) if isinstance(stride, int) else (stride, 1)
            offsets[unit] = offsets.get(unit, 0) + tap * factor
        return offsets

    def _extra_steps(self, sums: Buffer, origin: Expr, rows: Sequence[Expr], block: Expr, extra: ExtraSteps) -> None:
        b, writer, vectors = self.b, self.writer, self.tiling.vectors
        starts, weights = writer.constant(extra.starts), writer.constant(extra.weights)
        offsets = {unit: writer.constant(x.astype("int32")) for unit, x in self._extra_offsets(extra.steps).items()}
        for vector in range(vectors):
            first, end = (b.let(tir.cast(tir.load(starts, block * vectors + vector + n), "int64")) for n in (0, 1))
            with b.loop(end - first) as step:
                counts = [tir.cast(tir.load(table, first + step), "int64") for table in offsets.values()]
                position = b.let(origin + writer.dot(counts, list(offsets)))
                start = (first + step) * (self.step_size // vectors)
                self._multiply_add(sums, position, rows, self.micro.packed_weights(weights, start, 1), vector)
