"""Compiles graphs for one target."""

from __future__ import annotations

import timeit
from abc import ABC, abstractmethod

from .. import compat
from ..compat import Target, TargetOptions, gpu
from ..compat.code import Code
from ..errors import QuantizationError, Unsupported
from ..ir import Graph
from ..runtime.cores import default_threads
from ..runtime.device import Device, checked_threads
from ..runtime.host import platform_of
from ..runtime.memory import aligned_zeros
from ..runtime.program import Program
from ..runtime.threads import call_with_threads
from .cpu import compiler as cpu_compiler
from .cpu import machine as cpu
from .cpu.peak import SCRATCH_BYTES, compile_peak
from .cuda import compiler as cuda_compiler
from .cuda import machine as cuda
from .entry import Entry


class Backend(ABC):
    target: Target
    device: Device

    @abstractmethod
    def write(self, graph: Graph, prefix: str = "relayq") -> tuple[Entry, Code]:
        """Every function's name starts with `prefix`."""

    def compile(self, graph: Graph) -> Program:
        """Raises Unsupported, naming the cause, for a graph that needs TVM's virtual machine, or fixed shapes."""
        entry, code = self.write(graph)
        return entry.program(code)

    def require_virtual_machine(self, cause: Unsupported) -> None:  # noqa: B027
        """Raises if the device has none."""

    @abstractmethod
    def source(self, program: Program) -> str: ...

    def peak_macs_per_second(self, is_integer: bool) -> float | None:
        return None


class Cpu(Backend):
    def __init__(self, target: Target, threads: int | None, tuned_for: int | None = None) -> None:
        """With no fixed number of `threads`, the code suits any, and is best for `tuned_for` or this machine's."""
        self.machine = cpu.describe(target, threads or tuned_for or default_threads(), is_elastic=threads is None)
        self.target = self.machine.target
        needs = [*platform_of(self.target), *sorted(self.machine.features)]
        self.device = Device(compat.target_options(self.target), needs, threads)

    def write(self, graph: Graph, prefix: str = "relayq") -> tuple[Entry, Code]:
        return cpu_compiler.write_graph(graph, self.machine, prefix)

    def source(self, program: Program) -> str:
        return compat.assembly(program.module)

    def peak_macs_per_second(self, is_integer: bool) -> float:
        function, macs = compile_peak(self.machine, is_integer)
        scratch, threads = compat.tensor_view(aligned_zeros(SCRATCH_BYTES)), self.device.threads
        seconds = timeit.repeat(lambda: call_with_threads(threads, lambda: function(scratch)), number=1, repeat=20)
        return macs / min(seconds)


class Cuda(Backend):
    def __init__(self, options: TargetOptions, threads: int | None) -> None:
        self.gpu = cuda.describe(options)
        self.target, host = self.gpu.target, self.gpu.host
        options = {**compat.target_options(self.target), "host": compat.target_options(host)}
        self.device = Device(options, [*platform_of(host), f"sm_{self.gpu.capability}"], threads)

    def write(self, graph: Graph, prefix: str = "relayq") -> tuple[Entry, Code]:
        return cuda_compiler.write_graph(graph, self.gpu, prefix)

    def require_virtual_machine(self, cause: Unsupported) -> None:
        raise QuantizationError(
            f"relayq's CUDA kernels can't run {cause}. Build the model for \"llvm\", or compile it with TVM alone."
        ) from None

    def source(self, program: Program) -> str:
        return gpu.cuda_source(program.module)


def backend_for(target: Target, threads: int | None = None, caller: str = "relayq.build") -> Backend:
    threads, options = checked_threads(threads), compat.target_options(target)
    if (kind := options.get("kind")) not in ("llvm", "cuda"):
        raise QuantizationError(
            f'{caller} has kernels for "llvm" and "cuda", not for {kind!r}. '
            "TVM alone compiles a quantized module for its other targets."
        )
    return Cuda(options, threads) if kind == "cuda" else Cpu(options, threads)
