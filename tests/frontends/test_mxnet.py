import importlib.util

import numpy as np
import pytest

import relayq
from relayq.frontends.mxnet.importer import import_mxnet
from tests import nets
from tests.exporters.test_c_library import check, compile_example

if not importlib.util.find_spec("mxnet"):
    pytest.skip("needs mxnet", allow_module_level=True)
mx = import_mxnet()
SHAPE = {"data": (1, 3, 16, 16)}


class Detector(mx.gluon.HybridBlock):
    """SSD's tail: scores and offsets for each anchor, decoded and suppressed."""

    def __init__(self):
        super().__init__()
        self.body, self.head = mx.gluon.nn.Conv2D(8, 3, 4, activation="relu"), mx.gluon.nn.Conv2D(6, 1)
        centres = np.stack(np.meshgrid(*[np.arange(4) * 4.0] * 2), -1).reshape(1, 16, 2)
        self.anchors = self.params.get_constant("anchors", np.concatenate([centres, np.full_like(centres, 14)], -1))

    def hybrid_forward(self, F, x, anchors):
        fields = self.head(self.body(x)).transpose((0, 2, 3, 1)).reshape((0, -1, 6))
        score = F.softmax(fields.slice_axis(2, 0, 2)).slice_axis(2, 1, 2)
        boxes = F.contrib.box_decode(fields.slice_axis(2, 2, 6), anchors, 0.1, 0.1, 0.2, 0.2, format="center")
        rows = F.concat(F.zeros_like(score), score, boxes, dim=2)
        return F.contrib.box_nms(rows, 0.3, valid_thresh=0.1, id_index=0, score_index=1, coord_start=2)


def initialized(block):
    mx.random.seed(0)
    np.random.seed(0)
    block.initialize(mx.init.Xavier(magnitude=6))
    return block


def classifier():
    nn = mx.gluon.nn
    block = nn.HybridSequential()
    block.add(nn.Conv2D(8, 3, padding=1), nn.BatchNorm(), nn.LeakyReLU(0.1), nn.MaxPool2D(3, 2, ceil_mode=True))
    block.add(nn.Conv2D(8, 3, groups=8), nn.Conv2DTranspose(4, 2, 2), nn.GlobalAvgPool2D(), nn.Dense(10))
    return initialized(block)


def in_mxnet(block):
    return lambda feed: [block(mx.nd.array(feed["data"])).asnumpy()]


def test_a_gluon_block(calibrated):
    block = classifier()
    mod, params = relayq.from_mxnet(block, SHAPE)
    feeds, qmod = nets.samples(mod, 2), nets.quantized(mod, calibrated)
    assert nets.worst_db(in_mxnet(block), relayq.build(mod, params=params).run, feeds) > 100
    assert nets.worst_db(in_mxnet(block), relayq.build(qmod).run, feeds) > 30
    assert not nets.float_layers(qmod)


@pytest.fixture
def exported(tmp_path):
    block = classifier()
    block.hybridize()
    block(mx.nd.zeros(SHAPE["data"]))
    block.export(str(tmp_path / "net"))
    return block


def test_a_symbol(exported, tmp_path):
    symbol, arg_params, aux_params = mx.model.load_checkpoint(str(tmp_path / "net"), 0)
    mod, _ = relayq.from_mxnet(symbol, SHAPE, arg_params=arg_params, aux_params=aux_params)
    assert nets.worst_db(in_mxnet(exported), nets.in_numpy(mod), nets.samples(mod, 2)) > 100
    with pytest.raises(relayq.QuantizationError, match=r"running_mean.* neither"):
        relayq.from_mxnet(symbol, SHAPE, arg_params=arg_params)
    with pytest.raises(relayq.QuantizationError, match="Did you mean 'data'"):
        relayq.from_mxnet(exported(mx.sym.var("data")), {"date": SHAPE["data"]})


def test_the_command_line_takes_a_symbol_or_a_gluoncv_name(exported, tmp_path):
    from gluoncv import model_zoo

    from relayq.cli import main

    assert main(["quantize", str(tmp_path / "net-symbol.json"), "--size=16", "-o", str(tmp_path / "a.rq")]) == 0
    feed = {"data": np.ones(SHAPE["data"], "float32")}
    assert nets.worst_db(in_mxnet(exported), relayq.load(tmp_path / "a.rq").run, [feed]) > 30
    block = initialized(model_zoo.get_model("cifar_resnet20_v1"))
    block(mx.nd.array(feed["data"]))
    block.save_parameters(weights := str(tmp_path / "zoo.params"))
    assert main(["quantize", "cifar_resnet20_v1", "--params", weights, "--size=16", "-o", str(tmp_path / "b.rq")]) == 0
    assert nets.worst_db(in_mxnet(block), relayq.load(tmp_path / "b.rq").run, [feed]) > 20


@pytest.mark.slow
def test_a_detector_runs_through_to_its_boxes(calibrated, tmp_path):
    block = initialized(Detector())
    mod, _ = relayq.from_mxnet(block, SHAPE)
    [feed], qmod = nets.samples(mod, 1), nets.quantized(mod, calibrated)
    [expected] = in_mxnet(block)(feed)
    assert 1 < (expected[0, :, 0] == 0).sum() < 16
    np.testing.assert_allclose(relayq.build(mod).run(feed)[0], expected, atol=1e-4)
    relayq.build(qmod).save(tmp_path / "model.rq")
    np.testing.assert_allclose(relayq.load(tmp_path / "model.rq").run(feed)[0][0, :2], expected[0, :2], atol=0.1)
    assert relayq.report(qmod, mod, None, [feed]).output_db > 30


@pytest.mark.slow
@pytest.mark.parametrize("importer", ["relayq's", "TVM's"])
def test_a_detector_becomes_a_c_library(importer, tmp_path, monkeypatch):
    from tvm import relay

    monkeypatch.chdir(tmp_path)
    block, feed = initialized(Detector()), {"data": np.random.default_rng(1).standard_normal(SHAPE["data"], "float32")}
    [expected] = in_mxnet(block)(feed)
    mod, params = (relay.frontend if importer == "TVM's" else relayq).from_mxnet(block, SHAPE)
    relayq.export(model := nets.built(mod, params=params, tvm_ops=True), ".")
    compile_example()
    check(model, feed)
    np.testing.assert_allclose(np.fromfile("out0", "float32"), expected.ravel(), atol=1e-4)


S, INFINITY = mx.sym, float("inf")


def compared(symbol, x):
    """MXNet's results with random weights, and the imported module."""
    executor, rng = symbol.simple_bind(mx.cpu(), "null", x=x.shape), np.random.default_rng(1)
    weights = {name: array for name, array in executor.arg_dict.items() if name != "x" and not name.endswith("label")}
    for array in (*weights.values(), *executor.aux_dict.values()):
        array[:] = rng.uniform(0.5, 2, array.shape)
    expected = [output.asnumpy() for output in executor.forward(x=x)]
    return expected, relayq.from_mxnet(symbol, {"x": x.shape}, arg_params=weights, aux_params=executor.aux_dict)[0]


def resized(height, width):
    return lambda x: S.Group(
        [S.contrib.BilinearResize2D(x, height=height, width=width, align_corners=a) for a in (0, 1)]
    )


EDGE_CASES = {
    "softmax of instances": S.SoftmaxActivation,
    "softmax of channels": lambda x: S.SoftmaxActivation(x, mode="channel"),
    "softmax loss": lambda x: S.SoftmaxOutput(x, multi_output=True, preserve_shape=True),
    "softmax to another type": lambda x: S.softmax(x, dtype="float64"),
    "dropout of nothing": lambda x: S.Dropout(S.Dropout(x), p=0, mode="always") + 1,
    "slice back to the start": lambda x: S.slice(x, begin=(None, 9), end=(None, -5), step=(1, -1)),
    "slice by bare numbers": lambda x: S.slice(x, begin=1, end=2),
    "resize to one row": resized(1, 4),
    "resize to one column": resized(9, 1),
    "resize to one pixel": resized(1, 1),
    "clip with low above high": lambda x: S.clip(x, 1, -1),
    "pad with infinity": lambda x: S.pad(x, "constant", (0, 0, 0, 0, 1, 1, 0, 2), -INFINITY),
    "bare sizes": lambda x: S.Pooling(S.Convolution(x.reshape((0, 0, -1)), kernel=3, pad=1, num_filter=2), kernel=2),
    "python 2's sizes": lambda x: S.Convolution(x, kernel="(3L, 3L)", pad="(1L, 1L)", num_filter=2),
    "capital flags": lambda x: S.BatchNorm(x, fix_gamma="FALSE"),
    "pool of padding": lambda x: S.Pooling(x, kernel=(2, 2), stride=(2, 2), pad=(1, 1), pooling_convention="full"),
    "inferred range": lambda x: x.reshape(-1) + S.arange(3, infer_range=True),
    "functions of integers": lambda x: S.sqrt((x * 9).astype("int32") ** 2 + 3),
    "embedding out of range": lambda x: S.Embedding(x * 4, input_dim=5, output_dim=3),
    "narrow indices": lambda x: S.Embedding((S.abs(x) * 60).astype("uint8"), input_dim=300, output_dim=3),
    "take, clipped": lambda x: S.take(x, x.reshape(-1) * 5, axis=-1),
    "take, wrapped": lambda x: S.take(x, x.reshape(-1) * 9, axis=2, mode="wrap"),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_match_mxnet(case):
    x = np.random.default_rng(0).standard_normal((2, 4, 5, 6), "float32")
    expected, mod = compared(EDGE_CASES[case](S.var("x")), x)
    for actual, wanted in zip(relayq.build(mod).run(x), expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5)


def test_a_slice_back_to_the_last_element_is_empty():
    x = np.ones((2, 4), "float32")
    [expected], mod = compared(S.slice(S.var("x"), begin=(None, 3), end=(None, -1), step=(1, -1)), x)
    assert nets.built(mod).run(x)[0].shape == expected.shape == (2, 0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: S.Dropout(x, mode="always"), "mode='always'.* random at inference"),
        (lambda x: S.LayerNorm(x, S.ones(6), S.ones(6), output_mean_var=True)[1] + 1, "output_mean_var"),
        (lambda x: S.slice(x, begin=(1,), end=(-1,), step=(-1,)) + 1, "empty tensor"),
        (lambda x: S.contrib.box_nms(x, out_format="center"), "out_format='center'"),
        (lambda x: S.contrib.box_nms(x, overlap_thresh=-1), "overlap_thresh=-1"),
    ],
)
def test_what_can_not_match_is_refused(model, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        relayq.from_mxnet(model(S.var("x")), {"x": (2, 6)})


@pytest.mark.parametrize(
    "options",
    [
        {"overlap_thresh": 0.5, "id_index": 0},
        {"overlap_thresh": 0, "id_index": 0, "background_id": 1, "topk": 40},
        {"overlap_thresh": 0.25, "valid_thresh": -1.5, "in_format": "center", "out_format": "center"},
        {"overlap_thresh": 1, "score_index": 5, "coord_start": 0, "id_index": 4, "force_suppress": True},
        {"topk": 0},
    ],
    ids=str,
)
def test_suppression_matches_mxnet(options):
    """Small whole numbers give overlaps at the threshold, tied scores, negative fields, and boxes inside out."""
    x = np.random.default_rng(0).integers(-2, 4, (2, 300, 6)).astype("float32")
    [expected], mod = compared(S.contrib.box_nms(S.var("x"), **options), x)
    np.testing.assert_array_equal(relayq.build(mod).run(x)[0], expected)
