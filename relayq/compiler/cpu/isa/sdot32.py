"""A core with dot products has them in 32-bit ARM too, as a Raspberry Pi 5 with a 32-bit system does."""

from __future__ import annotations

from .instruction_set import InstructionSet
from .sdot import Sdot, SdotGroups


class Vsdot(Sdot):
    scratch_registers = 2
    instruction = "llvm.arm.neon.sdot"


class VsdotGroups(SdotGroups):
    matmul = Vsdot


SDOT_32 = InstructionSet("sdot-32", ("arm",), ("neon", "dotprod"), (Vsdot, VsdotGroups))
