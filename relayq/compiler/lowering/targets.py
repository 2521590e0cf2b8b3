"""Reads a target as TVM's own build does, where plain "llvm" means any CPU of this architecture."""

from __future__ import annotations

import re

from ... import compat
from ...compat import Target, llvm
from ...errors import QuantizationError
from ...runtime.cores import physical_cores
from ..backend import Backend, Cpu, backend_for

_X86_OR_ARM = re.compile(r"x86_64|i\d86|aarch64|arm.*|thumb.*")


def backend_as_tvm_reads(target: Target) -> Backend:
    options = compat.target_options(target)
    if options.get("kind") != "llvm":
        return backend_for(options, caller="relayq.lower")
    # TVM's runtime picks the number of threads, wherever the library ends up.
    return Cpu({"mcpu": "generic", **options}, None, tuned_for=physical_cores())


def platform(target: Target) -> str:
    """Return what two TVM targets must share for the code of one to be of any use beside that of the other."""
    return llvm.architecture(target) if target.kind.name == "llvm" else str(target.kind.name)


def is_lowered_unasked(target: Target) -> bool:
    return target is not None and bool(_X86_OR_ARM.fullmatch(platform(target)))


def check_platform(lowered_for: str, target: Target) -> None:
    if target is not None and platform(target) != lowered_for:
        raise QuantizationError(
            f"The module was lowered for {lowered_for}, and is being compiled for {platform(target)}. "
            "Give `relayq.lower` the target that you give TVM."
        )
