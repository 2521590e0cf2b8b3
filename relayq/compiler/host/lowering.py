"""Replaces each host op by a call of its kernel, on operands in the layout and the dtypes that the kernel takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ...ir import Dim, Graph, Node, Shape, TensorType, dims, ops
from . import regions, sorting, suppression, updates, writer

_KERNELS: dict[type[Node], Callable[..., None]] = {
    ops.TopK: sorting.write_top_k,
    ops.CumSum: updates.write_cumulative,
    ops.CumProd: updates.write_cumulative,
    ops.Scatter: updates.write_scatter,
    ops.NonMaxSuppression: suppression.write_suppression,
    ops.RoiAlign: regions.write_roi_align,
    ops.RoiPool: regions.write_roi_pool,
}


def _wide(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def _call(node: Node, inputs: Sequence[Node], shape: Shape) -> Node:
    operands, declared = tuple(ops.cast(x, _wide(x.dtype)) for x in inputs), TensorType(shape, _wide(node.dtype))
    write = functools.partial(_KERNELS[type(node)], node)
    function = writer.function([*operands, ops.Var((), declared=declared)], write)
    label = node.op.removeprefix("relayq.")
    return ops.cast(
        ops.PrimFuncCall(operands, function=function, declared=declared, label=label, name=node.name), node.dtype
    )


def _leading_length(user: Node, order: ops.TopK) -> Dim | None:
    """Return how many of the best `user` reads, if it reads no others."""
    if isinstance(user, ops.StridedSlice):
        part = user.ranges[order.axis]
        return user.shape[order.axis] if part is not None and (part.start, part.step) == (0, 1) else None
    return None


def _top_k(node: ops.TopK, x: Node, count: Dim) -> Node:
    order = [*(axis for axis in range(x.rank) if axis != node.axis), node.axis]
    rows = ops.transpose(x, order)
    return ops.transpose(_call(node, [rows], (*rows.shape[:-1], count)), [*map(order.index, range(x.rank))])


def lower_host_ops(graph: Graph) -> Graph:
    """The graph's shapes must be resolved."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.TopK):
            # A dynamic count is written as a slice of a whole sort.
            count = (
                _leading_length(graph.users[node][0], node) if graph.has_one_use(node) and graph.users[node] else None
            )
            length = node.shape[node.axis]
            return _top_k(node, inputs[0], length if count is None else dims.combine("min", count, length))
        if isinstance(node, ops.OnRegions):
            count, channels, *plane = node.shape
            operands = [ops.transpose(inputs[0], (0, 2, 3, 1)), inputs[1]]
            return ops.transpose(_call(node, operands, (count, *plane, channels)), (0, 3, 1, 2))
        return _call(node, inputs, node.shape) if isinstance(node, ops.HostOp) else node.with_inputs(inputs)

    return graph.rewrite(visit)
