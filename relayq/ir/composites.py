"""Decomposes frameworks' compound ops into the graph's own, as they are read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from . import ops
from .node import Node


def batch_norm(x: Node, gamma: Node, beta: Node, mean: Node, variance: Node, axis: int, epsilon: float) -> Node:
    scale = ops.divide(gamma, ops.Sqrt.of(ops.add(variance, epsilon)))
    shift = ops.subtract(beta, ops.multiply(mean, scale))
    return ops.add(ops.multiply(x, ops.along(scale, axis, x.rank)), ops.along(shift, axis, x.rank))


def gelu(x: Node) -> Node:
    return ops.multiply(ops.multiply(x, 0.5), ops.add(ops.Erf.of(ops.multiply(x, math.sqrt(0.5))), 1))


def gelu_tanh(x: Node) -> Node:
    cubic = ops.add(x, ops.multiply(ops.multiply(ops.multiply(x, x), x), 0.044715))
    gate = ops.add(ops.Tanh.of(ops.multiply(cubic, math.sqrt(2 / math.pi))), 1)
    return ops.multiply(ops.multiply(x, 0.5), gate)


def prelu(x: Node, slope: Node, axis: int) -> Node:
    return ops.add(ops.Relu.of(x), ops.multiply(ops.binary(ops.Minimum, x, 0), ops.along(slope, axis, x.rank)))


def upsample_nearest(x: Node, factors: Sequence[int]) -> Node:
    """Repeat each element, by a factor for each axis."""
    for axis, factor in enumerate(factors):
        if factor != 1:
            x = ops.take(x, np.arange(x.dims[axis] * factor) // factor, axis)
    return x


def tile(x: Node, shape: Sequence[int]) -> Node:
    """Repeat `x` whole, until it has `shape`."""
    x = ops.reshape(x, (1,) * (len(shape) - x.rank) + x.dims)
    for axis, (new, old) in enumerate(zip(shape, x.dims, strict=True)):
        if old not in (1, new):
            x = ops.take(x, np.arange(new) % old, axis)
    return ops.broadcast_to(x, shape)


def pad_with_own_values(
    x: Node, widths: Sequence[Sequence[int]], mode: Literal["edge", "reflect", "symmetric", "wrap"]
) -> Node:
    for axis, pair in enumerate(widths):
        if any(pair):
            x = ops.take(x, np.pad(np.arange(x.dims[axis]), pair, mode), axis)
    return x


def pool(
    kind: str,
    x: Node,
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    output_size: Sequence[int] | None = None,
    count_include_pad: bool = True,
) -> Node:
    """Build a "max" or "avg" pool of channels-first data.

    `output_size` is for ceil mode, whose last windows overhang the padding; the overhang is never counted.
    That, and padding that isn't counted, need static spatial dimensions.
    """
    rank = x.rank - 2
    declared = ops.window_attrs(rank, strides, padding, dilation)
    before, after = declared["padding"][:rank], declared["padding"][rank:]
    overhang = [0] * rank
    for axis, count in enumerate(output_size or ()):
        reach = (count - 1) * declared["strides"][axis] + (size[axis] - 1) * declared["dilation"][axis] + 1
        overhang[axis] = max(0, reach - before[axis] - x.dims[2 + axis] - after[axis])
    widths = (*before, *(a + b for a, b in zip(after, overhang, strict=True)))
    op = ops.MaxPool if kind == "max" else ops.AvgPool
    pooled = op((x,), pool_size=tuple(size), strides=declared["strides"], padding=widths, dilation=declared["dilation"])
    if kind == "max" or not any(overhang if count_include_pad else widths):
        return pooled.folded()
    counted = ops.pad_spatial(ops.const(np.ones((1, 1, *x.dims[2:]))), declared["padding"], count_include_pad)
    counts = replace(pooled, padding=(*[0] * rank, *overhang), inputs=(counted,)).windows(counted.value)
    return ops.multiply(pooled.folded(), math.prod(size) / np.maximum(counts.sum(tuple(range(-rank, 0))), 1))


def phases_of_transposed(x: Node, weight: Node, strides: Sequence[int], dilation: Sequence[int], groups: int) -> Node:
    """Return a transposed convolution, with weights (in, out, *taps), as (batch, channel and phase, *positions).

    Each phase of the stride is an ordinary convolution of the input, so one with a set of output channels
    for each phase, followed by interleaving them, multiplies no inserted zeros and needs no rule of its own.
    """
    rank = x.rank - 2
    channels_in, per_group = weight.dims[:2]
    spans = [(size - 1) * step + 1 for size, step in zip(weight.dims[2:], dilation, strict=True)]
    taps = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]
    for axis in range(rank):
        # Tap t of phase p reads the dilated kernel at p + stride * (taps - 1 - t); gaps read an appended zero.
        size, stride = weight.dims[2 + axis], strides[axis]
        position = (np.arange(stride)[:, None] + stride * np.arange(taps[axis])[::-1]).ravel()
        index = np.where((position % dilation[axis] == 0) & (position < spans[axis]), position // dilation[axis], size)
        padded = ops.pad(weight, [(0, int(other == 2 + axis)) for other in range(2 + rank)])
        weight = ops.take(padded, index, 2 + axis)
    split = [dim for pair in zip(strides, taps, strict=True) for dim in pair]
    weight = ops.reshape(weight, (groups, channels_in // groups, per_group, *split))
    weight = ops.transpose(weight, (0, 2, *range(3, 3 + 2 * rank, 2), 1, *range(4, 4 + 2 * rank, 2)))
    weight = ops.reshape(weight, (-1, channels_in // groups, *taps))

    phases = ops.conv(x, weight, padding=[count - 1 for count in taps], groups=groups)
    return replace(phases, transposed=True) if isinstance(phases, ops.Conv) else phases


def interleaved_axes(rank: int) -> tuple[int, ...]:
    """Return the transpose that interleaves (batch, channel, *phases, *positions), with `rank` of each."""
    return 0, 1, *(a for axis in range(2, 2 + rank) for a in (axis + rank, axis))


def conv_transpose(
    x: Node,
    weight: Node,
    strides: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Node:
    """Build a transposed convolution, for static spatial dimensions."""
    rank, phases = x.rank - 2, phases_of_transposed(x, weight, strides, dilation, groups)
    spans = [(size - 1) * step + 1 for size, step in zip(weight.dims[2:], dilation, strict=True)]
    positions, channels = phases.dims[2:], groups * weight.dims[1]
    phases = ops.reshape(phases, (-1, channels, *strides, *positions))
    phases = ops.transpose(phases, interleaved_axes(rank))
    full = ops.reshape(phases, (-1, channels, *(n * stride for n, stride in zip(positions, strides, strict=True))))

    ends = [
        (x.dims[2 + axis] - 1) * strides[axis] + spans[axis] - padding[rank + axis] + output_padding[axis]
        for axis in range(rank)
    ]
    full = ops.pad_spatial(full, [*[0] * rank, *(max(0, end - n) for end, n in zip(ends, full.dims[2:], strict=True))])
    return ops.strided_slice(full, [None, None, *map(range, padding[:rank], ends)])
