"""Finds a linear or cubic resize along one axis, and makes it one op that stores none of the rows that it gathers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ir import Array, Graph, Node, TensorType, ops
from ...ir.types import Type


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Interpolation(ops.Op):
    """Computes a sum of `take(data, indices) * weights`. After the data come the two vectors of each term."""

    axis: int

    own_names = ("interpolation",)

    def infer_type(self) -> Type:
        data, indices, *_ = self.inputs
        return TensorType((*data.shape[: self.axis], *indices.shape, *data.shape[self.axis + 1 :]), data.dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        terms = (
            args[0].take(indices, self.axis, mode="clip") * weights.reshape(-1, *[1] * (self.rank - 1 - self.axis))
            for indices, weights in zip(args[1::2], args[2::2], strict=True)
        )
        return functools.reduce(np.add, terms)

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return replace(self, inputs=tuple(inputs), axis=order.index(self.axis))


def _as_interpolation(node: Node) -> Interpolation | None:
    if not isinstance(node, ops.Multiply):
        return node if isinstance(node, Interpolation) else None
    rows, weights = node.inputs
    if not (isinstance(rows, ops.Take) and rows.inputs[1].rank == 1 and rows.type == node.type and node.is_float):
        return None
    count, inner = rows.shape[rows.axis], (1,) * (rows.rank - 1 - rows.axis)
    if (1,) * (rows.rank - weights.rank) + weights.shape != (*[1] * rows.axis, count, *inner):
        return None
    return Interpolation((*rows.inputs, ops.reshape(weights, (count,))), axis=rows.axis, name=node.name)


def fuse_interpolation(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not (isinstance(new, ops.Add) and all(map(graph.has_one_use, node.inputs))):
            return new
        first, last = map(_as_interpolation, inputs)
        # One term at a time, so that they are added in the same order.
        if not (first and last and isinstance(inputs[1], ops.Multiply)):
            return new
        if (first.inputs[0], first.axis, first.type) != (last.inputs[0], last.axis, last.type):
            return new
        fused = replace(first, inputs=(*first.inputs, *last.inputs[1:]))
        return fused if has_kernel(fused) else new

    return graph.rewrite(visit)
