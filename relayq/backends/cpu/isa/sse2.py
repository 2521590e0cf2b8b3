"""SSE2, which every x86-64 CPU has: pmaddwd, on operands widened to 16 bits.

It also serves the CPUs before AVX2. SSSE3's pmaddubsw would take as many multiplies, and can saturate.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....graph import Array
from .x86 import X86


class Sse2(X86):
    """A vector of data holds four pairs. It turns by one pair for each part, which needs no second register."""

    name = "sse2"
    features = ("sse2",)
    weight_dtype = "int16"
    depth = 8
    parts = 4
    cycles = 2.2
    latency = 4
    scratch_registers = 2
    word_cycles = 0.65

    def arrange_weights(self, weights: Array) -> Array:
        pairs = weights.reshape(*weights.shape[:-1], 4, 2)
        part, column = np.indices((4, 4))
        return pairs[..., column, (column + part) % 4, :].reshape(weights.shape)

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        return tir.cast(tir.load(buffer, positions[0], self.depth), "int16")

    def next_part(self, data: Expr) -> Expr:
        return tir.reinterpret(tir.shuffle([tir.reinterpret(data, "int32x4")], [1, 2, 3, 0]), "int16x8")

    def multiply_add(self, sums: Expr, data: Expr, weights: Expr) -> Expr:
        return self.multiply_add_words(sums, data, weights)
