"""Modules whose results every device must match bit for bit: odd shapes, edges, and the extremes of int8."""

import functools

import numpy as np

from relayq.ir import composites, ops
from relayq.ir.quantization import QuantType, Storage
from relayq.ir.quantized import GroupedMatmul, Hadamard
from tests import nets
from tests.nets import Net, relu


class IntegerNet(Net):
    def weights(self, *shape):
        return ops.const(self.rng.choice([-128, 127, *self.rng.integers(-128, 128, 6)], shape), "int8")

    def sums(self, x, channels, *taps, groups=1, **window):
        weights = self.weights(channels, x.shape[1] // groups, *taps)
        return ops.conv(x, weights, groups=groups, dtype="int32", **window)


def convolutions():
    net = IntegerNet()
    image, odd, wide = (net.input(*shape, dtype="int8") for shape in [(1, 3, 17, 15), (2, 19, 7, 9), (1, 80, 9, 15)])
    return net.module(
        net.sums(image, 24, 7, 7, strides=[2], padding=[3]),
        net.sums(odd, 37, 3, 3, padding=[1, 0, 2, 1], dilation=[1, 2]),
        net.sums(odd, 1, 1, 1),
        net.sums(wide, 136, 1, 1),
        net.sums(wide, 64, 3, 3, strides=[2], padding=[1]),
        net.sums(wide, 34, 3, 3),  # for Winograd's kernel
    )


def grouped_convolutions():
    net = IntegerNet()
    x, line, volume = (net.input(*shape, dtype="int8") for shape in [(1, 42, 8, 9), (2, 32, 21), (1, 5, 4, 5, 6)])
    return net.module(
        net.sums(x, 42, 3, 3, groups=42, padding=[1]),
        net.sums(x, 42, 5, 2, groups=42, strides=[2, 1]),
        net.sums(x, 42, 2, 4, groups=42, dilation=[3, 1]),
        net.sums(x, 42, 7, 7, groups=42, padding=[3]),
        net.sums(x, 84, 3, 3, groups=42),
        net.sums(x, 66, 3, 1, groups=2),
        net.sums(line, 32, 9, groups=32, strides=[2]),
        net.sums(line, 32, 3, groups=8),
        net.sums(ops.reshape(line, (2, 16, 2, 3, 7)), 16, 2, 3, 2, groups=16),
        net.sums(volume, 7, 3, 2, 3, padding=[1]),
    )


def products():
    net = IntegerNet()
    row, rows, a, b = (
        net.input(*shape, dtype="int8") for shape in [(1, 300), (3, 45, 33), (2, 3, 9, 20), (2, 3, 20, 17)]
    )
    return net.module(
        ops.dense(row, net.weights(1000, 300), "int32"),
        ops.dense(rows, net.weights(50, 33), "int32"),
        ops.matmul(a, b, "int32"),
        ops.matmul(a, ops.swap_last_axes(a), "int32"),
    )


def movement_and_reductions():
    net = IntegerNet()
    x, long = net.input(2, 12, 9, 7, dtype="int8"), net.input(3, 1031, dtype="int8")
    wide = ops.cast(x, "int32")
    return net.module(
        composites.pool("max", x, (3, 3), (2, 2), (1,)),
        composites.pool("avg", wide, (2, 2)),
        ops.concatenate([ops.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], 5), ops.slice_axis(x, 1, range(11, 0, -3))], 1),
        ops.take(ops.transpose(x, (0, 2, 3, 1)), np.array([[6, 0], [3, 3]]), 2),
        ops.make("where", ops.binary(ops.Less, wide, 3), wide, ops.reduce(ops.Sum, wide, [2, 3])),
        ops.reduce(ops.Max, x, [1]),
        ops.reduce(ops.Min, ops.cast(long, "int32"), [1]),
        ops.reduce(ops.Sum, ops.cast(long, "int32"), [0, 1]),
    )


def whole_floats():
    """Their sums are exact, in any order."""
    net = IntegerNet()
    x = ops.cast(net.input(1, 19, 6, 7, dtype="int8"), "float32")
    rows = ops.reshape(x, (1, 19, 42))
    return net.module(
        ops.conv(x, ops.const(net.weights(21, 19, 3, 3).value, "float32")),
        ops.conv(x, ops.const(net.weights(19, 1, 3, 3).value, "float32"), groups=19),
        ops.matmul(rows, ops.swap_last_axes(rows)),
    )


# Each has its bits, group size, outputs, a scale (or 0 for none in groups), and whether it has zero points.
GROUPED_LAYERS = [(4, 32, 70, 1, True), (4, 16, 9, 257, False), (8, 64, 45, 0, False), (8, 32, 32, 1, False)]
EVERY_WIDTH = [
    *[(2, 16, 33, 1, True), (3, 64, 17, 1, True), (5, 16, 35, 1, True)],
    *[(6, 32, 40, 1, True), (7, 32, 19, 1, True), (8, 96, 20, 1, True)],
]


def rotated_groups():
    """Its floats are small integers, so the order of their sums doesn't matter."""
    net = IntegerNet()
    factors = [ops.const(np.arange(2 * size).reshape(2, size) % 5 - 2, "float32") for size in (8, 64)]
    return net.module(*(Hadamard((ops.cast(net.input(3, *x.dims, dtype="int8"), "float32"), x)) for x in factors))


def dense_in_groups(*rows, layers=GROUPED_LAYERS):
    """Their scales are small integers, so that the sums of floats are exact too."""
    net, results = IntegerNet(), []
    given, scales = (net.input(*(rows or (3, 5)), length, dtype="int8") for length in (192, 12))
    data, scales = ops.clip(given, -127, 127), ops.cast(ops.clip(scales, 1, 2), "float32")
    for bits, size, outputs, step, has_zero_points in layers:
        count, table = 192 // size, (192 // size, 1, outputs)
        scale = ops.reshape(ops.slice_axis(scales, scales.rank - 1, range(count)), (-1, count, 1))
        levels = ops.const(net.weights(count, size, outputs).value >> (8 - bits))
        zero_points = net.weights(*table).value >> (8 - bits) if has_zero_points else 0
        steps = net.rng.choice([step, 2], table).astype("float32") if step else np.ones(())
        operands = ops.reshape(data, (-1, count, size)), scale, levels
        rows = GroupedMatmul(operands, weight_type=QuantType.of(steps, zero_points, Storage("int8", bits)))
        results.append(ops.Unflatten.of(rows, given))
    return net.module(*results)


def _fused(**options):
    net = Net()
    stem = relu(net.conv(net.input(2, 3, 11, 10), 32))
    depthwise = ops.clip(net.conv(composites.pool("max", stem, (2, 2)), 32, groups=32), 0, 6)
    block = relu(ops.add(net.conv(depthwise, 32, 1), depthwise))
    joined = relu(net.norm(ops.concatenate([block, net.conv(block, 9)], 1)))
    return nets.quantized(net.module(net.dense(net.conv(joined, 64, strides=[2]), 11)), **options)


CASES = {
    "convolutions": convolutions,
    "grouped": grouped_convolutions,
    "products": products,
    "dense in groups": dense_in_groups,
    "weight widths": functools.partial(dense_in_groups, layers=EVERY_WIDTH),
    "rotated groups": rotated_groups,
    "movement": movement_and_reductions,
    "whole floats": whole_floats,
    "fused epilogues": _fused,
    "run-time ranges": functools.partial(_fused, calibrated=False),
    "fixed point": functools.partial(_fused, integer_only=True),
}
WITHOUT_BYTE_LAYERS = ("movement", "whole floats", "dense in groups", "weight widths", "rotated groups")


@functools.cache
def case(name):
    return with_results(CASES[name]())


def with_results(mod):
    """The module, a feed, and the reference's results."""
    [feed], rng = nets.samples(mod, 1), np.random.default_rng(0)
    for key, array in feed.items():
        if array.dtype == "int8":
            feed[key] = rng.choice([*[-128, 127] * 64, *range(-128, 128)], array.shape).astype("int8")
    return mod, feed, nets.in_numpy(mod)(feed)
