"""Finds the two quantized ops that the compiler needs, in arithmetic that doesn't name them.

That is all of a module up to version 3 and of a saved graph up to version 5, and any body that a pass has changed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...ir import Graph, Node, ops
from ...ir.quantization import QuantType, Storage
from ...ir.quantized import GroupedMatmul
from ...ir.weight_types import bits_needed


def _types(graph: Graph, input_types: Mapping[str, Sequence[QuantType]]) -> dict[Node, QuantType]:
    """Returns those of the layers' operands, and of what was only moved to make them."""
    types: dict[Node, QuantType] = {}
    for node in reversed(graph.nodes):
        if isinstance(node, ops.Layer) and not node.is_float:
            types.update(zip(node.inputs, input_types.get(node.name, ()), strict=False))
        elif isinstance(node, ops.Movement) and (known := types.get(node)) and known.is_static:
            scales = node.scales_before(known.static_scale) or ()
            types.update(zip(node.moved, map(known.with_scale, scales), strict=False))
    return types


def _storage_cast(node: ops.Cast, out_type: QuantType | None) -> Node:
    """With no recorded type that still fits, only int8 is told from other casts."""
    if out_type and not (out_type.is_static and out_type.storage.dtype == node.dtype and out_type.fits(node.shape)):
        out_type = None
    levels, lowest = node.inputs[0], 0
    if isinstance(levels, ops.Subtract) and levels.inputs[1].is_const and not levels.inputs[1].rank:
        levels, lowest = levels.inputs[0], -levels.inputs[1].value.item()
    if levels.dtype != "int32" or not (out_type or (lowest and node.dtype == "int8")):
        return node
    if isinstance(levels, ops.Cast) and levels.inputs[0].dtype in ("float32", "int64"):
        levels = levels.inputs[0]
    return ops.StorageCast((levels,), out_type=out_type or QuantType(Storage()), lowest=lowest)


def _by_row(node: Node) -> Node:
    """Returns what it is the transpose of, which may be a reshape where an axis has one element."""
    return ops.transpose(node, (1, 0, 2))


def _with_constant(node: Node, shape: tuple[int, ...]) -> tuple[Node, np.ndarray | None]:
    """Returns a product's other operand, and its constant of `shape`, if it has one."""
    if isinstance(node, ops.Multiply) and node.inputs[1].is_const and node.inputs[1].shape == shape:
        return node.inputs[0], node.inputs[1].value
    return node, None


def _is_sum_of(totals: Node, data: Node) -> bool:
    match _by_row(totals) if totals.rank == 3 else None:
        case ops.Sum(axis=(2,), inputs=[ops.Cast(inputs=[source])]):
            return source is data
    return False


def _grouped_matmul(node: ops.Sum) -> Node:
    match node:
        case ops.Sum(axis=(0,), keepdims=False, inputs=[ops.Multiply(inputs=[ops.Cast(inputs=[sums]), factor])]):
            product, excess = sums.inputs if isinstance(sums, ops.Subtract) else (sums, None)
        case _:
            return node
    dtypes = [x.dtype for x in (*product.inputs, product, node)]
    if not (isinstance(product, ops.BatchMatmul) and dtypes == ["int8", "int8", "int32", "float32"]):
        return node
    data, weights = product.inputs
    if not (
        weights.is_const and weights.rank == data.rank == factor.rank == 3 and data.shape[0] == weights.dims[0] > 1
    ):
        return node
    data, shape = _by_row(data), (weights.dims[0], 1, weights.dims[2])
    scale, scales = _with_constant(factor, shape)
    totals, zero_points = _with_constant(excess, shape) if excess else (None, None)
    if totals and (zero_points is None or not _is_sum_of(totals, data)):
        return node
    if scale.rank != 3 or (scale := _by_row(scale)).shape != (*data.shape[:2], 1):
        return node
    if (bits := max(bits_needed(x) for x in (weights.value, zero_points) if x is not None)) > 8:
        return node
    weight_type = QuantType.of(
        np.ones(()) if scales is None else scales,
        0 if zero_points is None else zero_points.astype("int8"),
        Storage("int8", bits),
    )
    return GroupedMatmul((data, scale, weights), weight_type=weight_type, name=product.name)


def recover(graph: Graph, input_types: Mapping[str, Sequence[QuantType]] | None = None) -> Graph:
    """`input_types` has those of each layer's operands. Without them the scales stay unknown."""
    types = _types(graph, input_types or {})

    def visit(node: Node, inputs: list[Node]) -> Node:
        match new := node.with_inputs(inputs):
            case ops.Cast():
                return _storage_cast(new, types.get(node))
            case ops.Sum():
                return _grouped_matmul(new)
        return new

    return graph.rewrite(visit, keep=graph.inputs)
