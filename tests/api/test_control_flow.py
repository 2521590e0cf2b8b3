"""Shapes, branches and loops that depend on data, by every route."""

import subprocess
import sys

import numpy as np
import pytest

import relayq
from relayq.api.quantize import read_float
from relayq.quantizer.accuracy.sqnr import smooth_outputs
from tests import nets
from tests.control_cases import CASES, model_of, normal
from tests.onnx_models import in_onnxruntime
from tests.tvm_scripts import Script

pytestmark = pytest.mark.filterwarnings("ignore:With no dataset", "error::relayq.RelayqWarning")
DECIDES = "it decides a length, a branch or a phase"
DECIDED_BY_EVERY_LAYER = ("a measured tensor joined to an earlier one", "a loop that ends on data")
every_case = pytest.mark.parametrize("case", CASES)


def assert_close(case, run):
    onnx_model, feeds = CASES[case]
    for feed in feeds:
        for ours, theirs in zip(run(feed), in_onnxruntime(onnx_model)(feed), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4 * np.abs(theirs).max(initial=1))


def imported(case):
    return relayq.from_onnx(CASES[case][0])[0]


@every_case
def test_one_build_serves_every_request(case, tmp_path):
    (model := nets.built(imported(case), tvm_ops=True)).save(tmp_path / "model.rq")
    assert_close(case, model.run)
    assert_close(case, relayq.load(tmp_path / "model.rq").run)
    assert all(step.macs >= 0 for step in model.profile(CASES[case][1][0], runs=1).steps)


@pytest.mark.slow
@every_case
def test_tvms_executor_runs_it_lowered(case):
    script = Script(relayq.lower(imported(case)), executor="vm")
    assert "relayq_" in script.calls
    assert_close(case, script.run)


@pytest.mark.slow
@every_case
def test_it_is_quantized_and_exported(case):
    onnx_model, feeds = CASES[case]
    qmod = relayq.quantize(imported(case), dataset=[x for x in feeds if all(y.size for y in x.values())])
    for run in (nets.built(qmod, tvm_ops=True).run, in_onnxruntime(relayq.to_onnx(qmod))):
        for feed in feeds:
            for ours, theirs in zip(run(feed), in_onnxruntime(onnx_model)(feed), strict=True):
                if case in DECIDED_BY_EVERY_LAYER and ours.shape != theirs.shape:
                    assert ours.size == pytest.approx(theirs.size, rel=0.01)
                    continue
                assert ours.shape == theirs.shape
                assert not theirs.any() or nets.sqnr(theirs, ours) > 25


def test_the_layer_that_decides_a_length_stays_float():
    text = """n (float[L,8] x) => (float[T,64] y) {
        d = MatMul(x, w)  e = Exp(d)  c = Ceil(e)  s = ReduceSum <keepdims = 0> (c)  n = Cast <to = 7> (s)
        r = Range(zero, n, one)  k = Shape(x)  l = Gather(k, zero)  i = Mod(r, l)  g = Gather(x, i)
        y = MatMul(g, v) }"""
    onnx_model, feeds = model_of(text, w=(8, 8), v=(8, 64)), [{"x": normal(rows, 8)} for rows in range(20, 60)]
    report = relayq.report(qmod := relayq.quantize(*relayq.from_onnx(onnx_model), feeds))
    assert (report["d"].reason, report["y"].precision) == (DECIDES, "int8")
    expected, model = in_onnxruntime(onnx_model), nets.built(qmod, tvm_ops=True)
    assert min(nets.sqnr(expected(feed)[0], model.run(feed)[0]) for feed in feeds) > 25


def test_a_recurrent_layer_that_decides_a_length_stays_float():
    text = """n (float[L,1,8] x) => (float[T,1,512] y) {
        h = LSTM <hidden_size = 32> (x, w, u)  e = Exp(h)  c = Ceil(e)  s = ReduceSum <keepdims = 0> (c)
        n = Cast <to = 7> (s)  r = Range(zero, n, one)  k = Shape(x)  l = Gather(k, zero)  i = Mod(r, l)
        g = Gather(x, i)  y = MatMul(g, v) }"""
    onnx_model = model_of(text, w=(1, 128, 8), u=(1, 128, 32), v=(8, 512))
    feeds = [{"x": normal(rows, 1, 8)} for rows in range(20, 30)]
    report = relayq.report(qmod := relayq.quantize(*relayq.from_onnx(onnx_model), feeds))
    assert [x.name for x in report.layers if x.precision == "int8"] == ["y"]
    expected, model = in_onnxruntime(onnx_model), nets.built(qmod, tvm_ops=True)
    assert min(nets.sqnr(expected(feed)[0], model.run(feed)[0]) for feed in feeds) > 25


def test_the_layer_that_gives_a_sines_pitch_stays_float():
    text = """n (float[L,8] x) => (float[L,64] y) {
        d = MatMul(x, w)  c = CumSum(d, zero)  s = Sin(c)  y = MatMul(s, v) }"""
    onnx_model, feeds = model_of(text, w=(8, 8), v=(8, 64)), [{"x": normal(rows, 8)} for rows in (900, 1000)]
    qmod = relayq.quantize(*relayq.from_onnx(onnx_model), feeds)
    assert (relayq.report(qmod)["d"].reason, relayq.report(qmod)["y"].precision) == (DECIDES, "int8")
    assert nets.worst_db(in_onnxruntime(onnx_model), nets.built(qmod, tvm_ops=True).run, feeds[:1]) > 30


@pytest.mark.parametrize(
    ("between", "is_the_output"),
    [
        ("k = Shape(d)  e = Reshape(d, k)", True),
        ("z = Sub(d, d)  m = Greater(d, z)  e = Where(m, d, z)", True),
        ("m = ArgMax <axis = 0, keepdims = 0> (d)  e = Gather(d, m)", False),
    ],
)
def test_the_floor_looks_past_shapes_and_masks_but_not_indices(between, is_the_output):
    text = f"n (float[L,8] x) => (float[T,4] y) {{ d = MatMul(x, w)  {between}  y = MatMul(e, v) }}"
    graph, _ = read_float(*relayq.from_onnx(model_of(text, w=(8, 8), v=(8, 4))))
    assert {x in graph.outputs for x in smooth_outputs(graph)} == {is_the_output}


def test_the_floor_looks_past_a_recurrent_layer_of_any_length():
    text = """n (float[L,1,8] x) => (float[L,2,1,4] y) {
        h = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, u)  y = MatMul(h, v) }"""
    graph, _ = read_float(*relayq.from_onnx(model_of(text, w=(2, 32, 8), u=(2, 32, 8), v=(8, 4))))
    assert smooth_outputs(graph) == list(graph.outputs)


@pytest.mark.slow
def test_a_loop_stays_float_if_the_floor_needs_that():
    text = "n (float[L,1,8] x) => (float[L,1,1,32] y) { y = LSTM <hidden_size = 32> (x, w, u) }"
    onnx_model = model_of(text, w=(1, 128, 8), u=(1, 128, 32))
    feeds = [{"x": normal(rows, 1, 8)} for rows in range(20, 24)]
    with relayq.qconfig(min_sqnr=70), pytest.warns(relayq.RelayqWarning, match="No layer was quantized"):
        qmod = relayq.quantize(*relayq.from_onnx(onnx_model), feeds)
    assert nets.worst_db(in_onnxruntime(onnx_model), nets.built(qmod).run, feeds[:1]) > 70


@pytest.mark.relax_is_enough
def test_a_saved_model_needs_no_tvm(tmp_path):
    nets.built(imported("a loop that ends on data")).save(tmp_path / "model.rq")
    feed = "{'x': numpy.ones((2, 8)), 'limit': 50.0}"
    code = f"import sys, numpy, relayq; print(len(relayq.load('model.rq').run({feed})[1]) > 5, 'tvm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "True False\n"


def test_only_the_branch_that_is_taken_is_checked_and_timed():
    model = nets.built(imported("branches with their own requirements"))
    feed = {"x": normal(3, 8), "p": normal(2, 8), "c": False}
    assert sum(step.macs for step in model.profile(feed, runs=1).steps) == 3 * 8 * 8
    with pytest.raises(relayq.QuantizationError, match=r"with its data, at '.*' it needs [23] and [23] to be one size"):
        model.run({**feed, "c": True})


def test_data_that_gives_no_shape_is_refused():
    model, x = nets.built(imported("a shape that is an input")), normal(6, 8)
    with pytest.raises(relayq.QuantizationError, match="needs 24 and 25 to be one size"):
        model.run({"x": x, "s": [5, 5]})
    with pytest.raises(relayq.QuantizationError, match="too large"):
        model.run({"x": x, "s": [2**62, 4]})
    assert model.run({"x": x, "s": [4, 6]})[0].shape == (4, 6)


def test_a_size_that_overflows_is_refused():
    model = nets.built(relayq.from_onnx(model_of("n (int64[3] s) => (float[A,B,C] y) { y = ConstantOfShape(s) }"))[0])
    with pytest.raises(relayq.QuantizationError, match="too large"):
        model.run({"s": [2**22, 2**21, 2**21]})


def test_a_bad_index_that_only_a_length_depends_on_is_refused():
    text = """n (int64[3] lengths, int64 i) => (int64[T] y) { n = Gather(lengths, i)  y = Range(zero, n, one) }"""
    model = nets.built(relayq.from_onnx(model_of(text))[0])
    assert model.run({"lengths": [1, 2, 3], "i": 1})[0].tolist() == [0, 1]
    with pytest.raises(relayq.QuantizationError, match="'i' has the index 3"):
        model.run({"lengths": [1, 2, 3], "i": 3})


def test_attention_stays_one_kernel_beside_a_mask_that_may_broadcast():
    model = nets.built(imported(case := "attention whose mask broadcasts"))
    assert "attention" in [step.op for step in model.profile(CASES[case][1][0], runs=1).steps]
