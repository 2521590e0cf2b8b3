"""A target means what it says: its CPU, its features and its operating system."""

import re

import pytest

import relayq
from relayq import compat
from relayq.compat import llvm
from relayq.compiler.backend import backend_for
from relayq.compiler.cpu import machine
from relayq.runtime.host import missing_here
from tests import nets
from tests.kernel_cases import case

pytestmark = pytest.mark.relax_is_enough

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"
HOST = llvm.host_architecture()


def options(target):
    return compat.target_options(machine.describe(target).target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "patterns"),
    [
        (f"{X86} -mcpu=core2", [r"\tpmaddwd"]),
        (f"{X86} -mcpu=nehalem", [r"\tpmaddwd"]),
        (f"{X86} -mcpu=sandybridge", [r"vpmaddwd.*%xmm"]),
        (f"{X86} -mcpu=knl", [r"vpmaddubsw.*%ymm"]),
        (f"{X86} -mattr=+avx2", [r"vpmaddubsw.*%ymm"]),
        ("llvm -mtriple=i686-linux-gnu", [r"\tpmaddwd", "%esp"]),
        ("llvm -mtriple=i686-linux-gnu -mcpu=pentium2", ["imull"]),
        ("llvm -mtriple=x86_64-pc-windows-msvc", [r"\tpmaddwd", r"\.endef"]),
        ("llvm -mtriple=x86_64-windows-msvc", [r"\tpmaddwd", r"\.endef"]),
        ("llvm -mtriple=x86_64-w64-mingw32", [r"\tpmaddwd", r"\.endef"]),
        ("llvm -mtriple=x86_64-apple-darwin", [r"\tpmaddwd", "__TEXT"]),
        ("llvm -mtriple=arm64-apple-darwin -mcpu=apple-m1", ["sdot", "__TEXT"]),
        ("llvm -mtriple=aarch64-linux-android", ["sadalp", r"(?s)\A(?!.*\bx18\b)"]),  # which Android reserves
        ("llvm -mtriple=armv7a-linux-androideabi", ["vpadal"]),
        ("llvm -mtriple=arm-linux-gnueabihf -mcpu=arm1176jzf-s", [r"\b(sm|m)la"]),
    ],
)
def test_targets_between_the_instruction_sets(target, patterns):
    mod, feed, expected = case("fused epilogues")
    model = nets.built(mod, target, threads=2)
    source = model.source()
    assert [pattern for pattern in patterns if not re.search(pattern, source)] == []
    if target.startswith(X86) and not missing_here(backend_for(target, 1).device.needs):
        nets.assert_same(expected, model.run(feed))


def test_avx_without_avx2_keeps_wide_floats():
    assert re.search(r"vmulps.*%ymm", nets.built(case("whole floats")[0], f"{X86} -mcpu=sandybridge").source())


@pytest.mark.parametrize(
    ("alias", "cpu", "kernel"),
    [
        ("apple-m1", "apple-a14", "sdot"),
        ("apple-m2", "apple-a15", "i8mm"),
        ("apple-m3", "apple-a16", "i8mm"),
        ("cobalt-100", "neoverse-n2", "i8mm"),
        ("cyclone", "apple-a7", "neon"),
    ],
)
def test_aliases_of_cpus(alias, cpu, kernel):
    assert options(f"{ARM} -mcpu={alias}")["mcpu"] == cpu
    assert machine.describe(f"{ARM} -mcpu={alias}").isa.name == kernel
    with pytest.raises(relayq.QuantizationError, match=f"no CPU '{alias}' for x86_64"):
        machine.describe(f"{X86} -mcpu={alias}")


@pytest.mark.parametrize(("target", "features"), [(X86, {"sse2"}), (ARM, {"neon"})])
def test_generic_is_the_baseline(target, features):
    described = machine.describe(f"{target} -mcpu=generic")
    assert described.features == features == {described.isa.name}


@pytest.mark.parametrize("system", ["pc-windows-msvc", "unknown-linux-android", "linux-musl", "unknown-freebsd"])
def test_another_system_is_not_this_machine(system):
    triple = f"{HOST}-{system}"
    assert options(f"llvm -mtriple={triple}") == {"kind": "llvm", "mtriple": triple}
    assert options(f"llvm -mtriple={triple} -mcpu=native") == {**options("llvm"), "mtriple": triple}


def test_ways_to_say_this_machine():
    for target in (compat.tvm.target.Target("llvm"), "llvm -mcpu=native", f"llvm -mtriple={HOST}-linux-gnu"):
        assert machine.describe(target).features == machine.describe("llvm").features


def test_native_takes_further_features():
    lacking = machine.describe("llvm").isa.features[0]
    assert options(f"llvm -mcpu=native -mattr=-{lacking}")["mcpu"] == options("llvm")["mcpu"]
    assert lacking not in machine.describe(f"llvm -mcpu=native -mattr=-{lacking}").features


def test_the_abi_is_kept():
    assert options("llvm -mfloat-abi=hard -mabi=aapcs") == {**options("llvm"), "mfloat-abi": "hard", "mabi": "aapcs"}
    assert options("llvm -mtriple=armv7l-linux-gnueabihf -mfloat-abi=soft")["mfloat-abi"] == "soft"
    assert options("llvm -mtriple=armv7l-linux-gnueabihf")["mfloat-abi"] == "hard"


def test_an_unknown_architecture_is_an_error():
    with pytest.raises(relayq.QuantizationError, match=r"no architecture 'arch64'.*Did you mean 'aarch64'"):
        machine.describe("llvm -mtriple=arch64-linux-gnu")
