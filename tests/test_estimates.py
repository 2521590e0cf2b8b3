"""The benchmarks that estimate other machines count the right things."""

import numpy as np
import pytest

from benchmarks import arm, mca
from benchmarks.many_cores import Estimate


def test_an_estimate_waits_for_each_launchs_longest_partition():
    table = np.array([[1, 10, 20, 30], [2, 5, 5, 5], [4, 0, 0, 0]])
    estimate = Estimate.of(table, launch_seconds=0.75)
    assert estimate == Estimate(serial=7, even=25, waiting=10, launches=1.5)
    assert estimate.seconds == pytest.approx(43.5)


def test_a_traces_inner_loop_and_its_products_and_spills():
    texts = ["movi v0.2d, #0", "ldr q1, [sp, #16]", "sdot v0.4s, v1.16b, v2.4b[1]", "b.ne target", "cbnz x0, target"]
    executed = [mca.Instruction(4 * n, texts[n]) for n in [0, *[1, 2, 3] * 3, 4] * 2]
    assert mca.innermost_loops(executed) == {tuple(texts[1:4]): 6}
    assert (arm.products(texts), arm.spills(texts)) == (16, 1)
