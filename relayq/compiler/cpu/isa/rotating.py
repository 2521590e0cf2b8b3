"""These micro-kernels are for instruction sets that can't load and broadcast their data for the cost of a load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ....compat.tir import Builder, Expr
from ....ir import Array
from .micro_kernels import MatmulKernel, Operands, Weights


class HoldingRows(MatmulKernel):
    """The rows stay in registers while the weights pass, which pays where a row's data takes work to prepare."""

    def rotated(self, data: Expr, part: int) -> Expr:
        """Return the data of `part`, given that of the part before."""
        return data

    def operands(self, b: Builder, rows: Iterable[Expr], vectors: Sequence[Weights]) -> Iterator[Operands]:
        held = list(map(b.let, rows))
        for part in range(self.parts):
            held = [b.let(self.rotated(data, part)) for data in held] if part else held
            for vector, load in enumerate(vectors):
                weights = b.let(load(part))
                for row, data in enumerate(held):
                    yield row, vector, data, weights

    def most_rows(self, registers: int, vectors: int) -> int:
        return (registers - self.scratch_registers) // (vectors + 1) * self.rows


class Rotating(HoldingRows):
    """A k-iteration loads a row's data once, and rotates it in its register until each element has met every column.

    By default it loads four pairs, and at turn `t`, column `c` meets pair `c ^ t`.
    """

    depth: ClassVar[int] = 8

    def arrange_weights(self, weights: Array) -> Array:
        pairs = weights.reshape(*weights.shape[:-1], 4, 2)
        turn, column = np.indices((4, 4))
        return pairs[..., column, column ^ turn, :].reshape(weights.shape)
