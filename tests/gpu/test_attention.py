"""The CUDA kernel of attention."""

import numpy as np
import pytest

from relayq.dialects.tensor import of
from tests import nets
from tests.compiler.dynamic_shapes import test_attention as spellings
from tests.dynamic_cases import Case, module_of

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
