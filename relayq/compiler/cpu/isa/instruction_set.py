"""An instruction set is a record of what it needs from a CPU, and of the micro-kernels that it brings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ....compat import tir
from ....compat.tir import Expr
from .micro_kernels import MatmulKernel, MicroKernel

K = TypeVar("K", bound=MicroKernel)


def truncate_to_bytes(value: Expr, lanes: int) -> Expr:
    """Convert int32 values from 0 to 255 to uint8, on a CPU whose vectors have `lanes` of them."""
    return tir.cast(value, "uint8")


# Truncates float32 values to uint8 or uint16, with saturation and NaN as 0, or returns None if clipping them is as
# quick. It is given the lanes of a register, and whether the values are sure to be below 2**31.
Saturate = Callable[[Expr, str, int, bool], Expr | None]


@dataclass(frozen=True)
class InstructionSet:
    """It may leave out a micro-kernel that a slower set of the same CPU has. CONTRIBUTING.md says how to add one."""

    name: str
    architectures: tuple[str, ...]  # These and the features are in LLVM's words.
    features: tuple[str, ...]
    micro_kernels: tuple[type[MicroKernel], ...]
    lanes: int = 4  # A vector register has so many lanes of 32 bits.
    registers: int = 16
    selectable_lanes: int = 1  # A multiply-add can take its factor from any of so many lanes, with no broadcast.
    byte_dtype: str = "int8"  # The compiler stores 8-bit activations with this signedness.
    to_bytes: Callable[[Expr, int], Expr] = truncate_to_bytes
    saturate: Saturate | None = None

    def find(self, kind: type[K], activation: str, weight: str) -> K | None:
        """Return its own micro-kernel of that kind for those operand types, if it has one."""
        of_kind = (x for x in self.micro_kernels if issubclass(x, kind))
        return next((x(self.lanes) for x in of_kind if activation in x.activations and weight in x.weights), None)

    @property
    def byte_kernel(self) -> MatmulKernel:
        """This micro-kernel multiplies 8-bit operands. Its speed ranks the instruction sets."""
        return self.find(MatmulKernel, self.byte_dtype, "int8") or MatmulKernel(self.lanes)


PORTABLE = InstructionSet("portable", (), (), ())
