"""TVM's thread pool. Each test takes a new thread, which has no pool yet."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayq
from relayq.compat import tvm
from relayq.runtime.cores import usable_cpus
from relayq.runtime.threads import call_with_threads
from tests import nets
from tests.kernel_cases import case
from tests.onnx_models import OnnxNet

threads_in_use = tvm.get_global_func("runtime.NumThreads")
TWO = min(2, len(usable_cpus()))


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def folded_on_import():
    """Relay's importer runs parallel kernels to fold this gather's indices."""
    net = OnnxNet(1, 64, 64)
    return relayq.from_onnx(net.model(net.op("Gather", "x", np.zeros((8, 8), "int64"), axis=1)))[0]


@pytest.mark.parametrize("default", [1, TWO])
def test_a_call_gets_its_threads_and_leaves_the_pool_as_it_was(default, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", str(default))
    counts = on_a_new_thread(lambda: [(call_with_threads(n, threads_in_use), threads_in_use()) for n in (1, 2, 1, 999)])
    assert counts == [(1, default), (TWO, default), (1, default), (len(usable_cpus()), default)]


def test_the_callers_affinity_stays(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")
    last = {usable_cpus()[-1]}

    def work():
        os.sched_setaffinity(0, last)
        [result] = relayq.build(folded_on_import()).run(np.ones((1, 64, 64)))
        return os.sched_getaffinity(0), result.mean()

    assert on_a_new_thread(work) == (last, 1)


@pytest.mark.relax_is_enough
@pytest.mark.parametrize(("in_parent", "in_child"), [(1, 2), (2, 1), (2, 2)])
def test_a_forked_child_can_import_and_run(in_parent, in_child, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")
    mod, feed, expected = case("convolutions")
    models = {count: relayq.build(mod, threads=count) for count in {in_parent, in_child}}

    def work():
        folded_on_import()
        nets.assert_same(expected, models[in_child].run(feed))
        assert call_with_threads(in_child, threads_in_use) == min(in_child, TWO)

    models[in_parent].run(feed)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_threads_import_models_at_once():
    net = OnnxNet(1, 8)
    x = "x"
    for _ in range(60):
        x = net.op("Add", x, np.ones(8))
    with ThreadPoolExecutor(4) as pool:
        mods = [mod for mod, _ in pool.map(relayq.from_onnx, [net.model(x)] * 8)]
    assert [nets.in_numpy(mod)({"x": np.zeros((1, 8))})[0].mean() for mod in mods] == [60] * 8
