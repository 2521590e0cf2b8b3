"""Compiles graphs for one target."""

from __future__ import annotations

import timeit
from abc import ABC, abstractmethod
from dataclasses import replace

from .. import compat
from ..compat import Library, Target, TargetOptions, gpu
from ..compat.code import Code
from ..errors import QuantizationError
from ..ir import Graph, Mismatch
from ..runtime.cores import default_threads
from ..runtime.device import Device, checked_threads
from ..runtime.host import AMX_FEATURES, PTX, missing_here, platform_of
from ..runtime.memory import aligned_zeros
from ..runtime.program import ENTRY, Program
from ..runtime.threads import call_with_threads
from .codegen.entry import Entry
from .codegen.linking import Parts
from .cpu import compiler as cpu_compiler
from .cpu import machine as cpu
from .cpu.peak import SCRATCH_BYTES, compile_peak
from .cuda import compiler as cuda_compiler
from .cuda import machine as cuda

_PREFIX = "relayq"


class Backend(ABC):
    target: Target
    device: Device

    @abstractmethod
    def write(self, graph: Graph, operator: str = "") -> tuple[Entry, Code] | Mismatch:
        """Write the graph's kernels, or say why it can't have any. An `operator`, for TVM's executors, has a name."""

    def compile(self, graph: Graph) -> Program | Mismatch:
        """Compile the graph. A mismatch says why it needs TVM's virtual machine."""
        if isinstance(written := self.write(graph), Mismatch):
            return written
        entry, code = written
        return entry.program(code.compile({ENTRY: entry.function()}))

    def writes_like(self, other: Backend, graph: Graph) -> bool:
        """Return whether both are sure to make the same program of `graph`."""
        return False

    def require_virtual_machine(self, cause: Mismatch) -> None:  # noqa: B027
        """Raise if TVM's virtual machine can't run on this device."""

    def source(self, graph: Graph, program: Program) -> str:
        """Return the assembly or CUDA C of `program`, which was compiled from `graph`."""
        if not program.library:
            return self._source_of(program.module)
        written = self.write(graph)
        assert not isinstance(written, Mismatch)
        entry, code = written
        return self._source_of(code.compile({ENTRY: entry.function()}))

    @abstractmethod
    def _source_of(self, module: Library) -> str: ...

    def peak_macs_per_second(self, is_integer: bool) -> float | None:
        return None


class Cpu(Backend):
    def __init__(self, target: Target, threads: int | None, tuned_for: int | None = None) -> None:
        """With no fixed number of `threads`, the code suits any, and is best for `tuned_for` or this machine's."""
        self.machine = cpu.describe(target, threads or tuned_for or default_threads(), is_elastic=threads is None)
        self.target = self.machine.target
        # AMX's kernels do without their tiles where there are none.
        needs = [*platform_of(self.target), *sorted(self.machine.features - AMX_FEATURES)]
        self.device = Device(compat.target_options(self.target), needs, threads)

    def write(self, graph: Graph, operator: str = "") -> tuple[Entry, Code] | Mismatch:
        return cpu_compiler.write_graph(graph, self.machine, operator or _PREFIX, serves_sessions=not operator)

    def compile(self, graph: Graph) -> Program | Mismatch:
        return self._compiled(graph, self.target)

    def _compiled(self, graph: Graph, target: Target, is_probe: bool = False) -> Program | Mismatch:
        linker = self.device.linker() if default_threads() > 1 and not missing_here(self.device.needs) else None
        with Parts(target) as parts:
            written = cpu_compiler.write_graph(graph, self.machine, _PREFIX, parts.add if linker else None)
            if isinstance(written, Mismatch):
                return written
            entry, code = written
            entries = {ENTRY: entry.function(is_probe)}
            linked = parts.linked(code, entries, linker) if linker else None
        module, library = linked or (replace(code, host=target).compile(entries), b"")
        return entry.probe_program(module) if is_probe else entry.program(module, library)

    def writes_like(self, other: Backend, graph: Graph) -> bool:
        if not isinstance(other, Cpu) or self.device.options != other.device.options:
            return False
        return cpu_compiler.tuning_for(graph, self.machine) == cpu_compiler.tuning_for(graph, other.machine)

    def _source_of(self, module: Library) -> str:
        return compat.assembly(module)

    def peak_macs_per_second(self, is_integer: bool) -> float:
        function, macs = compile_peak(self.machine, is_integer)
        scratch, threads = compat.tensor_view(aligned_zeros(SCRATCH_BYTES)), self.device.threads
        seconds = timeit.repeat(lambda: call_with_threads(threads, lambda: function(scratch)), number=1, repeat=20)
        return macs / min(seconds)


class Probing(Cpu):
    """Compiles the programs that calibrate and check a model. They run a few times, so they compile quickly."""

    def __init__(self, threads: int | None) -> None:
        super().__init__("llvm", threads)
        self.machine = replace(self.machine, compiles_quickly=True)
        # The kernels are scheduled, so LLVM's higher levels would gain them a few percent.
        self.quick_target = compat.tvm.target.Target({**self.device.options, "opt-level": 1})

    def compile(self, graph: Graph) -> Program | Mismatch:
        return self._compiled(graph, self.quick_target, is_probe=True)


class Cuda(Backend):
    def __init__(self, options: TargetOptions, threads: int | None) -> None:
        self.gpu = cuda.describe(options)
        self.target, host = self.gpu.target, self.gpu.host
        options = {**compat.target_options(self.target), "host": compat.target_options(host)}
        self.device = Device(options, [*platform_of(host), f"sm_{self.gpu.capability}", PTX], threads)

    def write(self, graph: Graph, operator: str = "") -> tuple[Entry, Code] | Mismatch:
        return cuda_compiler.write_graph(graph, self.gpu, operator or _PREFIX, serves_sessions=not operator)

    def require_virtual_machine(self, cause: Mismatch) -> None:
        raise QuantizationError(
            f"relayq's CUDA kernels can't run {cause.reason}. "
            'Build the model for "llvm", or compile it with TVM alone.'
        )

    def _source_of(self, module: Library) -> str:
        return gpu.cuda_source(module)


def backend_for(target: Target, threads: int | None = None, caller: str = "relayq.build") -> Backend:
    threads, options = checked_threads(threads), compat.target_options(target)
    if (kind := options.get("kind")) not in ("llvm", "cuda"):
        raise QuantizationError(
            f'{caller} has kernels for "llvm" and "cuda", not for {kind!r}. '
            "TVM alone compiles a quantized module for its other targets."
        )
    return Cuda(options, threads) if kind == "cuda" else Cpu(options, threads)
