"""Finds the rows of its operands that an op needs for some rows of its result, along the outermost axis."""

from __future__ import annotations

from typing import NamedTuple

from ....ir import Mismatch, Node, ops


class TileRows(NamedTuple):
    """Selects, for a tile of `n` rows that starts at `s`, `scale * n + extra` rows from `scale * s + offset`."""

    scale: int = 1
    offset: int = 0
    extra: int = 0


def row_axis(node: Node) -> int:
    return next((axis for axis, extent in enumerate(node.dims) if extent > 1), 0)


def row_count(node: Node) -> int:
    return node.dims[row_axis(node)] if node.rank else 1


def operand_rows(node: Node, rows: TileRows) -> list[TileRows | None] | Mismatch:
    """Return the rows of each operand that `rows` of the result need, or None for one that is needed whole."""
    if not all(x.is_tensor and x.is_static for x in (node, *node.inputs)) or row_count(node) == 1:
        return Mismatch(f"{node.op_name} on a dynamic shape or a single row")
    axis, (data, *others) = row_axis(node), node.inputs
    whole, has_same_rows = [None] * len(others), row_count(data) == row_count(node)
    match node:
        case ops.Elementwise():
            return [rows if (*[1] * node.rank, *x.dims)[axis - node.rank] > 1 else None for x in node.inputs]
        case ops.Reshape() if has_same_rows:
            return [rows]
        case ops.Reduction() if has_same_rows and row_axis(data) not in node.axis:
            return [rows]
        case ops.Dense() | ops.RmsNorm() if axis < node.rank - 1:
            return [rows, *whole]
        case ops.Pad() if row_axis(data) == axis and row_count(data) > 1:
            return [rows._replace(offset=rows.offset - node.pad_width[axis][0])]
        case ops.Window() if axis == 0:
            return [rows, *whole]
        case ops.Window() if axis == 1 and not any(node.padding):
            stride, span = node.strides[0], node.spans[0]
            return [TileRows(rows.scale * stride, rows.offset * stride, (rows.extra - 1) * stride + span), *whole]
    return Mismatch(f"{node.op_name}, whose rows can't be computed apart")
