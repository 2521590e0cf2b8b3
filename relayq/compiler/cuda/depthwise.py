"""Writes depthwise convolution and pooling, in which a thread takes a few channels of one position."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...compat import tir
from ...compat.tir import Expr
from ...ir import Node, ops
from ..codegen.loops import epilogue_views
from ..codegen.operands import is_per_channel, positions_view, tap_strides
from ..fusion import Kernel
from ..passes.padding import Bordered
from ..views import View
from .padding import Border
from .writer import ANCHORED, Run, Space, Writer, all_of

_MOST_UNROLLED_TAPS = 25
_MOST_TAPS_IN_INT32 = 511  # A product of int16 and int8 is at most 2**22.


def _weights(writer: Writer, weights: Node) -> View:
    """Returns them as (*taps, channel). Constants are stored that way, so that a thread's channels load together."""
    if weights.is_const:
        return View.whole(ops.const(np.moveaxis(weights.value[:, 0], 0, -1)))
    view = writer.views[weights]
    return replace(view, shape=(*view.shape[2:], view.shape[0]), strides=(*view.strides[2:], view.strides[0]))


def _accumulator_dtype(node: ops.Window) -> str:
    """A GPU has no int64 multiplier, so a result is widened only at the end, where that is exact."""
    fits = isinstance(node, ops.Conv) and node.multiplies_int16 and math.prod(node.taps) <= _MOST_TAPS_IN_INT32
    return "int32" if fits else node.dtype


@ANCHORED.writes(ops.Window, when=is_per_channel)
def write_depthwise(writer: Writer, kernel: Kernel, node: ops.Window) -> None:
    b, data, is_conv = writer.b, writer.views[node.inputs[0]], isinstance(node, ops.Conv)
    views = {**epilogue_views(writer, kernel), "data": positions_view(node, data, data.strides[-1])}
    shifts = {"data": tap_strides(node, data)}
    if is_conv:
        weights = _weights(writer, node.inputs[1])
        views["weights"] = replace(weights, shape=weights.shape[-1:], strides=weights.strides[-1:])
        shifts["weights"] = list(weights.strides[:-1])
    taps, dtype = node.taps, _accumulator_dtype(node)
    op = "max" if isinstance(node, ops.MaxPool) else "sum"
    combine = tir.tir.Max if op == "max" else tir.tir.Add  # as on a CPU, a max pool ignores NaN
    border = Border(writer, node) if isinstance(node, Bordered) else None
    space = Space(writer, node.shape, views, separate=node.rank - 1 if border else 1)
    with space.runs(8 if data.dtype in ("int8", "uint8", "int16") else 4) as (at, count):
        totals = writer.filled(dtype, count, ops.identity(op, dtype))
        corner = border.corner(at[1:]) if border else []

        def load(key: str, tap: Sequence[Expr]) -> Run:
            shift = writer.dot(tap, shifts[key])
            if key == "weights" or not border:
                return space.load(key, at, count, shift, shifts[key])
            values = writer.filled(data.dtype, count, border.fill)
            with b.when(all_of(border.conditions(corner, tap))):
                run = space.load(key, at, count, shift + border.shift, [*shifts[key], *border.strides])
                with b.loop(count, "unrolled") as lane:
                    b.store(values, lane, run(lane))
            return functools.partial(tir.load, values)

        with writer.loops(taps, "unrolled" if math.prod(taps) <= _MOST_UNROLLED_TAPS else "serial") as tap:
            runs = [load(key, tap) for key in shifts]
            with b.loop(count, "unrolled") as lane:
                value, *weight = (tir.cast(run(lane), dtype) for run in runs)
                b.store(totals, lane, combine(value * weight[0] if weight else value, tir.load(totals, lane)))
        if isinstance(node, ops.AvgPool):
            with b.loop(count, "unrolled") as lane:
                b.store(totals, lane, tir.tir.Div(tir.load(totals, lane), tir.constant(math.prod(taps), dtype)))
        space.finish(kernel, at, count, lambda lane: tir.cast(tir.load(totals, lane), node.dtype))
