"""A quantized tensor's type says what its integers stand for, wherever it has been."""

import numpy as np
import pytest

import relayq
from relayq.compiler.passes.signedness import set_signedness
from relayq.dialects import dialect
from relayq.formats.quantized import read_lowered
from relayq.ir import Graph, TensorType, ops, quantized
from relayq.ir.quantization import QuantType
from relayq.ir.reference import evaluate, evaluate_nodes
from tests import nets
from tests.plans import random_shape_op


def real(node, stored):
    return (stored.astype("float64") - node.quantization.zero_point) * node.quantization.scale


def layers(graph):
    return {node.name: node for node in graph.nodes if isinstance(node, ops.Layer | quantized.QuantizedLayer)}


def test_scales_follow_the_data(graph_seed):
    rng = np.random.default_rng(graph_seed)
    type_ = QuantType.of(rng.uniform(1, 2, (3, 1)), 5)
    x = ops.Var((), declared=TensorType((2, 3, 4), "int8", type_), name="x")
    data, moved = rng.integers(-128, 128, x.dims, "int8"), [ops.concatenate([x, x], axis) for axis in range(3)]
    moved += [ops.transpose(x, (1, 2, 0)), *(random_shape_op(x, rng) for _ in range(10))]
    assert all(node.quantization for node in moved[:4])
    for node in (node for node in moved if node.quantization and node is not x):
        stored, expected = (node.reference([values] * len(node.inputs)) for values in (data, real(x, data)))
        np.testing.assert_array_equal(real(node, stored), expected)


def test_a_module_is_read_with_its_types(mod):
    qmod, [feed] = nets.quantized(mod, equalize=False, nbit_weight=6), nets.samples(mod, 1)
    typed, original = dialect.read(qmod), dialect.read(mod)
    ours, theirs = (evaluate_nodes(graph.nodes, {graph.inputs[0]: feed["x"]}) for graph in (typed, original))
    data, weights = layers(typed)["head"].inputs
    assert (data.quantization.block_shape, data.quantization.storage.bits) == ((), 8)
    assert (weights.quantization.block_shape, weights.quantization.storage.bits) == ((1, None), 6)
    for x, in_float in zip((data, weights), layers(original)["head"].inputs, strict=True):
        assert nets.sqnr(theirs[in_float], real(x, ours[x])) > 20


def test_4_bit_weights_read_back_with_their_zero_points():
    net = nets.Net()
    mod = net.module(ops.dense(net.input(3, 64), weights := ops.const(net.weights(8, 64).value + 0.05, "float32")))
    [layer] = layers(dialect.read(nets.quantized(mod, False, nbit_weight=4, weight_group_size=16))).values()
    type_ = layer.weight_type
    assert (type_.storage.bits, type_.block_shape, type_.zero_point.any()) == (4, (1, None, 1), True)
    assert nets.sqnr(weights.value, real(layer.inputs[1], layer.inputs[1].value).reshape(64, 8).T) > 18


def test_a_transformer_is_quantized_per_token():
    type_ = layers(dialect.read(nets.quantized(nets.transformer())))["up"].input_type
    assert (type_.block_shape, type_.scale) == ((1, 1, None), None)


def test_layers_share_the_dynamic_quantization_of_their_input():
    net = nets.Net()
    x = net.input(2, 5, 32)
    graph = read_lowered(nets.quantized(net.module(*(net.dense(x) for _ in range(3)))))
    assert sum(isinstance(node, ops.StorageCast) for node in graph.nodes) == 1


def test_a_requantize_rounds_ties_up_and_clips():
    x, sums = ops.var("x", (5,), "int8"), ops.var("sums", (5,), "int32")
    scales, out_type = (np.array(1.0), np.array(0.25)), QuantType.of(np.array(0.5), -100)
    attrs = {"scales": scales, "zero_points": (3, 0), "bias": np.array(1.0), "low": -1.0, "out_type": out_type}
    graph = Graph.of([x, sums], [quantized.Requantize((x, sums), **attrs)])
    feed = {"x": [3, 3, 4, -50, 127], "sums": [1, -5, 0, 0, 0]}
    assert evaluate(graph, feed)[0].tolist() == [-97, -100, -96, -102, 127]


@pytest.mark.parametrize("bits", [8, 6])
def test_signedness_changes_the_type_and_converts_nothing(bits):
    net = nets.Net()
    qmod = nets.quantized(mod := net.module(net.dense(nets.relu(net.dense(net.input(4, 16))))), nbit_input=bits)
    unsigned, [feed] = set_signedness(signed := read_lowered(qmod), "uint8"), nets.samples(mod, 1)
    operands = {(type(x.inputs[0]), x.inputs[0].dtype) for x in layers(unsigned).values()}
    assert operands == {(ops.StorageCast, "uint8")}
    nets.assert_same(evaluate(signed, feed), evaluate(unsigned, feed))


def test_a_saved_model_keeps_them(qmod, tmp_path):
    (model := relayq.build(qmod)).save(tmp_path / "model.rq")
    assert str(relayq.load(tmp_path / "model.rq")._graph) == str(model._graph)
    assert "int8, blocks [1, all, all, all], scale" in str(model._graph)
