import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import relayq
from tests import nets, onnx_models
from tests.onnx_models import OnnxNet, in_onnxruntime

# Each follows a convolution, whose result is x, and has another after it.
OPS = {
    "reversed slice": lambda n, x: n.op("Slice", x, [-1], [-99], [3], [-2]),
    "split": lambda n, x: n.op("Concat", *n.op("Split", x, [3, 5], axis=1, results=2)[::-1], axis=1),
    "gather": lambda n, x: n.op("Gather", x, [0, -1, 2, 2], axis=2),
    "computed pad": lambda n, x: n.op("Pad", x, n.op("Mul", n.op("Concat", [0, 0, 1, 0], [0, 0, 0, 1], axis=0), [2])),
    "reflected pad": lambda n, x: n.op("Pad", x, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    "nearest resize": lambda n, x: n.op("Resize", x, "", [1.0, 1, 2, 2], mode="nearest"),
    "linear resize": lambda n, x: n.op("Resize", x, "", [1.0, 1, 2, 2], mode="linear"),
    "transposed": lambda n, x: n.op(
        "ConvTranspose", x, n.weights(8, 8, 3, 3), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    ),
    "ceil pool": lambda n, x: n.op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    "relu6": lambda n, x: n.op("Clip", x, 0.0, 6.0),
    "hard swish": lambda n, x: n.op("HardSwish", x),
    "prelu": lambda n, x: n.op("PRelu", x, n.weights(8, 1, 1)),
    "squeeze and excite": lambda n, x: n.op("Mul", x, n.op("Sigmoid", n.op("GlobalAveragePool", x))),
    "instance norm": lambda n, x: n.op("InstanceNormalization", x, np.ones(8), np.zeros(8)),
    "depth to space": lambda n, x: n.op("DepthToSpace", n.conv(x, 8, 32), blocksize=2),
    "cumulative sum": lambda n, x: n.op("CumSum", x, np.array(2)),
}


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize("name", OPS)
def test_ops_between_layers(name):
    net = OnnxNet(1, 8, 8, 8)
    model = net.model(net.conv(OPS[name](net, net.conv("x"))))
    mod, params = relayq.from_onnx(model)
    expected, feeds, qmod = in_onnxruntime(model), nets.samples(mod, 2), nets.quantized(mod)
    assert nets.worst_db(expected, relayq.build(mod, params=params).run, feeds) > 100
    assert nets.worst_db(expected, relayq.build(qmod).run, feeds) > 32
    assert not nets.float_layers(qmod)


def test_layers_keep_their_names():
    mod, _ = relayq.from_onnx(onnx_models.classifier())
    assert list(nets.layer_dtypes(nets.quantized(mod))) == ["/stem/Conv", "/block/Conv", "/fc/Gemm"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [None, {"x": (3, 3, 16, 16)}])
def test_a_dynamic_batch(shape):
    model = onnx_models.classifier("batch")
    mod, _ = relayq.from_onnx(model, shape)
    built = relayq.build(nets.quantized(mod))
    assert built.inputs == {"x": ((shape and 3, 3, 16, 16), "float32")}
    assert nets.worst_db(in_onnxruntime(model), built.run, nets.samples(mod, 2, symbol=3)) > 32


@pytest.mark.slow
def test_a_dynamic_length_with_shapes_and_masks_computed_as_exporters_do(calibrated):
    net = OnnxNet(1, "length", 16)
    length = net.op("Gather", net.op("Shape", "x"), np.array(1))
    positions = net.op("Range", np.array(0), length, np.array(1))
    x = net.op("Add", net.op("MatMul", "x", net.weights(16, 16)), net.op("Gather", net.weights(20, 16), positions))
    in_heads = net.op("Concat", [1], net.op("Unsqueeze", length, [0]), [2, 8], axis=0)
    heads = net.op("Transpose", net.op("Reshape", x, in_heads), perm=[0, 2, 1, 3])
    scores = net.op("MatMul", heads, net.op("Transpose", heads, perm=[0, 1, 3, 2]), name="scores")
    is_seen = net.op("LessOrEqual", net.op("Unsqueeze", positions, [0]), net.op("Unsqueeze", positions, [1]))
    weights = net.op("Softmax", net.op("Where", is_seen, scores, np.array(-1e4)), axis=-1)
    mixed = net.op("Transpose", net.op("MatMul", weights, heads, name="mix"), perm=[0, 2, 1, 3])
    model = net.model(net.op("MatMul", net.op("Reshape", mixed, net.op("Shape", "x")), net.weights(16, 16)))
    qmod = nets.quantized(mod := relayq.from_onnx(model)[0], calibrated)
    assert list(nets.layer_dtypes(qmod).values()).count("int8") == 2
    built = relayq.build(qmod)
    for size in (3, 7):
        [feed] = nets.samples(mod, 1, symbol=size)
        assert nets.worst_db(in_onnxruntime(model), built.run, [feed]) > 30
        assert built.profile(feed, runs=1).steps  # which TVM's virtual machine would refuse


@pytest.mark.parametrize("batch", [1, "batch"])
def test_an_unknown_op(batch):
    net = OnnxNet(batch, 4, 4)
    with pytest.raises(relayq.QuantizationError, match=r"Unheard.*without it.$"):
        relayq.from_onnx(net.model(net.op("Unheard", "x")))


def test_external_data(tmp_path):
    path, expected = tmp_path / "model.onnx", in_onnxruntime(onnx_models.classifier())
    onnx.save(onnx_models.classifier(), path, save_as_external_data=True, location="weights", size_threshold=0)
    mod, _ = relayq.from_onnx(path)
    assert nets.worst_db(expected, nets.in_numpy(mod), nets.samples(mod, 1)) > 100
    (tmp_path / "weights").unlink()
    with pytest.raises(relayq.QuantizationError, match=r"keeps its weights in another file, and .*weights is missing"):
        relayq.from_onnx(path)


def qdq_model(folder, feeds, **options):
    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    onnx.save(onnx_models.classifier(), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "qdq.onnx", Reader(), **options)
    return onnx.load(folder / "qdq.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "in_float"),
    [
        ({"per_channel": True, "activation_type": quantization.QuantType.QUInt8}, []),
        ({}, []),
        ({"extra_options": {"AddQDQPairToWeight": True, "ActivationSymmetric": True}}, []),
        ({"nodes_to_exclude": ["/block/Conv"]}, ["/block/Conv"]),
    ],
    ids=["per channel", "per tensor", "as after training", "partly"],
)
def test_a_qdq_model_keeps_its_scales(options, in_float, tmp_path):
    feeds = nets.samples(relayq.from_onnx(onnx_models.classifier())[0])
    model = qdq_model(tmp_path, feeds, **options)
    qmod, _ = relayq.from_onnx(model)
    assert nets.float_layers(qmod) == in_float
    # Quantizing it afresh would agree to about 40 dB.
    assert nets.worst_db(in_onnxruntime(model), relayq.build(qmod).run, feeds) > 55
    [scale] = (onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name == "x_scale")
    assert relayq.report(qmod)["/stem/Conv"].scale == scale
    with pytest.raises(relayq.QuantizationError, match="already quantized"):
        relayq.quantize(qmod)
