"""A quantized tensor's type says what its integers stand for, wherever it has been."""

import numpy as np
import pytest

import relayq
from relayq.compiler.passes.signedness import set_signedness
from relayq.dialects import dialect
from relayq.formats.quantized import read_typed, recover_types
from relayq.ir import Graph, TensorType, ops
from relayq.ir.quantization import PerAxis, PerGroup, PerTensor, PerToken, Quantization
from relayq.ir.reference import evaluate, evaluate_nodes
from tests import nets
from tests.plans import random_shape_op


def real(node, stored):
    return (stored.astype("float64") - node.quantization.zero_point) * node.quantization.broadcast_scale(node.shape)


def layers(graph):
    return {node.name: node for node in graph.nodes if isinstance(node, ops.Layer)}


def test_scales_follow_the_data(graph_seed):
    rng = np.random.default_rng(graph_seed)
    scheme = Quantization.of(rng.uniform(1, 2, (3, 1)), 5, 8, 3)
    x = ops.Var((), declared=TensorType((2, 3, 4), "int8", scheme), name="x")
    data, moved = rng.integers(-128, 128, x.dims, "int8"), [ops.concatenate([x, x], axis) for axis in range(3)]
    moved += [ops.transpose(x, (1, 2, 0)), *(random_shape_op(x, rng) for _ in range(10))]
    assert all(node.quantization for node in moved[:4])
    for node in (node for node in moved if node.quantization and node is not x):
        stored, expected = (node.reference([values] * len(node.inputs)) for values in (data, real(x, data)))
        np.testing.assert_array_equal(real(node, stored), expected)


def test_groups_are_dequantized():
    scheme = Quantization(4, PerGroup(1, 2), np.array([[1.0, 10, 100], [2, 20, 200]]), 1)
    x = ops.var("x", (2, 5), "int8")
    node, feed = ops.Dequantize((x,), scheme=scheme), {"x": np.arange(-4, 6).reshape(2, 5)}
    for form in (node, node.decomposed()):
        assert evaluate(Graph.of([x], [form]), feed)[0].tolist() == [[-5, -4, -30, -20, -100], [0, 2, 40, 60, 800]]


def test_a_module_is_read_with_its_types(mod):
    qmod, [feed] = nets.quantized(mod, equalize=False, nbit_weight=6), nets.samples(mod, 1)
    typed, original = read_typed(qmod), dialect.read(mod)
    nets.assert_same(nets.in_numpy(qmod)(feed), evaluate(typed, feed))
    ours, theirs = (evaluate_nodes(graph.nodes, {graph.inputs[0]: feed["x"]}) for graph in (typed, original))
    data, weights = layers(typed)["head"].inputs
    assert (data.quantization.granularity, data.quantization.bits) == (PerTensor(), 8)
    assert (weights.quantization.granularity, weights.quantization.bits) == (PerAxis(0), 6)
    for x, in_float in zip((data, weights), layers(original)["head"].inputs, strict=True):
        assert nets.sqnr(theirs[in_float], real(x, ours[x])) > 20
    assert all(x.quantization.scale is not None for layer in layers(typed).values() for x in layer.inputs)


def test_ranges_at_run_time_are_per_token():
    data, _ = layers(read_typed(nets.quantized(nets.transformer())))["up"].inputs
    [quantize] = [data] if isinstance(data, ops.Quantize) else data.inputs  # Relay's dense layer takes a matrix
    assert (quantize.quantization.granularity, quantize.quantization.scale) == (PerToken((2,)), None)


@pytest.mark.parametrize("bits", [8, 6])
@pytest.mark.parametrize("has_metadata", [True, False])
def test_signedness_changes_the_type_and_converts_nothing(bits, has_metadata):
    net = nets.Net()
    qmod = nets.quantized(mod := net.module(net.dense(nets.relu(net.dense(net.input(4, 16))))), nbit_input=bits)
    signed = read_typed(qmod) if has_metadata else recover_types(dialect.read(qmod))
    unsigned, [feed] = set_signedness(signed, "uint8"), nets.samples(mod, 1)
    assert {(type(x.inputs[0]), x.inputs[0].dtype) for x in layers(unsigned).values()} == {(ops.Quantize, "uint8")}
    nets.assert_same(evaluate(signed, feed), evaluate(unsigned, feed))


def test_a_saved_model_keeps_them(qmod, tmp_path):
    (model := relayq.build(qmod)).save(tmp_path / "model.rq")
    assert str(relayq.load(tmp_path / "model.rq")._graph) == str(model._graph)
    assert "PerAxis(axis=0), scale" in str(model._graph)
