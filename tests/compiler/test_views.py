"""A view shows the elements that NumPy's does, and results land in place wherever their readers allow."""

import numpy as np
import pytest

from relayq.compiler.schedule import calls, placement
from relayq.compiler.views import View, coalesce
from relayq.dialects import dialect
from relayq.ir import Graph, ops
from relayq.ir.reference import evaluate
from tests import nets, plans

X = ops.var("x", (4, 1, 6, 4), "int32")


def test_chains_of_shape_ops():
    memory, refusals = np.arange(X.size, dtype="int32"), 0
    for seed in range(400):
        rng, view = np.random.default_rng(seed), View.whole(X)
        for _ in range(5):
            before, source = plans.elements(view, memory), ops.var("x", view.shape, "int32")
            if (node := plans.random_shape_op(source, rng)) is source:
                continue
            expected = node.evaluate([before])
            if (view := view.through(node)) is None:
                assert not np.may_share_memory(expected, memory), f"NumPy needs no copy, with seed {seed}"
                refusals += 1
                break
            np.testing.assert_array_equal(plans.elements(view, memory), expected, f"seed {seed}", strict=True)
    assert refusals


def test_coalesced_loops_visit_the_same_elements():
    def visited(shape, strides):
        return [int(np.dot(index, strides)) for index in np.ndindex(*shape)]

    shape, operands = (2, 1, 3, 4, 5), [(60, 7, 20, 5, 1), (0, 0, 0, 5, 1), (3, 0, 1, 30, 6)]
    extents, merged = coalesce(shape, operands)
    assert extents == [6, 20]
    assert [visited(extents, strides) for strides in merged] == [visited(shape, strides) for strides in operands]


@pytest.mark.parametrize(
    ("rows", "columns", "is_plain"),
    [(range(2, 4), None, True), (range(1, 4), None, False), (range(0, 4, 2), None, False), (None, range(4), False)],
)
def test_only_contiguous_and_aligned_views_are_plain(rows, columns, is_plain):
    assert View.whole(ops.var("x", (4, 8))).sliced([rows, columns]).is_plain == is_plain


def test_plans_compute_their_graphs():
    for seed in range(400):
        graph, feed = plans.random_graph(seed)
        plan = placement.plan(graph)
        for expected, actual in zip(evaluate(graph, feed), plans.run(plan, feed), strict=True):
            np.testing.assert_array_equal(actual, expected, f"seed {seed}", strict=True)
        for kernel in (step.kernel for step in plan.calls if isinstance(step, calls.Compute)):
            if kernel.anchor:
                operands = kernel.anchor.inputs if isinstance(kernel.anchor, ops.Layer) else ()
                assert all(plan.views[x].has_contiguous_rows for x in (kernel.result, *operands)), seed


@pytest.mark.parametrize("seed", range(4))
def test_kernels_follow_the_same_views(seed):
    graph, feed = plans.random_graph(seed)
    nets.assert_same(evaluate(graph, feed), nets.built(dialect.write(graph)).run(feed))


def _layer(x):
    return ops.dense(x, ops.const(np.ones((4, x.dims[-1])), "int32"))


STEPS = {
    "a concatenation": (lambda x: ops.concatenate([_layer(x), nets.relu(x)], 3), "Compute Compute"),
    "padding": (lambda x: _layer(ops.pad(_layer(x), [(1, 1)] * 4)), "Compute Fill Compute"),
    "a slice and a reshape": (lambda x: _layer(ops.reshape(ops.slice_axis(x, 0, range(1, 3)), (12, 4))), "Compute"),
    "a transposed output": (lambda x: ops.swap_last_axes(nets.relu(x)), "Compute"),
    "a transposed layer": (lambda x: ops.swap_last_axes(_layer(x)), "Compute Copy"),
    "a layer on columns": (lambda x: _layer(ops.swap_last_axes(x)), "Copy Compute"),
    "a field given twice": (lambda x: ops.concatenate([_layer(x)] * 2, 0), "Compute Copy"),
    "an input as a field": (lambda x: ops.concatenate([x, _layer(x)], 0), "Compute Copy"),
}


@pytest.mark.parametrize("name", STEPS)
def test_only_what_cannot_be_placed_is_copied(name):
    make, steps = STEPS[name]
    assert [type(step).__name__ for step in placement.plan(Graph.of([X], [make(X)])).calls] == steps.split()
