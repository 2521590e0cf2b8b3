"""Provides models and photos for the demo, the tutorials and the benchmarks. It needs the `demo` extra."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .data.images import IMAGENET_MEAN, IMAGENET_STD, USUAL_CROP, Preprocessing, open_image
from .errors import QuantizationError, require
from .ir import Array

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto
    from PIL.Image import Image

__all__ = ["calibration_photos", "class_names", "held_out_photos", "resnet", "small_model"]

RESNET18 = "timm/resnet18.a1_in1k"
PREPROCESSING = Preprocessing(224, 224, 3, False, USUAL_CROP, 255, IMAGENET_MEAN, IMAGENET_STD, False)
# Photos that scikit-image ships. Its `skimage.data` has the credit and licence of each.
_FOR_CALIBRATION = (
    "astronaut.png",
    "motorcycle_left.png",
    "camera.png",
    "coins.png",
    "grass.png",
    "brick.png",
    "ihc.png",
    "hubble_deep_field.jpg",
)
_FOR_TESTING = ("chelsea.png", "coffee.png", "rocket.jpg", "gravel.png")
_MAX_BLOCKS = 36  # in a stage of ResNet-152


def download(repository: str, name: str) -> Path:
    hub = require("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # Its errors come from whichever HTTP library it has.
        raise QuantizationError(
            f"Downloading {name} of {repository} from huggingface.co failed ({type(error).__name__}). "
            "Fetch that file another way, or use an ONNX classifier of your own, and give it with --model FILE."
        ) from None


def class_names() -> list[str]:
    """Return ImageNet's class names, or their numbers if the names can't be downloaded."""
    try:
        names = json.loads(download("microsoft/resnet-50", "config.json").read_text())["id2label"]
    except QuantizationError:
        names = {}
    return [names.get(str(number), f"class {number}").split(",")[0] for number in range(1000)]


def _photo(name: str) -> Image:
    return open_image(Path(require("skimage", "scikit-image").__file__).parent / "data" / name)


def calibration_photos() -> list[Array]:
    """Return each photo whole, and its four corners."""
    crops = []
    for photo in map(_photo, _FOR_CALIBRATION):
        width, height = photo.size
        corners = itertools.product((0, width // 3), (0, height // 3))
        crops += [photo, *(photo.crop((x, y, x + 2 * width // 3, y + 2 * height // 3)) for x, y in corners)]
    return list(map(PREPROCESSING, crops))


def held_out_photos() -> dict[str, Array]:
    return {name: PREPROCESSING(_photo(name)) for name in _FOR_TESTING}


class _ResNet:
    """Writes ONNX nodes from the names and shapes of timm's weights."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights, self.onnx = weights, require("onnx")
        self.nodes: list[NodeProto] = []

    def op(self, kind: str, *inputs: str, name: str = "", **attrs: object) -> str:
        name = name or f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, inputs, [f"{name}.out"], name, **attrs))
        return f"{name}.out"

    def conv(self, x: str, name: str, norm: str, stride: int) -> str:
        gamma, beta, mean, variance = (
            self.weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        factor, kernel = gamma / np.sqrt(variance + np.float32(1e-5)), self.weights[f"{name}.weight"]
        parts = {f"{name}.folded": kernel * factor[:, None, None, None], f"{name}.shift": beta - mean * factor}
        self.weights = {**self.weights, **parts}
        size = kernel.shape[-1]
        return self.op(
            "Conv", x, *parts, name=name, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4
        )

    def block(self, x: str, name: str, stride: int) -> str:
        count, y = 3 if f"{name}.conv3.weight" in self.weights else 2, x
        for number in range(1, count + 1):
            y = self.conv(y, f"{name}.conv{number}", f"{name}.bn{number}", stride if number == count - 1 else 1)
            y = self.op("Relu", y) if number < count else y
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.op("Relu", self.op("Add", y, x))

    def model(self, batch: int | str) -> ModelProto:
        x = self.op("Relu", self.conv("data", "conv1", "bn1", 2))
        x = self.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, number in itertools.product(range(1, 5), range(_MAX_BLOCKS)):
            if f"layer{stage}.{number}.conv1.weight" in self.weights:
                x = self.block(x, f"layer{stage}.{number}", 2 if stage > 1 and not number else 1)
        logits = self.op(
            "Gemm", self.op("Flatten", self.op("GlobalAveragePool", x)), "fc.weight", "fc.bias", name="fc", transB=1
        )
        helper, used = self.onnx.helper, {name for node in self.nodes for name in node.input}
        constants = [self.onnx.numpy_helper.from_array(x, name) for name, x in self.weights.items() if name in used]
        shapes = {"data": (batch, 3, 224, 224), logits: (batch, len(self.weights["fc.bias"]))}
        ends = (
            [helper.make_tensor_value_info(name, self.onnx.TensorProto.FLOAT, shape)] for name, shape in shapes.items()
        )
        graph = helper.make_graph(self.nodes, "resnet", *ends, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet(weights: Path | None = None, batch: int | str = 1) -> ModelProto:
    """Build an ONNX model of the timm ResNet in a safetensors file, by default the pretrained ResNet-18."""
    path, safetensors = weights or download(RESNET18, "model.safetensors"), require("safetensors")
    path.stat()
    try:
        return _ResNet(require("safetensors.numpy").load_file(path)).model(batch)
    except (KeyError, safetensors.SafetensorError):
        raise QuantizationError(f"{path} doesn't hold the weights of a timm ResNet, or is cut short.") from None


def small_model(text: str, **weights: Array) -> ModelProto:
    """Build an ONNX model from a graph in ONNX's text syntax. Each node takes the name of its result."""
    onnx = require("onnx")
    model = require("onnx.parser").parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype("float32"), name) for name, x in weights.items()
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model
