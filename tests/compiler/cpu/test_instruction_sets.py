"""Every micro-kernel matches the NumPy reference bit for bit, on every kernel case."""

import contextlib
import re
from typing import NamedTuple

import numpy as np
import pytest

import relayq
from relayq.compat import llvm
from relayq.compiler.backend import backend_for
from relayq.compiler.cpu import machine
from relayq.compiler.cpu.isa import INSTRUCTION_SETS, MatmulKernel
from relayq.compiler.cpu.matmul.dynamic_borders import BorderedMatmul
from relayq.compiler.cpu.matmul.zero_borders import Axis
from relayq.compiler.schedule import placement
from relayq.ir import ops
from relayq.runtime.host import missing_here
from tests import dynamic_cases, nets
from tests.compiler.cpu import other_cpus
from tests.kernel_cases import CASES, WITHOUT_BYTE_LAYERS, IntegerNet, case, with_results

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"
# These multiply by one lane of the data.
SMLAL, VMLAL = r"smlal2.*\.h\[3\]", r"vmlal\.s16.*\[3\]"


class InstructionSet(NamedTuple):
    target: str
    instruction: str  # a pattern, for what multiplies in its kernel and in no slower one
    int16_instruction: str
    qemu_cpu: str | None  # the oldest that has it


SETS = {
    "avx512-vnni": InstructionSet(f"{X86} -mcpu=cascadelake", r"vpdpbusd.*%zmm", r"vpdpwssd.*%zmm", None),
    "avx-vnni": InstructionSet(f"{X86} -mcpu=alderlake", r"vpdpbusd.*%ymm", r"vpdpwssd.*%ymm", None),
    "avx512": InstructionSet(f"{X86} -mcpu=skylake-avx512", r"vpmaddubsw.*%zmm", r"vpmaddwd.*%zmm", None),
    "avx2": InstructionSet(f"{X86} -mcpu=haswell", r"vpmaddubsw.*%ymm", r"vpmaddwd.*%ymm", "Haswell"),
    "sse2": InstructionSet(f"{X86} -mcpu=x86-64", r"\tpmaddwd", r"\tpmaddwd", "Opteron_G1"),
    "i8mm": InstructionSet(f"{ARM} -mattr=+v8.6a,+i8mm,+dotprod", "smmla", SMLAL, "max"),
    "sdot": InstructionSet(f"{ARM} -mcpu=cortex-a76", "sdot", SMLAL, "cortex-a76"),
    "neon": InstructionSet(f"{ARM} -mcpu=cortex-a53", "sadalp", SMLAL, "cortex-a53"),
    "sdot-32": InstructionSet("llvm -mtriple=armv8l-linux-gnueabihf -mcpu=cortex-a76", "vsdot", VMLAL, "max"),
    "neon-32": InstructionSet("llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon", "vpadal", VMLAL, "cortex-a8"),
}
# One case runs at once, and with the LLVM of each TVM.
LATER = [pytest.mark.slow, pytest.mark.relax_is_enough]


def lacks(target):
    return bool(missing_here(backend_for(target, 1).device.needs))


def built(mod, target):
    # There is no thread pool under qemu.
    return nets.built(mod, target, threads=1 if lacks(target) else 3)


def run(model, feed, isa, folder):
    if not lacks(isa.target):
        return model.run(feed)
    architecture = llvm.family(llvm.architecture(machine.describe(isa.target).target))
    return other_cpus.in_qemu(model, feed, architecture, isa.qemu_cpu, folder)


def test_every_instruction_set_has_a_target():
    chosen = {name: machine.describe(isa.target).isa for name, isa in SETS.items()}
    assert chosen == {isa.name: isa for isa in INSTRUCTION_SETS}


def test_no_k_iteration_is_longer_than_placement_allows_for():
    kernels = [x for isa in INSTRUCTION_SETS for x in isa.micro_kernels if issubclass(x, MatmulKernel)]
    assert {placement._LONGEST_STEP % kernel.depth for kernel in kernels} == {0}


@pytest.mark.parametrize("isa", SETS.values(), ids=SETS)
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "fused epilogues" else LATER) for x in CASES])
def test_each_instruction_set(name, isa, tmp_path):
    mod, feed, expected = case(name)
    model = built(mod, isa.target)
    if name not in WITHOUT_BYTE_LAYERS:
        assert re.search(isa.instruction, model.source())
    elif lacks(isa.target) and not isa.qemu_cpu:
        assert model.source()  # which makes LLVM choose the real instructions
    if lacks(isa.target) and not isa.qemu_cpu:
        with other_cpus.as_avx2(SETS["avx2"].target):
            model = built(mod, isa.target)
        isa = SETS["avx2"]
    nets.assert_same(expected, run(model, feed, isa, tmp_path))


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize("isa", SETS.values(), ids=SETS)
@pytest.mark.parametrize("name", dynamic_cases.CASES)
def test_dynamic_shapes_on_each(name, isa, tmp_path):
    own, is_emulated = dynamic_cases.case(name), lacks(isa.target) and not isa.qemu_cpu
    with other_cpus.as_avx2(SETS["avx2"].target) if is_emulated else contextlib.nullcontext():
        model = built(own.mod, isa.target)
    own.check(lambda feed: run(model, feed, SETS["avx2"] if is_emulated else isa, tmp_path), [(1, 1, 2), (2, 19, 33)])


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize("name", CASES)
def test_the_portable_kernel(name, monkeypatch):
    mod, feed, expected = case(name)
    monkeypatch.setattr(machine, "INSTRUCTION_SETS", ())
    model = built(mod, "llvm")
    assert model._backend.machine.isa.name == "portable"
    nets.assert_same(expected, model.run(feed))


def test_a_model_for_another_cpu_refuses_to_run(qmod):
    other = SETS["avx2" if llvm.host_architecture() == "aarch64" else "sdot"].target
    with pytest.raises(relayq.QuantizationError, match=r"lacks.*architecture"):
        relayq.build(qmod, other).benchmark()


@pytest.mark.parametrize("isa", [SETS["avx512-vnni"], SETS["avx2"]], ids=["avx512-vnni", "avx2"])
def test_taps_that_meet_only_zeros_are_left_out(isa, tmp_path, monkeypatch):
    monkeypatch.setattr("relayq.compiler.cpu.matmul.dispatch.choose_schedule", lambda *args: None)
    net, channels = IntegerNet(), 2 * machine.describe(isa.target).lanes
    images = net.input(1, 4, 7, 5, dtype="uint8"), net.input(2, 4, 3, 2, dtype="uint8")
    x, narrow = (ops.cast(net.sums(image, 64, 1, 1), "uint8") for image in images)
    mod, feed, expected = with_results(
        net.module(
            net.sums(ops.pad_spatial(x, (1, 1, 1, 1), 0), channels, 3, 3),
            net.sums(ops.pad_spatial(x, (4, 2, 1, 6), 0), channels, 3, 5, strides=[2]),
            net.sums(ops.pad_spatial(x, (1, 1, 1, 1), 7), channels, 3, 3),
            net.sums(ops.pad_spatial(narrow, (1, 0, 1, 0), 0), channels, 3, 1),
        )
    )
    skipping, taps_of = [], Axis.taps_of
    monkeypatch.setattr(Axis, "taps_of", lambda *args: skipping.append(args) or taps_of(*args))
    model = built(mod, isa.target)
    assert len(skipping) == 2
    if isa.qemu_cpu or not lacks(isa.target):
        nets.assert_same(expected, run(model, feed, isa, tmp_path))


@pytest.mark.relax_is_enough
@pytest.mark.parametrize(
    "isa", [SETS["avx512-vnni"], pytest.param(SETS["avx2"], marks=LATER)], ids=["avx512-vnni", "avx2"]
)
def test_those_taps_are_left_out_at_dynamic_shapes_too(isa, tmp_path, monkeypatch):
    def layers(net):
        image = net.input(dynamic_cases.A, 4, dynamic_cases.B, dynamic_cases.C, dtype="uint8")
        x = ops.cast(net.sums(image, 64, 1, 1), "uint8")
        return [
            net.sums(ops.pad_spatial(x, (1, 1, 1, 1), 0), 72, 3, 3),
            net.sums(ops.pad_spatial(x, (4, 2, 1, 6), 0), 16, 3, 5, strides=[2]),
        ]

    monkeypatch.setattr("relayq.compiler.cpu.matmul.dispatch.choose_schedule", lambda *args: None)
    skipping, taps_of = [], BorderedMatmul._taps_of
    monkeypatch.setattr(BorderedMatmul, "_taps_of", lambda *args: skipping.append(args) or taps_of(*args))
    own, is_emulated = dynamic_cases.Case(*dynamic_cases.module_of(layers)), lacks(isa.target) and not isa.qemu_cpu
    with other_cpus.as_avx2(SETS["avx2"].target) if is_emulated else contextlib.nullcontext():
        model = built(own.mod, isa.target)
    assert len(skipping) == 4
    sizes = [(0, 4, 4), (1, 1, 1), (2, 2, 5), (1, 3, 3), (3, 7, 4), (1, 14, 14), (2, 15, 6), (1, 5, 23)]
    own.check(lambda feed: run(model, feed, SETS["avx2"] if is_emulated else isa, tmp_path), sizes)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_arms_saturating_conversions_clip_as_the_reference_does(dtype, tmp_path):
    net, span, results = nets.Net(), np.iinfo(f"u{dtype}").max, []
    for length, low, high in [(1, 0, span), (2, 0, span), (7, 3, span), (37, 0, span), (37, 17.5, 200.25)]:
        levels = ops.cast(ops.clip(net.input(1 + 36 // length, length), low, high), "int32")
        results.append(ops.cast(ops.subtract(levels, span // 2 + 1), dtype))
    edges = [-np.inf, -3e9, -1, -0.5, 0.99, 17.7, 200.9, 255.5, 256, 32768, 65535.5, 65536, 3e9, 5e9, np.inf]
    mod, feed = net.module(*results), {x.name: np.resize(np.float32(edges), x.shape) for x in net.inputs}
    model = built(mod, SETS["neon"].target)
    assert "uqxtn" in model.source()
    nets.assert_same(nets.in_numpy(mod)(feed), run(model, feed, SETS["neon"], tmp_path))


@pytest.mark.parametrize("name", ["sse2", "avx2", "avx512-vnni"])
def test_packing_clips_on_x86_as_the_reference_does(name, tmp_path):
    """Floats of any size keep their upper clip. Those from scaled integers need none."""
    net, isa = nets.Net(), SETS[name]
    floats, integers = net.input(3, 64), ops.cast(net.input(3, 64, dtype="int32"), "float32")
    cases = [(floats, 0, 255), (floats, 17.5, 200.25), *((ops.multiply(integers, x), 0, 255) for x in (0.25, 3))]
    mod = net.module(*(ops.cast(ops.cast(ops.clip(*case), "int32"), "uint8") for case in cases))
    edges = [-np.inf, -3e9, -70000, -1, -0.5, 0.99, 17.7, 200.9, 255.5, 256, 32768, 65536, 3e9, 5e9, np.inf]
    whole = np.int32([-(2**31), -300000, -1, 0, 3, 85, 1023, 1024, 300000, 2**30, 2**31 - 1])
    feed, model = {"x": np.resize(np.float32(edges), (3, 64)), "y": np.resize(whole, (3, 64))}, built(mod, isa.target)
    assert "packuswb" in model.source()
    if isa.qemu_cpu or not lacks(isa.target):
        nets.assert_same(nets.in_numpy(mod)(feed), run(model, feed, isa, tmp_path))
        assert not run(model, feed | {"x": np.full((3, 64), np.nan, "float32")}, isa, tmp_path)[0].any()


@pytest.mark.parametrize("keys", [3, 13])
def test_attention_multiplies_by_lane_on_arm(keys, tmp_path):
    net = nets.Net()
    scores = ops.matmul(net.input(2, 9, 10), ops.swap_last_axes(net.input(2, keys, 10)))
    mod = net.module(ops.matmul(ops.make("nn.softmax", scores, axis=2), net.input(2, keys, 12)))
    model, [feed] = built(mod, SETS["sdot"].target), nets.samples(mod, 1)
    assert re.search(r"fmla.*\.s\[3\]", model.source())
    assert nets.sqnr(*nets.in_numpy(mod)(feed), *run(model, feed, SETS["sdot"], tmp_path)) > 100
