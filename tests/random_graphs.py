"""Seeded random graphs of the ops that have rules."""

import numpy as np

from relayq.ir import Graph, composites, ops
from relayq.ir.reference import evaluate
from tests.nets import Net, relu

_MOST_ELEMENTS = 6000


class _Maker(Net):
    """Each `grow_` method makes one op on `x`, or returns None if it doesn't apply."""

    def __init__(self, seed):
        super().__init__(seed)
        self.tensors = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def count(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def partner(self, x):
        """Another tensor that broadcasts to `x`, a constant, or a scalar."""
        shape = [self.pick(1, dim) for dim in x.dims[self.count(0, x.rank) :]]
        alike = [other for other in self.tensors if other.shape == x.shape and other is not x]
        gate = ops.make("sigmoid", ops.reduce(ops.Mean, x, [-1]))
        return self.pick(self.const(*shape, mean=self.pick(-1, 1), spread=0.3), gate, *alike, *alike)

    def grow_conv(self, x):
        if x.rank < 3:
            return None
        channels, size = x.dims[1], self.pick(1, 1, 2, 3, 3)
        groups = self.pick(1, 1, *(n for n in range(2, channels + 1) if channels % n == 0))
        dilation = self.pick(1, 1, 2)
        padding = [self.count((size - 1) * dilation // 2, size * dilation // 2) for _ in range(2 * x.rank - 4)]
        if any(dim + padding[0] + padding[-1] <= (size - 1) * dilation + 1 for dim in x.dims[2:]):
            return None
        width = groups * self.count(1, max(1, 40 // groups))
        window = {"strides": [self.pick(1, 1, 2)], "dilation": [dilation], "padding": padding}
        return self.conv(x, width, size, groups=groups, **window)

    def grow_transposed_conv(self, x):
        if x.rank not in (3, 4):
            return None
        rank = x.rank - 2
        weights = self.weights(x.dims[1], self.count(1, 9), *[self.pick(2, 3, 4)] * rank)
        return composites.conv_transpose(
            x, weights, [2] * rank, [0] * 2 * rank, [self.pick(0, 1)] * rank, [1] * rank, 1
        )

    def grow_dense(self, x):
        return self.dense(x, self.count(1, 40))

    def grow_matmul(self, x):
        return ops.matmul(x, ops.swap_last_axes(self.dense(x, x.dims[-1])))

    def grow_binary(self, x):
        operands = [x, self.partner(x)][:: self.pick(1, -1)]
        return ops.binary(ops.OPS[self.pick("add", "add", "subtract", "multiply", "maximum")], *operands)

    def grow_activation(self, x):
        hard_swish = ops.multiply(x, ops.divide(ops.clip(ops.add(x, 3), 0, 6), 6))
        sigmoid, leaky = ops.make("sigmoid", x), ops.make("nn.leaky_relu", x, alpha=0.1)
        clipped = ops.clip(x, self.pick(0, -1), self.pick(1.5, 6))
        return self.pick(
            relu(x), relu(x), clipped, sigmoid, ops.multiply(x, sigmoid), hard_swish, leaky, composites.gelu(x)
        )

    def grow_norm(self, x):
        return self.norm(x)

    def grow_float_op(self, x):
        return self.pick(ops.make("nn.softmax", x, axis=x.rank - 1), ops.make("sqrt", ops.add(ops.make("abs", x), 0.5)))

    def grow_concatenate(self, x):
        axis = self.count(1, x.rank - 1)
        others = [y for y in self.tensors if y.rank == x.rank and np.array_equal(*np.delete([x.dims, y.dims], axis, 1))]
        fields = [x, *(self.pick(*others, self.const(*x.dims)) for _ in range(self.count(1, 2)))]
        return ops.concatenate(fields[:: self.pick(1, -1)], axis)

    def grow_slice(self, x):
        axis = self.count(1, x.rank - 1)
        part = range(x.dims[axis])[self.pick(None, 1, -2) :: self.pick(1, 2, -1, -2)]
        return ops.slice_axis(x, axis, part) if part else None

    def grow_take(self, x):
        axis = self.count(1, x.rank - 1)
        return ops.take(x, self.rng.integers(0, x.dims[axis], self.count(2, 9)), axis)

    def grow_pad(self, x):
        widths = [(0, 0), *((self.count(0, 1), self.count(0, 2)) for _ in x.dims[1:])]
        return ops.pad(x, widths, self.pick(0, 0, 0.5))

    def grow_resize(self, x):
        return composites.upsample_nearest(x, [1, 1, *[2] * (x.rank - 2)])

    def grow_transpose(self, x):
        return ops.transpose(x, [0, *(1 + self.rng.permutation(x.rank - 1)).tolist()])

    def grow_reshape(self, x):
        return ops.reshape(x, self.pick((*x.dims[:2], -1), (x.dims[0], -1), (x.dims[0], -1, x.dims[-1])))

    def grow_pool(self, x):
        if x.rank < 3 or min(x.dims[2:]) < 3:
            return None
        size, padding = [self.pick(2, 3)] * (x.rank - 2), [self.pick(0, 1)]
        counts = self.pick(True, False)
        return composites.pool(self.pick("max", "avg"), x, size, [self.pick(1, 2)], padding, count_include_pad=counts)

    def grow_reduction(self, x):
        return ops.reduce(ops.OPS[self.pick("mean", "max", "sum")], x, range(2, x.rank), self.pick(True, False))


_GROWERS = [name for name in vars(_Maker) if name.startswith("grow_")] + [
    "grow_conv",
    "grow_binary",
    "grow_activation",
] * 2


def random_module(seed):
    maker = _Maker(seed)
    shape = (maker.pick(1, 2), maker.count(1, 20), *(maker.count(3, 7) for _ in range(maker.pick(0, 1, 2, 2, 2, 3))))
    maker.tensors = [maker.input(*shape) for _ in range(maker.pick(1, 1, 2))]
    feed = {x.name: maker.rng.standard_normal(shape) for x in maker.inputs}
    size = maker.count(4, 12)
    while len(maker.tensors) < size:
        new = getattr(maker, maker.pick(*_GROWERS))(maker.pick(*maker.tensors, *maker.tensors[-1:] * 8))
        if new is None or not 8 <= new.size <= _MOST_ELEMENTS or new in maker.tensors:
            continue
        # A tensor that is dead or has diverged has no meaningful SQNR.
        [value] = evaluate(Graph.of(maker.inputs, [new]), feed)
        if 0.15 < value.std() < 6 and np.abs(value).max() < 8 * value.std():
            maker.tensors.append(new)
    return maker.module(maker.dense(maker.tensors[-1]), maker.pick(*maker.tensors[2:]))
