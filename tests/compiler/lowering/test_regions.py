import numpy as np

from relayq.compiler.lowering.regions import replace_regions
from relayq.dialects import dialect
from relayq.ir import Graph, TupleType, ops
from relayq.ir.graph import topological
from relayq.ir.reference import evaluate
from tests import nets
from tests.random_graphs import random_module


def unsupported(x):
    """Stands for an op that only TVM has, and changes nothing."""
    return ops.Opaque((x,), callee="identity", write=None, declared=x.type)


def calling(regions):
    """Makes one node of each region, as a dialect does."""

    def make_call(region, operands):
        regions.append(region)
        declared = TupleType(tuple(x.type for x in region.outputs))
        call = ops.PrimFuncCall(tuple(operands), function=region, declared=declared)
        return [ops.get_item(call, index) for index in range(len(region.outputs))]

    return make_call


def inlined(node, inputs):
    if isinstance(node, ops.PrimFuncCall):
        operands = dict(zip(node.function.inputs, inputs, strict=True))
        return ops.Tuple(node.function.rewrite(ops.rebuild, replacing=operands).outputs)
    return inputs[0] if node.op == "opaque" else ops.rebuild(node, inputs)


def test_regions_take_every_layer_and_keep_the_meaning(graph_seed):
    graph, rng, regions = dialect.read(mod := random_module(graph_seed)), np.random.default_rng(graph_seed), []
    cut = graph.rewrite(lambda node, new: (unsupported if rng.random() < 0.2 else lambda x: x)(ops.rebuild(node, new)))
    replaced, [feed] = replace_regions(cut, calling(regions)), nets.samples(mod, 1)
    assert not {node.op for node in replaced.nodes} & ops.Layer.names()
    assert all(node.op != "opaque" for region in regions for node in region.nodes)
    nets.assert_same(evaluate(graph, feed), evaluate(replaced.rewrite(inlined), feed))


def test_a_branch_that_needs_an_unsupported_op_stays_lazy():
    net = nets.Net()
    x = net.dense(net.input(2, 16))
    condition = ops.binary(ops.Greater, ops.reduce(ops.Sum, x, [0, 1], keepdims=False), 0)
    graph = Graph.of(net.inputs, [ops.make("if", condition, net.dense(unsupported(x)), x)])
    [choice] = replace_regions(graph, calling([])).outputs
    assert choice.op == "if"
    needs_it = [any(node.op == "opaque" for node in topological([part])) for part in choice.inputs]
    assert needs_it == [False, True, False]
