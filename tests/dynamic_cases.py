"""Modules with open dimensions whose results every device must match bit for bit, and sizes to try them on."""

import functools

import numpy as np

from relayq.dialects import dialect
from relayq.dialects.dynamic_ops import with_shape_ops
from relayq.dialects.specialize import specialize
from relayq.dialects.tensor import arange, concatenate, of, where
from relayq.ir import Symbol, composites, dims, ops
from relayq.ir.reference import evaluate
from relayq.ir.shapes import sizes
from tests import nets
from tests.kernel_cases import IntegerNet
from tests.nets import Net, relu

A, B, C = SYMBOLS = Symbol("a"), Symbol("b"), Symbol("c")
# 0, 1, primes, and one either side of each vector and tile.
EDGES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 67)


def layers(net):
    image, wide = net.input(A, 3, B, C, dtype="int8"), net.input(A, 34, B, C, dtype="int8")
    return [
        net.sums(image, 24, 5, 5, strides=[2], padding=[2]),
        net.sums(wide, 37, 1, 1),
        net.sums(wide, 34, 3, 3, padding=[1]),  # for Winograd's kernel
        net.sums(wide, 34, 3, 3, groups=34, padding=[1]),
        net.sums(wide, 18, 3, 1, groups=2, padding=[2, 0], dilation=[2, 1]),
        composites.pool("max", wide, (3, 3), (2, 2), (1,)),
    ]


def products(net):
    rows, left, right = (net.input(*shape, dtype="int8") for shape in [(A, B, 33), (A, B, C), (A, C, B)])
    return [ops.dense(rows, net.weights(50, 33), "int32"), ops.matmul(left, right, "int32")]


def movement_and_reductions(net):
    x = of(net.input(A, B, C, dtype="int8"))
    wide = x.astype("int32")
    results = [
        concatenate([x.pad([(0, 0), (1, 2), (0, 0)], 5), x.flip(1)], 1),
        x.transpose(2, 0, 1).reshape(x.shape[2] * x.shape[0], x.shape[1]),
        where(arange(x.shape[2]) <= arange(x.shape[1]).unsqueeze(1), wide, wide.reduce(ops.Sum, [2])),
        x.slice(2, 0, (x.shape[2] + 1) // 2, 2) * x.shape[1],
        x.reduce(ops.Max, [1]),
        wide.reduce(ops.Min, [0, 2]),
    ]
    return [result.node for result in results]


def _quantized(calibrated):
    net = Net()
    stem = relu(net.conv(net.input(A, 3, B, C), 32))
    block = relu(ops.add(net.conv(ops.clip(net.conv(stem, 32, groups=32), 0, 6), 32, 1), stem))
    tokens = ops.transpose(net.conv(ops.concatenate([block, stem], 1), 16, strides=[2]), (0, 2, 3, 1))
    return nets.quantized(net.module(net.dense(tokens, 11)), calibrated)


def module_of(outputs, net=None):
    net = net or IntegerNet()
    with sizes.tracking():
        return net.module(*outputs(net)), [x.shape for x in net.inputs]


CASES = {
    "layers": functools.partial(module_of, layers),
    "products": functools.partial(module_of, products),
    "movement": functools.partial(module_of, movement_and_reductions),
    "fused epilogues": lambda: (_quantized(True), [(A, 3, B, C)]),
    "run-time ranges": lambda: (_quantized(False), [(A, 3, B, C)]),
}


class Case:
    def __init__(self, mod, shapes):
        self.mod, self._shapes, self._graph = mod, shapes, with_shape_ops(dialect.read(mod))

    def feed(self, *values):
        rng, given = np.random.default_rng(values), dict(zip(SYMBOLS, values, strict=False))

        def draw(x, shape):
            shape = [dims.substitute(dim, given) for dim in shape]
            extremes = [*[-128, 127] * 64, *range(-128, 128)]
            return (rng.standard_normal(shape) if x.is_float else rng.choice(extremes, shape)).astype(x.dtype)

        return {x.name: draw(x, shape) for x, shape in zip(self._graph.inputs, self._shapes, strict=True)}

    def expected(self, feed):
        """By the references of the ops, for these very shapes."""
        return evaluate(specialize(self._graph, {name: x.shape for name, x in feed.items()}), feed)

    def check(self, run, choices):
        for values in choices:
            feed = self.feed(*values)
            try:
                nets.assert_same(self.expected(feed), run(feed))
            except AssertionError as error:
                raise AssertionError(f"at the sizes {values}") from error


@functools.cache
def case(name):
    return Case(*CASES[name]())


def edge_sizes(seed=0, edges=EDGES):
    """Each edge in each of the last two places, beside random others."""
    rng = np.random.default_rng(seed)
    beside = [(int(rng.integers(1, 4)), int(rng.choice(edges[1:12])), edge) for edge in edges]
    return [(0, 3, 5), (9, 2, 3), (1, 1, 1), *beside, *((a, c, b) for a, b, c in beside)]
