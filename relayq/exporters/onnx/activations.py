"""Spells activation functions as the runtimes' optimizers expect, wherever their constants were folded to."""

from __future__ import annotations

import math

import numpy as np

from ...ir import Array, Node, ops
from .assembly import Value, call, floats
from .plain import scaled
from .sums import SumReader


def _line(sums: SumReader, node: Node) -> tuple[Node, float, float] | None:
    """The `x`, `a` and `b` of `a * x + b`."""
    total = sums.operand(node)
    if len(total.terms) != 1:
        return None
    [(x, factor)] = total.terms.items()
    return (x, factor.item(), total.offset.item()) if factor.size == total.offset.size == 1 else None


def gelu(sums: SumReader, node: Node, factor: Array) -> Value | None:
    """`factor` times the node, if it is a multiple of that."""
    if not isinstance(node, ops.Multiply):
        return None
    for data, gate in (node.inputs, node.inputs[::-1]):
        match _line(sums, data), _line(sums, gate):
            case (x, a, 0), (ops.Erf() as erf, b, c) if math.isclose(b, c, rel_tol=1e-6):
                inner = _line(sums, erf.inputs[0])
                if inner and inner[0] is x and np.allclose(inner[1:], (0.5**0.5, 0), 1e-6, 0):
                    doubled = call("Mul", x, call("Add", call("Erf", call("Div", x, floats(2**0.5))), floats(1)))
                    return scaled(call("Mul", doubled, floats(0.5)), 2 * a * b * factor)
    return None
