"""What an op's name says about it, for ops that have no record."""

from __future__ import annotations

from .node import Node

_DISCRETE = ("nms", "non_max", "valid_counts", "sort", "topk", "argm", "unique", "nonzero", "argwhere")
_BINARY = ("mod", "_divide", "_shift", "atan2", "log_add_exp", "power")
_SELECTING = ("argwhere", "nonzero", "unique", "strided_slice")


def is_discrete(node: Node) -> bool:
    """Whether its result jumps when its input barely moves."""
    return any(word in node.op_name for word in _DISCRETE)


def selects_elements(op: str) -> bool:
    """Whether no dimension of its result exceeds the number of elements in its first operand."""
    return op.endswith(_SELECTING)


def broadcasts(node: Node) -> bool:
    """Whether it is elementwise, on two operands."""
    return node.op_name.endswith(_BINARY) or node.op_name.startswith(("bitwise_", "logical_"))
