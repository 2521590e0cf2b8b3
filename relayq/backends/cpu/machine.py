"""What the kernels need to know about the CPU that they are written for."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import compat
from ...compat import tvm
from ...config import suggestion
from ...errors import QuantizationError
from .isa import MICRO_KERNELS, MicroKernel

# The features that relayq's kernels, or LLVM on their behalf, may use: LLVM's name for each, and Linux's.
_X86_FLAGS = {
    **{name: name for name in ("sse2", "ssse3", "avx", "avx2", "fma", "bmi2", "movbe", "gfni", "sse4a")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "vbmi", "ifma")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "vbmi2", "fp16")},
    "sse4.2": "sse4_2",
    "avxvnni": "avx_vnni",
}
_ARM_FLAGS = {"dotprod": "asimddp", "i8mm": "i8mm", "sve": "sve", "sve2": "sve2"}
_FLAGS = {"x86_64": _X86_FLAGS, "aarch64": _ARM_FLAGS}
# Of no use to the kernels, and they would tie a saved model to one vendor's or one generation's CPUs.
_UNWANTED = frozenset({"sse4a", "gfni", "avx512ifma", "avx512vbmi2", "avx512fp16", "sve", "sve2"})


@dataclass(frozen=True)
class Machine:
    target: Any
    features: frozenset[str]
    integer: MicroKernel
    registers: int
    threads: int  # that the kernels are tuned for
    is_elastic: bool = False  # whether they must also keep any other number of threads busy

    @property
    def lanes(self) -> int:
        return self.integer.lanes

    @property
    def cache_bytes(self) -> int:
        """A core's second-level cache, as low as it commonly is beside this vector width."""
        return (1024 if self.lanes == 16 else 512) << 10


def host_architecture() -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine().lower())


def architecture(target: Any) -> str:
    return str(target.attrs.get("mtriple", "")).split("-")[0].replace("arm64", "aarch64") or host_architecture()


def _features_of(target: Any) -> frozenset[str]:
    known = _FLAGS.get(architecture(target), {})
    return frozenset(name for name in known if tvm.target.codegen.llvm_cpu_has_features(name, target))


def host_triple() -> str:
    return str(tvm.target.codegen.llvm_get_system_triple())


def _named_host() -> dict[str, Any]:
    return {"kind": "llvm", "mtriple": host_triple(), "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())}


@functools.cache
def host_features() -> frozenset[str]:
    """The system's word counts, since a hypervisor may hide features that the CPU's model has."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return _features_of(tvm.target.Target(_named_host()))
    lines = [line for line in cpuinfo.read_text().splitlines() if line.startswith(("flags", "Features"))]
    flags = set(lines[0].split() if lines else ())
    return frozenset(name for name, flag in _FLAGS.get(host_architecture(), {}).items() if flag in flags)


def _host_target() -> Any:
    named = _named_host()
    implied, present = _features_of(tvm.target.Target(named)), host_features() - _UNWANTED
    changes = [f"+{name}" for name in sorted(present - implied)] + [f"-{name}" for name in sorted(implied - present)]
    return tvm.target.Target({**named, "mattr": changes} if changes else named)


def describe(target: Any = "llvm", threads: int = 1, is_elastic: bool = False) -> Machine:
    """A target that names no CPU, features or triple means this machine."""
    options = compat.target_options(target)
    if (name := options.get("mcpu", "native")) != "native":
        family = tvm.target.Target({key: value for key, value in options.items() if key != "mcpu"})
        # TVM would go on with a generic CPU, and so with the slowest kernels.
        if name not in (known := list(map(str, tvm.target.codegen.llvm_get_cpu_archlist(family)))):
            raise QuantizationError(f"LLVM knows no CPU {name!r} for {architecture(family)}.{suggestion(name, known)}")
    options = {key: value for key, value in options.items() if (key, value) != ("mcpu", "native")}
    foreign = architecture(tvm.target.Target(options)) != host_architecture()
    if not foreign and name == "native" and not options.get("mattr"):
        target = _host_target()
    else:
        target = tvm.target.Target(options)
    features = _features_of(target)
    portable = MicroKernel(8 if "avx" in features else 4)
    integer = next((kernel for kernel in MICRO_KERNELS if features.issuperset(kernel.features)), portable)
    registers = 32 if integer.lanes == 16 or architecture(target) == "aarch64" else 16
    return Machine(target, features, integer, registers, threads, is_elastic)
