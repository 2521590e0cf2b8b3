"""A decoder's defaults, and its cache."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import relayq
from relayq.api.quantize import read_float
from relayq.compiler.jit import Probe
from relayq.dialects.tensor import concatenate, of
from relayq.ir import Symbol, ops
from relayq.ir.shapes import sizes
from tests import decoders, nets
from tests.control_cases import model_of, normal
from tests.decoders import CACHE, feed


@pytest.fixture(scope="module")
def mod():
    return decoders.decoder()


@pytest.fixture(scope="module")
def qmod(mod):
    with relayq.qconfig(nbit_weight=4, weight_group_size=32, layer_options={"layer1.*": {"nbit_weight": 8}}):
        return relayq.quantize(mod, dataset=decoders.texts(8))


@pytest.fixture(scope="module")
def model(qmod, tmp_path_factory):
    nets.built(qmod, threads=2).save(path := tmp_path_factory.mktemp("decoder") / "model.rq")
    return relayq.load(path)


def logits(run):
    return lambda given: run(given)[:1]


@pytest.mark.slow
def test_by_default_every_layer_has_groups(mod):
    built = nets.built(relayq.quantize(mod))
    assert {step.op for step in built._whole.program.steps if step.macs} == {"grouped_dense", "attention"}
    assert nets.worst_db(logits(nets.in_numpy(mod)), logits(built.run), decoders.texts(2, seed=1)) > 29


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_a_token_at_a_time_is_like_a_prompt(mod, qmod, model):
    [text] = decoders.texts(1, 21, seed=1)
    found, past = [], None
    for ids in np.split(text["ids"], [16, 17, 19, 20], 1):
        last, *past = model.run(feed(ids, past))
        found.append(last)
    assert nets.sqnr(nets.in_numpy(qmod)(text)[0], np.concatenate(found, 1)) > 45
    assert nets.sqnr(nets.in_numpy(mod)(text)[0], np.concatenate(found, 1)) > 14


@pytest.mark.slow
def test_a_tied_table_is_held_once(qmod):
    sizes = [size for _, size in nets.built(qmod)._whole.program.sections]
    assert sum(size >= decoders.WORDS * decoders.WIDTH for size in sizes) == 1


@pytest.mark.slow
def test_a_session_gives_the_bytes_of_run(model):
    session, rng = model.session(CACHE), np.random.default_rng(0)
    for batch, lengths in [(1, (70, 1, 1, 2, 0, 190, 1)), (3, (1, 5, 1))]:
        past, earlier = None, []
        for ids in (rng.integers(0, decoders.WORDS, (batch, length)) for length in lengths):
            _, *past = expected = model.run(feed(ids, past))
            earlier.append((expected, session.run({"ids": ids})))
        session.reset()
        for expected, actual in earlier:
            nets.assert_same(expected, actual)
        assert np.shares_memory(earlier[0][1][1], earlier[1][1][1])


def test_a_session_appends_in_place_with_no_tvm(model, tmp_path):
    model.save(tmp_path / "model.rq")
    code = f"""import sys, numpy, relayq
session = relayq.load("model.rq").session({CACHE})
first, second = session.run([[1, 2]]), session.run([[3]])
print(all(map(numpy.shares_memory, first[1:], second[1:])), "tvm" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "True False\n"


def whole(model, *ids):
    """Return the outputs for the last of some tokens, with no session."""
    return model.run(feed(ids[-1], model.run(feed(ids[0]))[1:]))


def test_a_session_starts_from_a_given_cache(model):
    session = model.session(CACHE)
    session.run([[9, 9, 9]])
    session.run(feed([3], model.run(feed([1, 2]))[1:]))
    _, *past = whole(model, [1, 2], [3])
    nets.assert_same(model.run(feed([4], past)), session.run([[4]]))


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_cache(model, fork):
    (first := model.session(CACHE)).run([[1, 2]])
    second = fork(first)
    results = first.run([[3]]), second.run([[4]])
    for token, actual in zip((3, 4), results, strict=True):
        nets.assert_same(whole(model, [1, 2], [token]), actual)


def test_trimming_leaves_earlier_results_alone(model):
    (session := model.session(CACHE)).run([[1, 2]])
    earlier = session.run([[3, 4]])
    session.trim(2)
    nets.assert_same(whole(model, [1, 2], [5]), session.run([[5]]))
    nets.assert_same(whole(model, [1, 2], [3, 4]), earlier)
    with pytest.raises(relayq.QuantizationError, match="has 3 positions"):
        session.trim(4)


def test_rows_are_reordered_repeated_and_dropped(model):
    _, *past = (session := model.session(CACHE)).run([[1, 2], [3, 4], [5, 6]])
    session.select([2, 0, 2, 2])
    ids = [[7], [8], [9], [7]]
    nets.assert_same(model.run(feed(ids, [x[[2, 0, 2, 2]] for x in past])), session.run(ids))
    with pytest.raises(relayq.QuantizationError, match="holds 4 rows"):
        session.select([4])


def test_a_prompt_gives_only_its_last_logits(model):
    logits, *present = model.run(feed(ids := [[1, 2, 3], [4, 5, 6]]))
    last, *kept = model.session(CACHE, last_token=True).run(ids)
    nets.assert_same(present, kept)
    assert nets.sqnr(logits[:, -1:], last) > 100
    assert model._whole.local.last_sizes().outputs[0] == (2, 1, decoders.WORDS)


def test_a_recurrent_state_starts_as_zeros():
    net, batch = nets.Net(), Symbol("batch")
    x, state = net.input(batch, 2), net.input(batch, 2)
    session = nets.built(net.module(ops.add(ops.add(state, state), x))).session({"output0": "y"})
    assert [session.run([[n, 0], [0, 0]])[0][0, 0] for n in (1, 3, 5)] == [1, 5, 15]
    session.select([1, 0])
    assert session.run([[0, 0], [0, 0]])[0][:, 0].tolist() == [0, 30]


def test_a_merged_decoder_keeps_the_keys_of_its_encoder():
    text = """n (float[B,L,8] x, float[B,S,8] heard, float[B,S,8] keys, bool has_past)
        => (float[B,L,8] y, float[B,S,8] new) {
        y, new = If(has_past) <then_branch = t () => (float[B,L,8] a, float[0,1,8] b) {
                s = ReduceSum(keys, second)  a = Add(x, s)  b = Constant <value = float[0,1,8] {}> () },
            else_branch = f () => (float[B,L,8] c, float[B,S,8] d) {
                d = MatMul(heard, w)  r = ReduceSum(d, second)  c = Add(x, r) }> }"""
    session = nets.built(relayq.from_onnx(model_of(text, w=(8, 8)))[0]).session({"new": "keys"})
    given = {"x": normal(1, 1, 8), "heard": normal(1, 5, 8)}
    first, *later = (session.run({**given, "has_past": step > 0}) for step in range(3))
    for results in later:
        nets.assert_same(first, results)


def test_a_refused_run_leaves_the_cache_as_it_was(model):
    session = model.session(CACHE)
    _, *past = session.run([[1, 2]])
    for given, message in [
        ([[1], [2]], "dimension 0 of input"),
        ([[decoders.WORDS]], "index"),
    ]:
        with pytest.raises(relayq.QuantizationError, match=message):
            session.run(given)
    nets.assert_same(model.run(feed([3], past)), session.run([[3]]))


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"past.0": "present.0"}, "no output 'past.0'"),
        ({"present.0": "pest.0"}, "no input 'pest.0'. Did you mean 'past.0'"),
        ({"logits": "past.0"}, "one dtype and rank"),
        ({"present.0": "past.0", "present.1": "past.0"}, "twice"),
        (["present.0"], "must map"),
    ],
)
def test_a_wrong_cache(model, cache, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        model.session(cache)


def test_a_cache_that_is_not_just_appended_to_is_copied():
    net = nets.Net()
    with sizes.tracking():
        new, past = of(net.input(1, 2)), of(net.input(Symbol("seen"), 2))
        built = nets.built(net.module(concatenate([past * 2, new], 0).node))
    with pytest.warns(relayq.RelayqWarning, match="copies the KV cache"):
        session = built.session({"output0": "y"})
    assert [session.run([[n, 0]])[0][:, 0].tolist() for n in (1, 3, 5)] == [[1], [2, 3], [4, 6, 5]]


@pytest.mark.slow
def test_a_large_model_is_measured_where_its_weights_lie(mod, monkeypatch):
    monkeypatch.setattr("relayq.compiler.passes.borrowed._LARGE_MODEL", 0)
    monkeypatch.setattr("relayq.compiler.passes.borrowed._LARGE_MATRIX", 1024)
    graph, [text] = read_float(mod, None)[0], decoders.texts(1)
    # Exporters store a layer's weights by input or by output.
    by_output = {x: ops.const(x.value.copy("C")) for x in graph.nodes if x.is_const and x.shape[:1] == (160,)}
    graph = graph.with_replacements(by_output)
    probe = Probe(graph, graph.outputs[:1])
    assert by_output and probe.build.program.constants.size < 4 * 2048  # the smallest layer's
    assert nets.sqnr(nets.in_numpy(mod)(text)[0], probe.run(list(text.values()))[0]) > 90
