"""Code for many threads gives each a like share of a layer, and the same results."""

import math

import pytest

from benchmarks.in_turn import Partitioned
from relayq.compiler.backend import Cpu
from relayq.compiler.codegen import stealing
from relayq.formats.quantized import read_lowered
from relayq.ir import ops
from tests import nets
from tests.kernel_cases import IntegerNet, with_results


def two_layers():
    net = IntegerNet()
    hidden = ops.cast(ops.dense(net.input(64, 768, dtype="int8"), net.weights(768, 768), "int32"), "int8")
    return net.module(ops.dense(hidden, net.weights(64, 768), "int32"))


@pytest.mark.parametrize("threads", [12, 16])
def test_no_thread_is_left_without_a_run_of_tasks(threads, monkeypatch):
    totals, each_thread = [], stealing.each_thread
    monkeypatch.setattr(stealing, "each_thread", lambda *args: totals.append(args[1]) or each_thread(*args))
    backend = Cpu("llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake", threads)
    backend.write(read_lowered(two_layers(), None))
    # The pool gives each thread this many, until none are left.
    assert [math.ceil(total / threads) * threads - total for total in totals] == [0]


@pytest.mark.parametrize("built_on", [2, 16])
def test_sixteen_partitions_in_turn_compute_the_model(built_on):
    mod, feed, expected = with_results(two_layers())
    build = Partitioned(read_lowered(mod, None), list(feed.values()), 16, built_on)
    for output in (outputs := build._executable._workspace.memory.outputs):
        output[...] = 0
    table = build.in_turn()
    nets.assert_same(expected, outputs)
    assert len(table) > 2
    assert table.shape[1] == 1 + 16
    assert not table[-1, 1:].any()


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(("dtype", "value"), [("int8", -7), ("int32", 0), ("int32", 300)])
def test_threads_fill_all_of_a_large_border_between_them(dtype, value, threads):
    net = IntegerNet()
    padded = ops.pad(net.input(3, 9, 10, 200, dtype=dtype), [(0, 0), (2, 1), (1, 3), (0, 0)], value)
    model, feed = nets.built(mod := net.module(padded), threads=threads), nets.samples(mod, 1)[0]
    nets.assert_same(nets.in_numpy(mod)(feed), model.run(feed))
