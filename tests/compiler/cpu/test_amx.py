"""AMX's kernel: its assembly, and its machine code, on this CPU's tiles or else on an emulator of them."""

import re

import numpy as np
import pytest

import relayq
from relayq.compat import tir
from relayq.compiler.backend import backend_for
from relayq.compiler.cpu.isa import amx
from relayq.compiler.cpu.machine import Machine
from relayq.compiler.cpu.matmul.amx.layout import Layout
from relayq.ir import Symbol, ops
from relayq.runtime import host
from relayq.runtime.cores import usable_cpus
from tests import nets
from tests.compiler.cpu import amx_emulator, other_cpus
from tests.compiler.cpu.amx_emulator import IS_REAL, Crash, jobs
from tests.kernel_cases import CASES, WITHOUT_BYTE_LAYERS, IntegerNet, case
from tests.tvm_scripts import Script

X86 = "llvm -mtriple=x86_64-linux-gnu"
# Any CPU with AVX-512 VNNI runs all of its code but the tiles'.
TARGET = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake", "mattr": ["+amx-int8", "+amx-bf16"]}
FULL = dict.fromkeys(range(3), (16, 64))


def configuration(shapes):
    block = np.zeros(64, "uint8")
    block[0] = 1
    for number, (rows, row_bytes) in shapes.items():
        block[48 + number], block[16 + 2 * number] = rows, row_bytes
    return block


@pytest.fixture(scope="module")
def with_amx(tmp_path_factory):
    if missing := host.missing_here(backend_for(f"{X86} -mcpu=cascadelake").device.needs):
        pytest.skip(f"needs {missing}")
    if IS_REAL and not host.may_use(host.AMX_INT8):
        pytest.skip(f"needs {host.AMX_INT8}")
    with amx_emulator.started(tmp_path_factory.mktemp("amx")) as call:
        yield call


@pytest.fixture
def every_layer_on_tiles(monkeypatch):
    monkeypatch.setattr(Layout, "pays_off", True)


def with_feed(net, *outputs):
    mod = net.module(*outputs)
    feed = {name: net.rng.integers(0, 256, x.shape).astype(x.dtype) for name, x in nets.samples(mod, 1)[0].items()}
    return mod, feed, nets.in_numpy(mod)(feed)


def saved(mod, folder, **options):
    nets.built(mod, TARGET, **options).save(path := folder / "model.rq")
    return path


@pytest.fixture(scope="module")
def layer():
    net = IntegerNet()
    return with_feed(net, net.sums(net.input(1, 64, 14, 14, dtype="int8"), 64, 3, 3, padding=[1]))


@pytest.fixture(scope="module")
def layer_file(layer, tmp_path_factory):
    return saved(layer[0], tmp_path_factory.mktemp("layer"), threads=3)


def check(with_amx, expected, *job):
    """With the tiles, and with Linux refusing them."""
    granted, refused = (with_amx(jobs.watched, is_refused, *job) for is_refused in (False, True))
    nets.assert_same(expected, granted.results)
    nets.assert_same(expected, refused.results)
    assert granted.multiplies or IS_REAL
    assert granted.left_configured == refused.multiplies == 0
    return granted


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_BYTE_LAYERS])
def test_each_kernel_case(name, with_amx, every_layer_on_tiles, tmp_path):
    mod, feed, expected = case(name)
    check(with_amx, expected, jobs.run_within_bounds, saved(mod, tmp_path, threads=3), feed)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
def test_the_layout_on_a_cpu_with_only_avx2(is_dynamic, every_layer_on_tiles, monkeypatch):
    """The kernel is told that Linux refuses AMX, so it multiplies the same strips and blocks with VNNI's stand-in."""
    haswell, requests = f"{X86} -mcpu=haswell", []
    if missing := host.missing_here(backend_for(haswell).device.needs):
        pytest.skip(f"needs {missing}")
    monkeypatch.setattr(Machine, "has_amx", True)
    monkeypatch.setattr(Machine, "cache_bytes", 20_000)
    monkeypatch.setattr(amx, "_emit", lambda *_: None)
    monkeypatch.setattr(amx, "request", lambda b: requests.append(b) or b.hidden(tir.index(0)) > 0)
    net, shape = IntegerNet(), (2, 40, 11, 19)
    image = net.input(Symbol("n") if is_dynamic else shape[0], *shape[1:], dtype="int8")
    mod = net.module(net.sums(image, 72, 3, 3, padding=[1]), net.sums(image, 38, 1, 1, strides=[2], groups=2))
    with other_cpus.as_avx2(haswell):
        model = nets.built(mod, TARGET, threads=2)
    feed = {image.name: net.rng.integers(-128, 128, shape, "int8")}
    assert len(requests) == 2
    nets.assert_same(nets.in_numpy(mod)(feed), model.run(feed))


def test_inputs_that_are_read_in_place(with_amx, every_layer_on_tiles, tmp_path):
    """They have no slack, and end where a full tile would not."""
    net = IntegerNet()
    rows, image = net.input(35, 72, dtype="uint8"), net.input(2, 5, 6, 24, dtype="uint8")
    planes, backwards = ops.transpose(image, (0, 3, 1, 2)), ops.slice_axis(rows, 0, range(34, -1, -2))
    products = [ops.dense(x, net.weights(19, 72), "int32") for x in (rows, backwards)]
    mod, feed, expected = with_feed(net, *products, net.sums(planes, 16, 3, 3), net.sums(planes, 40, 1, 1, strides=[2]))
    assert "copy" not in [step.op for step in nets.built(mod, TARGET)._whole.program.steps[:1]]
    check(with_amx, expected, jobs.run_within_bounds, saved(mod, tmp_path), feed)


def test_data_beyond_the_cache(with_amx, monkeypatch, tmp_path):
    """Thirteen strips of rows, in chunks of two bands."""
    monkeypatch.setattr("relayq.compiler.cpu.machine.Machine.cache_bytes", 20_000)
    net = IntegerNet()
    mod, feed, expected = with_feed(net, ops.dense(net.input(208, 128, dtype="int8"), net.weights(96, 128), "int32"))
    granted = check(with_amx, expected, jobs.run_within_bounds, saved(mod, tmp_path, threads=2), feed)
    assert granted.multiplies == 13 * 6 * 2 or IS_REAL


def test_dynamic_shapes(with_amx, monkeypatch, tmp_path):
    monkeypatch.setattr("relayq.compiler.cpu.machine.Machine.cache_bytes", 20_000)
    net, sizes = IntegerNet(), [(1, 1, 1), (2, 5, 17), (1, 9, 40), (0, 3, 3)]
    image = net.input(Symbol("n"), 40, Symbol("h"), Symbol("w"), dtype="int8")
    layers = [(3, {"padding": [1]}), (3, {"padding": [1], "strides": [2]}), (1, {})]
    mod = net.module(*(net.sums(image, 72, size, size, **options) for size, options in layers))
    path = saved(mod, tmp_path, threads=2)
    for n, h, w in sizes:
        feed = {image.name: net.rng.integers(-128, 128, (n, 40, h, w), "int8")}
        granted, refused = (with_amx(jobs.watched, x, jobs.run_within_bounds, path, feed) for x in (False, True))
        nets.assert_same(2 * nets.in_numpy(mod)(feed), granted.results + refused.results)
        assert bool(granted.multiplies) == bool(n) or IS_REAL


def test_attention(with_amx, tmp_path):
    net = nets.Net()
    x = net.input(2, 77, 16)
    query, key, value = (net.dense(x, width) for width in (64, 64, 40))
    scores = ops.multiply(ops.matmul(query, ops.swap_last_axes(key)), 1 / 8)
    qmod = nets.quantized(net.module(ops.matmul(ops.softmax(scores, -1), value)), calibrated=False)
    path, [feed] = saved(qmod, tmp_path, threads=2), nets.samples(qmod, 1)
    granted, refused = (with_amx(jobs.watched, x, jobs.run_saved, path, feed) for x in (False, True))
    [expected] = nets.in_numpy(qmod)(feed)
    assert 48 < nets.sqnr(expected, granted.results[0]) < 62 < nets.sqnr(expected, refused.results[0])


def test_every_thread_configures_its_own_tiles(with_amx, layer, layer_file):
    granted = check(with_amx, layer[2], jobs.run_within_bounds, layer_file, layer[1])
    assert granted.threads == min(3, len(usable_cpus())) or IS_REAL


def test_another_library_keeps_its_configuration(with_amx, layer, layer_file):
    blocks = [configuration({0: (3, 8)}), np.zeros(64, "uint8"), configuration(FULL)]
    seen = with_amx(jobs.run_beside_another_library, layer_file, layer[1], blocks)
    for block, (results, after) in zip(blocks, seen, strict=True):
        nets.assert_same([*layer[2], block], [*results, after])


def test_a_library_asks_for_the_tiles_itself(with_amx, layer, layer_file, tmp_path):
    mod, feed, expected = layer
    Script(mod, TARGET).export(tmp_path / "model.so")
    check(with_amx, expected, jobs.run_library, tmp_path / "model.so", feed)
    check(with_amx, expected, jobs.run_remotely, layer_file, feed)


@pytest.mark.parametrize("is_refused", [False, True], ids=["granted", "refused"])
def test_plain_llvm_takes_the_tiles_that_it_may_use(is_refused, with_amx):
    net = IntegerNet()
    mod, feed, expected = with_feed(net, ops.dense(net.input(64, 256, dtype="int8"), net.weights(64, 256), "int32"))
    (results, has_amx), multiplies, *_ = with_amx(jobs.watched, is_refused, jobs.build_for_this_cpu, mod, feed)
    nets.assert_same(expected, results)
    assert has_amx != is_refused
    assert bool(multiplies) != is_refused or IS_REAL


def test_a_saved_model_runs_on_this_cpu_whether_or_not_it_has_amx(with_amx, layer, layer_file):
    nets.assert_same(layer[2], relayq.load(layer_file).run(layer[1]))


def test_the_assembly_of_a_layer_that_winograd_would_take(layer):
    source = nets.built(layer[0], f"{X86} -mcpu=sapphirerapids", threads=1).source()
    assert len(set(re.findall(r"tdpbusd.*", source))) == 4
    assert [x for x in ("ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease") if x not in source] == []
    assert "vpdpwssd" not in source


def test_layers_that_keep_the_vector_kernels():
    net = IntegerNet()
    layers = [
        ops.dense(net.input(1, 512, dtype="int8"), net.weights(256, 512), "int32"),  # few rows
        ops.dense(net.input(256, 512, dtype="int8"), net.weights(2, 512), "int32"),  # few channels
        ops.dense(net.input(256, 16, dtype="int8"), net.weights(256, 16), "int32"),  # short runs
    ]
    source = nets.built(net.module(*layers), f"{X86} -mcpu=sapphirerapids", threads=1).source()
    assert "vpdpbusd" in source
    assert "tmm" not in source


@pytest.mark.parametrize(
    ("target", "has_amx"),
    [
        (f"{X86} -mcpu=graniterapids", True),
        ("llvm -mtriple=x86_64-linux-musl -mcpu=sapphirerapids", True),
        (f"{X86} -mcpu=sapphirerapids -mattr=-amx-int8", False),
        (f"{X86} -mcpu=sapphirerapids -mattr=-amx-tile", False),
        *(
            (f"llvm -mtriple={triple} -mcpu=sapphirerapids", False)
            for triple in ("x86_64-pc-windows-msvc", "x86_64-freebsd", "x86_64-linux-android", "x86_64-linux-gnux32")
        ),
        ("llvm -mtriple=i686-linux-gnu -mcpu=sapphirerapids", False),
    ],
)
def test_the_targets_that_get_tiles(target, has_amx):
    assert backend_for(target).machine.has_amx == has_amx


def operands():
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (16, 64), "uint8"), rng.integers(-128, 128, (16, 16, 4), "int8")


def test_the_emulator_multiplies(with_amx):
    data, weights = operands()
    expected = np.einsum("mkq,knq->mn", data.reshape(16, 16, 4).astype("int32"), weights.astype("int32"))
    nets.assert_same([expected], [with_amx(jobs.multiply, configuration(FULL), data, weights)])


@pytest.mark.parametrize(
    ("block", "options", "problem"),
    [
        (np.zeros(64, "uint8"), (), "aren't configured"),
        (configuration({0: (16, 64), 1: (16, 64)}), (), "no shape"),
        (configuration({**FULL, 1: (16, 60)}), (), "don't match"),
        (configuration({**FULL, 0: (15, 64)}), (), "don't match"),
        (configuration({**FULL, 7: (17, 64)}), (), "too large"),
        *(
            []
            if IS_REAL
            else [(configuration(FULL), (False,), "granted"), (configuration(FULL), (True, 1023), "leaves")]
        ),
    ],
)
def test_the_emulator_traps(block, options, problem, with_amx):
    with pytest.raises(Crash, match="status -" if IS_REAL else problem):
        with_amx(jobs.multiply, block, *operands(), *options)
