"""NEON without sdot: smull and smlal add two byte products in 16 bits, and sadalp adds pairs of those to the sums."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array
from .arm import Arm
from .base import opaque
from .rotating import Rotating


class Neon(Rotating, Arm):
    """A part takes two turns, one in each half of a vector."""

    name = "neon"
    features = ("neon",)
    parts = 2
    cycles = 4.0
    data_cycles = 2.0
    scratch_registers = 14
    most_vectors = 3

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Only twice -128 * -128 overflows, so the second such weight waits for an extra step."""
        halves = weights.reshape(*weights.shape[:-1], 2, 2, 2)
        remainder = np.zeros_like(halves)
        remainder[..., 1, :] = halves[..., 1, :] * (halves == -128).all(-2)
        return (halves - remainder).reshape(weights.shape), remainder.reshape(weights.shape)

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        pairs = tir.reinterpret(tir.load(buffer, positions[0], self.depth), "int16x4")
        # Whole, it is one register for smull and smlal2. LLVM would keep its halves in two.
        return opaque(tir.reinterpret(tir.shuffle([pairs], [0, 1, 2, 3, 1, 0, 3, 2]), "int8x16"))

    def rotated(self, data: Expr, part: int) -> Expr:
        return opaque(tir.reinterpret(tir.shuffle([tir.reinterpret(data, "int32x4")], [1, 0, 3, 2]), "int8x16"))

    def multiply_add(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        lower, upper = (
            tir.cast(tir.shuffle([data], half), "int16") * tir.cast(tir.shuffle([weights], half), "int16")
            for half in (range(8), range(8, 16))
        )
        return self.add_pairs(sums, lower + upper)

    def add_pairs(self, sums: Expr, products: Expr) -> Expr:
        return sums + tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.saddlp", products)


class Neon32(Neon):
    name = "neon-32"
    architectures = ("arm",)
    registers = 16
    scratch_registers = 7

    def add_pairs(self, sums: Expr, products: Expr) -> Expr:
        return tir.llvm_intrinsic("int32x4", "llvm.arm.neon.vpadals", sums, products)
