"""In a small image, many taps of a convolution meet only zeros: a fifth of a 3x3 window's do, at 7 by 7."""

from __future__ import annotations

from dataclasses import dataclass

from ....compat import tir
from ....compat.tir import Expr
from ....ir import ops
from ..writer import at_most

WIDEST = 14  # An image of more outputs in a row has too little border to repay the code.
_FEWEST_CHANNELS = 64  # Fewer don't repay a loop for each tap.


@dataclass(frozen=True)
class Axis:
    outputs: int
    taps: int
    stride: int
    pixels: range  # These places of the padded image aren't padding.

    def outputs_of(self, tap: int) -> list[int]:
        return [output for output in range(self.outputs) if output * self.stride + tap in self.pixels]

    def taps_of(self, output: Expr) -> tuple[Expr, Expr]:
        """Return the first tap of `output` that meets the image, and the end of those."""
        first, end = (tir.as_index(bound - output * self.stride) for bound in (self.pixels.start, self.pixels.stop))
        return tir.tir.Max(first, tir.index(0)), at_most(end, self.taps)

    @property
    def fraction(self) -> float:
        """This fraction of its products is needed."""
        return sum(len(self.outputs_of(tap)) for tap in range(self.taps)) / (self.outputs * self.taps)


def has_zero_borders(node: ops.Layer, depth: int) -> bool:
    """Tell whether it gains from skipping taps in a small image, and each tap has whole k-iterations of `depth`."""
    pad, weights = node.inputs
    if not (isinstance(node, ops.Conv) and node.multiplies_bytes and node.rank == 4 and isinstance(pad, ops.Pad)):
        return False
    is_plain = pad.pad_value == 0 and {*node.dilation, node.groups} == {1}
    return is_plain and weights.dims[1] >= _FEWEST_CHANNELS and weights.dims[1] % depth == 0


def zero_borders(node: ops.Layer, depth: int) -> tuple[Axis, Axis] | None:
    """Return the rows and the columns of a layer of fixed shape, if it should skip taps."""
    if not (has_zero_borders(node, depth) and all(1 < size <= WIDEST for size in node.dims[1:3])):
        return None
    pad = node.inputs[0]
    assert isinstance(node, ops.Conv)
    assert isinstance(pad, ops.Pad)
    pixels = (
        range(before, size - after) for (before, after), size in zip(pad.pad_width[1:3], pad.dims[1:3], strict=True)
    )
    rows, columns = map(Axis, node.dims[1:3], node.taps, node.strides, pixels)
    return rows, columns
