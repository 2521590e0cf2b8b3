"""What a model needs from the kind of hardware that it is built for."""

from __future__ import annotations

import numbers
import timeit
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .. import compat
from ..backends.cpu import compiler as cpu_compiler
from ..backends.cpu import machine as cpu
from ..backends.cpu.names import system_of
from ..backends.cpu.peak import SCRATCH_BYTES, compile_peak
from ..backends.cuda import compiler as cuda_compiler
from ..backends.cuda import machine as cuda
from ..backends.memory import aligned_zeros
from ..backends.program import Program
from ..compat import gpu, libraries, tvm
from ..errors import QuantizationError, Unsupported
from ..graph import Graph
from .cores import default_threads
from .executables import Compiled, Executable, Interpreted, OnDevice, OnThisCpu
from .threads import call_with_threads

_SYSTEM = "os="


def _host_system() -> str:
    return _SYSTEM + system_of(cpu.host_triple())


def _platform_of(target: Any) -> list[str]:
    system = system_of(str(target.attrs.get("mtriple", "")))
    return [cpu.architecture(target), _host_system() if system in ("", "unknown") else _SYSTEM + system]


def _missing_platform(needs: Sequence[str]) -> str:
    if needs[0] != cpu.host_architecture():
        return f"the {needs[0]} architecture"
    systems = [need.removeprefix(_SYSTEM) for need in needs if need.startswith(_SYSTEM) and need != _host_system()]
    return f"the {systems[0]} operating system" if systems else ""


def missing_here(needs: Sequence[str]) -> str:
    """Which of a device's `needs` this machine lacks, in words; empty if none."""
    if missing := _missing_platform(needs):
        return missing
    features = [need for need in needs[1:] if not need.startswith(_SYSTEM)]
    if not any(feature.startswith("sm_") for feature in features):
        return ", ".join(feature for feature in features if feature not in cpu.host_features())
    if missing := cuda.missing_for_cuda():
        return missing
    wanted, present = int(features[0][3:]), cuda.local_capability()
    # Machine code runs on the later GPUs of its own generation only.
    return "" if wanted <= present < wanted // 10 * 10 + 10 else f"an sm_{wanted} GPU (it has sm_{present})"


class Device(ABC):
    kind: str  # TVM's name for it
    options: dict[str, Any]  # the target, with everything that was detected spelled out
    host: Any  # the target of the CPU's share of the code
    needs: list[str]  # the CPU's architecture and operating system, then its features or the GPU's
    threads: int  # on this machine
    fixed_threads: int | None  # None leaves the number to whichever machine runs the model

    @abstractmethod
    def compile(self, graph: Graph) -> Program:
        """Raises Unsupported, naming the cause, for a graph that only TVM's virtual machine can run."""

    @abstractmethod
    def source(self, program: Program) -> str: ...

    @abstractmethod
    def start(self, program: Program) -> Compiled: ...

    @abstractmethod
    def interpret(self, graph: Graph) -> Executable: ...

    def peak_macs_per_second(self, is_integer: bool) -> float | None:
        return None

    def linker(self) -> str | None:
        return libraries.find_linker(triple := self.foreign_triple(), system_of(triple))

    def foreign_triple(self) -> str:
        """Empty if the code is for this machine's architecture and operating system."""
        return str(self.host.attrs["mtriple"]) if _missing_platform(self.needs) else ""


class Cpu(Device):
    kind = "cpu"

    def __init__(self, target: Any, threads: int | None) -> None:
        self.threads, self.fixed_threads = threads or default_threads(), threads
        self.machine = machine = cpu.describe(target, self.threads, is_elastic=threads is None)
        self.options, self.host = compat.target_options(machine.target), machine.target
        self.needs = [*_platform_of(machine.target), *sorted(machine.features)]

    def compile(self, graph: Graph) -> Program:
        return cpu_compiler.compile_graph(graph, self.machine)

    def source(self, program: Program) -> str:
        return compat.assembly(program.module)

    def start(self, program: Program) -> Compiled:
        return OnThisCpu(program, self.threads)

    def interpret(self, graph: Graph) -> Executable:
        return Interpreted(graph, self.machine)

    def peak_macs_per_second(self, is_integer: bool) -> float:
        function, macs = compile_peak(self.machine, is_integer)
        scratch = compat.tensor_view(aligned_zeros(SCRATCH_BYTES))
        seconds = timeit.repeat(lambda: call_with_threads(self.threads, lambda: function(scratch)), number=1, repeat=20)
        return macs / min(seconds)


class Cuda(Device):
    kind = "cuda"

    def __init__(self, options: dict[str, Any], threads: int | None) -> None:
        self.gpu = cuda.describe(options)
        self.host, self.threads, self.fixed_threads = self.gpu.host, threads or default_threads(), threads
        self.options = {**compat.target_options(self.gpu.target), "host": compat.target_options(self.host)}
        self.needs = [*_platform_of(self.host), f"sm_{self.gpu.capability}"]

    def compile(self, graph: Graph) -> Program:
        try:
            return cuda_compiler.compile_graph(graph, self.gpu)
        except Unsupported as cause:
            raise QuantizationError(
                f"relayq's CUDA kernels can't run {cause}. Build the model for \"llvm\", or compile it with TVM alone."
            ) from None

    def source(self, program: Program) -> str:
        return gpu.cuda_source(program.module)

    def start(self, program: Program) -> Compiled:
        return OnDevice(program, program.module, tvm.cuda())

    def interpret(self, graph: Graph) -> Executable:
        raise AssertionError("compile refuses what it has no kernels for")


def device_for(target: Any, threads: int | None) -> Device:
    if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
        raise QuantizationError(f"`threads` must be a whole number of 1 or more, but it is {threads!r}.")
    options = compat.target_options(target)
    if (device := {"llvm": Cpu, "cuda": Cuda}.get(options.get("kind", ""))) is None:
        raise QuantizationError(
            f'relayq.build has kernels for "llvm" and "cuda", not for {options.get("kind")!r}. '
            "TVM alone compiles a quantized module for its other targets."
        )
    return device(options, threads and int(threads))
