"""On AArch64, sdot adds a four-way dot product of bytes to each lane, and smmla multiplies 2x8 bytes by 8x2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ....compat import tir
from ....compat.tir import Buffer, Expr
from ....ir import Array
from .micro_kernels import DepthwiseKernel, GroupKernel, opaque, weights_of_up_to
from .neon import aarch64_set, two_words, word_in_every_lane
from .rotating import HoldingRows, Rotating


class Sdot(Rotating):
    """sdot multiplies by any one lane of the data, so a part takes four bytes of a row with no broadcast."""

    parts = 2
    cycles = 1.0
    spills_if_unrolled = True
    scratch_registers: ClassVar[int] = 5
    instruction: ClassVar[str] = "llvm.aarch64.neon.sdot"

    def arrange_weights(self, weights: Array) -> Array:
        return weights.reshape(*weights.shape[:-1], 2, 4).swapaxes(-2, -3).reshape(weights.shape)

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        return two_words(buffer, positions[0])

    def rotated(self, data: Expr, part: int) -> Expr:
        return tir.shuffle([data], [1, 0])

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return self.dot(accumulator, word_in_every_lane(data, 0), weights)

    @classmethod
    def dot(cls, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        operands = (tir.reinterpret(x, "int8x16") for x in (weights, data))
        return tir.llvm_intrinsic("int32x4", cls.instruction, accumulator, *operands)


class SdotGroups(GroupKernel):
    weights = weights_of_up_to(8)
    matmul: ClassVar[type[Sdot]] = Sdot

    def load_data(self, buffer: Buffer, position: Expr) -> list[Expr]:
        return [word_in_every_lane(two_words(buffer, position), word) for word in range(2)]

    def multiply_add(self, accumulator: Expr, data: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        for pair in zip(data, weights, strict=True):
            accumulator = self.matmul.dot(accumulator, *pair)
        return accumulator


def _zipped(first: Expr, second: Expr) -> Expr:
    """Interleave two vectors. The fence keeps LLVM from merging two such steps into a slower table lookup."""
    lanes = tir.lanes_of(first)
    return opaque(tir.shuffle([first, second], [lane + side for lane in range(lanes) for side in (0, lanes)]))


class SdotDepthwise(DepthwiseKernel):
    """A lane takes one channel from each of four rows. The windows of a tile share those interleaved columns."""

    depth = 4
    vectors = 2

    def widen_weights(self, weights: Array) -> Array:
        return np.ascontiguousarray(weights, "int8").view("<i4")[..., 0]

    def multiply_add(self, accumulator: Expr, rows: Sequence[Expr], weights: Expr) -> Expr:
        # A spare place has zero weights, so any row may fill it.
        top, second, third, bottom = [*rows, *rows, *rows, *rows][:4]
        pairs = (tir.reinterpret(_zipped(*pair), "int16x8") for pair in ((top, second), (third, bottom)))
        columns = tir.reinterpret(_zipped(*pairs), "int32x8")
        halves = ([tir.shuffle([x], half) for x in (accumulator, columns, weights)] for half in (range(4), range(4, 8)))
        return tir.shuffle([Sdot.dot(*half) for half in halves], range(8))


class Smmla(HoldingRows):
    """Joining two rows in a register takes as long as an smmla, so wide tiles are best."""

    depth = 8
    rows = 2
    data_cycles = 0.5
    scratch_registers = 4
    most_vectors = 8
    spills_if_unrolled = True

    def load_data(self, buffer: Buffer, positions: Sequence[Expr]) -> Expr:
        return tir.shuffle([tir.load(buffer, position, self.depth) for position in positions], range(16))

    def multiply_add(self, accumulator: Expr, data: Expr, weights: Expr) -> Expr:
        return tir.llvm_intrinsic("int32x4", "llvm.aarch64.neon.smmla", accumulator, data, weights)


SDOT = aarch64_set("sdot", features=("dotprod",), micro_kernels=(Sdot, SdotGroups, SdotDepthwise))
I8MM = aarch64_set("i8mm", features=("i8mm",), micro_kernels=(Smmla,))
