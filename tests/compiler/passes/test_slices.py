"""A layer computes only the rows that a later slice keeps, and the results stay."""

import numpy as np
import pytest

from relayq.dialects.tensor import of
from relayq.ir import Symbol, composites, ops
from relayq.ir.shapes import sizes
from tests import nets


@sizes.tracking()
def block(net, batch, tokens):
    """Attention with two heads and a bias for each pair of tokens, and then a feed-forward layer."""
    x, bias = net.input(batch, tokens, 32), of(net.input(tokens, tokens))
    query, key, value = (
        of(net.dense(x, 32, name)).reshape(batch, tokens, 2, 16).transpose(0, 2, 1, 3)
        for name in ("query", "key", "value")
    )
    weights = of(ops.softmax((query.matmul(key.swapped(), "") / 4 + bias).node, -1))
    mixed = weights.matmul(value, "").transpose(0, 2, 1, 3).reshape(batch, tokens, 32).node
    x = ops.make("nn.layer_norm", ops.add(x, mixed), net.const(32, mean=1), net.const(32), epsilon=1e-5)
    return ops.add(net.dense(composites.gelu(net.dense(x, 64, "up")), 32, "down"), x)


def rows_of_each_layer(model, feed):
    model.profile(feed, runs=1)
    weights = {"query": 32 * 32, "key": 32 * 32, "up": 32 * 64, "down": 32 * 64}
    macs = zip(model._whole.program.steps, model._whole.local.last_sizes().macs, strict=True)
    return {step.name: count // weights[step.name] for step, count in macs if count and step.name in weights}


PICKS = {
    "first": (lambda x: ops.take(x, np.array(0), 1), 1),
    "last": (lambda x: ops.take(x, np.array(6), 1), 1),
    "some": (lambda x: ops.slice_axis(x, 1, range(5, 0, -2)), 3),
}


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("pick", PICKS)
def test_only_the_kept_rows_are_computed(pick, calibrated):
    net, (picked, count) = nets.Net(), PICKS[pick]
    qmod = nets.quantized(net.module(picked(block(net, 2, 7))), calibrated)
    model, [feed] = nets.built(qmod), nets.samples(qmod, 1)
    assert rows_of_each_layer(model, feed) == {"query": 2 * count, "key": 14, "up": 2 * count, "down": 2 * count}
    assert nets.sqnr(nets.in_numpy(qmod)(feed), model.run(feed)) > 50


@pytest.mark.parametrize("index", [0, -1])
def test_one_token_at_dynamic_shapes(index):
    net = nets.Net()
    with sizes.tracking():
        x = of(block(net, Symbol("batch"), Symbol("tokens")))
        mod = net.module(x.look_up(of(ops.const(index, "int64")), 1).node)
    model = nets.built(mod)
    for size in (1, 2, 9):
        [feed] = nets.samples(mod, 1, symbol=size)
        assert rows_of_each_layer(model, feed) == {"query": size, "key": size**2, "up": size, "down": size}
        assert nets.sqnr(nets.in_numpy(mod)(feed), model.run(feed)) > 100


@pytest.mark.parametrize("other", [lambda x: x, PICKS["last"][0]], ids=["all", "another row"])
def test_a_second_reader_keeps_every_row(other):
    net = nets.Net()
    mod = net.module(PICKS["first"][0](x := block(net, 2, 7)), other(x))
    model, [feed] = nets.built(mod), nets.samples(mod, 1)
    assert set(rows_of_each_layer(model, feed).values()) == {14}
    for expected, actual in zip(nets.in_numpy(mod)(feed), model.run(feed), strict=True):
        assert nets.sqnr(expected, actual) > 100
