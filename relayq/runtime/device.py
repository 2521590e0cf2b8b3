"""Describes the hardware that a model is built for."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field

from ..compat import TargetOptions, libraries, llvm
from ..errors import QuantizationError
from .cores import default_threads
from .executables import Compiled, OnThisCpu
from .gpus import OnThisGpu
from .host import SYSTEM, missing_platform
from .probes import ProbeOnThisCpu, ProbeProgram
from .program import Program
from .standalone import OnOwnThreads, Standalone


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
        raise QuantizationError(f"`threads` must be a whole number of 1 or more, but it is {threads!r}.")
    return threads and int(threads)


@dataclass
class Device:
    options: TargetOptions  # the target, with everything that was detected made explicit
    needs: list[str]  # the CPU's architecture and operating system, then its features or the GPU's
    fixed_threads: int | None  # None leaves the number to whichever machine runs the model
    threads: int = field(init=False)  # on this machine

    def __post_init__(self) -> None:
        self.threads = self.fixed_threads or default_threads()

    @property
    def kind(self) -> str:
        """Return TVM's name for the kind of device."""
        return "cuda" if self.options["kind"] == "cuda" else "cpu"

    def start(self, program: Program) -> Compiled:
        if self.kind == "cuda":
            return OnThisGpu(program, self.needs)
        if isinstance(program.module, Standalone):
            return OnOwnThreads(program, self.threads)
        return (ProbeOnThisCpu if isinstance(program, ProbeProgram) else OnThisCpu)(program, self.threads)

    def linker(self) -> libraries.Linker | None:
        command = libraries.find_linker(triple := self.foreign_triple(), llvm.system_of(triple))
        # musl is also the loader, and so always present. With no file named, the model loads under glibc too.
        libc_files = () if "musl" in self._triple else libraries.GLIBC_FILES
        return libraries.Linker(command, libc_files if f"{SYSTEM}linux" in self.needs else None) if command else None

    @property
    def _triple(self) -> str:
        return self.options.get("host", self.options).get("mtriple", "")

    def foreign_triple(self) -> str:
        """Return the target triple, or "" if it is for this machine's architecture and operating system."""
        return self._triple if missing_platform(self.needs) else ""
