"""Modules that TVM's own front ends give already quantized: Relay's QNN, and QDQ in both dialects."""

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY, tvm
from tests import nets
from tests.compiler.lowering.test_tvms_own_build import operators
from tests.tvm_scripts import Script

ir = tvm.relay if HAS_RELAY else tvm.relax
qnn, const = ir.qnn if HAS_RELAY else ir.op, ir.const
relay_only = pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")


def integers(shape, dtype="int8", seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def module(build, shape, dtype):
    x = ir.var("x", shape=shape, dtype=dtype) if HAS_RELAY else ir.Var("x", ir.TensorType(shape, dtype))
    if HAS_RELAY:
        return tvm.IRModule.from_expr(build(x))
    builder = ir.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(build(x)))
    return builder.get()


def assert_like_tvm(build, shape, dtype="int8", layers=1, steps=0):
    """To within so many `steps`, with that many `layers` on 8-bit kernels."""
    mod = module(build, shape, dtype)
    feed = {"x": integers(shape, dtype, 1) if "int" in dtype else (integers(shape) / 41).astype(dtype)}
    [expected], model = Script(mod, level=2).run(feed), relayq.build(mod)
    [actual] = model.run(feed)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 8
    assert np.abs(actual.astype("float64") - expected).max() <= steps
    products = [step.dtype for step in model.profile(feed, 1).steps if step.macs]
    assert set(products) <= {"int8"}
    assert len(products) >= layers
    return mod, feed, actual


SCALES = np.linspace(0.002, 0.004, 8, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("source", ["float32", "bytes"])
def test_qdq(dtype, source):
    """With a clip, a pool and padding on the integers, as TFLite and PyTorch have them."""
    zero = const(np.int32(3 if dtype == "int8" else 131))
    sizes = {"kernel_size": (3, 3)} if HAS_RELAY else {}

    def build(x):
        x = qnn.quantize(x, const(0.03), zero, out_dtype=dtype) if source == "float32" else x
        x = (ir if HAS_RELAY else ir.op).clip(x, *((-40, 100) if dtype == "int8" else (88, 228)))
        x = qnn.dequantize((ir if HAS_RELAY else ir.op).nn.max_pool2d(x, (2, 2)), const(0.03), zero)
        weights = qnn.dequantize(const(integers((8, 4, 3, 3))), const(SCALES), const(np.zeros(8, "int32")), axis=0)
        y = (ir if HAS_RELAY else ir.op).nn.conv2d(x, weights, padding=(1, 1), **sizes)
        return qnn.quantize(y, const(0.08), zero, out_dtype=dtype)

    mod, feed, actual = assert_like_tvm(build, (1, 4, 8, 8), dtype if source == "bytes" else source, steps=1)
    script = Script(relayq.lower(mod))
    assert operators(script)
    nets.assert_same([actual], script.run(feed))
    with pytest.raises(relayq.QuantizationError, match=r"already quantized.*relayq\.build"):
        relayq.quantize(mod)


def grid(zero=0, scale=0.05):
    return const(scale), const(zero)


def convolution(dtype, shape, zeros, **attrs):
    def build(x):
        return qnn.conv2d(x, const(integers(shape, dtype)), *map(const, zeros), const(0.05), const(SCALES), **attrs)

    return build


WINDOW = {"kernel_size": (3, 3), "channels": 8, "padding": (1, 1)}
NHWC = {"data_layout": "NHWC", "kernel_layout": "HWIO", **WINDOW}
LAYERS = {
    "channels last": (convolution("int8", (3, 3, 4, 8), (-3, 0), **NHWC), (1, 6, 6, 4), "int8"),
    "unsigned weights": (convolution("uint8", (8, 4, 3, 3), (120, 90), **WINDOW), (1, 4, 6, 6), "uint8"),
    "depthwise": (
        convolution("int8", (3, 3, 4, 2), (7, 0), **{**NHWC, "kernel_layout": "HWOI"}, groups=4),
        (1, 6, 6, 4),
        "int8",
    ),
    "transposed": (
        lambda x: qnn.conv2d_transpose(
            x, const(integers((4, 8, 3, 3))), const(5), const(0), const(0.05), const(0.01), (2, 2), **WINDOW
        ),
        (1, 4, 5, 5),
        "int8",
    ),
    "dense": (
        lambda x: qnn.dense(x, const(integers((8, 16))), const(9), const(-4), const(0.05), const(0.01), 8),
        (3, 16),
        "int8",
    ),
    "a zero point at run time": (
        lambda x: qnn.dense(
            x, const(integers((8, 16))), ir.cast(ir.min(x), "int32"), const(0), const(0.05), const(0.01), 8
        ),
        (3, 16),
        "uint8",
    ),
    "two activations": (
        lambda x: qnn.batch_matmul(x, ir.reverse(x, 1), const(2), const(-6), const(0.05), const(0.02)),
        (2, 5, 16),
        "int8",
    ),
}


@pytest.mark.slow
@relay_only
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_accumulators_are_exact(name):
    assert_like_tvm(*LAYERS[name])


@relay_only
def test_a_scale_for_each_channel():
    def build(x):
        sums = ir.nn.bias_add(LAYERS["channels last"][0](x), const(integers(8).astype("int32") * 50), 3)
        wide = qnn.requantize(sums, const(0.05 * SCALES), const(0), *grid(100, 0.1), axis=3, out_dtype="int32")
        return qnn.dequantize(ir.cast(ir.clip(wide, 100, 255), "uint8"), *grid(100, 0.1))

    assert_like_tvm(build, (1, 6, 6, 4), steps=0.101)


BETWEEN_LAYERS = {
    "add": lambda x: qnn.add(x, ir.reverse(x, 1), *grid(3), *grid(-2, 0.02), *grid(5, 0.07)),
    "subtract": lambda x: qnn.subtract(x, ir.reverse(x, 1), *grid(3), *grid(-2, 0.02), *grid(5, 0.07)),
    "mul": lambda x: qnn.mul(x, ir.reverse(x, 1), *grid(3), *grid(-2, 0.02), *grid(5, 0.1)),
    "concatenate": lambda x: qnn.concatenate([x, x], [const(0.05), const(0.02)], [const(3), const(0)], *grid(1), 1),
    "sigmoid": lambda x: qnn.sigmoid(x, *grid(3), *grid(-128, 1 / 256)),
    "tanh": lambda x: qnn.tanh(x, *grid(3), *grid(0, 1 / 128)),
    "hardswish": lambda x: qnn.hardswish(x, *grid(3), *grid(-100, 0.03)),
    "leaky_relu": lambda x: qnn.leaky_relu(x, 0.2, *grid(3), *grid(-60, 0.04)),
    "avg_pool2d": lambda x: qnn.avg_pool2d(x, *grid(3), *grid(3), (2, 2), (2, 2), (0, 0, 0, 0), (1, 1)),
    "by channel": lambda x: qnn.quantize(qnn.dequantize(x, *grid(3)), const(10 * SCALES), const(0), 3, "int16"),
}


@pytest.mark.slow
@relay_only
@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_the_ops_between_layers(name):
    assert_like_tvm(BETWEEN_LAYERS[name], (1, 4, 4, 8), layers=0, steps=1)


def test_a_qdq_product():
    def build(x):
        data = qnn.dequantize(x, *grid(np.int32(3)))
        weights = qnn.dequantize(const(integers((16, 8))), const(SCALES), const(np.zeros(8, "int32")), axis=1)
        return ir.nn.matmul(data, weights) if HAS_RELAY else ir.op.matmul(data, weights)

    assert_like_tvm(build, (3, 16), steps=1e-4)
