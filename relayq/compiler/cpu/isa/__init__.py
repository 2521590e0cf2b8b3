"""The instruction sets and their micro-kernels. Every `InstructionSet` in a file of this folder is found."""

import importlib
import pkgutil

from .instruction_set import PORTABLE, InstructionSet
from .micro_kernels import DepthwiseKernel, GroupKernel, MatmulKernel, MicroKernel, Weights


def _fastest_first() -> list[InstructionSet]:
    modules = (importlib.import_module(f".{found.name}", __name__) for found in pkgutil.iter_modules(__path__))
    sets = {x for module in modules for x in vars(module).values() if isinstance(x, InstructionSet)} - {PORTABLE}
    return sorted(sets, key=lambda isa: (-isa.byte_kernel.products_per_cycle, isa.name))


INSTRUCTION_SETS = tuple(_fastest_first())

__all__ = [
    "INSTRUCTION_SETS",
    "PORTABLE",
    "DepthwiseKernel",
    "GroupKernel",
    "InstructionSet",
    "MatmulKernel",
    "MicroKernel",
    "Weights",
]
