"""Tests whether a tap of a window falls on the data, or on the padding around them."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import tir
from ...compat.tir import Expr
from ..passes.padding import Bordered
from .writer import Writer, int32


class Border:
    """The padding of one window op, which is tested for and never stored."""

    def __init__(self, writer: Writer, node: Bordered) -> None:
        self._writer, self._node, self._data = writer, node, writer.views[node.inputs[0]]
        self.fill, rank = node.fill, len(node.strides)
        self.axes = [axis for axis in range(rank) if any(node.padding[axis::rank])]
        self.strides = [self._data.strides[1 + axis] for axis in self.axes]
        # This is what padding adds to the offset of each window.
        self.shift = -writer.dot([node.padding[axis] for axis in self.axes], self.strides)

    def corner(self, position: Sequence[Expr]) -> list[Expr]:
        """Returns where the first tap of the output at that spatial position falls, along each padded axis."""
        return [int32(position[axis] * self._node.strides[axis] - self._node.padding[axis]) for axis in self.axes]

    def conditions(self, corner: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """Tests that the tap falls on the data. One unsigned comparison checks both ends of an axis."""
        places = (start + tap[axis] * self._node.dilation[axis] for axis, start in zip(self.axes, corner, strict=True))
        sizes = (int32(self._writer.size(self._data.shape[1 + axis])) for axis in self.axes)
        return [tir.cast(place, "uint32") < tir.cast(size, "uint32") for place, size in zip(places, sizes, strict=True)]
