"""Finds the taps of a small image's convolution that meet only zeros: a fifth of a 3x3 window's, at 7 by 7."""

from __future__ import annotations

from dataclasses import dataclass

from ....compat import tir
from ....compat.tir import Expr
from ....ir import ops
from ..writer import at_most

_WIDEST = 14  # outputs. A wider image has too little border to repay the code.
_FEWEST_CHANNELS = 64  # which a loop of their own needs


@dataclass(frozen=True)
class Axis:
    outputs: int
    taps: int
    stride: int
    pixels: range  # of the padded image, that aren't padding

    def outputs_of(self, tap: int) -> list[int]:
        return [output for output in range(self.outputs) if output * self.stride + tap in self.pixels]

    def taps_of(self, output: Expr) -> tuple[Expr, Expr]:
        """The first, and the end."""
        first, end = (tir.as_index(bound - output * self.stride) for bound in (self.pixels.start, self.pixels.stop))
        return tir.tir.Max(first, tir.index(0)), at_most(end, self.taps)

    @property
    def share(self) -> float:
        """Of its products, that are needed."""
        return sum(len(self.outputs_of(tap)) for tap in range(self.taps)) / (self.outputs * self.taps)


def zero_borders(node: ops.Layer, step: int) -> tuple[Axis, Axis] | None:
    """Its rows and its columns. Each tap's channels are then whole steps of so many."""
    pad, weights = node.inputs
    if not (isinstance(node, ops.Conv) and node.multiplies_bytes and node.rank == 4 and isinstance(pad, ops.Pad)):
        return None
    is_plain = pad.pad_value == 0 and {*node.dilation, node.groups} == {1}
    is_deep = weights.dims[1] >= _FEWEST_CHANNELS and weights.dims[1] % step == 0
    if not (is_plain and is_deep and all(1 < size <= _WIDEST for size in node.dims[1:3])):
        return None
    pixels = (
        range(before, size - after) for (before, after), size in zip(pad.pad_width[1:3], pad.dims[1:3], strict=True)
    )
    rows, columns = map(Axis, node.dims[1:3], node.taps, node.strides, pixels)
    return rows, columns
