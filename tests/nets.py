"""Small seeded networks in the installed TVM's dialect, and ways to compare their results."""

import math

import numpy as np

import relayq
from relayq.dialects import dialect
from relayq.dialects.dynamic_ops import with_shape_ops
from relayq.formats.quantized import read_lowered
from relayq.ir import Graph, composites, ops
from relayq.ir.quantized import GroupedMatmul
from relayq.ir.reference import evaluate

# For the tests of what 8 bits do, which the planner would otherwise mend.
NO_FLOOR = {"min_sqnr": -100}


class Net:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.inputs = []

    def input(self, *shape, dtype="float32"):
        self.inputs.append(ops.var("xyzuvw"[len(self.inputs)], shape, dtype))
        return self.inputs[-1]

    def const(self, *shape, mean=0.0, spread=1.0):
        return ops.const(self.rng.normal(mean, spread, shape), "float32")

    def weights(self, *shape):
        return self.const(*shape, spread=math.prod(shape[1:]) ** -0.5)

    def conv(self, x, channels=16, size=3, name="", groups=1, **window):
        weights = self.weights(channels, x.shape[1] // groups, *[size] * (x.rank - 2))
        layer = ops.conv(x, weights, groups=groups, **{"padding": [size // 2], **window}).named(name)
        return ops.add(layer, ops.along(self.const(channels, spread=0.1), 1, x.rank))

    def dense(self, x, units=16, name=""):
        return ops.add(ops.dense(x, self.weights(units, x.shape[-1])).named(name), self.const(units, spread=0.1))

    def norm(self, x):
        gamma, variance = (self.const(x.shape[1], mean=1, spread=0.1) for _ in range(2))
        beta, mean = (self.const(x.shape[1], spread=0.2) for _ in range(2))
        return composites.batch_norm(x, gamma, beta, mean, variance, 1, 1e-5)

    def module(self, *outputs):
        return dialect.write(Graph.of(self.inputs, outputs))


def relu(x):
    return ops.make("nn.relu", x)


def look_up(table, ids):
    """Rows of a table, as an importer reads them: an id outside it is refused."""
    return ops.take_in_mode(table, ids, 0, "fast")


def classifier(batch=1, seed=0):
    """Three convolutions, a residual and a dense layer."""
    net = Net(seed)
    stem = relu(net.norm(net.conv(net.input(batch, 3, 12, 12), name="stem")))
    block = relu(ops.add(net.conv(relu(net.conv(stem, name="block.a")), name="block.b"), stem))
    pooled = ops.reduce(ops.Mean, composites.pool("max", block, (2, 2), (2, 2)), [2, 3], keepdims=False)
    return net.module(net.dense(pooled, 10, name="head"))


def transformer(batch=1, length=12):
    """An embedding, one head of attention, and a feed-forward block."""
    net = Net()
    x = look_up(net.const(50, 32), net.input(batch, length, dtype="int64"))
    query, key, value = (net.dense(x, 32, name) for name in ("query", "key", "value"))
    scores = ops.multiply(ops.matmul(query, ops.swap_last_axes(key)).named("scores"), 32**-0.5)
    mixed = ops.matmul(ops.make("nn.softmax", scores, axis=2), value).named("mix")
    x = ops.make("nn.layer_norm", ops.add(x, mixed), net.const(32, mean=1, spread=0.1), net.const(32), epsilon=1e-5)
    return net.module(net.dense(composites.gelu(net.dense(x, 64, "up")), 32, "down"))


def needing_tvms_runtime():
    """A suppression at an overlap of 0 keeps TVM's kernel, which calls its runtime to sort. It drops the last row."""
    net = Net()
    operands = net.input(1, 3, 6), ops.const([2], "int32"), ops.const([[0, 1, 2]], "int32")
    suppress = dialect.ops.vision.non_max_suppression
    return net.module(dialect.call(lambda *xs: suppress(*xs, iou_threshold=0.0, return_indices=False), operands))


def samples(mod, count=8, seed=1, symbol=2):
    """Feeds for `mod`, with `symbol` for each symbolic dimension."""
    rng, inputs = np.random.default_rng(seed), dialect.read(mod).inputs

    def draw(x):
        shape = [dim if isinstance(dim, int) else symbol for dim in x.shape]
        return np.asarray(rng.standard_normal(shape) if x.is_float else rng.integers(0, 50, shape), x.dtype)

    return [{x.name: draw(x) for x in inputs} for _ in range(count)]


def quantized(mod, calibrated=True, **options):
    with relayq.qconfig(**options):
        return relayq.quantize(mod, dataset=samples(mod, 16) if calibrated else None)


def in_numpy(mod):
    graph = with_shape_ops(dialect.read(mod))
    return lambda feed: evaluate(graph, feed)


def in_tvm(mod):
    """TVM's own pipeline, with none of relayq's kernels."""
    run = dialect.virtual_machine(mod, "llvm")
    return lambda feed: run(list(feed.values()))


def built(mod, *args, tvm_ops=False, **options):
    """`relayq.build`, sure to run relayq's kernels. With `tvm_ops`, TVM may supply those of single ops."""
    model = relayq.build(mod, *args, **options)
    assert (build := model._whole).program, f"it runs on TVM's virtual machine, for {build.cause}"
    assert tvm_ops or "tvm" not in {step.op for step in build.program.steps}, "TVM supplies a kernel"
    return model


def sqnr(expected, actual):
    expected, actual = np.asarray(expected, "float64"), np.asarray(actual)
    assert expected.shape == actual.shape
    # A NaN would be neither above nor below a threshold, and `min` would drop it.
    assert np.isfinite(expected).all(), "the expected values aren't finite"
    assert np.isfinite(actual).all(), "the results aren't finite"
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - actual).sum() + 1e-200))


def worst_db(expected, actual, feeds):
    """Of the outputs of two functions of a feed."""
    columns = (zip(*map(run, feeds), strict=True) for run in (expected, actual))
    return min(sqnr(*pair) for pair in zip(*columns, strict=True))


def db(mod, qmod, seed=2):
    """Of `qmod` on relayq's kernels, on samples that it wasn't calibrated on."""
    return worst_db(in_numpy(mod), built(qmod, tvm_ops=True).run, samples(mod, 4, seed))


def layer_dtypes(mod):
    """The dtype that each layer multiplies, by name."""
    layers = (node for node in read_lowered(mod).nodes if isinstance(node, ops.Layer | GroupedMatmul))
    return {node.name: node.inputs[0].dtype for node in layers}


def float_layers(mod):
    return [name for name, dtype in layer_dtypes(mod).items() if "float" in dtype]


def assert_same(expected, actual):
    for left, right in zip(expected, actual, strict=True):
        np.testing.assert_array_equal(right, left, strict=True)
