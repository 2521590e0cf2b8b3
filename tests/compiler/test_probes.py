"""A probe's kernels take their sizes from a table, so that layers of many shapes share them."""

import numpy as np
import pytest

from relayq.compiler.backend import Probing
from relayq.compiler.jit import Probe
from relayq.dialects import dialect
from relayq.ir import Graph, Symbol, composites
from tests import nets


def layers(batch):
    net = nets.Net()
    image, wide = net.input(batch, 3, 9, 11), net.input(batch, 72, 5, 7)
    return net.module(
        nets.relu(net.conv(image, 5, 7, strides=[2])),
        net.conv(wide, 83, 1),
        net.conv(wide, 48, 3, groups=2, dilation=[2, 1]),
        net.conv(wide, 72, 5, groups=72, strides=[2]),
        composites.pool("max", wide, (3, 3), (2, 2), (1,)),
        net.dense(net.input(batch, 13, 33), 17),
        net.dense(net.input(batch, 40), 64),
    )


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (1, 2), (Symbol("n"), 2)])
def test_every_kind_of_layer_matches_the_reference(batch, threads):
    graph, [feed] = dialect.read(mod := layers(batch)), nets.samples(mod, 1, symbol=3)
    found = Probe(graph, graph.outputs, threads).run(list(feed.values()))
    for expected, own in zip(nets.in_numpy(mod)(feed), found, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-4)


def test_more_shapes_need_no_more_kernels():
    def kernels(widths):
        x = (net := nets.Net()).input(1, 64, 12, 12)
        for width in widths:
            x = nets.relu(net.conv(nets.relu(net.conv(x, width, 1)), width, 3, groups=width))
        return len(Probing(1).write(Graph.of(net.inputs, [x]))[1].kernels)

    assert kernels([80, 96, 112, 144, 160, 176, 192]) == kernels([80, 96, 112])
