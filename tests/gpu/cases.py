"""Modules for the paths that only the CUDA kernels have. Their results must match bit for bit."""

from typing import NamedTuple

import numpy as np

from relayq.ir import composites, ops
from relayq.ir.quantization import QuantType, Storage
from relayq.ir.quantized import GroupedMatmul, Hadamard
from tests import dynamic_cases, nets
from tests.kernel_cases import IntegerNet


def borders():
    """Fetched in vectors, words and single bytes, and with a value that is neither 0 nor the lowest."""
    net = IntegerNet()
    wide, odd, line = (net.input(*shape, dtype="int8") for shape in [(2, 32, 5, 6), (1, 6, 4, 7), (1, 12, 9)])
    floats = ops.cast(odd, "float32")

    def padded(x, *widths, value=-77):
        return ops.pad_spatial(x, widths, value)

    return net.module(
        net.sums(padded(wide, 1, 1, 1, 1), 40, 3, 3),
        net.sums(padded(wide, 2, 0, 0, 0), 8, 2, 3, strides=[2, 1], dilation=[3, 1]),
        net.sums(padded(wide, 0, 3, 0, 1), 8, 1, 1),
        net.sums(padded(wide, 1, 2, 1, 0), 32, 3, 3, groups=32, strides=[1, 2]),
        net.sums(padded(odd, 1, 1, 1, 1, value=127), 66, 3, 3, groups=2),
        net.sums(padded(line, 4, 4), 5, 7, padding=[1, 2]),
        composites.pool("max", padded(odd, 1, 1, 1, 1, value=50), (2, 2)),
        composites.pool("avg", padded(ops.cast(odd, "int32"), 1, 0, 0, 2), (2, 2)),
        ops.conv(padded(floats, 1, 1, 1, 1, value=3), ops.reshape(floats, (7, 6, 2, 2))),
        ops.conv(padded(floats, 0, 1, 0, 0, value=np.inf), ops.const(np.ones((2, 6, 1, 2)), "float32")),
    )


def few_rows():
    net = IntegerNet()
    one, four, odd, image = (net.input(*x, dtype="int8") for x in [(1, 4800), (2, 2, 576), (3, 7), (1, 20, 2, 1)])
    return net.module(
        ops.dense(one, net.weights(9, 4800), "int32"),
        ops.add(ops.dense(four, net.weights(1100, 576), "int32"), ops.const(np.arange(1100), "int32")),
        ops.dense(odd, net.weights(33, 7), "int32"),
        net.sums(ops.pad_spatial(image, [1, 1, 1, 1], 9), 12, 3, 3),
        ops.dense(ops.cast(four, "float32"), ops.const(net.weights(35, 576).value, "float32")),
    )


def _int16_input(net, *shape):
    """Both of its bytes come from int8 inputs, which often have their extremes, so that it has those of int16."""
    high, low = (ops.cast(net.input(*shape, dtype="int8"), "int32") for _ in range(2))
    return ops.cast(ops.add(ops.add(ops.multiply(high, 256), low), 128), "int16")


def _beyond_int32(net, rows):
    weights = ops.const(net.rng.integers(-128, -100, (5, rows.shape[1])), "int8")
    return ops.dense(ops.binary(ops.Maximum, rows, 20000), weights, "int64")


def int16_layers():
    """Data is fetched in vectors, words and single elements. The last results are beyond int32."""
    net = IntegerNet()
    wide, odd, rows = (_int16_input(net, *shape) for shape in [(2, 80, 5, 6), (1, 6, 4, 7), (37, 1001)])

    def conv(x, channels, *taps, groups=1, dtype="int64", **window):
        weights = net.weights(channels, x.shape[1] // groups, *taps)
        return ops.conv(ops.pad_spatial(x, (1, 2, 1, 0), -30001), weights, groups=groups, dtype=dtype, **window)

    return net.module(
        conv(wide, 40, 3, 3),
        conv(wide, 80, 3, 3, groups=80, strides=[1, 2]),
        conv(odd, 9, 2, 3, dtype="int32"),
        conv(odd, 66, 3, 3, groups=2, dtype="int32"),
        ops.dense(rows, net.weights(50, 1001), "int64"),
        _beyond_int32(net, rows),
    )


def int16_few_rows():
    """The last has weights so large and so many that even the accumulators of its low bytes need int64."""
    net = IntegerNet()
    one, three, longest = (_int16_input(net, *shape) for shape in [(1, 4808), (3, 19), (1, 66000)])
    return net.module(
        ops.dense(one, net.weights(9, 4808), "int64"),
        _beyond_int32(net, one),
        ops.dense(three, net.weights(33, 19), "int32"),
        ops.dense(ops.clip(longest, -1, -1), ops.const(np.full((1, 66000), -128), "int8"), "int64"),
    )


def by_rows():
    """A row goes to a sub-warp, a warp or a block, and one case has a single row."""
    net = IntegerNet()

    def steps(x, dtype):
        x = ops.cast(x, dtype)
        spread = ops.subtract(ops.reduce(ops.Max, x, [-1]), ops.reduce(ops.Min, x, [-1]))
        centered = ops.subtract(x, spread)
        return ops.add(centered, ops.reduce(ops.Sum, centered, [-1]))

    shapes = {(7, 11, 9): "int64", (3, 128): "float64", (5, 258): "int16", (1, 1, 3000): "float32"}
    return net.module(*(steps(net.input(*shape, dtype="int8"), dtype) for shape, dtype in shapes.items()))


def many_rows():
    """So many that each thread holds several runs. One result is both kept in registers and an output."""
    net = IntegerNet()

    def steps(x):
        centered = ops.subtract(x := ops.cast(x, "float32"), ops.reduce(ops.Max, x, [-1]))
        spread = ops.reduce(ops.Min, centered, [-1])
        levels = ops.clip(ops.subtract(ops.multiply(centered, 1.7), spread), 1, 254)
        return centered, spread, ops.cast(ops.cast(levels, "int32"), "uint8")

    return net.module(
        *(y for shape in [(70, 776), (300, 68), (3, 9001)] for y in steps(net.input(*shape, dtype="int8")))
    )


def open_rows():
    def layers(net):
        x, weights = net.input(dynamic_cases.A, 2500, dtype="int8"), net.weights(24, 2500)
        floats = ops.cast(ops.slice_axis(x, 1, range(500)), "float32")
        return [ops.dense(x, weights, "int32"), ops.dense(floats, ops.const(weights.value[:, :500], "float32"))]

    return dynamic_cases.Case(*dynamic_cases.module_of(layers))


class Grouped(NamedTuple):
    bits: int
    size: int
    length: int
    channels: int
    scale: float = 1 + 2**-20  # of some groups, or 0 for no scales. This one needs all of a float32.
    has_zero_points: bool = True


# They end within a k-iteration, a panel and a block, and have each kind of scale.
GROUPED = [Grouped(4, 64, 1216, 136, 1, False), Grouped(5, 32, 160, 35), Grouped(8, 16, 336, 10, 0)]
OTHER_GROUPED = [
    *[Grouped(2, 128, 640, 40, 1, False), Grouped(3, 64, 512, 33), Grouped(6, 256, 768, 32, 0, False)],
    *[Grouped(7, 16, 128, 8), Grouped(8, 256, 512, 20), Grouped(8, 64, 576, 64, 1, False), Grouped(4, 8, 24, 5)],
]


def feed_in_groups(mod, rows):
    [feed] = nets.samples(mod, 1, symbol=rows)
    return feed | {"x": np.random.default_rng(rows).integers(-128, 128, feed["x"].shape, "int8")}


def in_groups(rows, layers):
    """Every layer reads a front part of the same data."""
    net, longest = IntegerNet(), max(x.length for x in layers)
    data, results = ops.clip(net.input(rows, longest, dtype="int8"), -127, 127), []
    scales = net.input(rows, max(x.length // x.size for x in layers), 1)
    for bits, size, length, channels, scale, has_zero_points in layers:
        table = (count := length // size, 1, channels)
        weights, zero_points = (net.weights(*shape).value >> (8 - bits) for shape in [(count, size, channels), table])
        steps = net.rng.choice([scale, 0.75, 3], table).astype("float32") if scale else np.ones(())
        own = ops.reshape(ops.slice_axis(data, 1, range(length)), (-1, count, size))
        operands = own, ops.slice_axis(scales, 1, range(count)), ops.const(weights)
        kind = QuantType.of(steps, zero_points if has_zero_points else 0, Storage("int8", bits))
        results.append(GroupedMatmul(operands, weight_type=kind))
    return net.module(*results)


def rotations():
    """A group takes from two lanes to a warp. The floats are small integers, so their sums are exact."""
    net = IntegerNet()
    factors = [ops.const(np.arange(3 * size).reshape(3, size) % 5 - 2, "float32") for size in (16, 128, 256)]
    return net.module(*(Hadamard((ops.cast(net.input(7, *x.dims, dtype="int8"), "float32"), x)) for x in factors))


CASES = {
    "rotations": rotations,
    "borders": borders,
    "few rows": few_rows,
    "by rows": by_rows,
    "many rows": many_rows,
    "int16": int16_layers,
    "int16, few rows": int16_few_rows,
}
