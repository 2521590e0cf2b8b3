"""Convolution, dense and matmul as one implicit matrix product, tiled through shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Node, dims, ops
from ..fusion import Kernel
from ..loops import ceil_div, epilogue_views
from ..operands import Product, batch_and_positions
from ..views import View
from .machine import Gpu
from .staging import Matrix, Stage
from .warps import LANE_CHANNELS, SLAB, WARP_CHANNELS, Dp4a, MultiplyAdd, Slabs, TensorCores
from .writer import ANCHORED, Space, Writer, at_most, run_length

_SHARED_BYTES = 48 << 10
_USUAL_SIZE = 64  # of an open dimension
_BYTES_PER_CYCLE = 32  # from the second-level cache into one processor


@dataclass(frozen=True)
class _Block:
    row_warps: int
    channel_warps: int
    tiles: int  # of 16 rows, in each warp

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def channels(self) -> int:
        return WARP_CHANNELS * self.channel_warps


_BLOCKS = [_Block(2, 4, 4), _Block(2, 2, 4), _Block(4, 1, 2), _Block(2, 2, 2), _Block(2, 2, 1), _Block(2, 1, 1)]


def _micro_kernel(node: Node, device: Gpu) -> MultiplyAdd:
    if [x.dtype for x in (*node.inputs, node)] != ["int8", "int8", "int32"]:
        return MultiplyAdd(node.dtype)
    return TensorCores("int32") if device.capability >= 80 else Dp4a("int32")


def _choose_block(rows: int, channels: int, repeats: int, micro: MultiplyAdd, device: Gpu) -> _Block:
    """Large blocks fetch less for each product; small ones waste less at the edges, and fill more processors."""
    word_bytes = np.dtype(micro.word).itemsize

    def slab_bytes(block: _Block) -> int:
        return (block.rows + block.channels) * SLAB * word_bytes

    def cycles(block: _Block) -> float:
        multiplying = block.rows * block.channels * SLAB * micro.depth / micro.products_per_cycle
        blocks = repeats * ceil_div(rows, block.rows) * ceil_div(channels, block.channels)
        return ceil_div(blocks, device.processors) * (multiplying + slab_bytes(block) / _BYTES_PER_CYCLE)

    fitting = [block for block in _BLOCKS if 2 * slab_bytes(block) <= _SHARED_BYTES and block.tiles * word_bytes <= 16]
    return min(fitting, key=cycles)


def _packed(weights: Node, step: int) -> View:
    """A row for each output channel, in the order of the data, with zeros up to a whole step."""
    rows = np.moveaxis(weights.value, 1, -1).reshape(weights.dims[0], -1)
    return View.whole(ops.const(np.pad(rows, [(0, 0), (0, -rows.shape[1] % step)])))


class _Gemm:
    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
        self.writer, self.b, self.kernel, self.node = writer, writer.b, kernel, node
        self.micro = micro = _micro_kernel(node, writer.device)
        self.product = product = Product.of(node, *(writer.views[source] for source in node.inputs))
        weights, self.weight_walk = product.weights, ([*product.taps, product.length], product.weight_strides)
        if node.has_matrices:
            packed = _packed(node.inputs[1], SLAB * micro.depth)
            weights = replace(packed, shape=packed.shape[:1], strides=packed.strides[:1])
            self.weight_walk = [packed.shape[1]], [1]
        views = {**epilogue_views(writer, kernel), "data": product.data, "weights": weights}
        self.space = Space(writer, node.shape, views, separate=1)
        self.batch, self.positions = batch_and_positions(self.space)
        self.rows, self.channels = dims.product(self.positions), node.shape[-1] // product.groups
        usual = (
            max(dims.estimate(x, _USUAL_SIZE), 1)
            for x in (self.rows, self.channels, dims.product([*self.batch, product.groups]))
        )
        self.block = block = _choose_block(next(usual), next(usual), next(usual), micro, writer.device)

        counts = [*self.batch, ceil_div(self.rows, block.rows), product.groups, ceil_div(self.channels, block.channels)]
        writer.blocks, writer.threads = dims.product(counts), 32 * block.row_warps * block.channel_warps
        *self.batch_at, row_block, self.group, channel_block = writer.unravel(self.b.block, counts)
        self.first_row, self.first_channel = row_block * block.rows, channel_block * block.channels

    def _at(self, row: Expr, channel: Expr) -> list[Expr]:
        position = self.writer.unravel(row, self.positions) if not isinstance(row, int) else [0] * len(self.positions)
        return [*self.batch_at, *position, self.writer.dot([self.group], [self.channels]) + channel]

    def _stages(self) -> tuple[Stage, Stage]:
        """Rows and channels past the end repeat the last one. Their sums are never stored."""
        b, space, product = self.b, self.space, self.product
        group_stride = self.node.inputs[1].dims[1] if product.groups > 1 else 0

        def data_origin(row: Expr) -> Expr:
            at = self._at(b.let(at_most(self.first_row + row, self.writer.size(self.rows) - 1)), 0)
            return space.offset("data", at) + self.group * group_stride

        def weights_origin(row: Expr) -> Expr:
            return space.offset(
                "weights", self._at(0, at_most(self.first_channel + row, self.writer.size(self.channels) - 1))
            )

        data_walk = [*product.taps, product.length], [*product.data_tap_strides, 1]
        data = Matrix(space.views["data"], data_origin, [*space.strides["data"], group_stride], *data_walk)
        weights = Matrix(space.views["weights"], weights_origin, space.strides["weights"], *self.weight_walk)
        return (
            Stage(self.writer, data, self.block.rows, self.micro),
            Stage(self.writer, weights, self.block.channels, self.micro),
        )

    def write(self) -> None:
        b, block, micro = self.b, self.block, self.micro
        row_warp, channel_warp, g, t = self.writer.unravel(b.thread, [block.row_warps, block.channel_warps, 8, 4])
        row, channel = row_warp * 16 * block.tiles, channel_warp * WARP_CHANNELS
        sums = b.local(micro.word, 2 * block.tiles * LANE_CHANNELS)
        with b.loop(2 * block.tiles * LANE_CHANNELS, "unrolled") as slot:
            b.store(sums, slot, tir.constant(0, micro.word))
        stages = data, weights = self._stages()
        steps = ceil_div(math.prod(self.product.taps) * self.product.length, SLAB * micro.depth)
        for stage in stages:
            stage.fetch(0)
        with self.writer.loops([steps]) as [step]:
            # The other slab may still be read, by warps that haven't reached this barrier.
            slab = b.let(step & 1)
            for stage in stages:
                stage.commit(slab)
            b.barrier()
            if steps != 1:
                with b.when(step + 1 < self.writer.size(steps)):
                    for stage in stages:
                        stage.fetch(step + 1)
            slabs = Slabs(data.shared, weights.shared, slab * block.rows + row, slab * block.channels + channel, g, t)
            micro.step(self.writer, sums, slabs, block.tiles)
        self._finish(sums, self.first_row + row + g, self.first_channel + channel + LANE_CHANNELS * t)

    def _finish(self, sums: Buffer, first_row: Expr, first_channel: Expr) -> None:
        b, writer, block = self.b, self.writer, self.block
        count = run_length(self.channels, LANE_CHANNELS)
        with writer.loops([2 * block.tiles, LANE_CHANNELS // count], "unrolled") as (i, run):
            row, channel = b.let(first_row + 8 * i), b.let(first_channel + run * count)
            with (
                writer.below(row, self.rows, block.rows),
                writer.below(channel, self.channels, block.channels),
            ):
                slot = LANE_CHANNELS * i + run * count
                self.space.finish(self.kernel, self._at(row, channel), count, lambda lane: tir.load(sums, slot + lane))


@ANCHORED.writes(ops.Layer)
def write_gemm(writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
    _Gemm(writer, kernel, node).write()
