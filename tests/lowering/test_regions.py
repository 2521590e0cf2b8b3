import numpy as np

from relayq.compiler.lowering.regions import replace_regions
from relayq.io.dialects import dialect
from relayq.ir import Foreign, Graph, Node, ops, traits
from relayq.ir.core import topological
from relayq.ir.reference import evaluate
from tests import nets
from tests.random_graphs import random_module


def unsupported(x):
    """Stands for an op that only TVM has, and changes nothing."""
    return Node("opaque", (x,), {"foreign": Foreign("identity", None)}, x.type)


def calling(regions):
    """Makes one node of each region, as a dialect does."""

    def make_call(region, operands):
        regions.append(region)
        call = Node("tuple", tuple(operands), {"region": region}, None)
        return [Node("prim_func", (call,), {"index": index}, x.type) for index, x in enumerate(region.outputs)]

    return make_call


def inlined(node, inputs):
    if node.op == "prim_func":
        region = inputs[0].attrs["region"]
        operands = dict(zip(region.inputs, inputs[0].inputs, strict=True))
        return region.rewrite(ops.rebuild, replacing=operands).outputs[node.attrs["index"]]
    return inputs[0] if node.op == "opaque" else ops.rebuild(node, inputs)


def test_regions_take_every_layer_and_keep_the_meaning(graph_seed):
    graph, rng, regions = dialect.read(mod := random_module(graph_seed)), np.random.default_rng(graph_seed), []
    cut = graph.rewrite(lambda node, new: (unsupported if rng.random() < 0.2 else lambda x: x)(ops.rebuild(node, new)))
    replaced, [feed] = replace_regions(cut, calling(regions)), nets.samples(mod, 1)
    assert not {node.op for node in replaced.nodes} & traits.LAYERS
    assert all(node.op != "opaque" for region in regions for node in region.nodes)
    nets.assert_same(evaluate(graph, feed), evaluate(replaced.rewrite(inlined), feed))


def test_a_branch_that_needs_an_unsupported_op_stays_lazy():
    net = nets.Net()
    x = net.dense(net.input(2, 16))
    condition = ops.binary("greater", ops.reduce("sum", x, [0, 1], keepdims=False), 0)
    graph = Graph.of(net.inputs, [ops.make("if", condition, net.dense(unsupported(x)), x)])
    [choice] = replace_regions(graph, calling([])).outputs
    assert choice.op == "if"
    needs_it = [any(node.op == "opaque" for node in topological([part])) for part in choice.inputs]
    assert needs_it == [False, True, False]
