import json

import numpy as np
import onnx
import pytest

import relayq
from tests import nets, onnx_models

pytestmark = [pytest.mark.relax_is_enough, pytest.mark.slow]
QUANTIZE = "quantize net.onnx --calibration val.npz --json"


@pytest.fixture
def source():
    """Its tokens differ in size. relayq gives each a scale, and the symmetric file has one for all."""
    net = onnx_models.OnnxNet(1, 1, 16)
    scores = net.op("Flatten", net.op("MatMul", "x", net.weights(16, 8)))
    onnx.save(model := net.model(net.op("Div", scores, net.op("ReduceL2", scores))), "net.onnx")
    run, sizes = onnx_models.in_onnxruntime(model), net.rng.permutation(np.geomspace(0.01, 1, 200))
    x = (net.rng.normal(size=(200, 1, 1, 16)) * sizes.reshape(-1, 1, 1, 1)).astype("float32")
    np.savez("val.npz", x=x, labels=[run({"x": row})[0].argmax() for row in x])
    return run, [{"x": row} for row in x]


def written():
    return onnx_models.in_onnxruntime(onnx.load("int8.onnx"))


def test_the_sqnr_and_its_floor_are_those_of_the_file(source, relayq_command):
    run, feeds = source

    def printed(flags):
        return json.loads(relayq_command(f"{QUANTIZE} {flags}").out)["report"]["output_db"]

    own, in_file = printed("--min-sqnr 1 -o model.rq"), printed("--min-sqnr 1 -o int8.onnx --symmetric")
    assert in_file == pytest.approx(nets.worst_db(run, written(), feeds[::25]), abs=0.2)
    assert in_file < own - 6
    printed(f"--min-sqnr {own - 3} -o int8.onnx --symmetric")
    assert nets.worst_db(run, written(), feeds) > own - 3


def test_max_drop_holds_for_the_file(source, relayq_command):
    run, feeds = source

    def drop(quantized):
        return 100 * np.mean([run(feed)[0].argmax() != quantized(feed)[0].argmax() for feed in feeds])

    (
        relayq_command(f"{QUANTIZE} --min-sqnr 1 -o model.rq"),
        relayq_command(f"{QUANTIZE} --min-sqnr 1 -o int8.onnx --symmetric"),
    )
    assert drop(relayq.load("model.rq").run) <= 2 < drop(written())
    relayq_command(f"{QUANTIZE} --evaluation val.npz --max-drop 2 -o int8.onnx --symmetric")
    assert drop(written()) <= 2
