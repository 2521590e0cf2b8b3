"""The helpers that other tests rely on can fail."""

import numpy as np
import pytest

from relayq.compiler import pipeline
from relayq.dialects import dialect
from relayq.ir import Mismatch
from relayq.ir.dims import Symbol
from tests import nets


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 1])
def test_an_output_that_is_not_finite_has_no_score(bad, position):
    def spoiled(feed):
        return [np.full(3, bad if index == position else 1.0) for index in range(2)]

    for pair in ((lambda feed: [np.ones(3)] * 2, spoiled), (spoiled, spoiled)):
        with pytest.raises(AssertionError, match="aren't finite"):
            nets.worst_db(*pair, [None])


@pytest.mark.filterwarnings("ignore:The model has a planted gap")
@pytest.mark.parametrize("batch", [1, Symbol("n")], ids=str)
def test_built_refuses_the_virtual_machine(batch, monkeypatch):
    monkeypatch.setattr(pipeline.decompose, "lower_opaque", lambda *_: Mismatch("a planted gap"))
    with pytest.raises(AssertionError, match="virtual machine, for a planted gap"):
        nets.built(nets.classifier(batch))


def test_built_refuses_tvms_kernels():
    net = nets.Net()
    with pytest.raises(AssertionError, match="TVM supplies a kernel"):
        nets.built(net.module(dialect.call(lambda x: dialect.ops.tan(x), [net.input(4)])))
