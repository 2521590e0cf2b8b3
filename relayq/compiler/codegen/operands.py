"""Describes the operands of a layer, a pool or a gather as views over the axes of its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...ir import Dim, Node, ops
from ..passes.interpolation import Interpolation
from ..views import View
from .loops import IndexSpace, ViewKey


def is_per_channel(node: Node) -> bool:
    """Return whether each channel sees only its own window."""
    return isinstance(node, ops.Pool) or ops.is_depthwise(node)


def positions_view(node: ops.Window, data: View, channel_stride: Dim) -> View:
    """Return the first element of each output's window, for a channels-last convolution or pool."""
    spatial = (stride * step for stride, step in zip(data.strides[1:-1], node.strides, strict=True))
    return replace(data, shape=node.shape, strides=(data.strides[0], *spatial, channel_stride))


def tap_strides(node: ops.Window, data: View) -> list[Dim]:
    return [stride * step for stride, step in zip(data.strides[1:-1], node.dilation, strict=True)]


def take_views(node: ops.Take | Interpolation, data: View, indices: View) -> dict[ViewKey, View]:
    """Return each output's index, and the element that it would read if that were zero."""
    axis, count = node.axis, len(indices.shape)
    before, after = data.strides[:axis], data.strides[axis + 1 :]
    return {
        "data": replace(data, shape=node.shape, strides=(*before, *[0] * count, *after)),
        "indices": replace(indices, shape=node.shape, strides=(*[0] * axis, *indices.strides, *[0] * len(after))),
    }


@dataclass(frozen=True)
class Product:
    """Describes a layer as a matmul: each output sums over a run of `length` contiguous values for each tap."""

    data: View  # the first element for each output of the first group
    weights: View  # likewise
    taps: Sequence[int]
    data_tap_strides: Sequence[Dim]
    weight_strides: Sequence[Dim]  # for each axis of taps, then along a run
    length: Dim
    groups: int = 1

    @staticmethod
    def of(node: ops.Layer, data: View, weights: View) -> Product:
        def per_channel(view: View) -> View:
            return replace(view, shape=node.shape[-1:], strides=view.strides[:1])

        if isinstance(node, ops.Conv):
            taps, strides, length = list(node.taps), tap_strides(node, data), weights.shape[1]
            padded = [axis % len(taps) for axis, width in enumerate(node.padding) if width]
            while (
                node.has_matrices
                and len(taps) > max(padded, default=-1) + 1
                and (taps[-1] == 1 or strides[-1] == length)
            ):
                length *= taps.pop()
                strides.pop()
            weight_strides = (*weights.strides[2:], weights.strides[1])
            first = positions_view(node, data, 0)
            return Product(first, per_channel(weights), taps, strides, weight_strides, length, node.groups)
        first = replace(data, shape=(*data.shape[:-1], 1))
        if isinstance(node, ops.Dense):
            return Product(first, per_channel(weights), (), (), weights.strides[1:], data.shape[-1])
        row = replace(weights, shape=(*weights.shape[:-2], 1, weights.shape[-1]))
        return Product(first, row, (), (), weights.strides[-2:-1], data.shape[-1])


def batch_and_positions(space: IndexSpace) -> tuple[list[Dim], list[Dim]]:
    """Split the leading extents into the batch, along which the weights change, and positions that share them."""
    count = max((axis + 1 for axis, stride in enumerate(space.strides["weights"][:-1]) if stride), default=0)
    return space.extents[:count], space.extents[count:-1]
