"""A grouped layer's weights lie in panels of 32 channels, in the order in which a warp's lanes multiply them.

Lane `4 * quad + part` has four channels from `4 * quad`, and one part of each chunk of their groups. That is the first
operand of `mma` as it is, and `dp4a` can take any order. A k-iteration reads whole groups and whole packed blocks, in
loads that are contiguous across the warp.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from .....ir import Array, Graph, Node, ops
from .....ir.dims import ceil_div
from .....ir.passes.groups import GroupedDense
from .....ir.weight_types import WeightType, weight_type
from .....runtime.program import Packing
from ....views import View
from ...writer import WARP

PANEL, QUAD, PARTS = 32, 4, 4
DOT = 4  # the weights in a word, once it is unpacked
VECTOR = 4  # the words in the widest load
_SHORTEST_GROUP, _LONGEST_CHUNK = PARTS * DOT, PARTS * DOT * VECTOR
_MOST_GROUPS = 4  # in a k-iteration, since each takes registers


def pad_groups(graph: Graph) -> Graph:
    """Pads each group with zeros to a power of two, and to a word for each part."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(new := ops.rebuild(node, inputs), GroupedDense):
            return new
        (data, *others), size = new.inputs, new.weights.dims[1]
        if not (spare := max(1 << (size - 1).bit_length(), _SHORTEST_GROUP) - size):
            return new
        weights = ops.const(np.pad(new.weights.value, [(0, 0), (0, spare), (0, 0)]))
        return replace(new, inputs=(ops.pad(data, [*[(0, 0)] * (data.rank - 1), (0, spare)]), *others), weights=weights)

    return graph.rewrite(visit)


@dataclass(frozen=True)
class Panels:
    node: GroupedDense

    @property
    def groups(self) -> int:
        return self.node.weights.dims[0]

    @property
    def group_size(self) -> int:
        return self.node.weights.dims[1]

    @property
    def channels(self) -> int:
        return self.node.weights.dims[2]

    @property
    def count(self) -> int:
        return ceil_div(self.channels, PANEL)

    @property
    def weight_type(self) -> WeightType:
        return weight_type(self.node.bits)

    @property
    def chunk(self) -> int:
        """The elements of a group of which a lane's part is one load of data."""
        return min(self.group_size, _LONGEST_CHUNK)

    @property
    def chunk_words(self) -> int:
        return self.chunk // (PARTS * DOT)

    @property
    def depth(self) -> int:
        """The elements in a k-iteration. There are enough for the widest loads, where that needs no padding."""
        widest = self.weight_type.block_weights * VECTOR * PARTS * DOT // QUAD
        suits = self.groups * self.group_size % widest == 0 and widest <= _MOST_GROUPS * self.group_size
        return max(self.group_size, _LONGEST_CHUNK, widest if suits else 0)

    @property
    def iterations(self) -> int:
        return ceil_div(self.groups * self.group_size, self.depth)

    @property
    def iteration_groups(self) -> int:
        return self.depth // self.group_size

    @property
    def lane_dots(self) -> int:
        """The unpacked words of a lane in a k-iteration, by chunk, word of the chunk, and channel."""
        return self.depth * QUAD // (PARTS * DOT)

    @property
    def lane_blocks(self) -> int:
        return self.lane_dots // self.weight_type.block_weights

    @property
    def lane_words(self) -> int:
        return self.lane_blocks * self.weight_type.block_words

    @property
    def load_words(self) -> int:
        """Each of the words in a load belongs to another block."""
        return min(self.lane_blocks, VECTOR)

    def _in_panels(self, table: Array) -> Array:
        """Pads (group, element, channel) to whole k-iterations and panels, as (panel, group, element, channel)."""
        padded = np.pad(table, [(0, -self.groups % self.iteration_groups), (0, 0), (0, -self.channels % PANEL)])
        return np.moveaxis(padded.reshape(*padded.shape[:2], -1, PANEL), 2, 0)

    def _arranged(self, weights: Array) -> Array:
        chunks = self._in_panels(weights).reshape(-1, PARTS, self.chunk_words, DOT, PANEL // QUAD, QUAD)
        dots = chunks.transpose(0, 2, 5, 4, 1, 3)
        return dots.reshape(-1, self.load_words, self.weight_type.block_weights, WARP, DOT).transpose(0, 2, 3, 1, 4)

    @functools.cached_property
    def weights(self) -> View:
        kind, word_bytes = self.weight_type, WARP * self.load_words * DOT
        bias = kind.offset if kind.is_sub_byte else 0
        packing = Packing(self.node.weights, self._arranged, bias=bias, weight_type=kind, word_bytes=word_bytes)
        return View.of_constant(packing.packed(), packing)

    @functools.cached_property
    def scales(self) -> View | None:
        """They are (panel, group, channel), like the zero points. A uint16 is the high half of a float32."""
        if not self.node.scales:
            return None
        bits = (scales := np.ascontiguousarray(self._in_panels(self.node.scales.value))).view("uint32")
        is_short = not (bits & 0xFFFF).any()
        packing = Packing(self.node.scales, self._in_panels, keeps_high_half=is_short)
        return View.of_constant((bits >> 16).astype("uint16") if is_short else scales, packing)

    @functools.cached_property
    def zero_points(self) -> View | None:
        if not self.node.zero_points:
            return None
        source = ops.const(self.node.zero_points.value, "int8")
        packing = Packing(source, self._in_panels, weight_type=weight_type(8))
        return View.of_constant(packing.packed(), packing)
