"""Padding under a mask is left out of the statistics."""

import numpy as np
import pytest

import relayq
from relayq.io.tensor import of, where
from relayq.ir import ops
from tests import nets
from tests.open_cases import A, B, module_of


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
