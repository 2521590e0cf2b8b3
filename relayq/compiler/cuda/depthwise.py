"""Depthwise convolution and pooling: a thread takes a few channels of one position."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...compat import tir
from ...ir import Node, ops
from ...ir.types import BYTE_DTYPES
from ..fusion import Kernel
from ..loops import epilogue_views
from ..operands import is_per_channel, positions_view, tap_strides
from ..views import View
from .writer import ANCHORED, Space, Writer

_MOST_UNROLLED_TAPS = 25


def _weights(writer: Writer, weights: Node) -> View:
    """As (*taps, channel). Constant ones are stored that way, so that a thread's channels load together."""
    if weights.is_const:
        return View.whole(ops.const(np.moveaxis(weights.value[:, 0], 0, -1)))
    view = writer.views[weights]
    return replace(view, shape=(*view.shape[2:], view.shape[0]), strides=(*view.strides[2:], view.strides[0]))


@ANCHORED.writes(ops.Window, when=is_per_channel)
def write_depthwise(writer: Writer, kernel: Kernel, node: ops.Window) -> None:
    b, data, is_conv = writer.b, writer.views[node.inputs[0]], isinstance(node, ops.Conv)
    views = {**epilogue_views(writer, kernel), "data": positions_view(node, data, data.strides[-1])}
    shifts = {"data": tap_strides(node, data)}
    if is_conv:
        weights = _weights(writer, node.inputs[1])
        views["weights"] = replace(weights, shape=weights.shape[-1:], strides=weights.strides[-1:])
        shifts["weights"] = list(weights.strides[:-1])
    taps = node.taps
    op = "max" if isinstance(node, ops.MaxPool) else "sum"
    combine = tir.tir.Max if op == "max" else tir.tir.Add  # as on a CPU, a max pool ignores NaN
    space = Space(writer, node.shape, views, separate=1)
    with space.runs(8 if data.dtype in BYTE_DTYPES else 4) as (at, count):
        totals = b.local(node.dtype, count)
        with b.loop(count, "unrolled") as lane:
            b.store(totals, lane, tir.constant(ops.identity(op, node.dtype), node.dtype))
        with writer.loops(taps, "unrolled" if math.prod(taps) <= _MOST_UNROLLED_TAPS else "serial") as tap:
            runs = [space.load(key, at, count, writer.dot(tap, strides), strides) for key, strides in shifts.items()]
            with b.loop(count, "unrolled") as lane:
                value, *weight = (tir.cast(run(lane), node.dtype) for run in runs)
                b.store(totals, lane, combine(value * weight[0] if weight else value, tir.load(totals, lane)))
        if isinstance(node, ops.AvgPool):
            with b.loop(count, "unrolled") as lane:
                b.store(totals, lane, tir.tir.Div(tir.load(totals, lane), tir.constant(math.prod(taps), node.dtype)))
        space.finish(kernel, at, count, lambda lane: tir.load(totals, lane))
