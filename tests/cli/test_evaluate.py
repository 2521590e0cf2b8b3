import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import relayq
from relayq.cli import scores
from relayq.cli.data import Data
from relayq.cli.labels.classes import labels_of
from relayq.cli.preprocessing import IMAGE_FLAGS
from relayq.ir import ops
from tests import onnx_models

pytestmark = pytest.mark.relax_is_enough

FILES = "b c/1.png", "b c/2.png", "n01/1.png", "n02/deep/3.png"


def labels(text=None, classes=3, files=FILES, encoding="utf-8"):
    for name in files:
        Path("val", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("val", name))
    Path("labels").write_text(text or "", encoding)
    data = Data(
        Path("val"),
        [ops.var("x", (1, 3, 4, 4))],
        argparse.Namespace(model=None, size=None, **dict.fromkeys(IMAGE_FLAGS)),
    )
    return list(labels_of(data, classes, text and Path("labels")))


def test_folders_are_numbered_in_order_or_by_their_names():
    assert labels() == [0, 0, 1, 2]
    Path("val").rename("old")
    assert labels(classes=20, files=["10/a.png", "9/a.png"]) == [10, 9]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "n02 tench, Tinca tinca\nn01 class 7\nb c\n\n",
        "b c/1.png 2\nb c/2.png 2\nn01/1.png 1\n3.png 0",
        'file;label\r\n"b c\\1.png";2\r\n2;2;\r\nC:\\val\\n01\\1.png;"1"\r\n./n02/deep/3.png;0.0\r\nz.png;1\r\n;\r\n',
    ],
    ids=["classes", "files", "spreadsheet"],
)
def test_a_file_of_labels_as_people_save_it(text, encoding):
    assert labels(text, encoding=encoding) == [2, 2, 1, 0]


LOOSE, NUMBERED = ("a,1.png", "b.png", "cafe\u0301.png"), ("0.png", "1.png", "2.png")
ANIMALS = "cat/0.png", "dog/1.png", "tiger/2.png"


@pytest.mark.parametrize(
    ("files", "text"),
    [
        (LOOSE, ',file,label\n0,"a,1.png",2\n1,b.png,0\n2,café.png,1\n'),
        (LOOSE, "Labels of March\n\nClassId\twidth\timage\n2\t4\ta,1.png\n0\t4\tb.png\n1\t4\tcafé.png\n"),
        (LOOSE, "a,1.png;2,0;fox\rb.png;0,0;cat\rcafé.png;1,0;dog"),
        (LOOSE, "2 a,1.png\n0 b.png\n1.0e+00 café.png"),
        (NUMBERED, ",label,id\n0,1,2\n1,2,0\n2,0,1"),
        (NUMBERED, "0,2\n1,0\n2,1"),
        (ANIMALS, "cat,2\ndog,0\ntiger,1"),
        (ANIMALS, "cat: 3\ndog: 1\ntiger: 2"),
        (ANIMALS, ",name,id\n0,cat,2\n1,dog,0\n2,tiger,1"),
        (ANIMALS, "1 tiger\n2 cat\n0 dog"),
        (ANIMALS, "dog,50\ntiger,50\ncat,50"),
    ],
)
def test_a_table_in_any_order_of_columns(files, text):
    assert labels(text, files=files) == [2, 0, 1]


@pytest.mark.parametrize("text", ["tiger shark, Galeocerdo\ncat, true cat\ntiger, Panthera", "tiger shark\ncat\ntiger"])
def test_a_class_whose_name_starts_another(text):
    assert labels(text, files=["cat/a.png", "tiger/a.png"]) == [1, 2]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"classes": 10}, "has 3 classes, but the model has 10"),
        ({"files": ["a.png"]}, "a.png has no label"),
        ({"text": "n01\nn02\nother"}, "neither the class 'b c'"),
        ({"text": "title\nn01\nn02\nb c"}, "lists 4 classes"),
        ({"text": "1.png 0\n2.png 0\n3.png 0"}, "gives b c/1.png no labels"),
        ({"files": LOOSE[1:], "text": "0,b.png,1\n1,café.png,0"}, "columns 1 and 3 both hold numbers"),
        ({"files": LOOSE[1:], "text": "0,b.png,dog\n1,café.png,cat"}, "or number the rows"),
        ({"files": LOOSE[1:], "text": "file,label,n\nb.png,dog,1\ncafé.png,cat,2"}, "Line 2 of labels has 'dog'"),
        ({"files": NUMBERED, "text": "0.png,1\n1.png,\n2.png,0"}, "Line 2 of labels has ''"),
        ({"files": LOOSE[1:], "text": "b.png,1\ncafé.png,0", "encoding": "cp1252"}, "not UTF-8"),
        ({"files": ["tiger/a.png"], "text": "tiger shark\ncat\ntiger Panthera tigris"}, "Lines 1 and 3"),
        ({"files": ANIMALS, "text": "cat,7\ndog,0\ntiger,1"}, "numbers from 0 to 7"),
        ({"files": ANIMALS, "text": "0,cat,2\n1,dog,0\n2,tiger,1"}, "several columns"),
        ({"files": ["0/a.png", "1/a.png"], "text": "1,dog\n0,cat\n2,fox"}, "out of order"),
        ({"text": '{"n01": 0}'}, "Save it as CSV"),
    ],
)
def test_labels_that_would_be_guesses_are_refused(options, problem):
    with pytest.raises(relayq.QuantizationError, match=problem):
        labels(**options)


def test_intervals():
    hits = np.arange(100) < 81
    assert f"{scores.accuracy(hits)}" == "81.00 (72.22 to 87.49)"
    assert f"{scores.accuracy(np.ones(10, bool))}" == "100.00 (72.25 to 100.00)"
    # Two gained and five lost: (-3 -+ 1.96 * sqrt(8 - 9 / 102)) / 102.
    assert f"{scores.change(hits, (np.arange(100) >= 5) & (np.arange(100) < 83)):+}" == "-3.00 (-8.35 to +2.46)"


def test_a_budget_is_checked_and_met(relayq_command):
    net = onnx_models.OnnxNet(1, 16)
    hidden = net.op("MatMul", "x", net.weights(16, 16), name="coarse")
    onnx.save(model := net.model(net.op("MatMul", hidden, net.weights(16, 8), name="fine")), "net.onnx")
    x, run = net.rng.normal(size=(60, 1, 16)).astype("float32"), onnx_models.in_onnxruntime(model)
    order = np.concatenate([np.argsort(-run({"x": row})[0]) for row in x])
    np.savez("val.npz", x=x, labels=order[np.arange(60), [0] * 45 + [4] * 9 + [5] * 6])
    quantize = "quantize net.onnx --calibration val.npz --layer-options coarse:nbit_weight=2"
    relayq_command(f"{quantize} -o poor.rq")
    output = relayq_command("evaluate net.onnx poor.rq val.npz --max-drop 5% --json", 1)
    exact, poor = json.loads(output.out)["models"]
    assert (exact["top1"]["value"], exact["top5"]["value"]) == (75, 90)
    assert poor["top1_change"]["value"] == pytest.approx(poor["top1"]["value"] - 75)
    assert f"poor.rq loses {75 - poor['top1']['value']:.2f} points" in output.err
    relayq_command(f"{quantize} --evaluation val.npz --max-drop 5 -o good.rq")
    assert [x.precision for x in relayq.report(relayq.load("good.rq")).layers] == ["float32", "int8"]
    assert (
        "net.onnx: top-1 75.00 (62.77 to 84.22)" in relayq_command("evaluate net.onnx good.rq val.npz --max-drop 5").out
    )
    np.savez("val.npz", x=x, labels=np.arange(1, 61) % 9)
    assert "has the label 8" in relayq_command("evaluate good.rq val.npz", 1).err
    assert "together" in relayq_command("quantize net.onnx --max-drop 1 -o a.rq", 1).err


def test_outputs_keep_their_names(relayq_command):
    net = onnx_models.OnnxNet(1, 4)
    model = net.model(net.op("Relu", "x"), net.op("Neg", "x"))
    for node, port, name in zip(model.graph.node, model.graph.output, ("file", "output0"), strict=True):
        node.output[0] = port.name = name
    onnx.save(model, "net.onnx")
    np.save("x.npy", np.ones((1, 4)))
    relayq_command("quantize net.onnx -o net.rq")
    assert relayq.load("net.rq").output_names == ["file", "output0"]
    relayq_command("run net.rq x.npy -o out.npz")
    assert {key: x.mean() for key, x in np.load("out.npz").items() if key != "names"} == {
        "output0": 1,
        "output1": -1,
        "file": 1,
    }
