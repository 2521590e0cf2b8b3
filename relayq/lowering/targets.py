"""Reads a target as TVM's own build does, where plain "llvm" means any CPU of this architecture."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from .. import compat
from ..backends.cpu import compiler as cpu_compiler
from ..backends.cpu import machine as cpu
from ..backends.cuda import compiler as cuda_compiler
from ..backends.cuda import machine as cuda
from ..backends.program import Entry
from ..compat.code import Code
from ..errors import QuantizationError
from ..graph import Graph
from ..runtime.cores import physical_cores

_X86_OR_ARM = re.compile(r"x86_64|i\d86|aarch64|arm.*|thumb.*")


@dataclass(frozen=True)
class Hardware:
    machine: cpu.Machine | cuda.Gpu

    @staticmethod
    def of(target: Any) -> Hardware:
        options = compat.target_options(target)
        if (kind := options.get("kind")) == "cuda":
            return Hardware(cuda.describe(options))
        if kind != "llvm":
            raise QuantizationError(
                f'relayq.lower has kernels for "llvm" and "cuda", not for {kind!r}. '
                "TVM alone compiles a quantized module for its other targets."
            )
        # TVM's runtime picks the number of threads, wherever the library ends up.
        return Hardware(cpu.describe({"mcpu": "generic", **options}, physical_cores(), is_elastic=True))

    def write(self, graph: Graph, prefix: str) -> tuple[Entry, Code]:
        if isinstance(self.machine, cuda.Gpu):
            return cuda_compiler.write_graph(graph, self.machine, prefix)
        return cpu_compiler.write_graph(graph, self.machine, prefix)

    def __str__(self) -> str:
        return str(self.machine.target)


def platform(target: Any) -> str:
    """What two TVM targets must share for the code of one to be of any use beside that of the other."""
    return cpu.architecture(target) if target.kind.name == "llvm" else str(target.kind.name)


def is_lowered_unasked(target: Any) -> bool:
    return target is not None and bool(_X86_OR_ARM.fullmatch(platform(target)))


def check_platform(lowered_for: str, target: Any) -> None:
    if target is not None and platform(target) != lowered_for:
        raise QuantizationError(
            f"The module was lowered for {lowered_for}, and is being compiled for {platform(target)}. "
            "Give `relayq.lower` the target that you give TVM."
        )
