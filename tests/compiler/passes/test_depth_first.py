"""Layers that go through a large tensor band by band give the results of those that take it whole."""

import numpy as np
import pytest

from relayq.ir import composites, ops
from tests import nets
from tests.nets import Net, relu

pytestmark = pytest.mark.relax_is_enough


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr("relayq.compiler.cpu.machine.Machine.cache_bytes", 24_000)


def inverted_residuals(net):
    """Each window reaches beyond both edges of the image, one of them by two rows and with a stride."""
    x = net.conv(net.input(1, 3, 131, 9), 8, 1)
    x = ops.add(x, net.conv(relu(net.conv(relu(net.conv(x, 48, 1)), 48, groups=48)), 8, 1))
    return [net.conv(relu(net.conv(relu(net.conv(x, 64, 1)), 64, 5, groups=64, strides=[2])), 8, 1)]


def shortcut_and_pool(net):
    x = relu(net.conv(net.input(1, 3, 97, 10), 8))
    both = relu(ops.add(net.conv(x, 32, 1), net.conv(x, 32, 3, dilation=[2], padding=[2])))
    return [net.conv(composites.pool("max", both, (3, 3), (2, 2), (1,)), 4)]


def feed_forward(net):
    """Its result and its ranges for each token are both read later, and the rows are a prime number."""
    x = net.input(1, 257, 16)
    normed = ops.make("nn.layer_norm", x, net.const(16, mean=1, spread=0.1), net.const(16), epsilon=1e-5)
    hidden = composites.gelu(net.dense(normed, 96))
    return [ops.add(x, net.dense(hidden, 16)), net.dense(hidden, 200)]


def samples_of_a_batch(net):
    return [net.conv(relu(net.conv(net.input(17, 3, 6, 6), 64)), 4)]


def steps(model):
    return [step.op for step in model._whole.program.steps]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "threads"),
    [(inverted_residuals, 2), (shortcut_and_pool, 1), (feed_forward, None), (samples_of_a_batch, 2)],
)
def test_the_results_are_the_same(make, threads, monkeypatch):
    net = Net()
    qmod = nets.quantized(net.module(*make(net)))
    model, [feed] = nets.built(qmod, threads=threads), nets.samples(qmod, 1)
    assert "tiled" in steps(model)
    monkeypatch.setattr("relayq.compiler.cpu.machine.Machine.cache_bytes", 1 << 20)
    whole = nets.built(qmod, threads=1)
    assert "tiled" not in steps(whole)
    nets.assert_same(whole.run(feed), model.run(feed))


def test_a_pointwise_depthwise_pointwise_block_is_one_step():
    net = Net()
    wide = relu(net.conv(relu(net.conv(net.input(1, 8, 128, 3), 64, 1)), 64, groups=64))
    model, [feed] = nets.built(mod := net.module(net.conv(wide, 8, 1)), threads=2), nets.samples(mod, 1)
    assert [step.op for step in model._whole.program.steps if step.macs] == ["tiled"]
    np.testing.assert_allclose(model.run(feed)[0], nets.in_numpy(mod)(feed)[0], atol=1e-5)


def test_a_tensor_that_is_needed_whole_stays_so():
    net = Net()
    wide = relu(net.conv(net.input(1, 8, 128, 9), 64, 1))
    mod = net.module(net.conv(ops.multiply(wide, ops.reduce(ops.Mean, wide, [2, 3])), 8, 1))
    [feed] = nets.samples(mod, 1)
    np.testing.assert_allclose(nets.built(mod, threads=2).run(feed)[0], nets.in_numpy(mod)(feed)[0], atol=1e-5)
