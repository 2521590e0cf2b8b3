"""RMS norms on rows of many lengths, and on strided data, with ops before and after them."""

import math

from relayq.ir import ops
from tests import nets

SHAPES = [(1,), (7,), (3, 1), (2, 5, 64), (300, 6), (3, 1031), (2, 2048)]


def rms_norm(net, x):
    return ops.RmsNorm((x, net.const(x.shape[-1], mean=1, spread=0.2)), axes=(-1,), epsilon=1e-3)


def module():
    net = nets.Net()
    flat, square = net.input(4200), net.input(6, 12)
    parts = (ops.reshape(ops.slice_axis(flat, 0, range(1, 1 + math.prod(s))), s) for s in SHAPES)
    turned = ops.transpose(square, (1, 0))
    fused = ops.add(nets.relu(rms_norm(net, ops.multiply(square, 3))), square)
    return net.module(*(rms_norm(net, x) for x in (*parts, turned)), fused)
