"""In depthwise convolution and pooling, each channel sees only its own window, so the lanes run along the channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...compat import tir
from ...compat.tir import Expr
from ...ir import Array, Dim, dims, ops
from ...ir.dims import ceil_div
from ...runtime.program import Packing
from ..codegen.loops import epilogue_views
from ..codegen.operands import is_per_channel, positions_view, tap_strides
from ..fusion import Kernel
from ..views import contiguous_strides
from . import access
from .accumulators import for_epilogue, longest_int32_run, new_accumulators
from .isa import DepthwiseKernel
from .space import Space
from .writer import ANCHORED, Writer

_LONGEST_UNROLLED_ROW = 7
_OVERLAP, _WIDEST_TILE, _WIDEST_DYNAMIC_TILE = 2, 8, 4


def _tile_widths(writer: Writer, extent: Dim, most: int, widest: int) -> Iterable[int]:
    """Wide tiles load the inputs that their windows share less often. The last one may repeat work."""
    if writer.takes_sizes:
        return [1]
    if not isinstance(extent, int):
        return writer.widths(extent, access.floor_power_of_two(min(most, _WIDEST_DYNAMIC_TILE)))
    best = min(range(1, min(extent, most) + 1), key=lambda width: ceil_div(extent, width) * (width + _OVERLAP))
    return [min(best, widest)]


def _rows_together(weights: Array, depth: int) -> Array:
    """Reorder (..., row, column, channel) as (..., group of rows, column, channel, row), and pad it with zeros."""
    *outer, rows, columns, channels = weights.shape
    padded = np.pad(weights, [*[(0, 0)] * len(outer), (0, -rows % depth), (0, 0), (0, 0)])
    return np.moveaxis(padded.reshape(*outer, -1, depth, columns, channels), -3, -1)


def _channels_last(weights: Array) -> Array:
    return np.moveaxis(weights[:, 0], 0, -1)[None]


def _arranged(depth: int, weights: Array) -> Array:
    return _rows_together(_channels_last(weights), depth)


def _accumulates_in_int32(node: ops.Conv) -> bool:
    """Tell whether the integer micro-kernels can compute it. Only a window of over 511 taps can overflow them."""
    if not node.multiplies_int16:
        return node.multiplies_bytes
    return node.dtype == "int32" or not longest_int32_run(node.inputs[1].value.reshape(node.groups, 1, -1))


@ANCHORED.writes(ops.Window, when=is_per_channel)
def write_depthwise(writer: Writer, kernel: Kernel, node: ops.Window) -> None:
    vectors = 4 // np.dtype(node.dtype).itemsize or 1
    if isinstance(node, ops.Conv):
        vectors = writer.machine.micro_kernel(DepthwiseKernel, node.inputs[0].dtype, "int8").vectors
    for lanes in writer.widths(node.shape[-1], writer.machine.lanes_for(node.dtype) * vectors):
        _write_with_lanes(writer, kernel, node, lanes)


def _write_with_lanes(writer: Writer, kernel: Kernel, node: ops.Window, lanes: int) -> None:
    b, machine, data = writer.b, writer.machine, writer.views[node.inputs[0]]
    is_conv = isinstance(node, ops.Conv)
    # A window has rows, if only one.
    taps = [1, *node.taps]
    data_strides = [0, *tap_strides(node, data)]
    views = {**epilogue_views(writer, kernel), "data": positions_view(node, data, data.strides[-1])}
    space = Space(writer, node.shape, views, separate=2)
    *outer, columns, channels = space.extents
    last = len(space.extents) - 1

    micro, dtype = DepthwiseKernel(lanes), node.dtype
    if isinstance(node, ops.Conv):
        weights = writer.views[node.inputs[1]]
        channel_stride, weight_strides = weights.strides[0], (0, *weights.strides[2:])
        if node.inputs[1].is_const:
            packed = _channels_last(node.inputs[1].value)
            if _accumulates_in_int32(node):
                best = machine.micro_kernel(DepthwiseKernel, data.dtype, "int8")
                micro = type(best)(lanes) if lanes == best.lanes * best.vectors else micro
                packed, dtype = micro.widen_weights(_rows_together(packed, micro.depth)), "int32"
            weight_buffer = writer.constant(packed, Packing(node.inputs[1], functools.partial(_arranged, micro.depth)))
            *weight_strides, channel_stride = contiguous_strides(packed.shape)  # type: ignore[assignment]
        else:
            weight_buffer = writer.buffer(weights)

    # A micro-kernel that interleaves four rows keeps a window's worth of them in registers, beside the weights.
    is_deep = micro.depth == 4 and taps[-1] > 3
    registers = (machine.registers - 4) // micro.vectors
    vectors = 2 if is_conv and registers > 16 and writer.relies_on_multiple(channels, 2 * lanes) and not is_deep else 1
    most = (registers - (vectors + is_deep) * taps[-1]) // vectors
    most = max(most, 2) if taps[-1] <= _LONGEST_UNROLLED_ROW else 4
    op = "max" if isinstance(node, ops.MaxPool) else "sum"

    def combine(accumulator: Expr, rows: Sequence[Expr], tap: Sequence[Expr], channel: Expr) -> Expr:
        if not is_conv:
            return tir.tir.Max(rows[0], accumulator) if op == "max" else accumulator + rows[0]
        stride = dims.estimate(channel_stride)
        start = writer.dot(tap, weight_strides) + channel * stride
        return micro.multiply_add(
            accumulator, rows, access.load(weight_buffer, start, [n * stride for n in range(lanes)])
        )

    row_kind = "unrolled" if taps[-1] <= _LONGEST_UNROLLED_ROW and not writer.takes_sizes else "serial"
    whole, rest = divmod(taps[-2], micro.depth)
    row_groups = [(0, whole, micro.depth)] * (whole > 0) + [(whole, 1, rest)] * (rest > 0)
    work = dims.product(node.shape), (math.prod(taps) + 8) / lanes
    for width in _tile_widths(writer, columns, most, _WIDEST_TILE * (1 + is_deep)):
        counts = [*outer, ceil_div(columns, width), ceil_div(channels, lanes * vectors)]
        with writer.grid(counts, *work) as (*at, column_tile, channel_tile):
            column = b.let(writer.tile_start(column_tile, width, columns))
            channel = b.let(writer.tile_start(channel_tile, lanes * vectors, channels))
            accumulators = new_accumulators(b, dtype, lanes, width * vectors, op)
            for start_group, groups, depth in row_groups:
                with (
                    writer.loops([*taps[:-2], groups]) as (*leading, group),
                    b.loop(vectors, "unrolled") as vector,
                    b.loop(width, "unrolled") as output,
                    writer.loops(taps[-1:], row_kind) as [trailing],
                ):
                    slot, first = output * vectors + vector, channel + vector * lanes
                    top = (start_group + group) * micro.depth
                    shifts = (writer.dot([*leading, top + row, trailing], data_strides) for row in range(depth))
                    rows = [space.load("data", [*at, column + output, first], {last: lanes}, shift) for shift in shifts]
                    tap = [*leading, start_group + group, trailing]
                    b.store(accumulators, slot, combine(tir.load(accumulators, slot), rows, tap, first), 1)
            accumulators, kind = for_epilogue(writer, kernel, accumulators, width * vectors)
            with b.loop(width, kind) as output:
                own = [tir.load(accumulators, output * vectors + vector) for vector in range(vectors)]
                total = tir.cast(tir.shuffle(own, range(lanes * vectors)), node.dtype)
                if isinstance(node, ops.AvgPool):
                    total = tir.tir.Div(total, tir.like(math.prod(taps), total))
                space.finish(kernel, [*at, column + output, channel], {last: lanes * vectors}, total)
