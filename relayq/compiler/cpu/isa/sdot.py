"""On AArch64, sdot adds a four-way dot product of bytes to each lane, and smmla multiplies 2x8 bytes by 8x2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from ....compat import tir
from ....compat.tir import Buffer, Expr
from .instruction_set import InstructionSet
from .micro_kernels import GroupKernel, MatmulKernel, weights_of_up_to


class Sdot(MatmulKernel):
    depth = 4
    instruction: ClassVar[str] = "llvm.aarch64.neon.sdot"

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return tir.llvm_intrinsic("int32x4", self.instruction, accumulator, weights, data)


class SdotGroups(GroupKernel):
    weights = weights_of_up_to(8)
    dot: ClassVar[Sdot] = Sdot(4)

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for own, spread in zip(weights, data, strict=True):
            accumulator = self.dot.multiply_add(accumulator, spread, tir.reinterpret(own, "int8x16"))
        return accumulator


class Smmla(MatmulKernel):
    depth = 8
    rows = 2
    most_vectors = 8

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        return tir.shuffle([tir.load(buffer, position, self.depth) for position in positions], range(16))

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.smmla", accumulator, data, weights)


SDOT = InstructionSet("sdot", ("aarch64",), ("dotprod",), (Sdot, SdotGroups), registers=32)
I8MM = InstructionSet("i8mm", ("aarch64",), ("i8mm",), (Smmla,), registers=32)
