"""A program's kernels as TIR, before LLVM or CUDA's compiler sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import gpu, tir


@dataclass(frozen=True)
class Code:
    kernels: Mapping[str, Any]
    unlowered: Mapping[str, Any]  # the functions of the ops that TVM supplies, which run on the host
    host: Any  # the CPU's target
    device: Any = None  # the GPU's target, if the kernels run there
    definitions: str = ""  # CUDA C that the kernels call

    def compile(self, entries: Mapping[str, Any], system_lib_prefix: str | None = None) -> Any:
        """One runtime module, which offers `entries`; with a prefix, through TVM's system library."""
        if self.device is None:
            return tir.compile_functions(entries, self.kernels, self.unlowered, self.host, None, system_lib_prefix)
        module = tir.compile_functions(entries, {}, self.unlowered, self.host, self.device, system_lib_prefix)
        module.import_module(gpu.compile_kernels(self.kernels, self.definitions, self.device))
        return module
