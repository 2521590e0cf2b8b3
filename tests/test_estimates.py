"""The benchmarks that estimate other machines count the right things."""

import numpy as np
import pytest

from benchmarks import arm, mca
from benchmarks.in_turn import LaunchCost, Partitioned
from benchmarks.many_cores import Estimate
from relayq.formats.quantized import read_lowered
from tests import kernel_cases, nets


def test_partitions_in_turn_compute_the_model():
    mod, feed, expected = kernel_cases.case("products")
    build = Partitioned(read_lowered(mod, None), list(feed.values()), 5)
    for output in (outputs := build._executable._workspace.memory.outputs):
        output[...] = 0
    table = build.in_turn()
    nets.assert_same(expected, outputs)
    assert table.shape[1] == 1 + 5
    assert len(table) > 1
    assert not table[-1, 1:].any()


def test_an_estimate_waits_for_each_launchs_longest_partition():
    table = np.array([[1, 10, 20, 30], [2, 5, 5, 5], [4, 0, 0, 0]])
    estimate = Estimate.of(table, LaunchCost(with_two_threads=0.5, for_each_thread=0.25))
    assert estimate == Estimate(serial=7, even=25, waiting=10, launches=1.5)
    assert estimate.seconds == pytest.approx(43.5)


def test_a_traces_inner_loop_and_its_products_and_spills():
    texts = ["movi v0.2d, #0", "ldr q1, [sp, #16]", "sdot v0.4s, v1.16b, v2.4b[1]", "b.ne target", "cbnz x0, target"]
    executed = [mca.Instruction(4 * n, texts[n]) for n in [0, *[1, 2, 3] * 3, 4] * 2]
    assert mca.innermost_loops(executed) == {tuple(texts[1:4]): 6}
    assert (arm.products(texts), arm.spills(texts)) == (16, 1)
