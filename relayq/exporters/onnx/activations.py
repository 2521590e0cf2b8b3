"""Writes float arithmetic as the runtimes' optimizers expect, wherever its constants were folded to."""

from __future__ import annotations

import math

import numpy as np

from ...ir import Array, Graph, Node, ops
from .assembly import Value, call, floats
from .plain import scaled

_LARGEST = 1e30  # beyond this a constant is a mask


def _factored(graph: Graph, node: Node) -> tuple[Node, Array]:
    """Returns what a run of products by constants starts from, and their product, as far as float32 holds that."""
    x, factor = node, np.ones(())
    while isinstance(x, ops.Multiply) and (x is node or graph.has_one_use(x)):
        data, constant = sorted(x.inputs, key=lambda operand: operand.is_const)
        if not constant.is_const or data.shape != x.shape:
            break
        product = factor * constant.value.astype("float64")
        if not ((np.abs(product) > 1 / _LARGEST) & (np.abs(product) < _LARGEST)).all():
            break
        x, factor = data, product
    return x, factor


def _line(graph: Graph, node: Node) -> tuple[Node, float, float]:
    """Returns the `x`, `a` and `b` of `a * x + b`, for scalars."""
    if not (isinstance(node, ops.Add | ops.Multiply) and graph.has_one_use(node)):
        return node, 1, 0
    data, constant = sorted(node.inputs, key=lambda operand: operand.is_const)
    if not constant.is_const or constant.size != 1 or data.shape != node.shape:
        return node, 1, 0
    (x, a, b), number = _line(graph, data), constant.value.item()
    return (x, a, b + number) if isinstance(node, ops.Add) else (x, a * number, b * number)


def _gelu(graph: Graph, node: Node, factor: Array) -> Value | None:
    """Returns `factor` times the node, if that is a multiple of a GELU."""
    if not isinstance(node, ops.Multiply):
        return None
    for data, gate in (node.inputs, node.inputs[::-1]):
        match _line(graph, data), _line(graph, gate):
            case (x, a, 0), (ops.Erf() as erf, b, c) if math.isclose(b, c, rel_tol=1e-6):
                inner = _line(graph, erf.inputs[0])
                if inner[0] is x and np.allclose(inner[1:], (0.5**0.5, 0), 1e-6, 0):
                    doubled = call("Mul", x, call("Add", call("Erf", call("Div", x, floats(2**0.5))), floats(1)))
                    return scaled(call("Mul", doubled, floats(0.5)), 2 * a * b * factor)
    return None


def hard_sigmoid(graph: Graph, node: ops.Clip) -> Value | None:
    """OpenVINO computes its separate ops wrongly after a DequantizeLinear. None is for any other clip."""
    (x, a, b), top = _line(graph, node.inputs[0]), node.a_max
    if node.a_min or not b or not 0 < top < math.inf:
        return None
    return scaled(call("HardSigmoid", x, alpha=float(a / top), beta=float(b / top)), np.array(top))


def multiple(graph: Graph, node: Node) -> Value | None:
    """Makes a run of constant factors one, since each costs a runtime a pass over the tensor. None changes nothing."""
    x, factor = _factored(graph, node)
    if x is node:
        return _gelu(graph, x, factor)
    # A GELU that has other readers is written once, for all of them.
    folded = _gelu(graph, x, factor) if graph.has_one_use(x) else None
    return folded or scaled(x, factor)
