"""Micro-kernels for instruction sets that can't load and broadcast their data in one instruction."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ....compat.tir import Builder, Expr
from ....ir import Array
from .base import MicroKernel, Operands, Weights


class Rotating(MicroKernel, ABC):
    """A step loads four pairs of data, one for each column, and turns them in their register until each has met all.

    At turn `t`, column `c` meets pair `c ^ t`.
    """

    depth = 8

    @abstractmethod
    def rotated(self, data: Expr, part: int) -> Expr:
        """The data of `part`, from that of the part before."""

    def arrange_weights(self, weights: Array) -> Array:
        pairs = weights.reshape(*weights.shape[:-1], 4, 2)
        turn, column = np.indices((4, 4))
        return pairs[..., column, column ^ turn, :].reshape(weights.shape)

    def operands(self, b: Builder, rows: Iterable[Expr], vectors: Sequence[Weights]) -> Iterator[Operands]:
        """The rows stay in registers while the weights pass by."""
        held = list(map(b.let, rows))
        for part in range(self.parts):
            held = [b.let(self.rotated(data, part)) for data in held] if part else held
            for vector, load in enumerate(vectors):
                weights = b.let(load(part))
                for row, data in enumerate(held):
                    yield row, vector, data, weights

    def most_rows(self, registers: int, vectors: int) -> int:
        return (registers - self.scratch_registers) // (vectors + 1)
