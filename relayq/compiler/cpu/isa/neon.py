"""NEON without sdot has only widening multiplies, smull and smlal, for both bytes and int16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array
from .instruction_set import InstructionSet
from .micro_kernels import DepthwiseKernel, opaque
from .rotating import Rotating


class Sadalp(Rotating):
    """smull and smlal add two byte products in int16, and sadalp adds pairs of those to the accumulator.

    A part takes two turns, one in each half of a vector.
    """

    parts = 2
    cycles = 4.0
    data_cycles = 2.0
    scratch_registers: ClassVar[int] = 14
    most_vectors = 3

    def split_weights(self, weights: Array) -> tuple[Array, Array | None]:
        """Only twice -128 * -128 overflows, so the second such weight waits for an extra k-iteration."""
        turns = weights.reshape(*weights.shape[:-1], 2, 2, 2)
        remainder = np.zeros_like(turns)
        remainder[..., 1, :] = turns[..., 1, :] * (turns == -128).all(-2)
        return (turns - remainder).reshape(weights.shape), remainder.reshape(weights.shape)

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        pairs = tir.reinterpret(tir.load(buffer, positions[0], self.depth), "int16x4")
        # The fence keeps it in one register, for smull and smlal2. LLVM would keep each half in its own.
        return opaque(tir.reinterpret(tir.shuffle([pairs], [0, 1, 2, 3, 1, 0, 3, 2]), "int8x16"))

    def rotated(self, data: Expr, part: int) -> Expr:
        return opaque(tir.reinterpret(tir.shuffle([tir.reinterpret(data, "int32x4")], [1, 0, 3, 2]), "int8x16"))

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        lower, upper = (
            tir.cast(tir.shuffle([data], half), "int16") * tir.cast(tir.shuffle([weights], half), "int16")
            for half in (range(8), range(8, 16))
        )
        return self.add_pairs(accumulator, lower + upper)

    def add_pairs(self, accumulator: Expr, products: Expr) -> Expr:
        return accumulator + tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.saddlp", products)


class Smlal(Rotating):
    """smlal multiplies four int16 weights by one lane of the data, so rotating the data costs no instruction.

    A part takes two elements of a row, whose eight weights one instruction widens.
    """

    activations = ("int16",)
    depth = 4
    parts = 2
    cycles = 4.0
    scratch_registers = 4
    instruction: ClassVar[str] = "llvm.aarch64.neon.smull"

    def arrange_weights(self, weights: Array) -> Array:
        return weights.swapaxes(-1, -2).reshape(weights.shape)

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        return tir.load(buffer, positions[0], self.depth)

    def load_weights(self, buffer: Buffer, position: Expr, count: int) -> Expr:
        # Without the fence, LLVM would widen each half by itself.
        return opaque(tir.cast(tir.load(buffer, position, count), "int16"))

    def rotated(self, data: Expr, part: int) -> Expr:
        return tir.shuffle([data], [2, 3, 0, 1])

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        for lane in range(2):
            operands = tir.shuffle([weights], range(4 * lane, 4 * lane + 4)), tir.shuffle([data], [lane] * 4)
            accumulator = opaque(accumulator + tir.llvm_intrinsic("int32x4", self.instruction, *operands))
        return accumulator


class SmlalDepthwise(DepthwiseKernel):
    activations = ("int8", "int16")

    def widen_weights(self, weights: Array) -> Array:
        """LLVM then multiplies with smlal, which most cores issue twice as often as a 32-bit mla."""
        return weights[..., 0].astype("int16")


class Vpadal(Sadalp):
    scratch_registers = 7

    def add_pairs(self, accumulator: Expr, products: Expr) -> Expr:
        return tir.llvm_intrinsic("int32x4", "llvm.arm.neon.vpadals", accumulator, products)


class Vmlal(Smlal):
    instruction = "llvm.arm.neon.vmulls"


NEON = InstructionSet("neon", ("aarch64",), ("neon",), (Sadalp, Smlal, SmlalDepthwise), registers=32)
NEON_32 = InstructionSet("neon-32", ("arm",), ("neon",), (Vpadal, Vmlal, SmlalDepthwise))
