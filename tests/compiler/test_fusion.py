"""Which tensors reach memory."""

import pytest

from relayq.compiler.fusion import MAX_INLINED, fuse, is_anchor
from relayq.dialects import dialect
from relayq.ir import Graph, Symbol, ops
from tests import nets, plans
from tests.nets import relu

X, BYTES = ops.var("x", (4, 8)), ops.var("bytes", (4, 8), "int8")


def layer(x):
    return ops.dense(x, nets.Net().weights(8, 8))


def shared(x):
    return [layer(relu(x)), ops.make("tanh", x)]


# The outputs, and the ops of each kernel.
CASES = {
    "an epilogue": (lambda: [relu(ops.add(layer(X), X))], ["add nn.dense nn.relu"]),
    "a diamond": (lambda: [ops.multiply(y := layer(X), ops.make("tanh", y))], ["multiply nn.dense tanh"]),
    "one layer to a kernel": (lambda: [ops.add(layer(X), layer(X))], ["add nn.dense", "nn.dense"]),
    "a layer reads memory": (lambda: [layer(relu(X))], ["nn.dense", "nn.relu"]),
    "around a reduction": (lambda: [relu(ops.reduce(ops.Sum, ops.make("exp", X), [1]))], ["exp nn.relu sum"]),
    "a layer before a reduction": (lambda: [ops.reduce(ops.Sum, layer(X), [1])], ["nn.dense", "sum"]),
    "an output on the way": (lambda: [y := relu(layer(X)), ops.make("tanh", y)], ["nn.dense nn.relu", "tanh"]),
    "what is broadcast": (lambda: [ops.add(X, relu(ops.reduce(ops.Max, X, [1])))], ["add", "max nn.relu"]),
    "a costly op with two readers": (lambda: shared(ops.make("exp", X)), ["exp", "nn.dense", "nn.relu", "tanh"]),
    "bytes with two readers": (
        lambda: shared(ops.multiply(ops.cast(BYTES, "float32"), 2)),
        ["cast multiply nn.relu", "cast multiply tanh", "nn.dense"],
    ),
}


def members(kernel):
    return {*kernel.inlined, kernel.anchor} - {None}


@pytest.mark.parametrize("name", CASES)
def test_kernels(name):
    outputs, expected = CASES[name]
    kernels = fuse(Graph.of([X, BYTES], outputs())).values()
    assert sorted(" ".join(sorted(node.op for node in members(kernel))) for kernel in kernels) == expected


def test_each_op_is_computed_from_tensors_that_are_stored():
    for seed in range(300):
        graph, _ = plans.random_graph(seed)
        kernels = fuse(graph)
        computed = {node for node in graph.nodes if isinstance(node, ops.Elementwise) or is_anchor(node)}
        assert set().union(*map(members, kernels.values())) == computed, seed
        anchors = [kernel.anchor for kernel in kernels.values() if kernel.anchor]
        assert len(anchors) == len(set(anchors)), seed
        moved = (x for node in graph.nodes if node not in computed for x in node.inputs)
        read = {*graph.outputs, *moved, *(x for kernel in kernels.values() for x in kernel.reads)}
        assert read & computed == kernels.keys(), seed


@pytest.mark.slow
def test_a_long_chain_is_cut_into_kernels_of_a_bounded_length():
    net = nets.Net()
    x = first = net.dense(net.input(4, 16))
    for _ in range(150):
        x = ops.multiply(ops.add(x, first), 0.5)
    mod = net.module(net.dense(x))
    for module, db in ((mod, 100), (nets.quantized(mod), 30)):
        assert max(len(kernel.inlined) for kernel in fuse(dialect.read(module)).values()) <= MAX_INLINED
        assert nets.worst_db(nets.in_numpy(mod), nets.built(module).run, nets.samples(mod, 1)) > db


@pytest.mark.parametrize(("length", "arrays"), [(200, 0), (3000, 1)])
@pytest.mark.parametrize("rows", [101, Symbol("rows")], ids=["fixed", "dynamic"])
def test_a_norms_temporaries_take_no_arena_if_they_fit_on_the_stack(rows, length, arrays):
    net = nets.Net()
    mod = net.module(
        ops.make("nn.layer_norm", net.input(rows, length), net.const(length), net.const(length), epsilon=1e-5)
    )
    model, feeds = nets.built(mod, threads=2), nets.samples(mod, 1, symbol=101)
    assert nets.worst_db(nets.in_numpy(mod), model.run, feeds) > 100
    assert model._whole.local.last_sizes().arena // (4 * 101 * length) == arrays
