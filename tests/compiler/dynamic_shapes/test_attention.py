"""Attention is one kernel, however it is spelled, and a norm is one with the quantize after it."""

import functools

import numpy as np
import pytest

from relayq.compat import HAS_RELAY
from relayq.compiler.cpu.machine import Machine
from relayq.dialects.tensor import arange, concatenate, of, where
from relayq.ir import Symbol, ops
from tests import nets
from tests.dynamic_cases import A, B, C, Case, module_of

LOWEST = float(np.finfo("float32").min)


def softmax(x):
    return of(ops.softmax(x.node, -1))


def heads(net, length, count=4, width=24, batch=A):
    return of(net.input(batch, length, count, width)).transpose(0, 2, 1, 3)


def causal(scores):
    queries, keys = scores.shape[-2:]
    return arange(keys) <= arange(queries).unsqueeze(1) + (keys - queries)


def repeated(x, group):
    batch, count, length, width = x.shape
    return (
        x.unsqueeze(2).broadcast_to((batch, count, group, length, width)).reshape(batch, count * group, length, width)
    )


def padding(net, batch=A, queries=B, keys=C):
    query, key, value = (heads(net, length, batch=batch) for length in (queries, keys, keys))
    mask = where(of(net.input(batch, keys)) > -1, of(ops.const(0, "float32")), LOWEST).unsqueeze(1, 2)
    return [softmax(query.matmul(key.swapped(), "") / 5 + mask).matmul(value, "").transpose(0, 2, 1, 3).node]


def causal_and_grouped(net):
    query, key, value = heads(net, B), repeated(heads(net, C, 2), 2), repeated(heads(net, C, 2, 5), 2)
    scores, is_token = query.matmul(key.swapped(), "") * 0.2, (of(net.input(A, C)) > -1).unsqueeze(1, 2)
    mask = where(causal(scores).unsqueeze(0, 1) & is_token, of(ops.const(0, "float32")), LOWEST)
    return [softmax(scores + mask).matmul(value, "").node]


def groups_as_rows(net):
    """As ONNX Runtime's op is read."""
    query, key, value = heads(net, B), heads(net, C, 2), heads(net, C, 2)
    scores = query.reshape(A, 2, 2 * B, 24).matmul(key.swapped(), "").reshape(A, 4, B, C)
    weights = softmax(where(causal(scores), (scores / 9).apply(ops.Tanh) * 9, LOWEST))
    return [weights.reshape(A, 2, 2 * B, C).matmul(value, "").reshape(A, 4, B, 24).node]


def as_torch_export_writes_it(net):
    query, key = of(net.input(A, B, 8)), of(net.input(A, C, 8))
    scores = where(causal(products := query.matmul(key.swapped(), "")), products, -np.inf)
    sees_some = (~scores.equals(-np.inf)).astype("int8").reduce(ops.Max, [-1]).astype("bool")
    return [where(~sees_some, 0, softmax(scores)).matmul(key, "").node]


def additive_with_rows_that_see_nothing(net):
    """As PyTorch writes it in ONNX."""
    query, key, bias = of(net.input(A, B, 7)), of(net.input(A, C, 7)), of(net.input(B, C))
    weights = softmax(query.matmul(key.swapped(), "") + where(bias > 0, bias, -np.inf))
    return [where(weights.differs(weights), 0, weights).matmul(key, "").node]


def steps(model):
    return [step.op for step in model._whole.program.steps]


def check(case, model, choices):
    for values in choices:
        [expected], [actual] = case.expected(feed := case.feed(*values)), model.run(feed)
        np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=str(values))
        assert actual.shape == expected.shape


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [padding, causal_and_grouped, groups_as_rows, as_torch_export_writes_it, additive_with_rows_that_see_nothing],
)
def test_each_spelling(make):
    case = Case(*module_of(make, nets.Net()))
    model = nets.built(case.mod, threads=2)
    assert steps(model).count("attention") == 1
    assert "nn.batch_matmul" not in steps(model)
    # Relay's dimensions have no names, so a mask or a value may have to be stretched first.
    assert steps(model)[:-1].count("copy") <= (2 if HAS_RELAY else 0)
    check(case, model, [(0, 2, 2), (1, 0, 3), (1, 1, 1), (2, 3, 5), (1, 1, 17), (3, 31, 33), (1, 33, 16), (1, 67, 700)])
    if make is not additive_with_rows_that_see_nothing:
        arenas = [
            model._whole.program.sizes_for(tuple(x.shape for x in case.feed(1, n, n).values())).arena
            for n in (2048, 4096)
        ]
        assert arenas[1] <= 2 * arenas[0]


def test_a_cache_that_pytorch_scales_is_read_where_it_lies():
    def make(net):
        query = of(net.input(A, 4, B, 8))
        cache = concatenate([of(net.input(A, 2, length, 8)) for length in (C, B)], 2)
        key = repeated(cache, 2).reshape(A * 4, C + B, 8).swapped().reshape(A, 4, 8, C + B)
        return [softmax((query * 0.6).matmul(key * 0.6, "")).matmul(repeated(cache, 2), "").node, cache.node]

    case = Case(*module_of(make, nets.Net()))
    model, feed = nets.built(case.mod), case.feed(2, 3, 5)
    assert nets.worst_db(case.expected, model.run, [feed]) > 110
    sizes_for = model._whole.program.sizes_for
    short, long = (sizes_for(tuple(x.shape for x in case.feed(1, 1, n).values())).arena for n in (0, 4096))
    # The cache has 64 bytes for each position.
    assert HAS_RELAY or long - short < 4096 * 64


def test_fixed_shapes():
    case = Case(*module_of(functools.partial(padding, batch=2, queries=37, keys=19), nets.Net()))
    model = nets.built(case.mod, threads=1)
    assert steps(model).count("attention") == 1
    check(case, model, [()])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=x86-64"])
def test_queries_and_keys_of_8_bits(target):
    mod, shapes = module_of(padding, nets.Net())
    case = Case(nets.quantized(mod, calibrated=False, quantize_attention=True), shapes)
    model = nets.built(case.mod, target)
    assert [step.dtype for step in model._whole.program.steps if step.macs] == ["int8"]
    assert steps(model).count("attention") == 1
    check(case, model, [(1, 1, 1), (2, 35, 19)])


def between_8_bit_layers(net, width=64):
    x, bias = net.input(A, B, 16), of(net.input(A, B)).unsqueeze(1, 2)
    query, key, value = (of(net.dense(x, 2 * width)).reshape(A, B, 2, width).transpose(0, 2, 1, 3) for _ in range(3))
    scores = query.matmul(key.swapped(), "") * width**-0.5
    return [softmax(where(bias > -1, scores, LOWEST)).matmul(value, "").node]


@pytest.mark.relax_is_enough
@pytest.mark.parametrize("width", [24, 64])
def test_long_attention_between_8_bit_layers(width):
    """Some CPUs then multiply in 16 bits: as bfloat16 on AMX, if heads fill its tiles, and else as integers."""
    mod, shapes = module_of(functools.partial(between_8_bit_layers, width=width), nets.Net())
    case = Case(nets.quantized(mod, calibrated=False), shapes)
    model, feeds = nets.built(case.mod, threads=2), [case.feed(*x) for x in [(1, 63), (2, 64), (1, 131), (1, 600)]]
    db = [nets.worst_db(case.expected, model.run, [feed]) for feed in feeds]
    assert db[0] > 110
    assert min(db) > (48 if width == 64 and model._backend.machine.has_amx else 62)


@pytest.mark.relax_is_enough
@pytest.mark.parametrize("target", ["llvm", pytest.param("llvm -mcpu=x86-64", marks=pytest.mark.slow)])
def test_winograds_inner_product_changes_no_result(target, monkeypatch):
    def make(net):
        query, key, value = net.input(2, B, 64), net.input(2, A, 64), of(net.dense(net.input(2, A, 8), 40))
        return [softmax(of(query).matmul(of(key).swapped(), "")).matmul(value, "").node]

    qmod, models = nets.quantized(module_of(make, nets.Net())[0], calibrated=False), {}
    monkeypatch.setattr(Machine, "has_amx", False)
    for has_adders in (False, True):
        monkeypatch.setattr(Machine, "has_spare_adders", has_adders)
        model = nets.built(qmod, target, threads=2)
        models[model.source()] = model
    assert len(models) == 2
    rng = np.random.default_rng(0)
    for queries, keys in [(64, 1), (67, 3), (65, 258), (100, 601)]:
        query, key, x = (np.float32(rng.normal(size=(2, *x))) for x in [(queries, 64), (keys, 64), (keys, 8)])
        # With all of its length in one element, a query meets the key's largest in one sum.
        query[:, ::3, 0], key[:, ::2, 2] = 1e3, 1e3
        nets.assert_same(*(model.run({"x": query, "y": key, "z": x}) for model in models.values()))


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=x86-64"])
def test_16_bits_keep_their_precision_for_many_keys_and_beside_a_dominant_one(target):
    def make(net):
        query, key, value = net.input(1, 64, 24), net.input(1, A, 24), of(net.dense(net.input(1, A, 24), 24))
        return [softmax(of(query).matmul(of(key).swapped(), "")).matmul(value, "").node]

    qmod, rng = nets.quantized(module_of(make, nets.Net())[0], calibrated=False), np.random.default_rng(0)
    model, expected = nets.built(qmod, target), nets.in_numpy(qmod)
    for keys, first_share in [(257, 0), (16384, 0), (256, 0.995), (16384, 0.9), (20001, 0.5)]:
        query, key, x = (np.float32(rng.normal(size=(1, length, 24))) for length in (64, keys, keys))
        query /= 50
        if first_share:
            query[..., 0], key[..., 0], x[0, 1:] = 1, 0, x[0, 1:] + 2
            key[0, 0, 0] = np.log(keys * first_share / (1 - first_share))
        assert nets.worst_db(expected, model.run, [{"x": query, "y": key, "z": x}]) > 62, (keys, first_share)


def test_weights_that_are_an_output_are_stored():
    def make(net):
        weights = softmax((x := of(net.input(A, B, 8))).matmul(x.swapped(), ""))
        return [weights.matmul(x, "").node, weights.node]

    case = Case(*module_of(make, nets.Net()))
    assert "attention" not in steps(model := nets.built(case.mod))
    assert nets.worst_db(case.expected, model.run, [case.feed(2, 9)]) > 110


@pytest.mark.relax_is_enough
@pytest.mark.parametrize("length", [12, Symbol("length")])
def test_a_norm_is_one_step_with_the_residual_and_the_quantize(length):
    model = nets.built(qmod := nets.quantized(nets.transformer(2, length), calibrated=False))
    assert nets.worst_db(nets.in_numpy(qmod), model.run, nets.samples(qmod, 1)) > 45
    # The last step reduces the check of the ids to a status.
    assert steps(model)[-6:] == ["attention", "rows", "nn.dense", "rows", "nn.dense", "max"]
