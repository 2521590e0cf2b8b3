"""A `Machine` holds what the kernels need to know about the CPU that they are written for."""

from __future__ import annotations

from dataclasses import dataclass

from ... import compat
from ...compat import Target, TargetOptions, llvm, tvm
from ...runtime import host
from .isa import INSTRUCTION_SETS, PORTABLE, InstructionSet, MatmulKernel
from .isa.instruction_set import K

CACHE_LINE = 64
# LLVM may use these features on the kernels' behalf. Instruction sets add those that they need.
_X86 = (
    *("sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "sse4a", "avx", "avx2", "fma", "bmi2", "movbe", "gfni"),
    *(f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl", "vbmi", "vbmi2", "ifma", "fp16")),
)
_FEATURES = {"x86_64": _X86, "i386": _X86, "aarch64": ("sve", "sve2")}
# These are of no use to the kernels, and they would tie a saved model to one vendor's or one generation's CPUs.
_UNWANTED = frozenset({"sse4a", "gfni", "avx512ifma", "avx512vbmi2", "avx512fp16", "sve", "sve2"})


@dataclass(frozen=True)
class Machine:
    target: Target
    features: frozenset[str]
    instruction_sets: tuple[InstructionSet, ...]  # It can run these, of which the first is the fastest.
    registers: int
    threads: int  # The kernels are tuned for so many.
    is_elastic: bool = False  # If so, they must also keep any other number of threads busy.
    compiles_quickly: bool = False  # If so, short code matters more than the last few percent of speed.

    @property
    def isa(self) -> InstructionSet:
        return self.instruction_sets[0]

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def has_amx(self) -> bool:
        """AMX's kernels need AVX-512 VNNI too, for when the system refuses AMX."""
        return self.features >= host.AMX_FEATURES and self.isa.name == "avx512-vnni"

    def micro_kernel(self, kind: type[K], activation: str, weight: str) -> K:
        """Return that of the fastest instruction set that has one for those operand types, or else the portable one."""
        found = (isa.find(kind, activation, weight) for isa in self.instruction_sets if isa.lanes == self.lanes)
        return next(filter(None, found), kind(self.lanes))

    @property
    def int16_kernel(self) -> MatmulKernel | None:
        """Winograd's convolution and attention multiply pairs of int16 with this, if the fastest set has it."""
        return self.isa.find(MatmulKernel, "int16", "int16")

    def lanes_for(self, dtype: str) -> int:
        """AVX without AVX2 has wide vectors for floats alone."""
        return max(self.lanes, 8) if "float" in dtype and "avx" in self.features else self.lanes

    @property
    def cache_bytes(self) -> int:
        """This is a core's second-level cache, as small as it commonly is beside this vector width."""
        return (1024 if self.lanes == 16 else 512) << 10

    @property
    def _is_wide_zen(self) -> bool:
        return self.lanes == 16 and str(self.target.attrs.get("mcpu", "")).startswith("znver")

    @property
    def has_spare_adders(self) -> bool:
        """A Zen with VNNI adds on four ports, and multiplies on two. A Xeon has two for both, at this width."""
        return self._is_wide_zen and self.isa.name == "avx512-vnni"

    @property
    def far_bytes_per_cycle(self) -> int:
        """Data comes at this rate from the third-level cache, to which a Zen's cores are much closer than a Xeon's."""
        return 24 if self._is_wide_zen else 8


def _known_features(target: Target) -> set[str]:
    family = llvm.family(llvm.architecture(target))
    needed = (name for isa in INSTRUCTION_SETS if family in isa.architectures for name in isa.features)
    # Kernels ask for AMX by a system call of 64-bit Linux.
    triple = str(target.attrs.get("mtriple", ""))
    can_ask = family == "x86_64" and llvm.system_of(triple) == "linux" and not triple.endswith("x32")
    return {*_FEATURES.get(family, ()), *needed, *(host.AMX_FEATURES if can_ask else ())}


def _features_of(target: Target) -> frozenset[str]:
    return frozenset(name for name in _known_features(target) if llvm.has_feature(target, name))


def _for_this_cpu(options: TargetOptions) -> TargetOptions:
    named = llvm.named_host()
    target = tvm.target.Target(named)
    implied, present = _features_of(target), set(filter(host.may_use, _known_features(target))) - _UNWANTED
    changes = [f"+{name}" for name in sorted(present - implied)] + [f"-{name}" for name in sorted(implied - present)]
    changes += options.get("mattr", ())
    kept: TargetOptions = {key: options[key] for key in ("mtriple", "mabi", "mfloat-abi") if key in options}
    return {**named, **kept, **({"mattr": changes} if changes else {})}


def _is_this_platform(triple: str) -> bool:
    """The vendor doesn't matter, since TVM itself adds this machine's triple to a target that has none."""
    own = llvm.host_triple()
    is_this_system = llvm.system_of(triple) in ("", llvm.system_of(own))
    return (
        llvm.architecture_of(triple) == llvm.host_architecture()
        and is_this_system
        and ("musl" in triple) == ("musl" in own)
    )


def _explicit(options: TargetOptions) -> TargetOptions:
    given, cpu = options.get("mtriple", ""), options.pop("mcpu", "")
    triple = options["mtriple"] = llvm.host_triple() if given in ("", "default") else llvm.full_triple(given)
    if triple.endswith("eabihf"):
        # LLVM overlooks this in a triple with no vendor, and its code then can't be linked.
        options.setdefault("mfloat-abi", "hard")
    if triple.startswith("i686") and (cpu == "generic" or not (cpu or _is_this_platform(triple))):
        # It is the first with SSE2. The x87's floats have extra bits, and so round otherwise than the reference's.
        cpu = "pentium4"
    if cpu not in ("", "native"):
        return {**options, "mcpu": llvm.listed_cpu(cpu, triple)}
    asks_for_it = cpu == "native" and llvm.architecture_of(triple) == llvm.host_architecture()
    is_plain = _is_this_platform(triple) and not options.get("mattr")
    return _for_this_cpu(options) if asks_for_it or is_plain else options


def describe(target: Target = "llvm", threads: int = 1, is_elastic: bool = False) -> Machine:
    """A target that names no CPU, features or other platform means this machine."""
    target = tvm.target.Target(_explicit(compat.target_options(target)))
    family, features = llvm.family(llvm.architecture(target)), _features_of(target)
    usable = (*(x for x in INSTRUCTION_SETS if family in x.architectures and features.issuperset(x.features)), PORTABLE)
    registers = 8 if family == "i386" else usable[0].registers
    return Machine(target, features, usable, registers, threads, is_elastic)
