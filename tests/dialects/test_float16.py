"""A float16 module is quantized, and keeps its inputs' and outputs' dtype."""

import numpy as np
import pytest

import relayq
from relayq.dialects import dialect
from relayq.ir import ops
from tests import nets
from tests.tvm_scripts import Script


@pytest.mark.slow
def test_float16(calibrated):
    def model(dtype):
        net = nets.Net()
        x = ops.conv(net.input(1, 4, 6, 6, dtype=dtype), ops.cast(net.weights(8, 4, 3, 3), dtype))
        x = ops.reshape(nets.relu(ops.add(x, 0.25)), (8, 16))
        # Only TVM knows this op, and it reads what the model gave it.
        x = dialect.call(lambda x: dialect.ops.tan(x), [ops.multiply(x, 0.125)])
        y = ops.dense(x, ops.cast(net.weights(4, 16), dtype))
        return net.module(y, ops.cast(y, "float32"))

    mod = model("float16")
    qmod, [feed] = nets.quantized(mod, calibrated), nets.samples(mod, 1)
    assert not nets.float_layers(qmod)
    expected, _ = relayq.build(model("float32")).run({"x": feed["x"].astype("float32")})
    for outputs in (relayq.build(qmod).run(feed), Script(qmod).run(feed)):
        assert [x.dtype for x in outputs] == [np.float16, np.float32]
        assert min(nets.sqnr(expected, x) for x in outputs) > 33
