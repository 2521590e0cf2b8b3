"""Rotates each group by a Hadamard matrix, which spreads outliers out, as in QuaRot (Ashkboos et al., 2024).

The input and the weights of a layer are rotated alike, so their product stays the same.
"""

from __future__ import annotations

import functools

import numpy as np

from .. import ops
from ..node import Node, QuantizedOp
from ..types import Array, Type


@functools.cache
def hadamard(size: int) -> Array:
    """Returns Sylvester's matrix of signs. It is symmetric, and its square is `size` times the identity."""
    return (
        np.ones((1, 1), "float32")
        if size == 1
        else np.kron(np.array([[1, 1], [1, -1]], "float32"), hadamard(size // 2))
    )


def signs(size: int) -> Array:
    """Returns what multiplies a group first, so that a mean of all its elements doesn't end up in a single one."""
    return np.array([(-1) ** (n & n >> 1 & 0x55).bit_count() for n in range(size)], "float32")


class Hadamard(QuantizedOp, op="relayq.hadamard"):
    """Multiplies (row, group, element) by factors of (group, element), and then each group by `hadamard`."""

    def infer_type(self) -> Type:
        return self.inputs[0].type

    def decomposed(self) -> Node:
        x, factors = self.inputs
        return ops.dense(ops.multiply(x, factors), ops.const(hadamard(factors.dims[1])))
