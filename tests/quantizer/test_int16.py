"""16-bit activations need no option for their accumulators, and never overflow them."""

import numpy as np
import pytest

from relayq.formats.quantized import read_lowered
from relayq.ir import ops
from tests import nets

INT16 = {"nbit_input": 16, "dtype_input": "int16"}


def layer_dtypes(mod):
    return [(x.inputs[0].dtype, x.dtype) for x in read_lowered(mod).nodes if isinstance(x, ops.Layer)]


@pytest.mark.parametrize("calibrated", [True, False])
def test_only_a_layer_that_could_overflow_int32_gets_int64(calibrated):
    net = nets.Net()
    x = net.input(2, 1024)
    mod = net.module(net.dense(ops.dense(x, ops.const(np.ones((8, 1024)), "float32")), 4))
    quantized = nets.quantized(mod, calibrated, equalize=False, **INT16)
    assert layer_dtypes(quantized) == [("int16", "int64"), ("int16", "int32")]


def test_the_largest_input_does_not_overflow():
    net = nets.Net()
    mod = net.module(ops.dense(net.input(2, 1024), ops.const(np.ones((8, 1024)), "float32")))
    [result] = nets.built(nets.quantized(mod, False, **INT16)).run({"x": np.ones((2, 1024), "float32")})
    np.testing.assert_allclose(result, 1024, rtol=1e-4)


def test_one_layer_may_have_them():
    net = nets.Net()
    mod = net.module(net.dense(net.dense(net.input(2, 4096), 8, name="first"), 4))
    quantized = nets.quantized(mod, layer_options={"first*": INT16}, **nets.NO_FLOOR)
    assert layer_dtypes(quantized) == [("int16", "int64"), ("int8", "int32")]
