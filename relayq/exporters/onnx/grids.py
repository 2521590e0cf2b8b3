"""One scale and zero point for each 8-bit tensor, as ONNX's runtimes want.

relayq may give each channel a scale of its own. The integers don't depend on what they are said to stand for, so
such a tensor is given its largest scale, and the ops that write and read it make up for that.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...ir import Array, Graph, Node, ops
from .assembly import Call, Value, call, floats


@dataclass(frozen=True)
class Grid:
    """real = (integer - zero_point) * scale, for the integers of `dtype`."""

    scale: float
    zero_point: int
    dtype: str

    @staticmethod
    def over(low: float, high: float) -> Grid:
        low, high = min(low, 0), max(high, 0)
        scale = (high - low) / 255 or 1
        return Grid(scale, round(-low / scale), "uint8")

    @property
    def ends(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        return self.real(limits.min), self.real(limits.max)

    def real(self, integer: float) -> float:
        return (integer - self.zero_point) * self.scale

    def unsigned(self) -> Grid:
        """The same values. x86 multiplies uint8 by int8."""
        return Grid(self.scale, self.zero_point - np.iinfo(self.dtype).min, "uint8")

    def symmetric(self) -> Grid:
        low, high = self.ends
        return Grid(max(-low - self.scale, high) / 127, 0, "int8")

    def _parameters(self) -> tuple[Array, Array]:
        return floats(self.scale), np.asarray(self.zero_point, self.dtype)

    def quantize(self, x: Value) -> Call:
        return call("QuantizeLinear", x, *self._parameters())

    def dequantize(self, x: Value) -> Call:
        return call("DequantizeLinear", x, *self._parameters())

    def rounded(self, x: Value) -> Call:
        return self.dequantize(self.quantize(x))


def _groups(graph: Graph) -> list[set[Node]]:
    """The results of rounding floats, together with what is only moved from them."""
    groups: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        if isinstance(node, ops.Quantize) and node.inputs[0].is_float:
            groups[node] = {node}
        elif isinstance(node, ops.Movement):
            joined = [groups.get(x, set()) for x in node.moved if not x.is_const]
            if joined and all(joined):
                group = {node}.union(*joined)
                groups.update(dict.fromkeys(group, group))
    return list({id(group): group for group in groups.values()}.values())


def _zero_points(graph: Graph, x: Node) -> list[int]:
    """As its type states it, or as its readers subtract it."""
    if x.quantization and x.quantization.zero_point is not None:
        return [x.quantization.zero_point]
    readers = (y for wide in graph.users[x] if isinstance(wide, ops.Cast) for y in graph.users[wide])
    constants = [y.inputs[1] for y in readers if isinstance(y, ops.Subtract) and y.inputs[1].is_const]
    return [int(y.value.item()) for y in constants if y.size == 1]


def grids_of(graph: Graph) -> dict[Node, Grid]:
    grids: dict[Node, Grid] = {}
    order = {node: number for number, node in enumerate(graph.nodes)}
    for group in (sorted(x, key=order.__getitem__) for x in _groups(graph)):
        limits, schemes = np.iinfo(dtype := group[0].dtype), [x.quantization for x in group]
        scale = max((float(x.scale.max()) for x in schemes if x and x.scale is not None), default=1)
        known = (z for x in group for z in _zero_points(graph, x) if limits.min <= z <= limits.max)
        grids.update(dict.fromkeys(group, Grid(scale, next(known, 0), dtype)))
    return grids
