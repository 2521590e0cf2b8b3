"""Finds what this machine has, and what it lacks of a model's needs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from .. import compat
from ..compat import Target, TvmObject, cuda_compilers, cuda_driver, cuda_runtime, llvm, tvm

SYSTEM = "os="  # starts the need that names an operating system
PTX = "ptx"  # among a GPU's needs if later GPUs can compile the code
AMX_INT8 = "amx-int8"
AMX_FEATURES = frozenset({AMX_INT8, "amx-bf16"})
# The system call that lets a process use AMX's registers: arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA.
AMX_REQUEST = 158, 0x1023, 18
# Linux's names for features, where they differ from LLVM's by more than punctuation.
_IN_LINUX = {"sse3": "pni", "neon": "asimd", "dotprod": "asimddp"}


def _letters(feature: str) -> str:
    return re.sub(r"[-_.]", "", feature)


@functools.cache
def _cpu_flags() -> frozenset[str] | None:
    if not (cpuinfo := Path("/proc/cpuinfo")).exists():
        return None
    lines = [line for line in cpuinfo.read_text().splitlines() if line.startswith(("flags", "Features"))]
    return frozenset(map(_letters, lines[0].split() if lines else ()))


def has_feature(name: str) -> bool:
    """Return whether the CPU has an LLVM feature. The system is asked, since a hypervisor may hide some."""
    if (flags := _cpu_flags()) is None:
        return llvm.has_feature(tvm.target.Target(llvm.named_host()), name)
    return _letters(name) in flags or _IN_LINUX.get(name) in flags


def may_use(feature: str) -> bool:
    """Linux may list AMX and still refuse it, as in a sandbox, or beside a small stack for signals."""
    if feature != AMX_INT8:
        return has_feature(feature)
    return has_feature(feature) and ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0


def missing_for_cuda() -> str:
    """Say what keeps this machine from running any CUDA code, or return "" if nothing does."""
    from ..compat import gpu

    if gpu.has_cuda_runtime():
        return "" if tvm.cuda().exist else "an NVIDIA GPU"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "NVIDIA's driver (libcuda.so.1) and a GPU"
    if compat.HAS_RELAY:
        return "a TVM built with USE_CUDA=ON"
    return f"the CUDA 13 runtime ({cuda_runtime.LIBRARY}, from `pip install '{cuda_runtime.PACKAGE}'`)"


def local_gpu() -> TvmObject:
    return tvm.cuda(cuda_driver.current_gpu() or 0)


def capability_of(device: TvmObject) -> int:
    return int(device.compute_version.replace(".", ""))


def _wanted_capability(needs: Sequence[str]) -> int:
    """Return the compute capability among `needs`, or 0 if they are a CPU's."""
    return next((int(need[3:]) for need in needs if need.startswith("sm_")), 0)


def missing_gpu(needs: Sequence[str], number: int) -> str:
    wanted, present = _wanted_capability(needs), capability_of(tvm.cuda(number))
    # Without PTX, machine code runs on the later GPUs of its own generation only.
    runs = wanted <= present and (PTX in needs or wanted // 10 == present // 10)
    return "" if runs else f"an sm_{wanted} GPU (it has sm_{present})"


def loading_code_for(needs: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    """CUDA code that was saved with no driver present is source, and is compiled as it is loaded."""
    wanted = _wanted_capability(needs)
    return cuda_compilers.in_place_of_tvms(cuda_compilers.for_gpu(wanted)) if wanted else contextlib.nullcontext()


def _host_system() -> str:
    return SYSTEM + platform.system().lower().replace("darwin", "macos")


def platform_of(target: Target) -> list[str]:
    system = llvm.system_of(str(target.attrs.get("mtriple", "")))
    return [llvm.architecture(target), _host_system() if system in ("", "unknown") else SYSTEM + system]


def missing_platform(needs: Sequence[str]) -> str:
    if not llvm.runs_here(needs[0]):
        return f"the {needs[0]} architecture"
    systems = [need.removeprefix(SYSTEM) for need in needs if need.startswith(SYSTEM) and need != _host_system()]
    return f"the {systems[0]} operating system" if systems else ""


def missing_here(needs: Sequence[str]) -> str:
    """Say which of a device's `needs` this machine lacks, or return "" if it has all."""
    if missing := missing_platform(needs):
        return missing
    if not _wanted_capability(needs):
        return ", ".join(need for need in needs[1:] if not need.startswith(SYSTEM) and not has_feature(need))
    if missing := missing_for_cuda():
        return missing
    return min(missing_gpu(needs, number) for number in range(tvm.get_global_func("runtime.GetCudaDeviceCount")()))
