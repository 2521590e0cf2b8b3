"""Files of every format version, as the release that introduced it wrote them. They must never be rewritten."""

import json
import zipfile

import numpy as np
import onnxruntime
import pytest

import relayq
from relayq import compat
from relayq.compat import libraries
from relayq.dialects import dialect
from relayq.ir import ops
from tests import nets
from tests.paths import FIXTURES

DIALECT = "relay" if compat.HAS_RELAY else "relax"
EXPECTED = np.load(FIXTURES / "expected.npz")


def check(model):
    assert nets.sqnr(EXPECTED["output"], model.run(EXPECTED["input"])[0]) > 100
    assert [layer.name for layer in relayq.report(model).layers] == ["conv", "head"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("model_v*.rq")), ids=lambda path: path.name)
def test_saved_models(path, tmp_path):
    check(relayq.load(path, rebuild_for="llvm"))
    manifest = json.loads(zipfile.ZipFile(path).read("manifest.json"))
    needs_no_tvm = "pool.so" in zipfile.ZipFile(path).namelist()
    if (needs_no_tvm or manifest["tvm"] == libraries.tvm_release()) and not relayq.runtime.host.missing_here(
        manifest["needs"]
    ):
        relayq.load(path).save(tmp_path / "again.rq")
        for model in (relayq.load(path), relayq.load(tmp_path / "again.rq", mmap=True)):
            check(model)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("open_model_v*.rq")), ids=lambda path: path.name)
def test_saved_models_with_a_dynamic_batch(path):
    is_own = DIALECT in path.name and relayq.compat.llvm.host_architecture() == "x86_64"
    [batch] = relayq.load(path, None if is_own else "llvm").run(EXPECTED["input"].repeat(3, 0))
    assert nets.sqnr(EXPECTED["output"].repeat(3, 0), batch) > 35


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("lookup_*_v*.rq")), ids=lambda path: path.name)
def test_saved_models_still_refuse_a_bad_index(path, tmp_path):
    """Each looks up its input, or that plus 1, in the table 0, 1, 2, 3, 4, with a take in the mode "clip"."""
    shift, is_own = int("plain" not in path.name), relayq.compat.llvm.host_architecture() == "x86_64"
    for target in ["llvm", None][: 1 + is_own]:
        relayq.load(path, target).save(tmp_path / "again.rq")
        for model in (relayq.load(path, target), relayq.load(tmp_path / "again.rq")):
            assert [x.tolist() for x in model.run([0, 4 - shift])] == [[shift, 4]]
            with pytest.raises(relayq.QuantizationError, match="the index 5"):
                model.run([0, 5 - shift])


VARIABLES = """n (float[L] x, float[P] past, int64 n) => (int64[N] counted, float[T] present) {
    counted = Range(zero, n, one)  present = Concat <axis = 0> (past, x) }"""


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("variables_v*.rq")), ids=lambda path: path.name)
def test_saved_models_with_variables(path):
    for target in ["llvm", None][: 1 + (relayq.compat.llvm.host_architecture() == "x86_64")]:
        session = relayq.load(path, target).session({"present": "past"})
        _, first = session.run({"x": [1.0], "n": 9999})
        counted, second = session.run({"x": [2.0, 3.0], "n": 2})
        assert (counted.tolist(), second.tolist(), np.shares_memory(first, second)) == ([0, 1], [1, 2, 3], True)


def test_a_saved_model_whose_code_assumes_no_broadcast_still_broadcasts(tmp_path):
    is_own = relayq.compat.llvm.host_architecture() == "x86_64"
    relayq.load(FIXTURES / "broadcast_v6_relax.rq", None if is_own else "llvm").save(tmp_path / "again.rq")
    model = relayq.load(tmp_path / "again.rq")
    assert [model.run({"x": [1.0, 2.0], "y": y})[0].tolist() for y in ([3.0, 5.0], [3.0])] == [[4, 7], [4, 5]]
    with pytest.raises(relayq.QuantizationError, match=r"2 and 3|3 and 2"):
        model.run({"x": [1.0, 2.0], "y": [1.0, 2.0, 3.0]})


def packed_layers():
    """For AVX2, one has Winograd's weights, one has some that could saturate, and one has widened ones."""
    net = nets.Net()
    x = net.input(1, 64, 24, 24, dtype="int8")
    shapes = [(32, 64, 3, 3), (20, 64, 1, 1), (64, 1, 3, 3)]
    weights = (ops.const((np.arange(np.prod(shape)) ** 2 % 251 - 125).reshape(shape), "int8") for shape in shapes)
    return net.module(*(ops.conv(x, w, groups=64 // w.dims[1], dtype="int32") for w in weights))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("packed_model_v*.rq")), ids=lambda path: path.name)
def test_saved_weights_in_their_kernels_order(path):
    [feed] = nets.samples(mod := packed_layers(), 1)
    for target in ["llvm", None][: 1 + relayq.runtime.host.has_feature("avx2")]:
        nets.assert_same(nets.in_numpy(mod)(feed), relayq.load(path, target).run(feed))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob(f"quantized_v*_{DIALECT}.json")), ids=lambda path: path.name)
def test_quantized_modules(path):
    check(relayq.build(qmod := compat.load_json(path.read_text())))
    mod, params = relayq.from_onnx(FIXTURES / "float.onnx")
    layers = relayq.report(qmod, mod, params, [EXPECTED["input"]]).layers
    assert min(min(layer.own_db, layer.accumulated_db) for layer in layers) > 30
    assert exported_db(qmod, EXPECTED, {"Conv", "Gemm"}) > 30


def exported_db(qmod, stored, expected_ops):
    """Returns the SQNR of the module's ONNX form, which must have those ops and no integer layer as it stands."""
    model = relayq.to_onnx(qmod)
    written = {node.op_type for node in model.graph.node}
    assert expected_ops <= written
    assert written.isdisjoint({"ConvInteger", "MatMulInteger"})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return nets.sqnr(stored["output"], session.run(None, {session.get_inputs()[0].name: stored["input"]})[0])


WHOLE_OPTIONS = {"layer_options": {"groups": {"nbit_weight": 4, "weight_group_size": 16}}}


def whole_ops_model():
    """It has static convolutions with a residual, then a layer that is quantized per token and one in groups."""
    net = nets.Net()
    x = nets.relu(net.conv(net.input(1, 3, 4, 4), 8))
    tokens = ops.reshape(ops.add(net.conv(x, 8), x), (1, 8, 16))
    return net.module(net.dense(nets.relu(net.dense(tokens, 32)), 4, "groups"))


@pytest.mark.slow
def test_a_module_with_whole_ops():
    stored = np.load(FIXTURES / "whole_expected.npz")
    qmod = compat.load_json((FIXTURES / f"whole_quantized_v4_{DIALECT}.json").read_text())
    written = {x.op.removeprefix("relayq.") for x in dialect.read(qmod).nodes if not x.is_leaf}
    assert written == {"quantize", "conv", "requantize", "dequantize", "reshape", "matmul"}
    assert nets.sqnr(stored["output"], relayq.build(qmod).run(stored["input"])[0]) > 100
    assert relayq.report(qmod, whole_ops_model(), None, [stored["input"]]).output_db > 15
    assert exported_db(qmod, stored, {"Conv", "MatMul", "MatMulNBits"}) > 30


def rotated_model():
    """Its table is read from the rotated groups of its head."""
    net = nets.Net()
    table = net.const(1024, 32)
    return net.module(ops.dense(ops.take(table, net.input(3, dtype="int64"), 0), table).named("head"))


def test_a_module_with_rotated_groups():
    stored = np.load(FIXTURES / "rotated_expected.npz")
    qmod = compat.load_json((FIXTURES / f"rotated_quantized_v5_{DIALECT}.json").read_text())
    assert {"relayq.hadamard", "relayq.matmul"} <= {x.op for x in dialect.read(qmod).nodes}
    for model in (relayq.build(qmod), relayq.load(FIXTURES / "rotated_model_v7_relax.rq", "llvm")):
        assert nets.sqnr(stored["output"], model.run(stored["input"])[0]) > 60
    assert relayq.report(qmod, rotated_model(), None, [stored["input"]]).output_db > 15


def test_weights_in_groups():
    """The model is the sine of a dense layer, so the saved one holds a module, and its weights as parameters."""
    stored, path = np.load(FIXTURES / "grouped_expected.npz"), FIXTURES / f"grouped_model_v5_{DIALECT}.rq"
    qmod = compat.load_json((FIXTURES / f"grouped_quantized_v3_{DIALECT}.json").read_text())
    own = [relayq.load(path)] if relayq.compat.llvm.host_architecture() == "x86_64" else []
    for model in (*own, relayq.load(path, "llvm"), relayq.build(qmod)):
        assert nets.sqnr(stored["output"], model.run(stored["input"])[0]) > 100
    assert exported_db(qmod, stored, {"MatMulNBits"}) > 35


def test_weights_of_odd_widths():
    """For AVX2, one dense layer has 5-bit weights in groups, and the other has 3-bit weights with no groups."""
    stored = np.load(FIXTURES / "odd_widths_expected.npz")
    for target in ["llvm", None][: 1 + relayq.runtime.host.has_feature("avx2")]:
        grouped, plain = relayq.load(FIXTURES / "odd_widths_model_v6_relax.rq", target).run(stored["input"])
        assert min(nets.sqnr(stored["grouped"], grouped), nets.sqnr(stored["plain"], plain)) > 100


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("statistics_v*.stats")), ids=lambda path: path.name)
def test_statistics(path):
    mod, params = relayq.from_onnx(FIXTURES / "float.onnx")
    statistics = relayq.Statistics.load(path)
    assert statistics.samples == 8
    with relayq.qconfig(calibrate_mode="mse"):
        model = relayq.build(relayq.quantize(mod, params, statistics))
    assert nets.sqnr(EXPECTED["output"], model.run(EXPECTED["input"])[0]) > 35
