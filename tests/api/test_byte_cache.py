"""A KV cache of int8."""

import numpy as np
import pytest

import relayq
from relayq.compiler.passes.byte_cache import SCALES
from relayq.dialects.tensor import concatenate, of
from relayq.ir import Symbol, ops
from relayq.ir.shapes import sizes
from tests import decoders, nets
from tests.decoders import CACHE


def decoded(rows):
    return rows[..., :-1] * SCALES[rows[..., -1:].astype(int) + 128]


@pytest.mark.slow
def test_a_session_follows_the_float_cache(tmp_path):
    mod = relayq.quantize(decoders.decoder())
    relayq.build(mod, cache_dtype="int8").save(tmp_path / "model.rq")
    model = relayq.load(tmp_path / "model.rq")
    small, exact = model.session(CACHE), relayq.build(mod).session(CACHE)
    rng, results = np.random.default_rng(0), []
    for length in (70, 1, 1, 9):
        ids = rng.integers(0, decoders.WORDS, (2, length))
        (logits, *rows), (expected, *cache) = small.run(ids), exact.run(ids)
        assert nets.sqnr(expected, logits) > 29
        assert nets.sqnr(cache[0], decoded(rows[0])) > 43
        results.append(rows[0])
    assert results[-1].dtype == "int8" and np.shares_memory(results[0], results[-1])


@pytest.mark.slow
@pytest.mark.relax_is_enough  # Relay can't say that this model's keys and values are equally long, and so copies those.
def test_no_run_decodes_the_cache_to_memory():
    model = relayq.build(decoders.decoder(), cache_dtype="int8")
    arenas = [
        model._whole.program.sizes_for(((1, 1), *[(1, decoders.SHARED, seen, 17)] * len(CACHE))).arena
        for seen in (0, 10_000)
    ]
    assert arenas[1] - arenas[0] < 10_000 * 16


def test_each_row_has_its_own_scale_and_keeps_nan():
    net = nets.Net()
    net.inputs += [ops.var("past", (Symbol("seen"), 8)), ops.var("new", (5, 8))]
    with sizes.tracking():
        sizes.tracked(net.inputs[0])
        present = concatenate(list(map(of, net.inputs)), 0)
    model = relayq.build(net.module(present.node, ops.Negative.of(present.node)), cache_dtype="int8")
    new = np.linspace(-1, 0.7, 8) * np.array([[1e-6], [3e5], [0], [1], [1]])
    new[3, 2], new[4, 5] = np.nan, np.inf
    rows, negated = model.run({"past": np.zeros((0, 9), "int8"), "new": new})
    np.testing.assert_array_equal(-negated, decoded(rows))
    assert (np.abs(-negated - new)[:3] <= np.abs(new[:3, :1]) / 210).all()
    assert np.isnan(negated[3:]).all()


@pytest.mark.parametrize(("dtype", "problem"), [("int8", "has none"), ("uint4", "cache_dtype can be")])
def test_what_has_no_cache_is_refused(dtype, problem):
    with pytest.raises(relayq.QuantizationError, match=problem):
        relayq.build(nets.classifier(), cache_dtype=dtype)
