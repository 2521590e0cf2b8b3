"""A linear resize is one kernel for each axis, and a shuffle of channels is none."""

import numpy as np
import pytest

from relayq.compat import HAS_RELAY
from relayq.dialects import dialect
from relayq.ir import TensorType, ops
from tests import nets


def steps(model):
    return [step.op for step in model._whole.program.steps]


@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
def test_linear_resize_matches_tvm(mode):
    net = nets.Net()
    x = net.input(1, 5, 7, 20)

    def resized(size):
        def write(args):
            return dialect.ops.image.resize2d(*args, size, method="linear", coordinate_transformation_mode=mode)

        return ops.Opaque((x,), callee="image.resize2d", write=write, declared=TensorType((1, 5, *size), "float32"))

    mod = net.module(resized((19, 33)), resized((5, 9)))
    model, [feed] = nets.built(mod), nets.samples(mod, 1)
    assert steps(model) == ["interpolation"] * 4
    for expected, actual in zip(nets.in_tvm(mod)(feed), model.run(feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")
@pytest.mark.parametrize("align_corners", [False, True])
def test_bilinear_upsampling_matches_tvm(align_corners):
    def write(args):
        return dialect.ops.nn.upsampling(*args, 2, 3, "NHWC", "bilinear", align_corners)

    net = nets.Net()
    x = net.input(1, 5, 4, 18)
    mod = net.module(
        ops.Opaque((x,), callee="nn.upsampling", write=write, declared=TensorType((1, 10, 12, 18), "float32"))
    )
    assert nets.worst_db(nets.in_tvm(mod), nets.built(mod).run, nets.samples(mod, 1)) > 110


def test_a_shuffle_between_layers_keeps_channels_last():
    net = nets.Net()
    x = net.conv(net.input(1, 8, 6, 7), 24)
    shuffled = ops.reshape(ops.transpose(ops.reshape(x, (1, 2, 12, 6, 7)), (0, 2, 1, 3, 4)), x.shape)
    model = nets.built(mod := net.module(net.conv(shuffled, 8, 1)))
    assert nets.worst_db(nets.in_numpy(mod), model.run, nets.samples(mod, 1)) > 110
    first, last = (number for number, op in enumerate(steps(model)) if op == "nn.conv2d")
    assert last - first <= 2
