"""What the kernels need to know about the CPU that they are written for."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import compat
from ...compat import tvm
from . import names
from .isa import MICRO_KERNELS, MicroKernel

# The features that relayq's kernels, or LLVM on their behalf, may use: LLVM's name for each, and Linux's.
_X86_FLAGS = {
    **{name: name for name in ("sse2", "ssse3", "avx", "avx2", "fma", "bmi2", "movbe", "gfni", "sse4a")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "vbmi", "ifma")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "vbmi2", "fp16")},
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "avxvnni": "avx_vnni",
}
_ARM_FLAGS = {"neon": "asimd", "dotprod": "asimddp", "i8mm": "i8mm", "sve": "sve", "sve2": "sve2"}
_FLAGS = {"x86_64": _X86_FLAGS, "i386": _X86_FLAGS, "aarch64": _ARM_FLAGS, "arm": {"neon": "neon"}}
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

    def lanes_for(self, dtype: str) -> int:
        """AVX without AVX2 has wide vectors for floats alone."""
        return max(self.lanes, 8) if "float" in dtype and "avx" in self.features else self.lanes

    @property
    def cache_bytes(self) -> int:
        """A core's second-level cache, as low as it commonly is beside this vector width."""
        return (1024 if self.lanes == 16 else 512) << 10


def host_architecture() -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine().lower())


def architecture(target: Any) -> str:
    return _architecture(str(target.attrs.get("mtriple", "")))


def _architecture(triple: str) -> str:
    named = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(named, named) or host_architecture()


def _features_of(target: Any) -> frozenset[str]:
    known = _FLAGS.get(names.family(architecture(target)), {})
    return frozenset(name for name in known if tvm.target.codegen.llvm_cpu_has_features(name, target))


def host_triple() -> str:
    return str(tvm.target.codegen.llvm_get_system_triple())


def _named_host() -> dict[str, Any]:
    cpu = names.listed_cpu(str(tvm.target.codegen.llvm_get_system_cpu()), host_triple())
    return {"kind": "llvm", "mtriple": host_triple(), "mcpu": cpu}


@functools.cache
def host_features() -> frozenset[str]:
    """The system's word counts, since a hypervisor may hide features that the CPU's model has."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return _features_of(tvm.target.Target(_named_host()))
    lines = [line for line in cpuinfo.read_text().splitlines() if line.startswith(("flags", "Features"))]
    flags = set(lines[0].split() if lines else ())
    known = _FLAGS.get(names.family(host_architecture()), {})
    return frozenset(name for name, flag in known.items() if flag in flags)


def _for_this_cpu(options: dict[str, Any]) -> dict[str, Any]:
    named = _named_host()
    implied, present = _features_of(tvm.target.Target(named)), host_features() - _UNWANTED
    changes = [f"+{name}" for name in sorted(present - implied)] + [f"-{name}" for name in sorted(implied - present)]
    changes += options.get("mattr", ())
    kept: dict[str, Any] = {key: options[key] for key in ("mtriple", "mabi", "mfloat-abi") if key in options}
    return {**named, **kept, **({"mattr": changes} if changes else {})}


def _is_this_platform(triple: str) -> bool:
    """Whatever vendor it names: TVM itself adds this machine's triple to a target that has none."""
    host = host_triple()
    is_this_system = names.system_of(triple) in ("", names.system_of(host))
    return _architecture(triple) == host_architecture() and is_this_system and ("musl" in triple) == ("musl" in host)


def _spelled_out(options: dict[str, Any]) -> dict[str, Any]:
    given, cpu = options.get("mtriple", ""), options.pop("mcpu", "")
    triple = options["mtriple"] = host_triple() if given in ("", "default") else names.full_triple(given)
    if triple.endswith("eabihf"):
        # LLVM overlooks this in a triple with no vendor, and its code then can't be linked.
        options.setdefault("mfloat-abi", "hard")
    if triple.startswith("i686") and (cpu == "generic" or not (cpu or _is_this_platform(triple))):
        # The first with SSE2. The x87's floats have extra bits, and so round otherwise than the reference's.
        cpu = "pentium4"
    if cpu not in ("", "native"):
        return {**options, "mcpu": names.listed_cpu(cpu, triple)}
    asks_for_it = cpu == "native" and _architecture(triple) == host_architecture()
    is_plain = _is_this_platform(triple) and not options.get("mattr")
    return _for_this_cpu(options) if asks_for_it or is_plain else options


def describe(target: Any = "llvm", threads: int = 1, is_elastic: bool = False) -> Machine:
    """A target that names no CPU, features or other platform means this machine."""
    target = tvm.target.Target(_spelled_out(compat.target_options(target)))
    family, features = names.family(architecture(target)), _features_of(target)
    usable = (k for k in MICRO_KERNELS if family in k.architectures and features.issuperset(k.features))
    integer = next(usable, MicroKernel(4))
    registers = {"i386": 8, "aarch64": 32}.get(family, 32 if integer.lanes == 16 else 16)
    return Machine(target, features, integer, registers, threads, is_elastic)
