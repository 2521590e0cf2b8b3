"""What exporters and optimizers write, beside ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import relayq
from relayq.dialects import dialect
from relayq.ir import ops, quantized
from tests import nets, onnx_models
from tests.onnx_models import OnnxNet, in_onnxruntime

MICROSOFT = {"domain": "com.microsoft"}


def parsed(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("float32"), name))
    return model


def assert_exact(model, symbols=(3,), feeds=()):
    mod, _ = relayq.from_onnx(model)
    built, expected = relayq.build(mod), in_onnxruntime(model)
    for feed in feeds or [nets.samples(mod, 1, symbol=size)[0] for size in symbols]:
        for ours, theirs in zip(built.run(feed), expected(feed), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5)
    return mod


@pytest.mark.relax_is_enough
def test_every_way_to_cut_pad_and_resize_a_dynamic_image():
    net = OnnxNet("batch", 4, "height", "width")
    x = net.op("Conv", "x", net.weights(4, 4, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER")
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    results = [
        net.op("AveragePool", x, **pool),
        net.op("MaxPool", x, **pool),
        net.op("Resize", x, "", "", net.op("Shape", "x"), mode="linear"),
        net.op("Resize", x, "", [1.0, 1, 0.7, 1.5], mode="cubic"),
        net.op("Slice", x, [-2, 1], [-99, -1], [2, 3], [-2, 1]),
        net.op("Pad", x, [0, 0, -1, 2, 0, 0, 1, 0], mode="reflect"),
        net.op("ConvTranspose", x, net.weights(4, 2, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]),
        net.op("Reshape", net.op("Tile", x, [1, 1, 2, 1]), [0, 2, -1]),
    ]
    assert_exact(net.model(*results), symbols=(7, 10))


def test_constants_are_folded_with_their_opsets_meaning():
    text = """g (float[2, 3, 4] x) => (float[2, 3, 4] y) <int64[4] a = {-7, -1, 1, 7}, int64 b = {4}> {
        mix = Softmax <axis = 1> (w)
        q = Div(a, b)
        steps = Cast <to = 1> (q)
        wide = Unsqueeze <axes = [-2, 0]> (steps)
        y = Sum(x, mix, wide)
    }"""
    mod = assert_exact(parsed(text, 11, w=(2, 3, 4)))
    assert {node.op for node in dialect.read(mod).nodes} == {"var", "const", "add"}


def test_a_local_function_wins_over_an_op_of_its_name_and_takes_attributes():
    text = """g (float[2, 8] x) => (float[2, 8] y) {
        h = local.Gelu <slope = 0.5> (x, w)
        y = local.Gelu <slope = 0.1> (h, w)
    }
    <domain: "local", opset_import: ["": 17]>
    Gelu <slope> (x, w) => (y) { p = MatMul(x, w)  y = LeakyRelu <alpha: float = @slope> (p) }"""
    assert not nets.float_layers(nets.quantized(assert_exact(parsed(text, w=(8, 8)))))


LOOP = """g (float[2, 8] x) => (float[2, 8] y, float[?, 2, 8] all)
<int64 most = {{{most}}}, bool yes = {{1}}, float bound = {{30}}> {{
    y, all = Loop(most, yes, x) <body = turn (int64 i, bool c, float[2, 8] h)
    => (bool again, float[2, 8] next, float[2, 8] item) {{
        p = MatMul(h, w)
        bent = Abs(p)
        next = Add(bent, h)
        item = Neg(next)
        peak = ReduceMax <keepdims = 0> (next)
        again = {again}
    }}>
}}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("most", "again"),
    [(3, "Identity(c)"), (2**62, "Less(peak, bound)")],
    ids=["a fixed count", "until a condition fails"],
)
def test_a_loop(most, again):
    model = parsed(LOOP.format(most=most, again=again), w=(8, 8))
    qmod = nets.quantized(assert_exact(model), calibrated=most == 3)
    layers = [
        x
        for name in dialect.function_names(qmod)
        for x in quantized.lower(dialect.read(qmod, None, name)).nodes
        if isinstance(x, ops.Layer)
    ]
    assert {layer.inputs[0].dtype for layer in layers} == {"int8"}


def test_an_if_on_data():
    text = """g (float[2, 8] x) => (float[2, 8] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        is_up = Greater(total, zero)
        y = If(is_up) <then_branch = a () => (float[2, 8] p) { p = MatMul(x, w) },
            else_branch = b () => (float[2, 8] q) { q = Neg(x) }>
    }"""
    assert_exact(parsed(text, w=(8, 8)), feeds=[{"x": np.full((2, 8), sign, "float32")} for sign in (1, -1)])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "gates", "length"), [("LSTM", 4, 6), ("GRU", 3, "length")])
def test_recurrent_layers_are_int8_and_their_steps_share_weights(kind, gates, length):
    net = OnnxNet(length, 2, 16)
    weights = [net.weights(2 * gates * 128, size).reshape(2, -1, size) for size in (16, 128)]
    model = net.model(
        net.op(kind, "x", *weights, net.weights(2, 2 * gates * 128), hidden_size=128, direction="bidirectional")
    )
    qmod = nets.quantized(mod := assert_exact(model, symbols=(3, 1)))
    built, feeds = relayq.build(qmod), nets.samples(mod, 2, seed=2, symbol=4)
    assert nets.worst_db(in_onnxruntime(model), built.run, feeds) > 30
    program = built._whole.program
    assert {step.dtype for step in program.steps if step.macs} == {"int8"}
    assert program.constants.size < 2.5 * sum(x.size for x in weights)


@pytest.mark.parametrize("equation", ["abc,cde->abde", "...c,cde", "abc,cde->eb", "bac,cdd->abd"])
def test_einsum_is_an_int8_layer(equation):
    net = OnnxNet(2, 3, 8)
    mod = assert_exact(net.model(net.op("Einsum", "x", net.weights(8, 4, 4), equation=equation)))
    assert list(nets.layer_dtypes(nets.quantized(mod, calibrated=False)).values()) == ["int8"]


def test_onnx_runtimes_fused_ops():
    net = OnnxNet(2, 5, 16)
    vector, tables = net.weights(1, 16)[0], [net.weights(12, 2) for _ in range(2)]
    keys, mask = net.op("MatMul", "x", net.weights(16, 8)), np.int32([[1, 1, 1, 0, 0], [1] * 5])
    step, past = net.op("Slice", "x", [0], [1], [1]), net.weights(2, 1, 3, 8)
    new, heads = net.op("Slice", keys, [0], [1], [1]), {"num_heads": 4, **MICROSOFT}
    grouped = {**heads, "num_heads": 2, "kv_num_heads": 1, "results": 3}
    packed, scales = net.rng.integers(0, 256, (4, 1, 8), "uint8"), net.weights(4, 1)[:, 0]
    results = [
        net.op(
            "Attention", "x", net.weights(16, 48), net.weights(1, 48)[0], np.int32([3, 5]), unidirectional=1, **heads
        ),
        net.op("MultiHeadAttention", "x", "x", "x", net.weights(1, 48)[0], mask, **heads),
        *net.op("GroupQueryAttention", step, new, new, past, past, np.int32([3, 3]), np.int32(4), **grouped),
        net.op("RotaryEmbedding", "x", np.int64([[4, 1, 2, 3, 0]] * 2), *tables, interleaved=1, **MICROSOFT),
        net.op("SkipLayerNormalization", "x", "x", vector, vector, vector, **MICROSOFT),
        net.op("SkipSimplifiedLayerNormalization", "x", "x", vector, **MICROSOFT),
        net.op("FusedMatMul", "x", "x", transB=1, alpha=0.5, **MICROSOFT),
        net.op("MatMulNBits", "x", packed, scales, K=16, N=4, bits=4, block_size=16, **MICROSOFT),
        *(net.op(kind, "x", vector, **MICROSOFT) for kind in ("BiasGelu", "FastGelu")),
        net.op("QuickGelu", "x", **MICROSOFT),
    ]
    assert_exact(net.model(*results))


@pytest.mark.slow
def test_a_detectors_layers_keep_our_kernels_before_ops_whose_shapes_depend_on_data():
    net = OnnxNet(1, 20, 8)
    boxes = net.op("MatMul", "x", net.weights(8, 4))
    scores = net.op("Transpose", net.op("MatMul", "x", net.weights(8, 2)), perm=[0, 2, 1])
    model = net.model(net.op("Cast", net.op("NonMaxSuppression", boxes, scores, [5], [0.3], [0.1]), to=1))
    # The warning of layers on TVM's kernels would be an error here.
    assert_exact(model)


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_nms_of_many_boxes_of_which_few_or_none_pass():
    text = """g (float[2, 900, 4] boxes, float[2, 10, 900] scores) => (int64[n, 3] y)
        <int64[1] most = {7}, float[1] overlap = {0.3}, float[1] least = {0.9}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    rng = np.random.default_rng(0)
    boxes, scores = rng.random((2, 900, 4), "float32"), rng.random((2, 10, 900), "float32") ** 8
    assert_exact(parsed(text), feeds=[{"boxes": boxes, "scores": x} for x in (scores, scores / 2)])


def test_float16_is_converted_exactly_and_its_layers_are_int8():
    text = """g (float16[65536] x, float[196608] wide) => (float[65536] y, float16[196608] z) {
        y = Cast <to = 1> (x)
        z = Cast <to = 10> (wide)
    }"""
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        ties = (
            (halves.astype("float32").view("int32")[:, None] + np.int32([0xFFF, 0x1000, 0x1001]))
            .view("float32")
            .ravel()
        )
        expected = [halves.astype("float32"), ties.astype("float16")]
    nets.assert_same(expected, nets.built(relayq.from_onnx(parsed(text))[0]).run({"x": halves, "wide": ties}))


@pytest.mark.parametrize("kind", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_model_of_16_bit_floats_is_quantized(kind):
    model = parsed("g (float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }")
    weights = np.random.default_rng(0).integers(-100, 100, (8, 8)) / 64
    model.graph.initializer.append(helper.make_tensor("w", kind, (8, 8), weights.ravel()))
    model.graph.input[0].type.tensor_type.elem_type = model.graph.output[0].type.tensor_type.elem_type = kind
    qmod = nets.quantized(mod := relayq.from_onnx(model)[0])
    assert not nets.float_layers(qmod)
    assert nets.worst_db(lambda feed: [feed["x"] @ weights], nets.built(qmod).run, nets.samples(mod, 2)) > 35


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["QOperator", "quantize_dynamic"])
def test_a_quantized_model_with_zero_points_in_its_weights(is_dynamic, tmp_path):
    source, result, unsigned = tmp_path / "float.onnx", tmp_path / "int8.onnx", quantization.QuantType.QUInt8
    onnx.save(onnx_models.classifier(), source)
    feeds = nets.samples(relayq.from_onnx(source)[0])
    if is_dynamic:
        quantization.quantize_dynamic(source, result, weight_type=unsigned)
    else:
        reader = type("Reader", (), {"get_next": lambda _, rest=iter(feeds): next(rest, None)})()  # noqa: B008
        options = {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": unsigned,
            "weight_type": unsigned,
        }
        quantization.quantize_static(source, result, reader, **options)
    qmod, _ = relayq.from_onnx(result)
    assert not nets.float_layers(qmod)
    assert nets.worst_db(in_onnxruntime(onnx.load(result)), nets.built(qmod).run, feeds) > 50
    assert "int8" in str(relayq.report(qmod))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = Det(x)", r"'last' \(Det, opset 17\).*lacks this op"),
        ("y = Relu <sharpness = 2> (x)", "lacks sharpness=2"),
        ("y = Relu(x, x)", "can't take its operand 1"),
        ("y = Add(x, nothing)", "nothing gives 'nothing'"),
        ("y = Transpose <perm = [0, 5]> (x)", "has no axis 5"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(node, cause):
    model = parsed(f"g (float[4, 4] x) => (float[4, 4] y) {{ {node} }}")
    model.graph.node[0].name = "last"
    with pytest.raises(relayq.QuantizationError, match=cause):
        relayq.from_onnx(model)


@pytest.mark.parametrize(
    ("nodes", "advice"),
    [
        ("y = Det(x)", ""),
        ("s = Shape(x)  y = Unsqueeze(z, s)", " Giving the shapes of 'x' in `shape` may help."),
        ("s = Cast <to = 7> (x)  y = Unsqueeze(z, s)", ""),
        ("k = NonZero(x)  s = Shape(k)  y = Unsqueeze(z, s)", ""),
    ],
)
def test_a_refusal_asks_for_shapes_only_if_they_decide_it(nodes, advice):
    with pytest.raises(relayq.QuantizationError) as refusal:
        relayq.from_onnx(parsed(f"g (float[n] x, float[m] z) => (float[?] y) {{ {nodes} }}"))
    assert str(refusal.value).endswith(("without it.", f"at run time.{advice}"))


def test_what_tvm_refuses_is_traced_to_its_node():
    text = "g (int32[4] x, int64[4] z) => (int32[4] y) { a = Abs(x)  b = BitwiseOr(a, z)  c = Neg(b)  y = Abs(c) }"
    with pytest.raises(relayq.QuantizationError, match=r"that gives 'b' \(BitwiseOr, opset 18\).*TVM refuses"):
        relayq.from_onnx(parsed(text, 18))


def test_outputs_cut_a_model():
    model = parsed(
        "g (float[2, 2] x, float[1] z) => (float y) { hidden = Relu(x)  n = Neg(x)  d = Det(n)  y = Add(d, z) }"
    )
    model.graph.node[0].name, before = "activation", model.graph.output[0].name
    built = relayq.build(relayq.from_onnx(model, outputs=["n", "hidden"])[0])
    assert (list(built.inputs), list(built.output_names), model.graph.output[0].name) == (
        ["x"],
        ["n", "hidden"],
        before,
    )
    assert np.array(built.run([[1, -2], [0, 3]])).tolist() == [[[-1, 2], [0, -3]], [[1, 0], [0, 3]]]
    for outputs, problem in [
        (["hiden"], "no tensor 'hiden'. Did you mean 'hidden'"),
        (["activation"], "a node, which gives 'hidden'"),
        ("hidden", "must be a list"),
        ([], "must be a list"),
    ]:
        with pytest.raises(relayq.QuantizationError, match=problem):
            relayq.from_onnx(model, outputs=outputs)


def test_a_loop_and_a_broadcast_may_follow_a_host_op():
    text = """g (float[n, 2] x, float[m, 2] z) => (float[?, 2] y, float[?] flat) {
        zero = Constant <value_int = 0> ()  any = Constant <value_ints = [-1]> ()
        sums = CumSum(x, zero)  both = Add(sums, z)  flat = Reshape(both, any)  top = ReduceMax <keepdims = 0> (sums)
        y = Scan(z) <num_scan_inputs = 1, body = b (float[2] row) => (float[2] item) {
            own = CumSum(row, zero)  item = Mul(own, top) }> }"""
    assert_exact(parsed(text))


PEAK = """
import sys, relayq, relayq.frontends.onnx.importer
def peak(): return int(next(x for x in open("/proc/self/status") if x.startswith("VmHWM")).split()[1]) << 10
before = peak()
relayq.from_onnx(sys.argv[1])
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_external_weights_are_held_once(tmp_path):
    net, x = OnnxNet(1, 2048), "x"
    for _ in range(8):
        x = net.op("MatMul", x, np.ones((2048, 2048), "float32"))
    onnx.save(net.model(x), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    grown = int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "model.onnx"]))
    assert grown < 1.6 * (tmp_path / "weights").stat().st_size


def test_a_decoders_past_may_be_empty():
    text = """g (float[1, 2, 1, 8] x, float[1, 2, past, 8] cache) => (float[1, 2, 1, 8] y) {
        new = MatMul(x, w)
        keys = Concat <axis = 2> (cache, new)
        columns = Transpose <perm = [0, 1, 3, 2]> (keys)
        scores = MatMul(x, columns)
        mixed = MatMul(scores, keys)
        y = MatMul(mixed, v)
    }"""
    mod = assert_exact(model := parsed(text, w=(8, 8), v=(8, 8)), symbols=(0, 2))
    feeds = [nets.samples(mod, 1, symbol=past)[0] for past in (0, 2)]
    built = nets.built(relayq.quantize(mod, dataset=feeds))
    assert min(nets.worst_db(in_onnxruntime(model), built.run, [feed]) for feed in feeds) > 30


def test_the_product_along_a_dynamic_axis_is_1_when_that_is_empty():
    text = "g (float[2, length, 4] x) => (float[2, 1, 4] y) { y = ReduceProd <axes = [1]> (x) }"
    assert_exact(parsed(text), symbols=(3, 0))


def test_statistics_with_only_a_hash_from_an_importer_that_kept_a_resize_whole():
    def module(mode):
        net = OnnxNet(1, 8, 6, 6)
        return relayq.from_onnx(net.model(net.conv(net.op("Resize", net.conv("x"), "", [1.0, 1, 2, 2], mode=mode))))[0]

    # A nearest resize has no weights either.
    statistics = relayq.calibrate(nearest := module("nearest"), dataset=nets.samples(nearest))
    statistics._behaviours = ()
    mod = module("linear")
    assert nets.db(mod, relayq.quantize(mod, dataset=statistics)) > 30
