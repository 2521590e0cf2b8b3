"""The kernels of sorts, running totals, scatters and box ops, against their references."""

import numpy as np
import onnx
import pytest

from relayq.compiler.backend import backend_for
from relayq.compiler.jit import Runner
from relayq.dialects import dialect
from relayq.dialects.dynamic_ops import with_shape_ops
from relayq.exporters.onnx import plain
from relayq.exporters.onnx.assembly import assemble
from relayq.formats import graph_json
from relayq.ir import ops
from relayq.ir.reference import evaluate
from tests import nets
from tests.host_cases import CASES, assert_alike, boxes, graph_and_feed, normal, regions, scores
from tests.onnx_models import in_onnxruntime

both_kinds_of_shape = pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])


def run(graph, feed):
    return Runner(graph, backend_for("llvm", 2)).run(list(feed.values()))


def expected(cases):
    return [op(tuple(map(ops.const, arrays)), **attrs).evaluate(arrays) for op, arrays, attrs in cases]


@pytest.mark.slow
@both_kinds_of_shape
def test_kernels_match_their_references(is_dynamic):
    assert_alike(CASES, expected(CASES.values()), run(*graph_and_feed(CASES.values(), is_dynamic)))


@pytest.mark.slow
@both_kinds_of_shape
def test_a_module_holds_them_and_needs_no_kernel_of_tvms(is_dynamic):
    graph, feed = graph_and_feed(CASES.values(), is_dynamic)
    model = nets.built(dialect.write(graph))
    assert_alike(CASES, expected(CASES.values()), model.run(feed))
    assert {"top_k", "cumsum", "scatter", "nms", "roi_align"} <= {step.op for step in model._whole.program.steps}


@pytest.mark.slow
def test_tvm_alone_gives_the_same_results():
    graph, feed = graph_and_feed(CASES.values())
    assert_alike(CASES, expected(CASES.values()), nets.in_tvm(dialect.write(graph))(feed))


@both_kinds_of_shape
def test_onnx_runtime_gives_the_same_results(is_dynamic):
    graph, feed = graph_and_feed(CASES.values(), is_dynamic)
    model = assemble(graph.inputs, dict(zip(CASES, graph.outputs, strict=True)), plain.write)
    onnx.checker.check_model(model)
    assert_alike(CASES, expected(CASES.values()), in_onnxruntime(model)(feed))


@both_kinds_of_shape
def test_classes_share_their_boxes_after_a_round_trip(is_dynamic):
    graph, _ = graph_and_feed([CASES["classes"]], is_dynamic)
    read = with_shape_ops(dialect.read(dialect.write(graph)))
    assert [x.inputs[0].rank for x in read.nodes if isinstance(x, ops.HostOp)] == [3]
    assert not any(isinstance(x, ops.Concatenate) and x.is_float for x in read.nodes)


@both_kinds_of_shape
def test_a_limited_suppression_is_never_padded(is_dynamic):
    graph, _ = graph_and_feed([CASES["a limit that many candidates precede"]], is_dynamic)
    steps = {step.op for step in nets.built(dialect.write(graph))._whole.program.steps}
    assert steps <= {"nms", "copy", "shape"}


def test_json_describes_them():
    graph, feed = graph_and_feed(CASES.values())
    restored = graph_json.restore(graph_json.describe(graph, None), None)
    assert_alike(CASES, expected(CASES.values()), evaluate(restored, feed))


def test_nan_sorts_as_the_largest_and_zeros_are_equal():
    x = np.tile(np.float32([0.0, np.nan, -0.0, np.inf, -np.nan, -np.inf, 1e-45]), 10)
    cases = [(ops.TopK, [x], {"axis": 0, "largest": largest, "count": None}) for largest in (False, True)]
    rising, falling = run(*graph_and_feed(cases))
    assert rising.tolist() == np.argsort(x, kind="stable").tolist()
    assert falling[:4].tolist() == [1, 4, 8, 11] and falling[40:43].tolist() == [0, 2, 7]


def test_absurd_boxes_and_regions_stay_within_memory():
    odd = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30])
    wild, corners, chances = regions(25), boxes(1, 50), scores(1, 1, 50)
    wild[range(25), np.repeat(range(5), 5)], corners[0, :5, 0], chances[0, 0, 5:10] = np.tile(odd, 5), odd, odd
    options = {"pooled_size": (2, 2), "spatial_scale": 1.0}
    cases = [
        (ops.NonMaxSuppression, [corners, chances], {"overlap": 1.0, "least": 0.0, "limit": None}),
        (ops.RoiAlign, [normal(2, 1, 4, 4), wild], {**options, "sample_ratio": 0, "mode": "avg", "may_be_thin": True}),
        (ops.RoiPool, [normal(2, 1, 4, 4), wild], options),
    ]
    kept, _, pooled = run(*graph_and_feed(cases))
    assert set(kept.ravel()) == {-1, *np.flatnonzero(chances > 0)}
    assert np.isfinite(pooled).all()
