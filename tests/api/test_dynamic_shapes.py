"""One build, one file and one block of memory serve every request, and a request that can't be served is named."""

import subprocess
import sys

import numpy as np
import pytest

import relayq
from relayq.compiler.backend import Probing
from relayq.dialects import dialect
from relayq.dialects.tensor import arange, of
from relayq.ir import Symbol, ops
from tests import nets
from tests.dynamic_cases import A, B, module_of
from tests.onnx_models import OnnxNet, in_onnxruntime
from tests.tvm_scripts import Script

SERVE = """
import resource, sys
import numpy as np
import relayq

model, rng = relayq.load(sys.argv[1]), np.random.default_rng(0)
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def serve(count):
    for _ in range(count):
        model.run(rng.integers(0, 50, (rng.integers(0, 4), rng.integers(0, 40))))
np.save(sys.argv[2], model.run(np.arange(3 * 40).reshape(3, 40) % 50)[0])
serve(300)
before = resident()
serve(3000)
assert not [name for name in sys.modules if name.startswith("relayq.compiler")]
print(resident() - before)
"""


@pytest.fixture(scope="module")
def qmod():
    return nets.quantized(nets.transformer(Symbol("batch"), Symbol("length")), calibrated=False)


@pytest.fixture(scope="module")
def model(qmod):
    return nets.built(qmod, threads=1)


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.slow
def test_a_saved_file_serves_with_no_compiler_and_flat_memory(model, tmp_path):
    model.save(tmp_path / "model.rq")
    grown = subprocess.check_output([sys.executable, "-c", SERVE, tmp_path / "model.rq", tmp_path / "result.npy"])
    nets.assert_same(model.run(np.arange(3 * 40).reshape(3, 40) % 50), [np.load(tmp_path / "result.npy")])
    assert int(grown) < 1 << 20


@pytest.mark.slow
def test_profile_counts_the_work_of_its_feed(model):
    macs = {step.name: step.macs for step in model.profile(np.zeros((2, 5), "int64"), runs=1).steps}
    assert macs["up"] == 2 * 5 * 32 * 64
    assert "relayq_kernel" in model.source()


@pytest.mark.slow
def test_lower_and_tvms_own_build(qmod, model):
    lowered = Script(relayq.lower(qmod, "llvm"), executor="vm")
    for script in (lowered, Script(qmod, executor="vm")):
        assert "relayq_" in script.calls
        for [feed] in (nets.samples(qmod, 1, symbol=size) for size in (3, 1, 9)):
            assert nets.sqnr(model.run(feed)[0], script.run(feed)[0]) > 45


@pytest.mark.slow
def test_calibration_compiles_once_for_samples_of_any_shapes(monkeypatch):
    mod, compiled, compile_graph = nets.transformer(Symbol("batch"), Symbol("length")), [], Probing.compile
    monkeypatch.setattr(Probing, "compile", lambda *args: compiled.append(args) or compile_graph(*args))
    relayq.calibrate(mod, dataset=[nets.samples(mod, 1, symbol=size)[0] for size in range(1, 9)])
    assert len(compiled) == 2  # for the statistics, and for their fingerprint


def test_an_image_that_is_too_small_is_named():
    net = nets.Net()
    model = nets.built(net.module(net.conv(net.input(1, 3, A, B), 4, padding=[0])))
    assert model.run(ones(1, 3, 3, 4))[0].shape == (1, 4, 1, 2)
    with pytest.raises(relayq.QuantizationError, match="dimension 3 of input 'x' is 2"):
        model.run(ones(1, 3, 5, 2))


@pytest.mark.parametrize("as_slice", [True, False])
def test_a_sentence_longer_than_the_position_table_is_named(as_slice):
    def outputs(net):
        x, table = of(net.input(A, B, 4)), of(net.const(6, 4))
        return [(x + (table.take(arange(B), 0) if as_slice else table.look_up(arange(B).unsqueeze(0), 0))).node]

    model = nets.built(module_of(outputs, nets.Net())[0])
    assert model.run(ones(2, 6, 4))[0].shape == (2, 6, 4)
    with pytest.raises(relayq.QuantizationError, match=r"input 'x'.*(7 where there is 6|index 6)"):
        model.run(ones(2, 7, 4))


def test_an_index_beyond_a_dynamic_axis_is_named():
    net = nets.Net()
    model = nets.built(net.module(nets.look_up(net.input(A, 2), net.input(1, dtype="int64"))))
    assert model.run({"x": np.eye(3, 2), "y": [1]})[0].tolist() == [[0, 1]]
    with pytest.raises(relayq.QuantizationError, match=r"'y' has the index 3, .* no such entry"):
        model.run({"x": np.eye(3, 2), "y": [3]})


def test_dynamic_dimensions_that_broadcast(tmp_path):
    net = nets.Net()
    nets.built(net.module(ops.add(net.input(A, 2), net.input(B, 2)))).save(tmp_path / "model.rq")
    model = relayq.load(tmp_path / "model.rq")
    nets.assert_same([2 * ones(3, 2)], model.run({"x": ones(3, 2), "y": ones(3, 2)}))
    with pytest.raises(relayq.QuantizationError, match="0 of input 'x' is 3 and dimension 0 of input 'y' is 2"):
        model.run({"x": ones(3, 2), "y": ones(2, 2)})
    for x, y in ((3, 1), (1, 3), (0, 1), (1, 1)):
        feed = {name: np.arange(2 * rows, dtype="float32").reshape(rows, 2) for name, rows in (("x", x), ("y", y))}
        nets.assert_same([feed["x"] + feed["y"]], model.run(feed))


def test_shapes_that_an_exporter_computes():
    net = OnnxNet("batch", 3, "height", "width")
    x = net.op("MaxPool", net.conv("x", 3), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = net.op("Resize", net.op("Slice", x, [1], [-1], [3]), "", np.array([1, 1, 1.5, 2]), mode="linear")
    rows = net.op("Reshape", x, net.op("Concat", net.op("Shape", x, end=2), [-1], axis=0))
    last = net.op("Gather", rows, np.array(-1), axis=2)
    onnx_model = net.model(x, net.op("CumSum", net.op("Sin", rows), np.array(2)), last)
    model = nets.built(relayq.from_onnx(onnx_model)[0], tvm_ops=True)
    for shape in [(1, 3, 7, 12), (2, 3, 10, 9)]:
        feed = {"x": np.random.default_rng(0).standard_normal(shape, "float32")}
        assert nets.worst_db(in_onnxruntime(onnx_model), model.run, [feed]) > 100


def test_the_dialects_own_shape_ops():
    op, net = dialect.ops, nets.Net()

    def own(x):
        halves = op.split(op.repeat(op.expand_dims(x, 1), 2, 2), 2, 2)
        return op.tile(op.squeeze(halves[1], [1]), [1, 2]) + op.ones_like(op.tile(x, [1, 2]))

    x = net.input(A, 3)
    mod = net.module(ops.Opaque((x,), callee="own", write=lambda args: own(*args), declared=ops.var("", (A, 6)).type))
    data = np.arange(15, dtype="float32").reshape(5, 3)
    nets.assert_same([np.tile(data.repeat(2, 1)[:, 3:], (1, 2)) + 1], nets.built(mod).run(data))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["onnx", "dialect"])
def test_a_transposed_convolution(source):
    net = OnnxNet(1, 3, "height", "width")
    window, weights = {"strides": [2, 3], "output_padding": [1, 0]}, net.weights(3, 4, 3, 4).astype("float32")
    onnx_model = net.model(net.op("ConvTranspose", "x", weights, pads=[1, 0, 0, 2], name="up", **window))
    if source == "onnx":
        mod = nets.quantized(relayq.from_onnx(onnx_model)[0], calibrated=False)
        assert relayq.report(mod)["up"].precision == "int8"
    else:
        own, shape = nets.Net(), ops.var("", (1, 4, A, B)).type
        options = {"padding": [1, 0, 0, 2], "kernel_layout": "IOHW", **window}
        operands = own.input(1, 3, A, B), ops.const(weights)

        def write(args):
            return dialect.ops.nn.conv2d_transpose(*args, **options)

        mod = own.module(ops.Opaque(operands, callee="own", write=write, declared=shape))
    feed = {"x": np.random.default_rng(0).standard_normal((1, 3, 5, 7), "float32")}
    assert nets.worst_db(in_onnxruntime(onnx_model), nets.built(mod).run, [feed]) > (30 if source == "onnx" else 100)


def test_a_sample_that_the_model_cannot_take_is_named():
    net = OnnxNet("batch", 4)
    mod, _ = relayq.from_onnx(
        net.model(net.op("MatMul", net.op("Reshape", "x", [1, -1]), net.weights(4, 3), name="head"))
    )
    with pytest.raises(relayq.QuantizationError, match="at 'head' it needs 4 and 8 to be one size"):
        relayq.quantize(mod, dataset=[ones(2, 4)])


def test_constants_at_open_places_survive_a_rebuild(tmp_path):
    def outputs(net):
        x, table = of(net.input(A, 4)), of(ops.const(np.arange(4000).reshape(1000, 4), "float32"))
        return [(x + table.index(0, A)).node, table.index(0, 3).broadcast_to(x.shape).node]

    nets.built(module_of(outputs, nets.Net())[0]).save(tmp_path / "model.rq")
    results = relayq.load(tmp_path / "model.rq", rebuild_for="llvm").run(0 * ones(2, 4))
    assert [x.tolist() for x in results] == [[[8, 9, 10, 11]] * 2, [[12, 13, 14, 15]] * 2]
