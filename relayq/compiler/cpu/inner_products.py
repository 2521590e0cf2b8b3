"""Winograd's inner product (1968) trades half of the multiplies for twice as many adds, with the same result:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms each depend on one operand alone, so they are summed once, and the accumulators start from them.
Where a CPU has adders beside its multipliers, some rows of a tile take this form, which keeps both kinds busy.

Each factor is a word of two int16, and each sum of a datum and a weight must fit in int16. Accumulators may wrap.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer, Builder, Expr
from ...ir import Array
from .accumulators import across_lanes, new_accumulators
from .isa import MatmulKernel

# With five rows in eight, a Zen 5 takes this fraction of the plain time. With all rows, it takes 0.82.
_TRADING_ROWS, TIME_TAKEN = (0, 2, 4, 5, 7), 0.72


def trades(row: int) -> bool:
    """Tell whether that row of a register tile trades multiplies for adds."""
    return row % 8 in _TRADING_ROWS


def as_int16(words: Expr) -> Expr:
    return tir.reinterpret(words, tir.vector_dtype("int16", 2 * tir.lanes_of(words)))


def accumulate(
    b: Builder, micro: MatmulKernel, totals: Buffer, rows: Sequence[Sequence[Expr]], vectors: Sequence[Sequence[Expr]]
) -> None:
    """Write two k-iterations of a register tile. Each row and each vector of weights has an operand for both."""
    held = [list(map(b.let, weights)) for weights in vectors]
    for row, data in enumerate(rows):
        x0, x1 = map(b.let, data)
        for slot, (w0, w1) in enumerate(held, row * len(held)):
            for operands in [(x0 + w1, x1 + w0)] if trades(row) else [(x0, w0), (x1, w1)]:
                b.store(totals, slot, micro.multiply_add(tir.load(totals, slot), *operands), 1)


class RowTerm:
    """Sums the term that depends on one row of data alone."""

    def __init__(self, b: Builder, micro: MatmulKernel) -> None:
        self.b, self.micro, self.total = b, micro, new_accumulators(b, "int32", micro.lanes)

    def add(self, data: Expr) -> None:
        """Take the row's next vector of int16."""
        pairs = tir.reinterpret(data := self.b.let(data), tir.vector_dtype("uint64", self.micro.lanes // 2))
        # Each first word then meets the second, and each second word meets zero.
        seconds = tir.reinterpret(pairs >> tir.like(32, pairs), tir.dtype_of(data))
        self.b.store(self.total, 0, self.micro.multiply_add(tir.load(self.total, 0), data, seconds), 1)

    def result(self) -> Expr:
        return across_lanes(self.b, tir.tir.Add, self.total)


def weight_terms(weights: Array) -> Array:
    """Return minus the term that depends on the weights alone, for int16 ones of (..., word, channel, 2)."""
    products = np.multiply(weights[..., ::2, :, :], weights[..., 1::2, :, :], dtype="int32")
    return -products.sum(-3, dtype="int32").sum(-1, dtype="int32")
