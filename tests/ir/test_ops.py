"""What the ops' records say agrees with their references."""

import subprocess
import sys

import numpy as np
import pytest

from relayq.compat import HAS_RELAY
from relayq.dialects import dialect
from relayq.ir import Graph, intervals, ops
from relayq.ir.passes import layout, simplify
from relayq.ir.reference import evaluate, evaluate_nodes
from tests import nets
from tests.paths import ROOT
from tests.random_graphs import random_module


def test_shape_rules_and_bounds_hold(graph_seed):
    graph = dialect.read(mod := random_module(graph_seed))
    [feed] = nets.samples(mod, 1)
    for node, value in evaluate_nodes(graph.nodes, {x: feed[x.name] for x in graph.inputs}).items():
        low, high = intervals.interval(node)
        assert (value.shape, value.dtype) == (node.shape, node.dtype)
        assert low - 1e-4 * abs(low) <= value.min() <= value.max() <= high + 1e-4 * abs(high)


def test_decomposing_and_permuting_keep_the_meaning(graph_seed):
    graph = dialect.read(mod := random_module(graph_seed))
    changed = layout.sink_transposes(simplify.expand(graph, lambda node: True), channels_last=True)
    assert nets.worst_db(nets.in_numpy(mod), lambda feed: evaluate(changed, feed), nets.samples(mod, 1)) > 100


def test_a_rule_still_finds_relays_names_and_attributes():
    layer = ops.conv(ops.var("x", (1, 2, 5)), ops.const(np.ones((4, 2, 3), "float32")), strides=[2])
    attrs = {"dtype": "float32", "strides": (2,), "padding": (0, 0), "dilation": (1,), "groups": 1}
    assert (layer.op, layer.op_name, layer.attrs) == ("nn.conv1d", "nn.conv1d", attrs)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_merged_offsets_wrap_as_two_would(dtype):
    x, most = ops.var("x", (3,), dtype), np.iinfo(dtype).max
    graph = Graph.of([x], [ops.subtract(ops.add(ops.add(x, most), most), 3)])
    merged, feed = simplify.merge_offsets(graph), {"x": np.array([0, 1, most], dtype)}
    assert merged.outputs[0].inputs[0] is x
    nets.assert_same(evaluate(graph, feed), evaluate(merged, feed))


@pytest.mark.parametrize("op", [ops.Maximum, ops.Minimum])
@pytest.mark.parametrize(
    ("bound", "is_merged"),
    [([2] * 5, True), (0, True), ([2, 2, 3, 2, 2], False), (9, False), (-1, False), (np.nan, False)],
)
def test_a_clip_takes_over_one_bound_within_its_range(op, bound, is_merged):
    x, feed = ops.var("x", (5,)), {"x": np.float32([-3, 1, 2.5, 20, np.nan])}
    graph = Graph.of([x], [ops.clip(ops.binary(op, x, np.float32(bound)), 0, 6)])
    merged = simplify.merge_bounds(graph)
    assert (merged.outputs[0].inputs[0] is x) == is_merged
    np.testing.assert_array_equal(evaluate(graph, feed), evaluate(merged, feed))


@pytest.mark.slow
@pytest.mark.skipif(HAS_RELAY, reason="needs Relax")  # whose environment has mypy
def test_mypy_catches_a_misspelt_attribute(tmp_path):
    (script := tmp_path / "misspelt.py").write_text("""
from dataclasses import replace
from relayq.ir import ops
def f(node: ops.Conv) -> None:
    node.strides, replace(node, groups=1), ops.Clip(node.inputs, a_min=0, a_max=1)
    node.stride
    replace(node, group=1)
    ops.Clip(node.inputs, a_min=0, a_max=1, amax=1)
""")
    command = [sys.executable, "-m", "mypy", script]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in output.splitlines() if ": error" in line] == ["6", "7", "8"], output
