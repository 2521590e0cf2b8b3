"""Gives each matmul in groups the form that its kernels take."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .. import dims, ops
from ..dims import Dim
from ..graph import Graph
from ..intervals import interval
from ..node import Node
from ..quantized import GroupedMatmul
from ..types import Array, TensorType, Type

SHORTEST_GROUP, LONGEST_GROUP = 8, 256


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedDense(ops.Op):
    """Its operands are the data, as (*rows, group, element), and the scale and the sum of each such group.

    The weights are (group, element, output), and their scales and zero points (group, 1, output).
    """

    weights: Node
    scales: Node | None
    zero_points: Node | None
    bits: int  # of each weight and zero point
    table: Node | None = None  # the same weights as (output, element), if they are an embedding table too
    scale_table: Node | None = None  # and then their scales, as (output, group)

    own_names = ("grouped_dense",)

    def infer_type(self) -> Type:
        return TensorType((*self.inputs[0].shape[:-2], self.weights.dims[2]), "float32")

    @property
    def macs(self) -> Dim:
        return dims.product(self.shape[:-1]) * self.weights.size

    def reference(self, args: Sequence[Array]) -> Array:
        weights = self.weights.value - (self.zero_points.value if self.zero_points else 0.0)
        return np.einsum("...ge,geo->...o", args[0] * args[1], weights * (self.scales.value if self.scales else 1))

    def with_rows(self, rows: Sequence[Dim]) -> Node:
        return self.with_inputs([ops.reshape(x, (*rows, *x.shape[-2:])) for x in self.inputs])


def _has_kernel(node: GroupedMatmul) -> bool:
    data, _, weights = node.inputs
    # Some instruction sets negate the data, which the lowest int8 doesn't survive.
    fits = weights.dims[1] % SHORTEST_GROUP == 0 and weights.dims[1] <= LONGEST_GROUP
    return fits and weights.is_const and interval(data)[0] > -128


def fuse_groups(graph: Graph) -> Graph:
    @functools.cache
    def signed(data: Node) -> tuple[Node, Node]:
        """Spelled out, it stays int8 on a CPU whose other layers take uint8."""
        data = data.decomposed() if isinstance(data, ops.StorageCast) else data
        return data, ops.reduce(ops.Sum, ops.cast(data, "int32"), [2])

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if isinstance(new, ops.Reshape) and isinstance(layer := inputs[0], GroupedDense):
            # What follows can then fuse with it.
            keeps_rows = new.rank > 1 and new.shape[-1] == layer.shape[-1] and graph.has_one_use(node.inputs[0])
            return layer.with_rows(new.shape[:-1]) if keeps_rows else new
        if not isinstance(new, GroupedMatmul):
            return new
        if not _has_kernel(new):
            return new.decomposed()
        (data, totals), scales, zero_points = signed(inputs[0]), new.weight_scales, new.weight_zero_points
        return GroupedDense(
            (data, inputs[1], totals),
            weights=inputs[2],
            scales=None if scales is None else ops.const(scales, "float32"),
            zero_points=None if zero_points is None else ops.const(zero_points, "int32"),
            bits=new.weight_type.storage.bits,
            name=new.name,
        )

    return graph.rewrite(visit)
