"""The CUDA kernels of attention."""

import numpy as np
import pytest

import relayq
from relayq.compiler.passes import attention
from relayq.dialects.tensor import of
from tests import decoders, nets
from tests.compiler.dynamic_shapes import test_attention as spellings
from tests.dynamic_cases import A, B, Case, module_of

pytestmark = pytest.mark.parametrize("cuda", [80], indirect=True)


def fused(make, cuda, **options):
    mod, shapes = module_of(make, nets.Net())
    case = Case(nets.quantized(mod, **options) if options else mod, shapes)
    model = nets.built(case.mod, cuda)
    assert spellings.steps(model).count("attention") == 1
    return case, model


@pytest.mark.parametrize(
    "make",
    [
        spellings.padding,
        spellings.causal_and_grouped,
        spellings.groups_as_rows,
        spellings.as_torch_export_writes_it,
        spellings.additive_with_rows_that_see_nothing,
    ],
)
def test_each_spelling(cuda, make):
    sizes = [(0, 2, 2), (1, 0, 3), (1, 1, 1), (2, 4, 5), (1, 1, 300), (2, 5, 3), (1, 33, 16), (1, 19, 131)]
    spellings.check(*fused(make, cuda), sizes)


def plain(net, queries, keys, depth, width, heads=(2,)):
    query, key, value = (of(net.input(*heads, *shape)) for shape in [(queries, depth), (depth, keys), (keys, width)])
    return [spellings.softmax(query.matmul(key, "") * depth**-0.5).matmul(value, "").node]


@pytest.mark.parametrize(
    "sizes",
    [(70, 32, 64, 64, (16,)), (9, 21, 80, 130, ()), (2, 40, 512, 6, (1,))],
    ids=["a block of queries", "wide teams", "a warp for each query"],
)
def test_fixed_shapes(cuda, sizes):
    spellings.check(*fused(lambda net: plain(net, *sizes), cuda), [()])


def test_queries_and_keys_of_8_bits(cuda):
    case, model = fused(spellings.padding, cuda, calibrated=False, quantize_attention=True)
    assert [step.dtype for step in model._whole.program.steps if step.macs] == ["int8"]
    spellings.check(case, model, [(1, 1, 1), (2, 35, 19)])


def test_scores_that_are_huge_or_not_finite(cuda):
    case, model = fused(lambda net: plain(net, 6, 40, 1, 4, heads=()), cuda)
    feed = case.feed()
    feed["x"][:, 0], feed["y"][0] = [1e30, -1e30, np.nan, np.inf, -np.inf, 50], np.linspace(1, 9, 40)
    with np.errstate(all="ignore"):
        [expected], [actual] = case.expected(feed), model.run(feed)
    assert np.isnan(expected).all(1).tolist() == [False, False, True, True, True, False]
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.fixture
def after_8_bits(monkeypatch):
    """Lets attention use 16 bits on a model's own inputs, which a test can set at will."""
    monkeypatch.setattr(attention, "_from_bytes", lambda graph: set(graph.nodes))


def check_16_bits(case, model, feeds):
    assert "relayq_mma_float16" in model.source()
    for feed in feeds:
        [expected], [actual] = case.expected(feed), model.run(feed)
        assert nets.sqnr(expected, actual) > 100 if expected.any() else np.array_equal(expected, actual)


@pytest.mark.parametrize(
    "make",
    [
        spellings.causal_and_grouped,
        spellings.additive_with_rows_that_see_nothing,
        *(
            pytest.param(make, marks=pytest.mark.slow)
            for make in (spellings.padding, spellings.groups_as_rows, spellings.as_torch_export_writes_it)
        ),
    ],
)
def test_each_spelling_on_tensor_cores(cuda, after_8_bits, make):
    case, model = fused(make, cuda)
    check_16_bits(case, model, [case.feed(*x) for x in [(0, 6, 2), (2, 5, 1), (1, 67, 32), (2, 19, 131)]])
    # A decoder's few queries stay in float32.
    spellings.check(case, model, [(1, 1, 70), (2, 4, 5)])


@pytest.mark.parametrize(
    "sizes",
    [(130, 128, 64, 64, (8,)), (9, 21, 80, 126, ())],
    ids=["many queries", "wide heads"],
)
def test_fixed_shapes_on_tensor_cores(cuda, after_8_bits, sizes):
    case, model = fused(lambda net: plain(net, *sizes), cuda)
    check_16_bits(case, model, [case.feed()])


def test_operands_outside_the_range_of_float16(cuda, after_8_bits):
    def make(net):
        query, key, value, bias = (of(net.input(*shape)) for shape in [(A, 16), (16, B), (B, 16), (B,)])
        return [spellings.softmax(query.matmul(key, "") / 4 + bias).matmul(value, "").node]

    case, model = fused(make, cuda)

    def scaled(*factors, bias=0):
        feed = case.feed(7, 70)
        return {name: np.float32(feed[name] * x) for name, x in zip("xyz", factors, strict=True)} | {
            "u": feed["u"] + bias
        }

    hidden = np.arange(70) % 9 == 0
    huge, mask = np.where(hidden, 1e30, 1), np.where(hidden, np.float32(-np.inf), np.float32(0))
    all_hidden = scaled(1, 1, np.logspace(-3, 3, 70)[:, None], bias=np.float32(spellings.LOWEST))
    feeds = [scaled(1e20, 1e-20, 1e30), scaled(1e-9, 1e9, 1e-25), scaled(1, huge, huge[:, None], bias=mask), all_hidden]
    check_16_bits(case, model, [*feeds, scaled(0, 0, 1), scaled(1, 1, 0)])
    assert not model.run(case.feed(7, 0))[0].any()

    feed = scaled(1, 1, 1)
    feed["x"][:3, 0], feed["z"][40, 5] = [np.nan, np.inf, -np.inf], np.nan
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(model.run(feed)[0], case.expected(feed)[0], atol=2e-5)


@pytest.mark.slow
def test_16_bits_keep_their_precision_for_many_keys_and_beside_a_dominant_one(cuda):
    spellings.test_16_bits_keep_their_precision_for_many_keys_and_beside_a_dominant_one(cuda)


@pytest.mark.slow
def test_a_cache_of_int8(cuda):
    mod, rng = nets.quantized(decoders.decoder(), calibrated=False), np.random.default_rng(0)
    ours, on_cpu = (relayq.build(mod, x, cache_dtype="int8").session(decoders.CACHE) for x in (cuda, "llvm"))
    for ids in (rng.integers(0, decoders.WORDS, (2, length)) for length in (9, 1, 1)):
        assert nets.sqnr(on_cpu.run(ids)[0], ours.run(ids)[0]) > 35
