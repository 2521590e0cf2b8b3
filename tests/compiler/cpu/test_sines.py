"""Sines and cosines are vector arithmetic, but for the largest angles."""

import numpy as np

from relayq.ir import ops
from tests import nets


def test_any_angle_is_right_whatever_its_neighbours():
    angles = np.float32([np.nan, np.inf, 0, *np.geomspace(1e-30, 1e38, 500), *np.linspace(-9000, 9000, 20000)])
    net = nets.Net()
    x = net.input(angles.size)
    model = nets.built(net.module(ops.Sin.of(x), ops.Cos.of(x)))
    order = np.random.default_rng(0).permutation(angles.size)
    for function, result, shuffled in zip((np.sin, np.cos), model.run(angles), model.run(angles[order]), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(result, function(angles.astype("float64")), rtol=0, atol=2e-7)
        np.testing.assert_array_equal(shuffled, result[order])
