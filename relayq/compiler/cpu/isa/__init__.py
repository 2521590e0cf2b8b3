"""One micro-kernel for each instruction set. Every subclass in this folder that has a `name` of its own is one."""

import importlib
import pkgutil

from .base import MicroKernel, Weights


def _all_kernels() -> list[MicroKernel]:
    modules = (importlib.import_module(f".{found.name}", __name__) for found in pkgutil.iter_modules(__path__))
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type) and "name" in vars(x)}
    kernels = (kind(kind.widest) for kind in classes if issubclass(kind, MicroKernel) and kind.architectures)
    return sorted(kernels, key=lambda kernel: (-kernel.products_per_cycle, kernel.name))


MICRO_KERNELS = tuple(_all_kernels())  # fastest first

__all__ = ["MICRO_KERNELS", "MicroKernel", "Weights"]
