"""Layers of int16 data and int8 weights match the reference bit for bit, on data that would overflow int32."""

import contextlib
import functools
import re

import numpy as np
import pytest

from relayq.compiler.cpu import machine
from relayq.compiler.cpu.accumulators import longest_int32_run
from relayq.compiler.cpu.matmul import dispatch
from relayq.compiler.cpu.matmul.winograd.forms import FORMS
from relayq.compiler.cpu.matmul.winograd.schedule import Schedule
from relayq.ir import Symbol, dims, ops
from relayq.ir.shapes import sizes
from tests import nets
from tests.compiler.cpu import other_cpus
from tests.compiler.cpu.test_instruction_sets import SETS, built, lacks, run
from tests.kernel_cases import CASES, IntegerNet, with_results

HEIGHT, WIDTH = Symbol("height"), Symbol("width")


class Int16Net(IntegerNet):
    def weights(self, *shape):
        """The first two channels give the largest result of each sign."""
        values = super().weights(*shape).value.copy()
        values[0], values[1] = -128, 127
        return ops.const(values)

    def layer(self, x, dtype, channels, *taps, groups=1, **window):
        return ops.conv(x, self.weights(channels, x.shape[1] // groups, *taps), groups=groups, dtype=dtype, **window)

    def feed(self, height=0, width=0):
        """The first sample is the worst case, and the others mix it with any values."""

        def draw(x):
            shape = [dims.substitute(dim, {HEIGHT: height, WIDTH: width}) for dim in x.shape]
            data = self.rng.choice([*[-32768, 32767] * 64, *self.rng.integers(-32768, 32768, 256)], shape)
            data[:1] = -32768
            return data.astype("int16")

        return {x.name: draw(x) for x in self.inputs}


@functools.cache
def layers(is_dynamic):
    net, size = Int16Net(), (HEIGHT, WIDTH) if is_dynamic else (6, 9)
    with sizes.tracking():
        image, deep = (net.input(2, channels, *size, dtype="int16") for channels in (3, 70))
        sums = ops.dense(net.input(size[1], 1031, dtype="int16"), net.weights(21, 1031), "int64")
        results = [
            net.layer(image, "int32", 19, 5, 5, strides=[2], padding=[2]),
            net.layer(deep, "int64", 16, 3, 3, strides=[2], padding=[1]),
            net.layer(deep, "int64", 70, 3, 3, groups=70, padding=[1]),
            ops.cast(sums, "float32"),
        ]
        if not is_dynamic:
            results += [net.layer(deep, "int64", 10, 1, 1, groups=2), net.layer(deep, "int32", 70, 2, 1, groups=70)]
        mod = net.module(*results)
    feed = net.feed(5, 11)
    return mod, feed, nets.in_numpy(mod)(feed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        *((name, "fixed") for name in SETS),
        *((name, "dynamic") for name in ("avx512-vnni", "avx2", "sse2", "neon", "neon-32")),
    ],
)
def test_each_instruction_set(name, shapes, tmp_path):
    isa, is_dynamic = SETS[name], shapes == "dynamic"
    mod, feed, expected = layers(is_dynamic)
    assert np.abs(expected[1]).max() > 2**31
    is_emulated = lacks(isa.target) and not isa.qemu_cpu
    if not is_dynamic:
        assert re.search(isa.int16_instruction, (model := built(mod, isa.target)).source())
    if is_dynamic or is_emulated:
        with other_cpus.as_avx2(SETS["avx2"].target) if is_emulated else contextlib.nullcontext():
            model = built(mod, isa.target)
    nets.assert_same(expected, run(model, feed, SETS["avx2"] if is_emulated else isa, tmp_path))


def test_the_portable_kernels(monkeypatch):
    mod, feed, expected = layers(False)
    monkeypatch.setattr(machine, "INSTRUCTION_SETS", ())
    nets.assert_same(expected, nets.built(mod).run(feed))


def test_a_depthwise_window_that_overflows_int32():
    net = Int16Net()
    mod = net.module(net.layer(net.input(2, 8, 515, dtype="int16"), "int64", 8, 512, groups=8))
    [expected] = nets.in_numpy(mod)(feed := net.feed())
    assert expected.max() == 2**31
    nets.assert_same([expected], nets.built(mod).run(feed))


def test_the_weights_decide_how_long_int32_lasts():
    assert longest_int32_run(np.full((1, 511), -128, "int8")) is None
    assert longest_int32_run(np.full((1, 512), -128, "int8"), 2) == 128
    assert longest_int32_run(np.ones((3, 20_000), "int8")) is None
    assert longest_int32_run(np.ones((4, 20_000), "int8")) == 20_000


@pytest.mark.skipif(not machine.describe().int16_kernel, reason="needs pmaddwd")
@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.outputs} outputs")
@pytest.mark.parametrize("size", [(9, 14), (HEIGHT, WIDTH)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("channels", [66, pytest.param(128, marks=pytest.mark.slow)])
def test_winograd_convolves_both_bytes(form, size, channels, monkeypatch):
    """Whole chunks of channels also take the inner product, and plain weights."""
    monkeypatch.setattr(dispatch, "choose_schedule", lambda *_: Schedule(form, 6, 2, 2, channels == 128))
    monkeypatch.setattr(dispatch, "pays_off", lambda *_: 1)
    monkeypatch.setattr(machine.Machine, "has_spare_adders", True)
    net = Int16Net()
    with sizes.tracking():
        mod = net.module(net.layer(net.input(2, channels, *size, dtype="int16"), "int64", 37, 3, 3, padding=[1]))
    model = nets.built(mod, threads=2)
    for feed in (net.feed(1, 1), net.feed(4, 7), net.feed(9, 14)):
        nets.assert_same(nets.in_numpy(mod)(feed), model.run(feed))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused epilogues", "run-time ranges", "fixed point"])
def test_a_quantized_network(name):
    mod, feed, expected = with_results(CASES[name](nbit_input=16, dtype_input="int16"))
    assert set(nets.layer_dtypes(mod).values()) == {"int16"}
    nets.assert_same(expected, nets.built(mod).run(feed))
