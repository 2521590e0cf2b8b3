"""Gives back the leading axes that Relay flattens for a product, so that what follows the product can fuse."""

from __future__ import annotations

from dataclasses import replace

from ....ir import Graph, Node, Shape, dims, ops


def _merged_axes(node: Node) -> Shape | None:
    """Return the leading axes that `node` joins into one dynamic axis, if it is a reshape that does only that."""
    if not isinstance(node, ops.Reshape) or not node.rank or isinstance(node.shape[0], int):
        return None
    source = node.inputs[0].shape
    count = len(source) - node.rank + 1
    return source[:count] if count > 1 and source[count:] == node.shape[1:] else None


def _keeps_rows(node: Node) -> bool:
    is_over_rows = isinstance(node, ops.Reduction) and node.keepdims and node.axis == (node.rank - 1,) != (0,)
    return is_over_rows or isinstance(node, ops.Elementwise) or (isinstance(node, ops.Dense) and node.has_matrices)


def unflatten_rows(graph: Graph) -> Graph:
    """Move each reshape that joins leading axes past the ops that work by rows, until it meets its inverse."""

    def spread(x: Node, node: Node, leading: Shape) -> Node:
        spans_rows = x.rank == node.rank and dims.are_equal(x.shape[0], node.shape[0]) and not x.is_const
        return ops.reshape(x, (*leading, *x.shape[1:])) if spans_rows else x

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.Reshape):
            return ops.reshape(inputs[0], node.newshape)
        leading = (
            next(filter(None, (_merged_axes(x) for x in inputs if x.is_tensor and x.rank == node.rank)), None)
            if _keeps_rows(node)
            else None
        )
        if leading is None or not dims.are_equal(dims.product(leading), node.shape[0]):
            return ops.rebuild(node, inputs)
        operands = [spread(x, node, leading) for x in inputs]
        if isinstance(node, ops.Reduction):
            return ops.reshape(replace(node, inputs=tuple(operands), axis=(operands[0].rank - 1,)), node.shape)
        return ops.reshape(node.with_inputs(operands), node.shape)

    return graph.rewrite(visit)
