"""Each algorithm gains on the kind of layer that it is for, on data that it wasn't calibrated on."""

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.ir import ops
from relayq.quantizer.calibration import compensation
from relayq.quantizer.calibration.measuring import MomentsObserver
from relayq.runtime.workers import Workers
from tests import nets

pytestmark = pytest.mark.relax_is_enough

PLAIN = {
    "weight_rounding": "nearest",
    "bias_correction": False,
    "equalize": False,
    "token_ranges": False,
    **nets.NO_FLOOR,
}


def gain(shaping, shape=(64, 32), common=None, **option):
    """In dB, for a dense layer on `shaping(net, x)`."""
    net = nets.Net()
    mod = net.module(net.dense(shaping(net, net.input(*shape)), 32))
    plain, improved = (nets.quantized(mod, **{**PLAIN, **(common or {}), **extra}) for extra in ({}, option))
    return nets.db(mod, improved) - nets.db(mod, plain)


def test_compensated_rounding_on_correlated_inputs():
    assert (
        gain(lambda net, x: ops.take(x, np.arange(32) % 4, 1), common={"nbit_weight": 5}, weight_rounding="compensated")
        > 6
    )


def test_bias_correction_on_inputs_with_a_mean():
    assert gain(lambda net, x: ops.add(x, 5), common={"nbit_weight": 5}, bias_correction=True) > 6


def test_equalization_on_one_wide_channel():
    net, sizes = nets.Net(), np.array([40] + [1] * 31, "float32")
    weights = ops.const(net.weights(32, 32).value / sizes)
    mod = net.module(ops.dense(ops.multiply(net.input(64, 32), sizes), weights))
    assert nets.db(mod, nets.quantized(mod)) > nets.db(mod, nets.quantized(mod, equalize=False, **nets.NO_FLOOR)) + 10


def test_smoothing_on_one_wide_channel_of_tokens():
    net, sizes = nets.Net(), np.array([40] + [1] * 31, "float32")
    weights = ops.const(net.weights(32, 32).value / sizes)
    mod = net.module(ops.dense(ops.multiply(net.input(1, 64, 32), sizes), weights).named("layer"))
    qmod = nets.quantized(mod)
    assert (db := nets.db(mod, qmod)) > nets.db(mod, nets.quantized(mod, equalize=False, **nets.NO_FLOOR)) + 8
    # The report rounds the layer's input anew, from the smoothing scales that the module stores.
    report = relayq.report(compat.load_json(compat.tvm.ir.save_json(qmod)), mod, None, nets.samples(mod, 4, 2))
    assert abs(next(x.own_db for x in report.layers if x.name == "layer") - db) < 0.1


def test_token_ranges_on_one_large_token():
    assert gain(lambda net, x: ops.multiply(x, np.array([[12]] + [[1]] * 63)), (1, 64, 32), token_ranges=True) > 6


def test_output_error_ranges_clip_a_channel_that_nothing_reads():
    net, sizes = nets.Net(), np.array([10] + [1] * 31, "float32")
    weights = ops.const(net.weights(32, 32).value * (sizes == 1))
    mod = net.module(ops.dense(ops.multiply(net.input(64, 32), sizes), weights))
    mse, by_output = (nets.quantized(mod, **PLAIN, calibrate_mode=mode) for mode in ("mse", "output_error"))
    assert nets.db(mod, by_output) > nets.db(mod, mse) + 10
    assert relayq.report(by_output, mod, None, nets.samples(mod)).layers[0].clipped_share > 0.01


@pytest.mark.parametrize("size", [1e-15, 1, 1e15])
def test_moments_and_their_factor_in_panels_are_those_of_the_whole(size):
    rng = np.random.default_rng(0)
    vectors = (size * (rng.normal(1, 1, (700, 2, 150)) + rng.normal(size=(700, 2, 1)))).astype("float32")
    observer = MomentsObserver(Workers(1))
    for part in np.array_split(vectors, 9):
        observer.observe(part)
    moments = observer.result()
    assert np.allclose(moments.products / size**2, np.einsum("rbi,rbj->bij", vectors / size, vectors / size), 1e-4)
    _, covariance = compensation._covariance(moments, np.ones((2, 150)), is_centered=True)
    compensation._factorize(factor := covariance.copy())
    assert np.allclose(np.triu(factor), np.linalg.cholesky(covariance).swapaxes(1, 2), atol=1e-5)


def test_narrow_channels_keep_the_negative_values_of_a_swish():
    net = nets.Net()
    sizes = np.reshape([30] + [1] * 15, (16, 1, 1))
    x = ops.multiply(net.input(1, 16, 12, 12), sizes)
    y = net.conv(ops.multiply(x, ops.make("sigmoid", x)), groups=16)
    mod = net.module(ops.divide(y, sizes))
    assert nets.db(mod, nets.quantized(mod, min_sqnr=0)) > 30
