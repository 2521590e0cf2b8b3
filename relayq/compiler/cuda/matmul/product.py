"""Describes convolution, dense and matmul as one implicit matrix product: where its operands and its results are."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....compat.tir import Expr
from ....ir import Array, dims, ops
from ....ir.dims import ceil_div
from ....runtime.program import Packing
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
from .warps import Dp4a, MultiplyAdd, TensorCores


def has_byte_planes(node: ops.Layer) -> bool:
    """Tells whether the data is int16, and int32 accumulators for its high and its low bytes give the result."""
    if not node.multiplies_int16:
        return False
    if node.dtype == "int32":
        return True  # The planes then wrap just as the result does.
    magnitudes = np.abs(node.inputs[1].value, dtype="int16")
    return 255 * int(magnitudes.reshape(len(magnitudes), -1).sum(1, dtype="int64").max()) < 2**31


def _arranged(micro: MultiplyAdd, weights: Array) -> Array:
    """Gives each output channel a row of weights, in the order of the data."""
    return micro.arrange_weights(np.moveaxis(weights, 1, -1).reshape(len(weights), -1))


def _micro_kernel(node: ops.Layer, device: Gpu) -> MultiplyAdd:
    """Chooses by the operands' types and the GPU's instructions."""
    for_bytes = TensorCores if device.has_tensor_cores else Dp4a
    if [x.dtype for x in (*node.inputs, node)] == ["int8", "int8", "int32"]:
        return for_bytes("int32")
    if has_byte_planes(node):
        return for_bytes("int32", planes=2)
    return MultiplyAdd(node.dtype)


class Operands:
    """Locates the data, the weights and the results of a layer's products.

    `group` names one product: its place along each axis of `batch`, and then its group of channels. Rows and channels
    past the end repeat the last one, and their results must not be stored.
    """

    def __init__(self, writer: Writer, kernel: Kernel, node: ops.Layer) -> None:
        self.writer, self.kernel, self.node = writer, kernel, node
        self.micro = micro = _micro_kernel(node, writer.device)
        self.product = product = Product.of(node, *(writer.views[source] for source in node.inputs))
        weights, self._weight_walk = product.weights, ([*product.taps, product.length], product.weight_strides)
        if node.has_matrices:
            arrange = functools.partial(_arranged, micro)
            rows = View.of_constant(arrange(node.inputs[1].value), Packing(node.inputs[1], arrange))
            weights = replace(rows, shape=rows.shape[:1], strides=rows.strides[:1])
            self._weight_walk = [rows.shape[1]], [1]
        views = {**epilogue_views(writer, kernel), "data": product.data, "weights": weights}
        self.space = Space(writer, node.shape, views, separate=1)
        self.batch, self._positions = batch_and_positions(self.space)
        self.rows, self.channels = dims.product(self._positions), node.shape[-1] // product.groups
        self.iterations = ceil_div(math.prod(product.taps) * product.length, micro.tile_depth)
        others = kernel.anchors[1:] if node is kernel.anchor else []
        self.partners: list[Operands] = [Operands(writer, kernel, x) for x in others if isinstance(x, ops.Layer)]

    @property
    def problem(self) -> Problem:
        iterations = sum(x.iterations for x in (self, *self.partners))
        sizes = self.rows, self.channels, dims.product([*self.batch, self.product.groups]), iterations
        rows, channels, repeats, iterations = (max(dims.estimate(x, USUAL_SIZE), 1) for x in sizes)
        return Problem(rows, channels, repeats, iterations, self.micro, self.writer.device, 1 + len(self.partners))

    def at(self, group: Sequence[Expr], row: Expr, channel: Expr) -> list[Expr]:
        """Returns the coordinates of one result in `space`."""
        position = self.writer.unravel(row, self._positions)
        return [*group[:-1], *position, self.writer.dot(group[-1:], [self.channels]) + channel]

    def data(self, group: Sequence[Expr], first_row: Expr) -> list[Matrix]:
        """Returns a matrix for each k-tile of data that a k-iteration reads."""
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
        whole = Matrix(space.views["data"], origin, row_strides, *walk, border, tiles=self.micro.planes)
        return [replace(whole, tile=tile) for tile in range(whole.tiles)]

    def weights(self, group: Sequence[Expr], first_channel: Expr) -> Matrix:
        def origin(row: Expr) -> list[Expr]:
            channel = at_most(first_channel + row, self.writer.size(self.channels) - 1)
            at = [*group[:-1], *[0] * len(self._positions), self.writer.dot(group[-1:], [self.channels]) + channel]
            return [self.space.offset("weights", at)]

        return Matrix(self.space.views["weights"], origin, self.space.strides["weights"], *self._weight_walk)
