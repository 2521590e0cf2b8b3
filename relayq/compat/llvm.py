"""Finds the names by which LLVM knows architectures and CPUs. TVM crashes on others, or ignores them."""

from __future__ import annotations

import platform
import re
import sys
from typing import Any

from ..errors import QuantizationError, suggestion
from . import tvm

# How a triple may name an architecture, and LLVM's name for that.
_FAMILIES = {
    r"amd64|x86_64h": "x86_64",
    r"i[3-9]86": "i386",
    r"arm64(e|ec)?": "aarch64",
    r"arm64_32": "aarch64_32",
    r"(arm|thumb)(v[4-9].*)?": "arm",
    r"(?:arm|thumb)ebv[4-9].*": "armeb",
    r"ppc(64)?(le)?": r"powerpc\1\2",
    r"mipsisa(?:32|(64))r6(el)?": r"mips\1\2",
    r"systemz": "s390x",
}
# LLVM's aliases, which it leaves out of its list of CPUs. Only AArch64 has any.
_ALIASES = {
    "apple-a7": ("cyclone", "apple-a8", "apple-a9"),
    "apple-a12": ("apple-s4", "apple-s5"),
    "apple-a13": ("apple-s6", "apple-s7", "apple-s8"),
    "apple-a14": ("apple-m1",),
    "apple-a15": ("apple-m2",),
    "apple-a16": ("apple-m3", "apple-s9", "apple-s10"),
    "apple-m4": ("apple-a18",),
    "apple-m5": ("apple-a19", "apple-latest"),
    "neoverse-n2": ("cobalt-100",),
    "neoverse-v3ae": ("armagicpu",),
}


def family(architecture: str) -> str:
    matches = ((re.fullmatch(pattern, architecture), name) for pattern, name in _FAMILIES.items())
    return next((match.expand(name) for match, name in matches if match), architecture)


def system_of(triple: str) -> str:
    """Return the operating system that a triple names; empty if it names none."""
    found = re.findall(r"linux|android|darwin|macos", triple) or triple.split("-")[2:3] or triple.split("-")[1:]
    return found[-1].replace("darwin", "macos") if found else ""


def full_triple(triple: str) -> str:
    """TVM reads a triple's parts by their places. Without a vendor it would write Linux's code for any system."""
    architecture, known = triple.partition("-")[0], list(map(str, tvm.target.codegen.llvm_get_targets()))
    if family(architecture) not in known:
        raise QuantizationError(
            f"This TVM's LLVM has no architecture {architecture!r}, which the triple {triple!r} names."
            f"{suggestion(architecture, known)}"
        )
    triple = re.sub(r"(-\w+)?-mingw32$", "-w64-windows-gnu", triple)
    return re.sub(r"^\w+(?=-(windows|win32|darwin|macos|ios|linux-android|\w+bsd))", r"\g<0>-unknown", triple)


def listed_cpu(name: str, triple: str) -> str:
    """For a name that isn't on LLVM's list, TVM would go on with a generic CPU, and so with slower kernels."""
    known = list(
        map(str, tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": triple})))
    )
    names = {alias: cpu for cpu in known for alias in _ALIASES.get(cpu, ())} | {cpu: cpu for cpu in known}
    if name not in names:
        raise QuantizationError(
            f"LLVM knows no CPU {name!r} for {triple.partition('-')[0]}."
            f"{suggestion(name, names) or ' A CPU of another architecture needs its `mtriple`.'}"
        )
    return names[name]


def host_architecture() -> str:
    """Return this process's architecture. The kernel's differs under 32-bit Raspberry Pi OS."""
    named = {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine().lower())
    return named if sys.maxsize > 1 << 32 else {"aarch64": "armv8l", "x86_64": "i686"}.get(named, named)


def runs_here(architecture: str) -> bool:
    """Return whether this CPU runs that architecture's code, under any of its names, or an earlier ARM version's."""

    def version(name: str) -> int:
        return int(match[1]) if (match := re.match(r"(?:arm|thumb)v(\d)", name)) else 0

    host = host_architecture()
    return family(architecture) == family(host) and version(architecture) <= version(host)


def architecture(target: Any) -> str:
    return architecture_of(str(target.attrs.get("mtriple", "")))


def architecture_of(triple: str) -> str:
    named = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(named, named) or host_architecture()


def host_triple() -> str:
    return str(tvm.target.codegen.llvm_get_system_triple())


def named_host() -> dict[str, Any]:
    cpu = listed_cpu(str(tvm.target.codegen.llvm_get_system_cpu()), host_triple())
    return {"kind": "llvm", "mtriple": host_triple(), "mcpu": cpu}


def has_feature(target: Any, name: str) -> bool:
    return bool(tvm.target.codegen.llvm_cpu_has_features(name, target))
