import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY
from relayq.dialects import dialect
from relayq.ir import Graph, ops
from relayq.ir.reference import evaluate
from tests import nets, rms_norms

relax_only = pytest.mark.skipif(HAS_RELAY, reason="needs Relax")


def test_both_forms_of_a_known_row():
    x = ops.var("x", (1, 2))
    node = ops.RmsNorm((x, ops.const([1, 10], "float32")), axes=(1,), epsilon=11.0)
    for form in (node, node.decomposed()):
        np.testing.assert_allclose(evaluate(Graph.of([x], [form]), {"x": [[1, -7]]})[0], [[1 / 6, -70 / 6]], 1e-6)


def test_kernels_match_the_reference():
    feeds = nets.samples(mod := rms_norms.module(), 2)
    assert nets.worst_db(nets.in_numpy(mod), nets.built(mod).run, feeds) > 110


def test_the_reference_matches_tvm():
    net = nets.Net()
    mod = net.module(rms_norms.rms_norm(net, net.input(2, 5, 12)))
    assert nets.worst_db(nets.in_numpy(mod), nets.in_tvm(mod), nets.samples(mod, 1)) > 110


def test_quantized(calibrated):
    net = nets.Net()
    mod = net.module(net.dense(rms_norms.rms_norm(net, net.dense(net.input(8, 32), 48))))
    qmod = nets.quantized(mod, calibrated)
    assert nets.db(mod, qmod) > 30
    if calibrated and not HAS_RELAY:
        assert not any(layer.reason for layer in relayq.report(qmod).layers)
        steps = [(step.op, step.dtype) for step in nets.built(qmod)._whole.program.steps]
        assert steps[1:4] == [("nn.dense", "int8"), ("nn.rms_norm", steps[0][1]), ("nn.dense", "int8")]


@relax_only
def test_other_axes_get_tvms_kernel():
    net = nets.Net()
    mod = net.module(
        dialect.call(lambda x, w: dialect.ops.nn.rms_norm(x, w, [1, 2]), [net.input(2, 3, 4), net.const(3, 4)])
    )
    assert dialect.read(mod).outputs[0].op == "opaque"
    assert nets.worst_db(nets.in_tvm(mod), nets.built(mod, tvm_ops=True).run, nets.samples(mod, 1)) > 110
