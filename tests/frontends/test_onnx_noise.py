"""ONNX's random ops draw from the right distributions. The bounds are five standard errors or more."""

import math

import numpy as np
import pytest

import relayq
from tests import nets
from tests.frontends.test_onnx_graphs import parsed

COUNT = 1 << 18


def drawn(nodes, count=COUNT, outputs="y"):
    results = ", ".join(f"float[?] {name}" for name in outputs)
    mod, _ = relayq.from_onnx(parsed(f"g (float[n] x) => ({results}) {{ {nodes} }}"))
    return relayq.build(mod).run(np.zeros(count, "float32"))


def assert_uniform(*fractions):
    """By the chi-squared statistic of 4,096 cells, in as many dimensions as there are arrays."""
    side = round(4096 ** (1 / len(fractions)))
    counts, _ = np.histogramdd(np.stack(fractions, 1), side, [(0, 1)] * len(fractions))
    assert counts.sum() == len(fractions[0])
    assert abs(np.square(counts - counts.mean()).sum() / counts.mean() - 4095) < 5 * math.sqrt(2 * 4095)


def test_uniform_numbers_are_independent_of_their_neighbours_and_of_other_nodes():
    y, z = drawn("y = RandomUniformLike(x)  z = RandomUniformLike <low = -1.0, high = 3.0> (x)", outputs="yz")
    assert 0 < y.min() < y.max() < 1
    assert_uniform(y, (z + 1) / 4)
    assert_uniform(*y[1:].reshape(-1, 3).T)
    for distance in (1, 256, COUNT // 2):
        assert_uniform(*y.reshape(-1, 2, distance).transpose(1, 0, 2).reshape(2, -1))


def test_normal_numbers():
    [y] = drawn("y = RandomNormalLike <mean = 2.0, scale = 3.0> (x)")
    fractions = (1 + np.vectorize(math.erf)((y - 2) / 3 / math.sqrt(2))) / 2
    assert_uniform(fractions)
    assert_uniform(fractions[::2], fractions[1::2])


def fixed(node, output="float[?, ?]"):
    return nets.in_numpy(relayq.from_onnx(parsed(f"g () => ({output} y) {{ {node} }}"))[0])({})[0]


def test_seed_and_run_decide_the_numbers():
    node = "{} = RandomUniform <shape = [256, 256], seed = {}> ()"
    first = fixed(node.format("y", 1.0))
    assert np.array_equal(first, fixed(node.format("z", 1.0) + " y = Identity(z)"))
    assert_uniform(first.ravel(), fixed(node.format("y", 2.0)).ravel())
    mod, _ = relayq.from_onnx(parsed(f"g () => (float[?, ?] y) {{ {node.format('y', 1.0)} }}"))
    model = nets.built(mod)
    [[once], [twice]] = model.run({}), model.run({})
    assert np.array_equal(first, once)
    assert_uniform(once.ravel(), twice.ravel())


def test_bernoulli_and_multinomial_follow_their_chances():
    coins = fixed(f"""p = Constant <value = float[3, 1] {{0, 0.3, 1}}> ()  s = Constant <value_ints = [3, {COUNT}]> ()
        e = Expand(p, s)  y = Bernoulli(e)""")
    assert coins.mean(1).tolist() == [0, pytest.approx(0.3, abs=0.005), 1]
    dice = fixed(
        f"l = Constant <value = float[1, 4] {{100, -999, 101, 100}}> ()  y = Multinomial <sample_size = {COUNT}> (l)"
    )
    assert dice.dtype == "int32" and 1 not in dice
    np.testing.assert_allclose(np.bincount(dice[0]) / COUNT, np.array([1, 0, math.e, 1]) / (2 + math.e), atol=0.005)


@pytest.mark.parametrize("length", ["5", "n"], ids=["unrolled", "at run time"])
def test_each_iteration_and_each_call_draws_its_own_numbers(length):
    text = f"""g (float[{length}, 4] x) => (float[?, 4] y) {{
        y = Scan(x) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] z) {{
            a = local.Noise(row)  b = local.Noise(row)  z = Sub(a, b) }}> }}
        <domain: "local", opset_import: ["": 17]> Noise (like) => (own) {{ own = RandomUniformLike(like) }}"""
    [y] = relayq.build(relayq.from_onnx(parsed(text))[0]).run(np.zeros((5, 4), "float32"))
    assert len(np.unique(y)) == 20


@pytest.mark.slow
def test_tvm_alone_draws_the_same_numbers():
    mod, _ = relayq.from_onnx(parsed("g (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"))
    feed = {"x": np.zeros(99, "float32")}
    assert np.array_equal(nets.in_tvm(mod)(feed)[0], nets.built(mod).run(feed)[0])
