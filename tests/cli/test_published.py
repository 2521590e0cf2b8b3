import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import relayq
from relayq.cli.arguments import parser
from relayq.cli.data import Data
from relayq.data.images import Preprocessing
from relayq.ir import Symbol, ops
from tests import onnx_models

pytestmark = pytest.mark.relax_is_enough
MEAN, STD = [0.48, 0.45, 0.4], [0.23, 0.22, 0.21]
NORMAL, HUB = {"image_mean": MEAN, "image_std": STD}, "preprocessor_config.json"
TIMM = {"input_size": [3, 20, 24], "crop_pct": 0.95, "mean": MEAN, "std": STD, "interpolation": "bicubic"}


def data(*flags, model="net.onnx", path="photos", stored=None):
    inputs = [ops.var("x", (1, 3, Symbol("height"), Symbol("width")), "float32")]
    return Data(Path(path), inputs, parser().parse_args(["run", model, path, *flags]), stored)


def save_detector(**properties):
    model = onnx_models.classifier()
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "detect", "imgsz": "[8, 8]", **properties})
    onnx.save(model, "net.onnx")


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("config.json", {"pretrained_cfg": TIMM}, {"height": 20, "width": 24, "crop": 0.95, "bicubic": True}),
        (HUB, {**NORMAL, "size": 32, "crop_pct": 0.8, "resample": 3}, {"height": 32, "crop": 0.8, "bicubic": True}),
        (HUB, {**NORMAL, "size": 384, "crop_pct": 0.8}, {"height": 384, "crop": 0, "bicubic": False}),
        (HUB, {**NORMAL, "size": 32}, {"width": 32, "crop": 0, "letterbox": False}),
        (HUB, {**NORMAL, "size": {"shortest_edge": 40}, "crop_size": 30}, {"height": 30, "crop": 0.75}),
        (HUB, {**NORMAL, "size": {"shortest_edge": 40, "longest_edge": 66}}, {"width": 40, "letterbox": True}),
        (HUB, {**NORMAL, "size": 8, "do_normalize": False, "do_rescale": False}, {"mean": [0], "std": [1], "scale": 1}),
    ],
)
def test_a_config_beside_the_model(name, config, expected):
    Path(name).write_text(json.dumps(config))
    expected, found = {"mean": MEAN, "std": STD, "scale": 255, **expected}, data()
    assert {key: getattr(found.preprocessing, key) for key in expected} == expected
    assert name in str(found.image_input)
    assert not found.image_input.assumed


def test_flags_win_over_a_config_above_the_onnx_folder():
    Path(HUB).write_text(json.dumps({**NORMAL, "size": {"longest_edge": 32}}))
    for folder in ("onnx", "other"):
        Path(folder).mkdir(), onnx.save(onnx_models.classifier(), f"{folder}/model.onnx")
    found = data("--std", "2", "--crop", "0.5", model="onnx/model.onnx").preprocessing
    assert (found.mean, found.std, found.crop, found.letterbox) == (MEAN, [2], 0.5, False)
    assert "--mean" in data(model="other/model.onnx").image_input.assumed


@pytest.mark.parametrize("pixels", [np.uint8(255), np.uint16(65535)])
def test_a_detectors_images_are_letterboxed(pixels):
    save_detector()
    Image.fromarray(np.full((10, 20), pixels)).save("wide.png")
    [sample] = data(path="wide.png").samples(1)
    rows = np.array([114, 114, 255, 255, 255, 255, 114, 114]).reshape(-1, 1) / 255
    np.testing.assert_allclose(sample["x"], np.broadcast_to(rows, (1, 3, 8, 8)), atol=1e-6)
    assert not data("--no-letterbox").preprocessing.letterbox
    save_detector(task="classify")
    assert (data().preprocessing.crop, data().preprocessing.letterbox) == (1, False)


@pytest.mark.parametrize("flags", ["", "--calibration photos"])
def test_a_saved_model_keeps_what_was_published(flags, relayq_command):
    save_detector()
    relayq_command(f"quantize net.onnx {flags} -o model.rq")
    said = relayq_command("run model.rq photos").err
    assert "letterboxed to 16x16, (pixel / 255 - mean 0) / std 1, NCHW. It comes from the saved model.\n" in said


def test_notes_from_before_letterboxing():
    stored = {"height": 8, "width": 8, "channels": 3, "channels_last": False, "crop": 0.5, "scale": 255}
    stored.update(mean=MEAN, std=STD, bgr=False)
    assert data(stored=stored).preprocessing == Preprocessing(**stored, letterbox=False)
    assert data("--letterbox", stored=stored).preprocessing.letterbox


def test_only_an_imagenet_classifier_is_quantized_on_a_guess(relayq_command):
    onnx.save(onnx_models.classifier(), "other.onnx")
    assert "Give --mean and --std" in relayq_command("quantize other.onnx --calibration photos -o a.rq", 1).err
    assert "ASSUMED, since nothing gives them: --crop, --scale, --mean, --std" in str(data().image_input)
    assert "Give one of them" in relayq_command("run net.onnx photos --letterbox --crop 1", 1).err


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        (HUB, '{"size": 2', "is not valid JSON"),
        (HUB, "[]", "must hold a JSON object"),
        (HUB, '{"size": {"height": 8}}', "'size' in .* must be a size"),
        (HUB, '{"image_mean": [0.5, "a", 1]}', "'image_mean' in .* must be 1 or 3 numbers"),
        (HUB, '{"size": 8, "rescale_factor": 0}', "'rescale_factor' in .* must be a positive number"),
        ("config.json", '{"pretrained_cfg": {"std": [1, 0, 1]}}', "'std' in .* must be 1 or 3 positive numbers"),
    ],
)
def test_a_malformed_config(name, text, problem):
    Path(name).write_text(text)
    with pytest.raises(relayq.QuantizationError, match=problem) as error:
        data()
    assert name in str(error.value)
