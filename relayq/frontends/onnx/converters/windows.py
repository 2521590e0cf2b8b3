"""Converts convolutions and pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....compat import Expr
from ....dialects import dialect
from ....dialects.host_ops import indexing
from ....dialects.resizing import conv_transpose, lengths
from ....dialects.tensor import Tensor, full, of, positions, tensor, where
from ....ir import Dim, composites, dims, ops
from .. import tvm_ops
from ..registry import OnnxCall, Runs, converts
from .indexing import checked
from .reductions import norm
from .shapes import pad_or_crop


@dataclass(frozen=True)
class OnnxWindow:
    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Dim, Dim]]

    @staticmethod
    def stated(call: OnnxCall, taps: Sequence[int]) -> OnnxWindow:
        """Read the window's attributes, without the padding that `auto_pad` asks for."""
        if not 1 <= (rank := len(taps)) <= 3:
            raise ValueError(f"relayq has windows of 1 to 3 axes, not {rank}")
        call.get("kernel_shape", None)
        pads = call.get("pads", None) or [0] * 2 * rank
        steps = (call.get(name, None) or [1] * rank for name in ("strides", "dilations"))
        return OnnxWindow(taps, next(steps), next(steps), list(zip(pads[:rank], pads[rank:], strict=True)))

    @staticmethod
    def of(call: OnnxCall, x: Tensor, taps: Sequence[int]) -> OnnxWindow:
        window, mode = OnnxWindow.stated(call, taps), auto_pad(call)
        if mode == "NOTSET":
            return window
        totals = [
            dims.combine("max", span - 1 - dims.combine("%", dim - 1, stride), 0) if mode != "VALID" else 0
            for dim, span, stride in zip(x.shape[2:], window.spans, window.strides, strict=True)
        ]
        return replace(window, pads=[split_padding(total, mode) for total in totals])

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.taps, self.dilations, strict=True)]

    @property
    def fixed_padding(self) -> list[int] | None:
        """Return every start and then every end, or None if the padding depends on a dynamic dimension."""
        flat = [pair[end] for end in (0, 1) for pair in self.pads]
        numbers = [width for width in flat if isinstance(width, int)]
        return numbers if len(numbers) == len(flat) else None

    @property
    def bare(self) -> OnnxWindow:
        return replace(self, pads=[(0, 0)] * len(self.taps))

    def padded(self, x: Tensor, fill: float | Tensor = 0) -> Tensor:
        return x.pad([(0, 0), (0, 0), *self.pads], fill)

    def counts(self, x: Tensor) -> list[Dim]:
        """Return the number of window positions along each axis."""
        axes = zip(x.shape[2:], self.pads, self.spans, self.strides, strict=True)
        return [(dim + before + after - span) // stride + 1 for dim, (before, after), span, stride in axes]


def auto_pad(call: OnnxCall) -> str:
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"


def split_padding(total: Dim, mode: str) -> tuple[Dim, Dim]:
    small = total // 2
    return (small, total - small) if mode == "SAME_UPPER" else (total - small, small)


def _taps(weight: Tensor) -> list[int]:
    return [weight.fixed(axis) for axis in range(2, weight.rank)]


def window_of_conv(call: OnnxCall, x: Tensor, weight: Tensor) -> OnnxWindow:
    return OnnxWindow.of(call, x, _taps(weight))


def convolve(x: Tensor, weight: Tensor, window: OnnxWindow, groups: int, name: str, dtype: str | None = None) -> Tensor:
    if (padding := window.fixed_padding) is None:
        x = window.padded(x)
    return of(ops.conv(x.node, weight.node, window.strides, padding, window.dilations, groups, dtype).named(name))


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.along(1, x.rank)


def conv(call: OnnxCall, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return with_bias(convolve(x, weight, window_of_conv(call, x, weight), call.get("group", 1), call.name), bias)


@converts("Conv", Runs.INT8)
def _conv(call: OnnxCall) -> Tensor:
    return conv(call, call[0], call[1], call.optional(2))


def _transposed(call: OnnxCall, x: Tensor, weight: Tensor, window: OnnxWindow, natural: Sequence[Dim]) -> Tensor:
    """Use the dialect's own op where it can be read back as a layer, so that reports and options know its name."""
    groups, op = call.get("group", 1), f"conv{x.rank - 2}d_transpose"
    if not all(isinstance(dim, int) for dim in x.shape[2:]):
        return conv_transpose(x, weight, window.strides, window.dilations, groups, call.name)
    options = {"strides": window.strides, "dilation": window.dilations, "groups": groups}
    if dialect.name == "Relay":
        options |= {"channels": weight.fixed(1) * groups, "kernel_size": window.taps}
    options["kernel_layout"] = "IO" + "DHW"[5 - x.rank :]

    def write(*args: Expr) -> Expr:
        return getattr(dialect.ops.nn, op)(*args, **options)

    shape = (x.shape[0], weight.fixed(1) * groups, *natural)
    return tvm_ops.call(f"nn.{op}", write, [x, weight], shape, x.dtype).named(call.name)


@converts("ConvTranspose", Runs.INT8)
def _conv_transpose(call: OnnxCall) -> Tensor:
    x, weight, mode = call[0], call[1], auto_pad(call)
    window, rank = OnnxWindow.stated(call, _taps(weight)), x.rank - 2
    natural = [
        (dim - 1) * step + span for dim, step, span in zip(x.shape[2:], window.strides, window.spans, strict=True)
    ]
    extra, wanted = call.get("output_padding", [0] * rank), call.get("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [dim * stride for dim, stride in zip(x.shape[2:], window.strides, strict=True)]
    widths = [(tensor(0), tensor(0))] * 2
    for axis, (before, after) in enumerate(window.pads):
        if wanted:
            excess = natural[axis] + extra[axis] - wanted[axis]
            before = split_padding(dims.combine("max", excess, 0), mode)[0]
            after = excess - before
        widths.append((tensor(0 - before), tensor(extra[axis] - after)))
    return with_bias(pad_or_crop(_transposed(call, x, weight, window, natural), widths), call.optional(2))


def _overhang(call: OnnxCall, x: Tensor, window: OnnxWindow) -> list[int]:
    """Return the padding that ceil mode adds at each end. It drops a window that would start in the padding."""
    if not call.get("ceil_mode", 0) or auto_pad(call).startswith("SAME"):
        return [0] * len(window.taps)
    widths = []
    for dim, (before, after), span, stride in zip(x.shape[2:], window.pads, window.spans, window.strides, strict=True):
        assert isinstance(after, int)
        most, needed = max(min(stride - 1, span - 1 - after), 0), dims.combine("%", span - dim - before - after, stride)
        widths.append((needed if needed <= most else 0) if isinstance(needed, int) else most)
    return widths


def _extended(window: OnnxWindow, overhang: Sequence[int]) -> OnnxWindow:
    return replace(window, pads=[(a, b + more) for (a, b), more in zip(window.pads, overhang, strict=True)])


def _pool(kind: str, x: Tensor, window: OnnxWindow) -> Tensor:
    """Pool `x`. An average counts the padding."""
    if (padding := window.fixed_padding) is None:
        x = window.padded(x, ops.lowest(x.dtype) if kind == "max" else 0)
    return of(composites.pool(kind, x.node, window.taps, window.strides, padding, window.dilations))


def average_pool(call: OnnxCall, x: Tensor) -> Tensor:
    window, counts_padding = OnnxWindow.of(call, x, call.get("kernel_shape")), call.get("count_include_pad", 0)
    overhang = _overhang(call, x, window)
    if counts_padding and any(overhang) and max(window.dilations) > 1:
        raise ValueError(
            "with dilations, ceil_mode and count_include_pad, ONNX and ONNX Runtime count other elements. "
            "Pad the operand in a node of its own"
        )
    whole = _extended(window, overhang)
    if (padding := window.fixed_padding) is not None and all(isinstance(dim, int) for dim in x.shape[2:]):
        counts = ops.var("", tuple(whole.counts(x))).dims
        return of(
            composites.pool(
                "avg", x.node, window.taps, window.strides, padding, window.dilations, counts, counts_padding
            )
        )
    uncounted = _extended(window.bare, overhang) if counts_padding else whole
    if uncounted == window.bare:
        return _pool("avg", x, whole)
    ones = full((1, 1, *x.shape[2:]), 1, x.dtype)
    return _pool("avg", x, whole) / _pool("avg", window.padded(ones, 1) if counts_padding else ones, uncounted)


@converts("AveragePool")
def _average_pool(call: OnnxCall) -> Tensor:
    return average_pool(call, call[0])


def _places_of_maxima(x: Tensor, maxima: Tensor, window: OnnxWindow, is_column_major: bool) -> Tensor:
    order = [0, 1, *range(2, x.rank)[:: -1 if is_column_major else 1]]
    places = indexing.flat_index([positions(x, axis) for axis in order], [x.shape[axis] for axis in order])
    padded, found = (window.padded(x, ops.lowest(x.dtype)), window.padded(places.broadcast_to(x.shape), -1)), tensor(-1)
    for tap in reversed([*itertools.product(*map(range, window.taps))]):
        value, place = padded
        for axis, (offset, step, stride) in enumerate(zip(tap, window.dilations, window.strides, strict=True), 2):
            value, place = (y.slice(axis, offset * step, maxima.shape[axis], stride) for y in (value, place))
        found = where(value.equals(maxima) & (place >= 0), place, found)
    return found


@converts("MaxPool", Runs.INT8)
def _max_pool(call: OnnxCall) -> tuple[Tensor, ...]:
    x, is_column_major = call[0], call.get("storage_order", 0)
    window = OnnxWindow.of(call, x, call.get("kernel_shape"))
    maxima = _pool("max", x, window := _extended(window, _overhang(call, x, window)))
    return (maxima, _places_of_maxima(x, maxima, window, is_column_major)) if call.wants(1) else (maxima,)


@converts("LpPool")
def _lp_pool(call: OnnxCall) -> Tensor:
    x, power = call[0], call.get("p", 2)
    window = OnnxWindow.of(call, x, call.get("kernel_shape"))
    means = _pool("avg", abs(x) ** power, _extended(window, _overhang(call, x, window)))
    return (means * math.prod(window.taps)) ** (1 / power)


@converts("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(call: OnnxCall) -> Tensor:
    x, axes = call[0], range(2, call[0].rank)
    if call.op == "GlobalLpPool":
        return norm(x, axes, call.get("p", 2))
    return x.reduce(ops.Max if call.op == "GlobalMaxPool" else ops.Mean, axes)


@converts("MaxUnpool", Runs.HOST)
def _max_unpool(call: OnnxCall) -> Tensor:
    x, places, wanted = call[0], call[1], call.optional(2)
    window = OnnxWindow.stated(call, call.get("kernel_shape"))
    axes = zip(x.shape[2:], window.strides, window.taps, window.pads, strict=True)
    natural = (*x.shape[:2], *((dim - 1) * stride + size - sum(pads) for dim, stride, size, pads in axes))
    shape = natural if wanted is None else lengths(wanted)
    zeros = full([dims.product(shape)], 0, x.dtype)
    places = checked(call, places.reshape(x.size), dims.product(shape), may_be_negative=False)
    return indexing.scatter_rows(zeros, places, x).reshape(*shape)
