"""Finds what to tell the user when a model can't be imported."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from onnx import NodeProto

from ...dialects import dialect
from ...dialects.tensor import NotFixed, Tensor
from ...ir import Graph, Node, ops
from ...ir.graph import topological
from ...ir.types import symbols_of
from .registry import Value

TVMS_ERRORS = ValueError, TypeError, RuntimeError


def last_line(error: Exception) -> str:
    return [type(error).__name__, *filter(str.strip, str(error).splitlines())][-1].strip().rstrip(".")


def shapes_to_give(error: BaseException, inputs: Sequence[Node]) -> str:
    """Return a sentence on the inputs whose shapes decide the value that `error` missed, if shapes alone do."""
    while error.__cause__:
        error = error.__cause__
    if not isinstance(error, NotFixed):
        return ""
    computed = topological([error.node], stop=lambda node: isinstance(node, ops.ShapeOf))
    shapes = {x for x in (error.node, *(x for node in computed for x in node.inputs)) if isinstance(x, ops.ShapeOf)}
    needed = symbols_of(ops.Tuple(tuple(x.inputs[0] for x in shapes)).type)
    if any(isinstance(x, ops.Var) for x in computed) or not needed <= symbols_of(ops.Tuple(tuple(inputs)).type):
        return ""
    names = [repr(x.name) for x in inputs if needed & symbols_of(x.type)]
    return f" Giving the shapes of {', '.join(names)} in `shape` may help." if names else ""


def first_that_tvm_refuses(
    inputs: Sequence[Node], nodes: Sequence[NodeProto], results: Sequence[Value]
) -> tuple[NodeProto, str] | None:
    """Return that node and TVM's reason. `nodes` come after their operands, and each has its first result."""
    reasons: dict[int, str] = {}

    def is_refused(last: int) -> bool:
        computed = [x.node for x in results[: last + 1] if isinstance(x, Tensor) and not x.is_const]
        try:
            dialect.write(Graph.of(inputs, computed))
        except TVMS_ERRORS as error:
            reasons[last] = last_line(error)
        return last in reasons

    first = bisect.bisect_left(range(len(nodes)), True, key=is_refused)
    return (nodes[first], reasons[first]) if first in reasons else None
