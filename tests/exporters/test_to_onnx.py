from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import relayq
from relayq.dialects import dialect
from relayq.exporters.onnx.writer import write_model
from relayq.formats import metadata
from relayq.formats.quantized import read_lowered
from relayq.ir import Graph, Symbol, composites, ops
from tests import host_cases, nets, onnx_models
from tests.frontends.test_onnx_graphs import parsed
from tests.nets import relu
from tests.random_graphs import random_module


def exported(qmod, **options):
    onnx.checker.check_model(model := relayq.to_onnx(qmod, **options), full_check=True)
    return model


def fused(model, folder):
    """A function of a feed, and the count of each op that ONNX Runtime runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feed: session.run(None, feed), Counter(x.op_type for x in onnx.load(folder / "fused.onnx").graph.node)


def db(mod, run, symbol=2):
    return nets.worst_db(nets.in_numpy(mod), run, nets.samples(mod, 4, 2, symbol))


def constants(model):
    return {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}


@pytest.fixture(scope="module")
def residual():
    """Its channels differ in size, so they get scales of their own."""
    net = nets.Net()
    sizes = ops.const(np.geomspace(0.05, 2, 16).reshape(-1, 1, 1), "float32")
    stem = relu(ops.multiply(net.conv(net.input(Symbol("n"), 3, 12, 12), name="stem"), sizes))
    stem = composites.pool("max", stem, (3, 3), (2, 2), (1,))
    block = relu(ops.add(net.conv(stem, name="block"), stem))
    gated = net.conv(ops.concatenate([block, ops.clip(net.conv(block, groups=16), 0, 6)], 1), name="gated")
    pooled = ops.reduce(ops.Mean, ops.multiply(gated, ops.make("sigmoid", gated)), [2, 3], keepdims=False)
    return (mod := net.module(net.dense(pooled, 10, name="head"))), nets.quantized(mod)


@pytest.mark.slow
def test_every_convolution_is_fused_and_keeps_its_name_and_weights(residual, tmp_path):
    mod, qmod = residual
    run, kernels = fused(model := exported(qmod), tmp_path)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (5, 1, 1), kernels  # one rescales
    assert db(mod, run, symbol=3) > 35
    sources, values = {x.output[0]: x for x in model.graph.node}, constants(model)
    weights = {x.name: values[sources[x.input[1]].input[0]] for x in model.graph.node if x.op_type in ("Conv", "Gemm")}
    for layer in (x for x in read_lowered(qmod).nodes if isinstance(x, ops.Layer)):
        own, written = (x.reshape(len(x), -1).astype(int) for x in (layer.inputs[1].value, weights[layer.name]))
        ratios = (own * written).sum(1, keepdims=True) / np.square(own).sum(1, keepdims=True)
        assert np.abs(own * ratios - written).max() < 1.2
        assert ratios.min() == 1 if layer.inputs[1].dims[1] == 1 else ratios.min() >= 0.5


def saturated(model):
    """The names of the layers in which two neighbouring products could exceed 16 bits."""
    sources, values, names = {x.output[0]: x for x in model.graph.node}, constants(model), []
    for node in (x for x in model.graph.node if x.op_type in ("Conv", "Gemm", "MatMul")):
        if (weights := values.get(sources[node.input[1]].input[0])) is not None and weights.dtype == "int8":
            rows = weights.T if node.op_type == "MatMul" else np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
            sums = np.add.reduceat(255 * rows.astype(int), np.arange(0, rows.shape[1], 2), 1)
            if node.op_type == "Conv" and weights.shape[1] == 1:  # OpenVINO has its own order of the taps
                sums = 255 * np.sort(rows.astype(int))[:, [[0, 1], [-1, -2]]].sum(-1)
            names += [node.name] * bool(np.abs(sums).max() >= 1 << 15)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 8, 8), 1), ((1, 8, 8), 1), ((12, 8, 8), 4), ((8, 8, 8), 8), ((16, 20), 1), ((32,), 0), ((5, 32), 0)],
)
def test_no_sum_saturates_where_all_weights_and_inputs_are_large(shape, groups, symmetric, tmp_path):
    net = onnx_models.OnnxNet(1, *shape)
    size = (16, shape[0] // groups, *[3] * len(shape[1:])) if groups else (shape[-1], 16)
    weights = net.rng.uniform(0.5, 1, size)
    layer = net.op("Conv", "x", weights, group=groups) if groups else net.op("MatMul", "x", weights)
    source, feeds = net.model(layer), [{"x": net.rng.uniform(0.5, 1, (1, *shape)).astype("float32")} for _ in range(8)]
    model = exported(relayq.quantize(*relayq.from_onnx(source), feeds), symmetric=symmetric)
    assert not saturated(model)
    assert nets.worst_db(onnx_models.in_onnxruntime(source), fused(model, tmp_path)[0], feeds) > 45


def test_the_bias_makes_up_for_narrower_weights():
    """Where each channel of the input is nearly constant, nearly all of their error is in its mean."""
    net = onnx_models.OnnxNet(1, 64)
    source, means = net.model(net.op("MatMul", "x", net.rng.uniform(-1, 1, (64, 64)))), net.rng.random((1, 64)) ** 4
    feeds = [{"x": (means + net.rng.random((1, 64)) / 50).astype("float32")} for _ in range(64)]
    with relayq.qconfig(equalize=False):
        qmod = relayq.quantize(*relayq.from_onnx(source), feeds)
    with_no_means = metadata.attach(qmod, [replace(x, input_mean=None) for x in metadata.read(qmod)])
    runs = [onnx_models.in_onnxruntime(exported(x)) for x in (qmod, with_no_means)]
    corrected, plain = (nets.worst_db(nets.in_numpy(qmod), run, feeds[:8]) for run in runs)
    assert corrected > plain + 10


def test_a_product_of_two_activations_is_unsigned(tmp_path):
    qmod = nets.quantized(mod := nets.transformer(2, 12), quantize_attention=True)
    model = onnx.shape_inference.infer_shapes(exported(qmod))
    types = {x.name: x.type.tensor_type.elem_type for x in model.graph.value_info}
    operands = [name for x in model.graph.node if x.op_type == "MatMulInteger" for name in x.input[:2]]
    assert {types[name] for name in operands} == {onnx.TensorProto.UINT8}
    assert db(mod, fused(model, tmp_path)[0]) > 30


@pytest.mark.parametrize("options", [{}, {"nbit_weight": 4, "weight_group_size": 16}], ids=["tokens", "groups"])
def test_inputs_keep_their_bits_under_ranges_at_run_time(options, tmp_path):
    net = nets.Net()
    qmod = nets.quantized(mod := net.module(net.dense(net.input(2, 5, 64), 32)), False, nbit_input=3, **options)
    assert db(mod, nets.in_numpy(qmod)) < 20
    assert db(qmod, fused(exported(qmod), tmp_path)[0]) > 35


def test_the_models_properties_are_kept():
    source = onnx_models.classifier()
    onnx.helper.set_model_props(source, {"names": "{0: 'caf\u00e9'}", "stride": "32"})
    source.doc_string, source.domain, source.model_version = "A classifier.", "org.example", 7
    model = exported(nets.quantized(relayq.from_onnx(source)[0]))
    for written in (model, exported(relayq.from_onnx(model)[0])):
        for field in ("metadata_props", "doc_string", "domain", "model_version"):
            assert getattr(written, field) == getattr(source, field)


def test_from_onnx_reads_it_back(residual):
    mod, qmod = residual
    again, _ = relayq.from_onnx(exported(qmod))
    assert set(nets.layer_dtypes(again).values()) == {"int8"}
    assert db(mod, nets.in_numpy(again)) > 35


def test_the_symmetric_form_has_only_what_tensorrt_takes(residual):
    mod, qmod = residual
    values = constants(model := exported(qmod, symmetric=True))
    conversions = [x for x in model.graph.node if x.op_type.endswith("uantizeLinear")]
    assert {(values[x.input[2]].dtype.name, values[x.input[2]].any()) for x in conversions} == {("int8", False)}
    assert all((values[x.input[1]] > 0).all() for x in conversions)
    assert db(mod, onnx_models.in_onnxruntime(model)) > 35


def sources_of(model, is_wanted):
    """For each such node, the ops that make its first two inputs."""
    sources = {x.output[0]: x for x in model.graph.node}
    return [[sources.get(name) for name in x.input[:2]] for x in model.graph.node if is_wanted(x)]


@pytest.mark.slow
@pytest.mark.parametrize("shortcut", ["rounded", "float", "convolution"])
def test_the_symmetric_form_rounds_each_residual_input(shortcut):
    net = nets.Net()
    sizes = ops.const(np.geomspace(0.05, 2, 16).reshape(-1, 1, 1), "float32")
    stem = relu(ops.multiply(net.conv(net.input(1, 3, 12, 12), name="stem"), sizes))
    main = net.conv(relu(net.conv(stem, name="inner")), name="main")
    total = relu(ops.add(net.conv(stem, name="shortcut") if shortcut == "convolution" else stem, main))
    mod = net.module(total if shortcut == "float" else net.conv(total, name="last"))
    model = exported(nets.quantized(mod), symmetric=True)
    [(first, second)] = [pair for pair in sources_of(model, lambda x: x.op_type == "Add") if all(pair)]
    assert (first.name, second.op_type) == ("main", "DequantizeLinear")
    assert db(mod, onnx_models.in_onnxruntime(model)) > 30


@pytest.mark.slow
@pytest.mark.parametrize("from_statistics", [False, True])
def test_the_symmetric_form_gives_tokens_a_static_range(from_statistics):
    data = nets.samples(mod := nets.transformer(2, 12), 16)
    qmod = relayq.quantize(mod, None, relayq.calibrate(mod, None, data) if from_statistics else data)
    products = sources_of(model := exported(qmod, symmetric=True), lambda x: x.op_type == "MatMul")
    assert Counter(x.op_type == y.op_type == "DequantizeLinear" for x, y in products) == {True: 5, False: 2}
    assert db(mod, onnx_models.in_onnxruntime(model)) > 30


def test_a_static_range_is_that_of_the_smoothed_input():
    net = nets.Net()
    sizes = ops.const(np.where(np.arange(32) == 3, 100, 1), "float32")
    mod = net.module(net.dense(ops.multiply(ops.make("tanh", net.input(2, 12, 32)), sizes), 32))
    qmod = nets.quantized(mod, min_sqnr=1)
    [record] = [x for x in metadata.read(qmod) if x.macs]
    np.testing.assert_allclose(record.input_range * record.inputs[0].smoothing, [-sizes.value, sizes.value], rtol=0.1)
    assert db(mod, onnx_models.in_onnxruntime(exported(qmod, symmetric=True))) > 35


@pytest.mark.parametrize("length", [12, Symbol("length")], ids=["fixed", "open"])
def test_each_token_keeps_a_range_of_its_own(length, tmp_path):
    qmod = nets.quantized(mod := nets.transformer(2, length), calibrated=False)
    run, kernels = fused(model := exported(qmod), tmp_path)
    assert (kernels["MatMulIntegerToFloat"], kernels["Gelu"] + kernels["BiasGelu"]) == (5, 1), kernels
    assert db(mod, run, symbol=7) > 35
    assert db(mod, onnx_models.in_onnxruntime(exported(qmod, symmetric=True))) > 35
    assert Counter(nets.layer_dtypes(relayq.from_onnx(model)[0]).values())["int8"] == 5


def test_a_small_token_beside_a_large_one_and_shared_weights(tmp_path):
    net = nets.Net()
    weights = net.weights(16, 16)
    mod = net.module(ops.dense(relu(ops.dense(net.input(1, 3, 16), weights)), weights))
    run, _ = fused(model := exported(nets.quantized(mod, calibrated=False)), tmp_path)
    feed = {"x": (net.rng.normal(size=(1, 3, 16)) * [[1000], [0.001], [0]]).astype("float32")}
    [[expected]], [[actual]] = nets.in_numpy(mod)(feed), run(feed)
    assert min(map(nets.sqnr, expected[:2], actual[:2])) > 35
    assert not actual[2].any()
    assert [x.shape for x in constants(model).values()].count((16, 16)) == 1


def test_a_constant_that_only_broadcasts(tmp_path):
    net = nets.Net()
    mod = net.module(ops.binary(ops.Multiply, net.dense(net.input(1, 8)), np.full((3, 1), 2)))
    assert db(mod, fused(exported(nets.quantized(mod, calibrated=False)), tmp_path)[0]) > 35


@pytest.mark.parametrize(
    ("start", "factors", "size", "products"),
    [
        (ops.Tanh.of, [np.arange(1, 9), 3, -0.5], 1, 1),
        (composites.gelu, [np.arange(1, 9), 3, -0.5], 1, 1),
        (relu, [1e25, 1e25], 1e-30, 2),
        (relu, [1e-25, 1e-25], 1e30, 2),
    ],
    ids=["plain", "gelu", "overflow", "underflow"],
)
def test_a_run_of_constant_factors_is_one_product_if_float32_holds_it(start, factors, size, products, tmp_path):
    net = nets.Net()
    y = start(x := net.input(4, 8))
    for factor in factors:
        y = ops.multiply(y, ops.const(factor, "float32"))
    run, kernels = fused(write_model(Graph.of([x], [y]), ["y"], [], is_symmetric=False), tmp_path)
    assert kernels["Mul"] == products, kernels
    feed = {"x": (size * net.rng.normal(size=(4, 8))).astype("float32")}
    np.testing.assert_allclose(run(feed), nets.in_numpy(net.module(y))(feed), rtol=1e-3)


def test_a_gelu_with_another_reader_than_its_factor_is_computed_once(tmp_path):
    net = nets.Net()
    shared = composites.gelu(x := net.input(4, 8))
    y = ops.add(ops.Tanh.of(ops.multiply(shared, 3)), shared)
    model = write_model(Graph.of([x], [y]), ["y"], [], is_symmetric=False)
    assert [node.op_type for node in model.graph.node].count("Erf") == 1
    run, _ = fused(model, tmp_path)
    feed = {"x": net.rng.normal(size=(4, 8)).astype("float32")}
    np.testing.assert_allclose(run(feed), nets.in_numpy(net.module(y))(feed), rtol=1e-3)


def test_a_dead_channel_keeps_its_bias(tmp_path):
    net = nets.Net()
    weights = ops.const(net.weights(4, 3, 1, 1).value * np.reshape([1, 1e-12, 0, -1], (4, 1, 1, 1)), "float32")
    mod = net.module(net.conv(ops.add(ops.conv(net.input(1, 3, 6, 6), weights), 2)))
    assert db(mod, fused(exported(nets.quantized(mod, equalize=False)), tmp_path)[0]) > 33


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"integer_only": True},
        {"nbit_input": 6, "dtype_input": "uint8"},
        {"calibrate_mode": "global_scale", "skip_layers": ["block.a"]},
        {"calibrated": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options(mod, options, tmp_path):
    qmod = nets.quantized(mod, **options)
    assert db(mod, fused(exported(qmod), tmp_path)[0]) > db(mod, nets.in_numpy(qmod)) - 3


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["*", "block"])
def test_16_bit_activations_keep_their_precision(residual, layers, tmp_path):
    mod, _ = residual
    qmod = nets.quantized(mod, layer_options={layers: {"nbit_input": 16, "dtype_input": "int16"}})
    run, kernels = fused(exported(qmod), tmp_path)
    assert db(mod, run) > db(mod, nets.in_numpy(qmod)) - (0.5 if layers == "*" else 6)
    assert bool(kernels["QLinearConv"]) == (layers != "*")


@pytest.mark.slow
def test_random_graphs(graph_seed, tmp_path):
    qmod = nets.quantized(mod := random_module(graph_seed), graph_seed % 4, quantize_attention=graph_seed % 2)
    # Convolutions' results are rounded too, and a symmetric grid has as few as half the steps.
    least = min(db(mod, nets.in_numpy(qmod)) - 9, 30)
    assert db(mod, fused(exported(qmod), tmp_path)[0]) > least
    if any(record.input_range is not None for record in metadata.read(qmod)):
        # That form has no scale for each token, and clips one beyond the calibrated range. The floor still holds.
        static = nets.quantized(mod, token_ranges=False, quantize_attention=graph_seed % 2)
        least = min(least, max(db(mod, nets.in_numpy(static)) - 9, 25))
    assert db(mod, onnx_models.in_onnxruntime(exported(qmod, symmetric=True))) > least


def test_ops_of_tvms_and_outputs_that_repeat():
    net = onnx_models.OnnxNet(2, 8)
    y = net.op("MatMul", "x", net.weights(8, 8))
    others = [
        net.op("Sin", "x"),
        net.op("CumSum", "x", 1),
        net.op("TopK", "x", [3], results=2)[0],
        net.op("ReduceProd", "x", axes=[1]),
    ]
    source = net.model(y, net.op("Identity", y), "x", *others)
    model = exported(nets.quantized(relayq.from_onnx(source)[0], calibrated=False))
    assert [x.name for x in model.graph.output] == [x.name.replace("x", "x#2") for x in source.graph.output]
    feeds = [{"x": net.rng.random((2, 8), "float32")}]
    assert nets.worst_db(*map(onnx_models.in_onnxruntime, (source, model)), feeds) > 35


def test_refusals(mod, qmod, tmp_path):
    with pytest.raises(relayq.QuantizationError, match=r"result of `relayq\.quantize`"):
        relayq.to_onnx(mod)
    net = nets.Net()
    flags = dialect.call(dialect.ops.isinf, [net.dense(net.input(2, 8))])
    with pytest.raises(relayq.QuantizationError, match="has isinf, which"):
        relayq.to_onnx(nets.quantized(net.module(flags), calibrated=False))
    with pytest.raises(relayq.QuantizationError, match=r"relayq\.to_onnx"):
        relayq.build(qmod).save(tmp_path / "int8.ONNX")
    assert not list(tmp_path.iterdir())


def test_a_detector_at_dynamic_shapes_that_may_find_nothing():
    model = parsed(
        """g (float[1, n, 4] boxes, float[1, 3, n] scores) => (float[k, 4] y)
        <int64[1] most = {5}, float[1] overlap = {0.3}, float[1] least = {0.5}, int64 two = {2}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)  numbers = Gather <axis = 1> (kept, two)
        found = Gather <axis = 1> (boxes, numbers)  y = MatMul(found, w) }""",
        w=(4, 4),
    )
    qmod = nets.quantized(relayq.from_onnx(model)[0], calibrated=False)
    exported, ours = onnx_models.in_onnxruntime(relayq.to_onnx(qmod)), nets.built(qmod).run
    for count, shift in ((40, 0), (7, -9), (0, 0)):
        feed = {"boxes": host_cases.boxes(1, count), "scores": host_cases.scores(1, 3, count) + np.float32(shift)}
        [expected] = onnx_models.in_onnxruntime(model)(feed)
        for [result] in (exported(feed), ours(feed)):
            assert result.shape == expected.shape
            np.testing.assert_allclose(result, expected, atol=0.2)
