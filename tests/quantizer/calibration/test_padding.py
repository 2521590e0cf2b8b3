"""Padding under a mask is left out of the statistics."""

import numpy as np
import pytest

import relayq
from relayq.api.quantize import read_float
from relayq.dialects.tensor import of, where
from relayq.ir import ops
from relayq.quantizer.calibration import padding
from relayq.quantizer.calibration.collect import Taps
from relayq.quantizer.calibration.sites import Sites
from tests import nets
from tests.compiler.dynamic_shapes import test_attention as spellings
from tests.dynamic_cases import A, B, module_of

pytestmark = pytest.mark.relax_is_enough


@pytest.mark.parametrize("padded", [0, 1], ids=["ones for tokens", "ones for padding"])
def test_padding_does_not_widen_a_range(padded):
    def outputs(net):
        x, mask = of(net.input(A, B, 8)), of(net.input(A, B, dtype="int64"))
        y = of(net.dense(x.node, 8, "layer"))
        scores = where(mask.equals(padded).unsqueeze(1), -1e9, y.matmul(y.swapped(), "") * 1e-6)
        return [of(ops.softmax(scores.node, -1)).matmul(y, "").node]

    tokens = np.random.default_rng(0).uniform(-1, 1, (2, 6, 8))
    tokens[0, 4:], mask = 1000, np.full((2, 6), 1 - padded)
    mask[0, 4:] = padded
    statistics = relayq.calibrate(module_of(outputs, nets.Net())[0], dataset=[{"x": tokens, "y": mask}])
    ranges = statistics._observations["ranges", "layer:0"]
    assert (ranges.rows.sum(), ranges.extent[1] < 1) == (10, True)


@pytest.mark.parametrize("make", [spellings.padding, spellings.causal_and_grouped])
def test_calibrating_masked_attention_takes_memory_in_proportion_to_the_length(make):
    mod, _ = module_of(make, nets.Net())
    graph, _ = read_float(mod, None)
    taps = Taps(graph, Sites(graph).under_any_options(), masks := padding.key_scores(graph))

    def feed(length):
        return [np.zeros([1, length, *x.shape[2:]], "float32") for x in graph.inputs]

    assert len(masks) == 1
    assert 0 < taps.bytes_for(feed(4096)) <= 2.1 * taps.bytes_for(feed(2048))
    *heads, is_token = feed(5)
    is_token[0, 3:] = -2
    rows = np.arange(5.0).reshape(1, 5, 1)
    assert padding.without_padding(rows, taps.probe.run([*heads, is_token])[-1]).ravel().tolist() == [0, 1, 2]
