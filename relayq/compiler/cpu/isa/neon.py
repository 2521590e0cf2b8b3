"""NEON without sdot has only widening multiplies, smull and smlal, for both bytes and int16."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array
from .instruction_set import InstructionSet
from .micro_kernels import DepthwiseKernel, GroupKernel, opaque, weights_of_up_to
from .rotating import Rotating


def two_words(buffer: Buffer, position: Expr) -> Expr:
    """Load eight bytes as two lanes. Without the fence, LLVM would load and broadcast each lane by itself."""
    return opaque(tir.reinterpret(tir.load(buffer, position, 8), "int32x2"))


def word_in_every_lane(words: Expr, word: int) -> Expr:
    return tir.reinterpret(tir.shuffle([words], [word] * 4), "int8x16")


def _widened(vector: Expr, half: int) -> Expr:
    return tir.cast(tir.shuffle([tir.reinterpret(vector, "int8x16")], range(8 * half, 8 * half + 8)), "int16")


def _saturate(value: Expr, dtype: str, register_lanes: int, is_bounded: bool) -> Expr:
    """The conversion saturates, and so does each narrowing."""
    lanes = tir.lanes_of(value)
    words = tir.llvm_intrinsic(tir.vector_dtype("uint32", lanes), "llvm.fptoui.sat", value)
    halves = tir.cast(tir.tir.Min(words, tir.like(0xFFFF, words)), "uint16")
    if dtype == "uint16":
        return halves
    # Without the fence, LLVM would merge the two narrowings into a minimum and a table lookup.
    halves = opaque(halves) if lanes >= 4 else halves
    return tir.cast(tir.tir.Min(halves, tir.like(0xFF, halves)), "uint8")


aarch64_set = functools.partial(
    InstructionSet, architectures=("aarch64",), registers=32, selectable_lanes=4, saturate=_saturate
)


class Sadalp(Rotating):
    """smull and smlal add two byte products in int16, and sadalp adds pairs of those to the accumulator.

    A part takes two turns, one in each half of a vector.
    """

    parts = 2
    cycles = 4.0
    data_cycles = 2.0
    scratch_registers: ClassVar[int] = 20  # For an in-order core, LLVM keeps so many products in flight.
    most_vectors: ClassVar[int] = 2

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
        lower, upper = (_widened(data, half) * _widened(weights, half) for half in range(2))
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
    """One load and one widening serve eight channels."""

    activations = ("int8", "int16")
    vectors: ClassVar[int] = 2

    def widen_weights(self, weights: Array) -> Array:
        """LLVM then multiplies with smlal, which most cores issue twice as often as a 32-bit mla."""
        return weights[..., 0].astype("int16")

    def multiply_add(self, accumulator: Expr, rows: Sequence[Expr], weights: Expr) -> Expr:
        return super().multiply_add(accumulator, [opaque(tir.cast(rows[0], "int16"))], weights)


class SaddlpGroups(GroupKernel):
    """smull and smlal add the pair's products in int16, two outputs to a vector. Pairwise adds do the rest."""

    weights = weights_of_up_to(8)
    registers_per_row = 8

    def load_data(self, buffer: Buffer, position: Expr) -> list[Expr]:
        # The fence keeps each in one whole register, for smull and smull2.
        return list(map(opaque, super().load_data(buffer, position)))

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        first, second = (
            [_widened(x, half) * _widened(w, half) for half in range(2)] for x, w in zip(data, weights, strict=True)
        )
        # Without the outer fence, LLVM would put the adds off to the end of the loop, and spill their operands.
        return opaque(accumulator + self.add_fours(*(opaque(x + y) for x, y in zip(first, second, strict=True))))

    def add_fours(self, *halves: Expr) -> Expr:
        pairs = (tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.saddlp", half) for half in halves)
        return tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.addp", *pairs)


class AddpGroups(SaddlpGroups):
    """Four products with weights of up to 6 bits fit in int16, which saves two instructions of eight."""

    weights = weights_of_up_to(6)

    def add_fours(self, *halves: Expr) -> Expr:
        pairs = tir.llvm_intrinsic("int16x8", "llvm.aarch64.neon.addp", *halves)
        return tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.saddlp", pairs)


class Vpadal(Sadalp):
    scratch_registers, most_vectors = 7, 3

    def add_pairs(self, accumulator: Expr, products: Expr) -> Expr:
        return tir.llvm_intrinsic("int32x4", "llvm.arm.neon.vpadals", accumulator, products)


class Vmlal(Smlal):
    instruction = "llvm.arm.neon.vmulls"


class VmlalDepthwise(SmlalDepthwise):
    vectors = 1


NEON = aarch64_set("neon", features=("neon",), micro_kernels=(Sadalp, Smlal, SmlalDepthwise, AddpGroups, SaddlpGroups))
NEON_32 = InstructionSet("neon-32", ("arm",), ("neon",), (Vpadal, Vmlal, VmlalDepthwise))
