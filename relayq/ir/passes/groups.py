"""Finds a dense layer whose input is in groups, and makes it one op that stores no group's sums."""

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
from ..types import Array, TensorType, Type
from ..weight_types import bits_needed

SHORTEST_GROUP, _LONGEST_GROUP = 8, 256


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedDense(ops.Op):
    """Its operands are the data, as (*rows, group, element), and the scale and the sum of each such group.

    The weights are (group, element, output), and their scales and zero points (group, 1, output).
    """

    weights: Node
    scales: Node | None
    zero_points: Node | None
    table: Node | None = None  # the same weights as (output, element), if they are an embedding table too

    own_names = ("grouped_dense",)

    def infer_type(self) -> Type:
        return TensorType((*self.inputs[0].shape[:-2], self.weights.dims[2]), "float32")

    @property
    def macs(self) -> Dim:
        return dims.product(self.shape[:-1]) * self.weights.size

    @functools.cached_property
    def bits(self) -> int:
        """The width of the signed integers that hold the weights and their zero points."""
        return max(bits_needed(x.value) for x in (self.weights, self.zero_points) if x)

    def reference(self, args: Sequence[Array]) -> Array:
        weights = self.weights.value - (self.zero_points.value if self.zero_points else 0.0)
        return np.einsum("...ge,geo->...o", args[0] * args[1], weights * (self.scales.value if self.scales else 1))

    def with_rows(self, rows: Sequence[Dim]) -> Node:
        return self.with_inputs([ops.reshape(x, (*rows, *x.shape[-2:])) for x in self.inputs])


class _NoMatch(Exception):
    pass


def _operands(node: Node, kind: type[Node]) -> Sequence[Node]:
    if not isinstance(node, kind):
        raise _NoMatch
    return node.inputs


def _by_row(node: Node) -> Node:
    """What it is the transpose of. Where an axis has one element, it may be spelled as a reshape."""
    if node.rank != 3:
        raise _NoMatch
    return ops.transpose(node, (1, 0, 2))


def _with_table(node: Node, shape: tuple[int, ...]) -> tuple[Node, Node | None]:
    """A product's other operand, and its constant for each group and output, if it has one."""
    if isinstance(node, ops.Multiply) and node.inputs[1].is_const and node.inputs[1].shape == shape:
        return node.inputs[0], node.inputs[1]
    return node, None


def _is_sum_of(totals: Node, data: Node) -> bool:
    return isinstance(totals, ops.Sum) and totals.axis == (2,) and _operands(totals.inputs[0], ops.Cast)[0] is data


def _grouped(total: ops.Sum) -> GroupedDense:
    """As `numerics.groups` spells it."""
    widened, factor = _operands(total.inputs[0], ops.Multiply)
    [sums] = _operands(widened, ops.Cast)
    product, excess = sums.inputs if isinstance(sums, ops.Subtract) else (sums, None)
    data, weights = _operands(product, ops.BatchMatmul)
    if not (
        weights.is_const
        and weights.rank == 3
        and (data.dtype, weights.dtype, product.dtype) == ("int8", "int8", "int32")
    ):
        raise _NoMatch
    (count, size, outputs), data, zero_points = weights.dims, _by_row(data), None
    scale, scales = _with_table(factor, (count, 1, outputs))
    if excess:
        totals, zero_points = _with_table(excess, (count, 1, outputs))
        if not (zero_points and _is_sum_of(_by_row(totals), data) and bits_needed(zero_points.value) <= 8):
            raise _NoMatch
    fits = size % SHORTEST_GROUP == 0 and size <= _LONGEST_GROUP and total.dtype == "float32"
    # Some instruction sets negate the data, which the lowest int8 doesn't survive.
    if not (
        fits
        and data.shape[1] == count
        and (scale := _by_row(scale)).shape == (*data.shape[:2], 1)
        and interval(data)[0] > -128
    ):
        raise _NoMatch
    totals = ops.reduce(ops.Sum, ops.cast(data, "int32"), [2])
    return GroupedDense(
        (data, scale, totals), weights=weights, scales=scales, zero_points=zero_points, name=product.name
    )


def recognize(node: Node) -> GroupedDense | None:
    """If it is the sum over such a layer's groups."""
    if not (isinstance(node, ops.Sum) and node.axis == (0,) and not node.keepdims):
        return None
    try:
        return _grouped(node)
    except _NoMatch:
        return None


def fuse_groups(graph: Graph) -> Graph:
    @functools.cache
    def signed(data: Node) -> tuple[Node, Node]:
        """Spelled out, it stays int8 on a CPU whose other layers take uint8."""
        data = data.decomposed() if isinstance(data, ops.Quantize) else data
        return data, ops.reduce(ops.Sum, ops.cast(data, "int32"), [2])

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if isinstance(new, ops.Reshape) and isinstance(layer := inputs[0], GroupedDense):
            # What follows can then fuse with it.
            keeps_rows = new.rank > 1 and new.shape[-1] == layer.shape[-1] and graph.has_one_use(node.inputs[0])
            return layer.with_rows(new.shape[:-1]) if keeps_rows else new
        if not (found := recognize(new)):
            return new
        data, totals = signed(found.inputs[0])
        return found.with_inputs([data, found.inputs[1], totals])

    return graph.rewrite(visit)
