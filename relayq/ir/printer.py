"""Prints a graph as text, one op to a line."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .node import Node, Op
from .ops import TupleGetItem
from .quantization import QuantType, summary

_VALUES_SHOWN = 4


def _constant(node: Node) -> str:
    is_short = node.size <= _VALUES_SHOWN and not node.quantization
    return f"{node.dtype}({node.value.tolist()})" if is_short else f"const {node.type}"


def _attribute(value: object) -> str:
    if isinstance(value, tuple) and any(isinstance(x, np.ndarray) for x in value):
        return f"({', '.join(map(summary, value))})"
    return (
        f"{{{value}}}"
        if isinstance(value, QuantType)
        else summary(value)
        if isinstance(value, np.ndarray)
        else str(value)
    )


def text(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> str:
    labels = {node: f"%{number}" for number, node in enumerate(x for x in nodes if not x.is_const)}

    def label(node: Node) -> str:
        return labels.get(node) or _constant(node)

    def named(line: str, node: Node) -> str:
        return f"  {line}: {node.type}" + (f"  # {node.name!r}" if node.name else "")

    def call(node: Node) -> str:
        attrs = node.attrs if isinstance(node, Op | TupleGetItem) else {}
        shown = (f"{key}={_attribute(x)}" for key, x in attrs.items() if x is not node.quantization and key != "dtype")
        op = f"opaque {node.op_name}" if node.op != node.op_name else node.op
        return named(f"{label(node)} = {op}({', '.join([*map(label, node.inputs), *shown])})", node)

    lines = [*(named(f"{label(x)} = input", x) for x in inputs), *(call(x) for x in nodes if not x.is_leaf)]
    return "\n".join(["graph {", *lines, f"  return {', '.join(map(label, outputs))}", "}"])
