"""NaN, infinities, zeros, denormals and the ends of each range give what the source framework gives."""

import numpy as np
import pytest

from relayq.compat.llvm import host_architecture
from relayq.dialects import dialect
from relayq.ir import Graph, composites, ops
from tests import edge_values, nets
from tests.onnx_models import in_onnxruntime

# This CPU, and the oldest of its kind.
TARGETS = ["llvm", "llvm -mcpu=x86-64" if host_architecture() == "x86_64" else "llvm -mcpu=cortex-a53"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("group", edge_values.GROUPS)
def test_kernels_match_the_reference(group, target):
    edge_values.assert_matches_the_reference(group, target)


@pytest.mark.parametrize("group", edge_values.ONNX_GROUPS)
def test_the_reference_matches_onnx_runtime(group):
    names, mod, feed = edge_values.case(group)
    theirs = in_onnxruntime(edge_values.onnx_model(group)[1])(feed)
    for name, expected, actual in zip(names, theirs, nets.in_numpy(mod)(feed), strict=True):
        # Its extremes over NaN depend on where that is, its pools stop at the lowest finite float,
        # and its variance of huge numbers overflows in another way.
        if name.startswith(("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "LayerNorm")):
            planes = feed["x"][0]
            is_defined = (np.abs(planes) < 1e30 if "Norm" in name else planes > -np.inf).all((1, 2))
            expected, actual = expected[0, is_defined], actual[0, is_defined]
        is_approximate = name.startswith(("Sigmoid", "Tanh", "Erf", "Softmax"))
        np.testing.assert_allclose(actual, expected, 1e-5, 2e-7 if is_approximate else 2e-38, err_msg=name)


def test_a_clip_whose_bounds_cross_means_the_same_on_every_engine():
    net = nets.Net()
    qmod = nets.quantized(net.module(net.dense(x := net.input(2, 8)), ops.clip(x, 3, -2)), skip_layers=["clip_0"])
    [feed] = nets.samples(qmod, 1)
    for run in (nets.built(qmod).run, nets.in_tvm(qmod)):
        np.testing.assert_array_equal(run(feed)[1], np.full((2, 8), -2))


def test_a_nan_stays_in_its_sample():
    """Dynamic quantization turns it to NaN throughout. A static one has no NaN, and refuses it."""
    net = nets.Net()
    model = nets.built(nets.quantized(net.module(net.dense(net.input(2, 40))), calibrated=False))
    clean, spoiled = np.ones((2, 2, 40), "float32")
    spoiled[0, 7] = np.nan
    [expected], [actual] = model.run(clean), model.run(spoiled)
    np.testing.assert_array_equal(actual[1], expected[1])
    assert np.isnan(actual[0]).all()


def test_a_float16_module_runs_on_our_kernels():
    x, weights = ops.var("x", (1, 4, 6, 6), "float16"), np.random.default_rng(0).normal(0, 0.2, (4, 4, 3, 3))
    pooled = composites.pool("max", ops.Relu.of(ops.conv(x, ops.const(weights, "float16"), padding=[1])), (2, 2))
    mod = dialect.write(Graph.of([x], [ops.softmax(ops.concatenate([pooled, pooled], 1), 1)]))
    assert nets.worst_db(nets.in_numpy(mod), nets.built(mod).run, nets.samples(mod, 2)) > 55
