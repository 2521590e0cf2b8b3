"""A batch is computed sample by sample only where that gives the same result."""

import numpy as np
import pytest

from relayq.compiler.passes.batch_split import one_sample
from relayq.dialects import dialect
from relayq.ir import Graph, ops
from relayq.ir.reference import evaluate
from tests import nets
from tests.random_graphs import random_module

pytestmark = pytest.mark.relax_is_enough


def assert_samples_give_the_batch(graph, sample, feed, batch):
    parts = [evaluate(sample, {name: np.split(x, batch)[n] for name, x in feed.items()}) for n in range(batch)]
    for expected, blocks in zip(evaluate(graph, feed), zip(*parts, strict=True), strict=True):
        assert nets.sqnr(expected, np.concatenate(blocks)) > 100


ROWS = np.arange(4 * 4, dtype="float32").reshape(4, 4)
APART = {
    "equal rows of a constant": lambda x: ops.add(x, ops.const(ROWS[[0, 0, 0, 0]])),
    "a reshape that merges axes": lambda x: ops.reshape(x, (8, 2)),
    "a product with weights": lambda x: ops.matmul(x, ops.const(ROWS)),
    "a mean of each row": lambda x: ops.subtract(x, ops.reduce(ops.Mean, x, [1], keepdims=True)),
}
MIXED = {
    "unequal rows of a constant": lambda x: ops.add(x, ops.const(ROWS)),
    "a reshape that splits the batch": lambda x: ops.reshape(x, (2, 8)),
    "a product of the batch with itself": lambda x: ops.matmul(x, x),
    "weights on the left": lambda x: ops.matmul(ops.const(ROWS), x),
    "a mean of each column": lambda x: ops.reduce(ops.Mean, x, [0], keepdims=False),
    "a row's mean, added to a column": lambda x: ops.add(x, ops.reduce(ops.Mean, x, [1], keepdims=False)),
    "softmax over the batch": lambda x: ops.make("nn.softmax", x, axis=0),
    "a transpose": ops.swap_last_axes,
    "a longer batch": lambda x: ops.concatenate([x, x], 0),
    "other rows": lambda x: ops.take(x, ops.const([3, 2, 1, 0], "int64"), 0),
    "a reversed batch": lambda x: ops.make("strided_slice", x, ranges=(range(3, -1, -1), None)),
}


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_each_kind_of_op(name):
    x = ops.var("x", (4, 4), "float32")
    graph = Graph.of([x], [{**APART, **MIXED}[name](x)])
    sample = one_sample(graph, 4)
    assert (sample is None) == (name in MIXED)
    if sample:
        assert_samples_give_the_batch(graph, sample, {"x": ROWS**2}, 4)


def test_random_graphs():
    graphs = [dialect.read(random_module(seed)) for seed in range(30)]
    found = [(graph, sample) for graph in graphs if (sample := one_sample(graph, 2))]
    assert found
    for graph, sample in found:
        assert_samples_give_the_batch(graph, sample, nets.samples(dialect.write(graph), 1)[0], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "threads"), [(3, 1), (4, 2), (7, 2)])
def test_threads_that_take_whole_samples_are_exact(batch, threads, calibrated):
    qmod = nets.quantized(nets.classifier(batch), calibrated)
    model, [feed] = nets.built(qmod, threads=threads), nets.samples(qmod, 1)
    assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], model.run(feed)[0]) > 100
    one = nets.built(nets.quantized(nets.classifier(), calibrated), threads=1)
    assert model._whole.program.arena_size == threads * one._whole.program.arena_size
