"""Convolution, dense and matmul as one implicit matrix product: where its rows, its weights and its results are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....compat.tir import Expr
from ....ir import Array, Node, dims, ops
from ....ir.dims import ceil_div
from ...codegen.loops import epilogue_views
from ...codegen.operands import Product, batch_and_positions
from ...fusion import Kernel
from ...passes.padding import Bordered
from ...views import View
from ..machine import Gpu
from ..padding import Border
from ..writer import USUAL_SIZE, Space, Writer, at_most
from .gather import Matrix
from .tiling import Problem
from .warps import SLAB, Dp4a, MultiplyAdd, TensorCores


def _micro_kernel(node: Node, device: Gpu) -> MultiplyAdd:
    if [x.dtype for x in (*node.inputs, node)] != ["int8", "int8", "int32"]:
        return MultiplyAdd(node.dtype)
    return TensorCores("int32") if device.capability >= 80 else Dp4a("int32")


def _packed(weights: Node, step: int) -> Array:
    """A row for each output channel, in the order of the data, with zeros up to a whole step."""
    rows = np.moveaxis(weights.value, 1, -1).reshape(weights.dims[0], -1)
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % step)])


class Operands:
    """`group` names one product: its place along each axis of `batch`, and then its group of channels.

    Rows and channels past the end repeat the last one. Their sums must not be stored.
    """

    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
        self.writer, self.kernel, self.node = writer, kernel, node
        self.micro = micro = _micro_kernel(node, writer.device)
        self.product = product = Product.of(node, *(writer.views[source] for source in node.inputs))
        weights, self._weight_walk = product.weights, ([*product.taps, product.length], product.weight_strides)
        if node.has_matrices:
            rows = View.of_constant(_packed(node.inputs[1], SLAB * micro.depth))
            weights = replace(rows, shape=rows.shape[:1], strides=rows.strides[:1])
            self._weight_walk = [rows.shape[1]], [1]
        views = {**epilogue_views(writer, kernel), "data": product.data, "weights": weights}
        self.space = Space(writer, node.shape, views, separate=1)
        self.batch, self._positions = batch_and_positions(self.space)
        self.rows, self.channels = dims.product(self._positions), node.shape[-1] // product.groups
        self.steps = ceil_div(math.prod(product.taps) * product.length, SLAB * micro.depth)

    @property
    def problem(self) -> Problem:
        sizes = self.rows, self.channels, dims.product([*self.batch, self.product.groups]), self.steps
        rows, channels, repeats, steps = (max(dims.estimate(x, USUAL_SIZE), 1) for x in sizes)
        return Problem(rows, channels, repeats, steps, self.micro, self.writer.device)

    def at(self, group: Sequence[Expr], row: Expr, channel: Expr) -> list[Expr]:
        position = self.writer.unravel(row, self._positions)
        return [*group[:-1], *position, self.writer.dot(group[-1:], [self.channels]) + channel]

    def data(self, group: Sequence[Expr], first_row: Expr) -> Matrix:
        writer, space, product, node = self.writer, self.space, self.product, self.node
        group_stride = node.inputs[1].dims[1] if product.groups > 1 else 0
        border = Border(writer, node) if isinstance(node, Bordered) else None

        def origin(row: Expr) -> list[Expr]:
            row = writer.b.let(at_most(first_row + row, writer.size(self.rows) - 1))
            offset = space.offset("data", self.at(group, row, 0)) + group[-1] * group_stride
            if not border:
                return [offset]
            return [offset + border.shift, *border.corner(writer.unravel(row, node.shape[:-1])[1:])]

        row_strides = [*space.strides["data"], group_stride, *(border.strides if border else ())]
        walk = [*product.taps, product.length], [*product.data_tap_strides, 1]
        return Matrix(space.views["data"], origin, row_strides, *walk, border)

    def weights(self, group: Sequence[Expr], first_channel: Expr) -> Matrix:
        def origin(row: Expr) -> list[Expr]:
            channel = at_most(first_channel + row, self.writer.size(self.channels) - 1)
            at = [*group[:-1], *[0] * len(self._positions), self.writer.dot(group[-1:], [self.channels]) + channel]
            return [self.space.offset("weights", at)]

        return Matrix(self.space.views["weights"], origin, self.space.strides["weights"], *self._weight_walk)
