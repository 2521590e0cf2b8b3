"""Every micro-kernel matches the NumPy reference bit for bit."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.backends.cpu import machine
from relayq.backends.cpu.isa import MicroKernel
from relayq.backends.cpu.isa.vnni import Avx512Vnni
from relayq.compat import libraries, tir
from relayq.runtime.devices import device_for, missing_here
from tests import nets
from tests.kernel_cases import CASES, case

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"
# Each target, and an instruction that only its kernel has.
TARGETS = {
    "avx512-vnni": (f"{X86} -mcpu=cascadelake", "vpdpbusd"),
    "avx-vnni": (f"{X86} -mcpu=haswell -mattr=+avxvnni", "vpdpbusd"),
    "avx512": (f"{X86} -mcpu=skylake-avx512", "vpmaddubsw"),
    "avx2": (f"{X86} -mcpu=haswell", "vpmaddubsw"),
    "sse2": (f"{X86} -mcpu=x86-64", "pmaddwd"),
    "i8mm": (f"{ARM} -mattr=+v8.6a,+i8mm,+dotprod", "smmla"),
    "sdot": (f"{ARM} -mattr=+v8.2a,+dotprod", "sdot"),
}
# The rest differ from one instruction set to the next in no way that these don't.
EVERYWHERE = ["convolutions", "grouped", "products", "fused epilogues"]


def in_qemu(model, feed, folder):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs qemu-user and gcc-aarch64-linux-gnu")
    program = model._builds.fixed.program
    with tarfile.open(fileobj=io.BytesIO(libraries.export(program.module, None))) as objects:
        (folder / "model.o").write_bytes(objects.extractfile(objects.getmembers()[0]).read())
    sources = [Path(__file__).with_name("run_object.c"), folder / "model.o", f"-DRELAY={int(compat.HAS_RELAY)}"]
    options = ["-static", "-lm", "-Wl,--unresolved-symbols=ignore-all", "-o", folder / "model"]
    subprocess.run(["aarch64-linux-gnu-gcc", *sources, *options], check=True)
    outputs = [np.zeros(x.dims, x.dtype) for x in program.outputs]
    tensors = [*feed.values(), *outputs, program.constants, np.zeros(program.arena_size, "uint8")]
    stream = np.array([len(program.steps), len(tensors)]).tobytes()
    for x in tensors:
        stream += np.array(["iuf".index(x.dtype.kind), 8 * x.itemsize, x.ndim, *x.shape]).tobytes() + x.tobytes()
    results = io.BytesIO(subprocess.check_output(["qemu-aarch64", "-cpu", "max", folder / "model"], input=stream))
    return [np.frombuffer(results.read(x.nbytes), x.dtype).reshape(x.shape) for x in tensors][len(feed) : -2]


@pytest.mark.parametrize("name", CASES)
def test_this_cpu(name):
    mod, feed, expected = case(name)
    nets.assert_same(expected, relayq.build(mod).run(feed))


@pytest.mark.parametrize("name", EVERYWHERE)
@pytest.mark.parametrize("isa", TARGETS)
def test_each_instruction_set(isa, name, tmp_path):
    (mod, feed, expected), (target, _) = case(name), TARGETS[isa]
    missing = missing_here(device_for(target, 1).needs)
    if missing and target.startswith(X86):
        pytest.skip(f"this CPU lacks {missing}")
    model = relayq.build(mod, target, threads=1 if missing else 3)
    nets.assert_same(expected, in_qemu(model, feed, tmp_path) if missing else model.run(feed))


@pytest.mark.parametrize("isa", TARGETS)
def test_assembly_has_the_instruction(isa):
    target, instruction = TARGETS[isa]
    assert machine.describe(target).integer.name == isa
    assert instruction in relayq.build(case("products")[0], target).source()


class EmulatedVnni(Avx512Vnni):
    """The same packing and tiles, on any CPU."""

    features = ()
    narrow = MicroKernel.narrow

    def multiply_add(self, sums, data, weights):
        for byte in range(4):
            left, right = (tir.cast(tir.shuffle([x], range(byte, 64, 4)), "int32") for x in (data, weights))
            sums = sums + left * right
        return sums


def test_vnni_with_its_instruction_emulated(monkeypatch):
    mod, feed, expected = case("products")
    monkeypatch.setattr(machine, "MICRO_KERNELS", [EmulatedVnni(16)])
    nets.assert_same(expected, relayq.build(mod).run(feed))


def test_a_model_for_another_cpu_refuses_to_run(qmod):
    other = TARGETS["avx2" if machine.host_architecture() == "aarch64" else "sdot"][0]
    with pytest.raises(relayq.QuantizationError, match=r"lacks.*architecture"):
        relayq.build(qmod, other).benchmark()
