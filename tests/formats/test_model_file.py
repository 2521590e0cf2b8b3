"""The container: weights that are mapped, stored once, packed, and read only when they are needed."""

import functools
import json
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.formats import graph_json, model_file
from relayq.ir import Graph, Symbol, dims, ops
from tests import nets
from tests.compiler.cpu.test_instruction_sets import SETS, lacks
from tests.kernel_cases import IntegerNet

pytestmark = pytest.mark.relax_is_enough


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rq"


def tensors(path):
    nodes = json.loads(zipfile.ZipFile(path).read("manifest.json"))["graph"]["nodes"]
    return [node["tensor"] for node in nodes if node["op"] == "const"]


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def test_mapped_weights_outlast_a_save_over_them(qmod, path):
    (model := relayq.build(qmod)).save(path)
    plain, [feed] = relayq.load(path), nets.samples(qmod, 1)
    assert not is_mapped(path)
    mapped = relayq.load(path, mmap=True)
    assert is_mapped(path)
    relayq.build(nets.quantized(nets.classifier(seed=1))).save(path)
    mapped.save(path)
    for twin in (plain, mapped, relayq.load(path, "llvm", mmap=True)):
        nets.assert_same(model.run(feed), twin.run(feed))


def test_damage_to_mapped_weights_is_refused(qmod, path):
    relayq.build(qmod).save(path)
    content, member = bytearray(path.read_bytes()), zipfile.ZipFile(path).getinfo("constants.npy")
    content[member.header_offset + member.file_size] ^= 1
    path.write_bytes(content)
    with pytest.raises(relayq.QuantizationError, match="damaged"):
        relayq.load(path, mmap=True)


def test_a_file_that_was_zipped_again_is_read_in_place_of_mapped(qmod, path):
    (model := relayq.build(qmod)).save(first := path.with_name("first.rq"))
    with zipfile.ZipFile(first) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    [feed] = nets.samples(qmod, 1)
    nets.assert_same(model.run(feed), relayq.load(path, mmap=True).run(feed))


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=haswell"])
def test_running_reads_only_what_constants_are_derived_from(qmod, target, path, monkeypatch):
    relayq.build(qmod, target).save(path)
    derived = json.loads(zipfile.ZipFile(path).read("manifest.json"))["program"]["derived"]
    sources = [x for part in derived for x in (part["from"], part["matrix"]) if x and x.get("zlib")]
    sizes, decompress = [], zlib.decompress
    monkeypatch.setattr(zlib, "decompress", lambda data: sizes.append(len(result := decompress(data))) or result)
    relayq.load(path).benchmark(runs=1)
    assert sorted(sizes) == sorted(np.empty(x["shape"], x["dtype"]).nbytes for x in sources)
    relayq.load(path, "llvm")
    assert 16 * 3 * 9 in sizes


@functools.cache
def heavy():
    """With layers for each kernel: the direct one, Winograd's or AMX's, and the depthwise one."""
    net = nets.Net()
    x = net.conv(net.conv(net.conv(net.input(1, 64, 24, 24), 126), 512, 1), 512, 5, groups=512)
    return nets.quantized(net.module(net.dense(ops.reduce(ops.Max, x, [2, 3], False), 203)), calibrated=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["this CPU", *SETS])
def test_each_kernels_weights_are_stored_once_and_come_back(name, path):
    (model := relayq.build(heavy(), SETS[name].target if name in SETS else "llvm", threads=2)).save(path)
    weights, restored = (
        [x.inputs[1].value for x in graph.nodes if isinstance(x, ops.Layer)]
        for graph in (model._graph, model_file.load_graph(path).graph)
    )
    nets.assert_same(weights, restored)
    stored = sum(zipfile.ZipFile(path).getinfo(member).file_size for member in ("constants.npy", "tensors.bin"))
    # Beside them are the scales and biases, and the kernels' padding.
    assert stored < 1.35 * sum(x.size for x in weights)
    for mmap in (False, True) if not lacks(model._device.options) else ():
        relayq.load(path, mmap=mmap).save(path)
        nets.assert_same([model._whole.program.constants], [relayq.load(path, mmap=mmap)._whole.program.constants])


def test_a_table_is_stored_once(path):
    net = nets.Net()
    table, ids = net.const(4096, 64), net.input(3, dtype="int64")
    tied = ops.take(ops.const(table.value.copy()), ops.add(ids, 1), 0)
    (model := relayq.build(net.module(ops.take(table, ids, 0)))).save(path)
    relayq.load(path).save(path)
    assert path.stat().st_size < 1.1 * table.value.nbytes
    nets.assert_same(model.run([5, 0, 4095]), relayq.load(path, "llvm").run([5, 0, 4095]))
    relayq.build(net.module(ops.take(table, ids, 0), tied)).save(path)
    assert len({entry["offset"] for entry in tensors(path) if entry["shape"] == [4096, 64]}) == 1


@pytest.mark.parametrize(("bits", "packed", "size"), [(2, 2, 9), (4, 4, 18), (5, 5, 25), (8, None, 35)])
def test_a_small_tensor_is_packed(bits, packed, size, path):
    net = nets.Net()
    qmod = nets.quantized(net.module(net.dense(net.input(2, 7), 5)), calibrated=False, nbit_weight=bits)
    (model := relayq.build(qmod)).save(path)
    [weights], [feed] = [entry for entry in tensors(path) if entry["dtype"] == "int8"], nets.samples(qmod, 1)
    stored = zipfile.ZipFile(path).read(weights["member"])[weights["offset"] :][: weights["size"]]
    assert (weights.get("bits"), len(zlib.decompress(stored))) == (packed, size)
    nets.assert_same(model.run(feed), relayq.load(path, "llvm").run(feed))


@pytest.mark.parametrize("bits", [3, 6])
def test_layers_without_groups_are_stored_at_their_own_width(bits, path):
    net = IntegerNet()
    image, row = net.input(1, 128, 12, 12, dtype="int8"), net.input(2, 1021, dtype="int8")
    weights = [ops.const(net.rng.integers(-128, 128, x) >> (8 - bits), "int8") for x in [(128, 128, 3, 3), (512, 1021)]]
    mod = net.module(ops.conv(image, weights[0], dtype="int32"), ops.dense(row, weights[1], "int32"))
    (model := relayq.build(mod)).save(path)
    stored = sum(zipfile.ZipFile(path).getinfo(name).file_size for name in ("constants.npy", "tensors.bin"))
    assert 8 * stored / sum(x.size for x in weights) < bits + 0.3
    [feed] = nets.samples(mod, 1)
    for loaded in (relayq.load(path), relayq.load(path, mmap=True), relayq.load(path, "llvm")):
        nets.assert_same(model.run(feed), loaded.run(feed))


def test_dimensions_are_stored_as_expressions():
    past, kept = Symbol("past"), Symbol(most=9)
    graph = Graph.of([x := ops.var("x", (past, (past - 1) // 2 + kept, kept))], [nets.relu(x)])
    shape = graph_json.restore(json.loads(json.dumps(graph_json.describe(graph, None))), None).outputs[0].shape
    assert (shape[0], shape[2].most) == (past, 9)
    assert dims.substitute(shape[1], {past: 8, shape[2]: 4}) == 7
    assert shape[2] != kept
