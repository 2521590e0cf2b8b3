"""Holds a program's kernels as TIR, before LLVM or CUDA's compiler sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import gpu, tir


@dataclass(frozen=True)
class Code:
    kernels: Mapping[str, Any]
    unlowered: Mapping[str, Any]  # the functions of the ops that TVM supplies, which run on the host
    host: Any  # the CPU's target
    device: Any = None  # the GPU's target, if the kernels run there
    definitions: str = ""  # CUDA C that the kernels call
    entries: Mapping[str, Any] = field(default_factory=dict)  # that `compile` offers beside those that it is given

    def host_functions(self, entries: Mapping[str, Any]) -> Any:
        """Return an IRModule that is ready for LLVM, with `entries` and all that they call on the CPU."""
        kernels = self.kernels if self.device is None else {}
        return tir.lower_functions(entries, kernels, self.unlowered, self.host, self.device)

    def device_modules(self) -> list[Any]:
        """Return the runtime modules that the host's must import."""
        return [] if self.device is None else [gpu.compile_kernels(self.kernels, self.definitions, self.device)]

    def compile(self, entries: Mapping[str, Any], system_lib_prefix: str | None = None) -> Any:
        """Compile one runtime module that offers `entries`. With a prefix, it does so through TVM's system library."""
        kernels = self.kernels if self.device is None else {}
        entries = {**entries, **self.entries}
        module = tir.compile_functions(entries, kernels, self.unlowered, self.host, self.device, system_lib_prefix)
        for imported in self.device_modules():
            module.import_module(imported)
        return module
