"""Dense layers on the same data become one product, with the same results."""

import zipfile
from dataclasses import replace

import pytest

import relayq
from relayq.compiler import pipeline
from relayq.ir import Symbol, composites, ops
from tests import nets

pytestmark = pytest.mark.relax_is_enough


def built_with(joins, qmod, monkeypatch):
    passes_for = pipeline.passes_for
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "passes_for", lambda needs: passes_for(replace(needs, joins_siblings=joins)))
        return nets.built(qmod, threads=1)


def block(tokens):
    """The key has no bias, the query has a scale, and the last layer has an activation that can't be joined."""
    net = nets.Net()
    x = net.input(2, tokens, 256)
    query, value = ops.multiply(net.dense(x, 128, "query"), 0.3), net.dense(x, 64, "value")
    key, up = ops.dense(x, net.weights(128, 256)).named("key"), composites.gelu(net.dense(x, 32, "up"))
    weights = ops.softmax(ops.matmul(query, ops.swap_last_axes(key)), -1)
    return net.module(ops.matmul(weights, value), up)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (5, {}),
        pytest.param(Symbol("tokens"), {"calibrated": False}, marks=pytest.mark.slow),
        (5, {"calibrated": False, "nbit_weight": 4, "weight_group_size": 32}),
    ],
    ids=["calibrated", "dynamic", "groups"],
)
def test_the_results_stay_and_the_file_holds_each_weight_once(tokens, options, monkeypatch, tmp_path):
    [feed] = nets.samples(qmod := nets.quantized(block(tokens), **options), 1, symbol=5)
    apart, joined = (built_with(joins, qmod, monkeypatch) for joins in (False, True))
    layers = [x.name for x in joined._whole.program.steps if x.op.endswith("dense")]
    assert layers == ["query+key+value", "up"]
    nets.assert_same(expected := apart.run(feed), joined.run(feed))

    def stored_bytes(model):
        model.save(tmp_path / "model.rq")
        return sum(
            zipfile.ZipFile(tmp_path / "model.rq").getinfo(x).file_size for x in ("constants.npy", "tensors.bin")
        )

    assert 1.1 * stored_bytes(apart) > stored_bytes(joined)
    nets.assert_same(expected, relayq.load(tmp_path / "model.rq", rebuild_for="llvm").run(feed))
