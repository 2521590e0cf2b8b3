"""Lets a program that runs only in this process read a large model's weights where they lie, with no packed copy."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ...ir import Array, Graph, Node, TensorType, ops
from ...ir.types import Type

# A packed copy makes a layer faster, and a smaller model has memory for one.
_LARGE_MODEL, _LARGE_MATRIX = 100_000_000, 1 << 16  # weights


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Borrowed(Node, op="borrowed"):
    array: Array  # contiguous

    def infer_type(self) -> Type:
        return TensorType(self.array.shape, str(self.array.dtype))


def _is_worth_borrowing(x: Node) -> bool:
    return x.is_const and x.is_float and x.rank == 2 and x.size >= _LARGE_MATRIX and x.value.flags.forc


def borrow_weights(graph: Graph) -> Graph:
    """Borrow the large weights of dense layers and embedding tables, if the model is large."""
    if sum(x.size for x in graph.nodes if x.is_const) < _LARGE_MODEL:
        return graph

    @functools.cache
    def borrowed(matrix: Node, is_transposed: bool) -> Node:
        if (array := matrix.value.T if is_transposed else matrix.value).flags.c_contiguous:
            return Borrowed((), array=array)
        return ops.swap_last_axes(Borrowed((), array=array.T))

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.Dense) and node.rank > 1 and _is_worth_borrowing(inputs[1]):
            return ops.BatchMatmul((inputs[0], borrowed(inputs[1], True)), out_dtype=node.dtype, name=node.name)
        if isinstance(node, ops.Take) and _is_worth_borrowing(inputs[0]):
            inputs[0] = borrowed(inputs[0], False)
        return node.with_inputs(inputs)

    return graph.rewrite(visit)
