"""Implements `relayq demo`, which downloads, quantizes and times a ResNet."""

from __future__ import annotations

import argparse

import numpy as np

from .. import examples
from ..aliases import Json
from ..api.build import build
from ..api.onnx import dynamic_dimensions, from_onnx
from ..api.quantize import quantize
from ..config import qconfig
from ..dialects import dialect
from ..errors import require
from ..ir import Array
from ..quantizer.accuracy.sqnr import Noise
from ..tables import text_table
from .output import progress, say, show


def _prediction(logits: Array, names: list[str]) -> str:
    weights, best = np.exp(logits - logits.max()), int(logits.argmax())
    return f"{names[best] if len(logits) == len(names) else best} ({weights[best] / weights.sum():.0%})"


def demo(args: argparse.Namespace) -> None:
    for module in ("skimage", "safetensors", "huggingface_hub"):
        require(module, "scikit-image safetensors huggingface_hub")
    say(f"Reading {args.model or examples.RESNET18}")
    is_onnx = args.model and args.model.suffix != ".safetensors"
    source = args.model if is_onnx else examples.resnet(args.model)
    mod, params = from_onnx(source, {next(iter(dynamic_dimensions(source))): (1, 3, 224, 224)})
    with qconfig():
        qmod = quantize(mod, params, progress(examples.calibration_photos(), "Calibrating"))

    photos, names = examples.held_out_photos(), examples.class_names()
    results: Json = {}
    logits = []
    for precision, module in {"float": mod, "int8": qmod}.items():
        say(f"Building and timing {precision}")
        model = build(module, "llvm")
        logits.append(np.array([model.run(photo)[0].ravel() for photo in photos.values()]))
        results[precision] = {
            "predictions": {name: _prediction(row, names) for name, row in zip(photos, logits[-1], strict=True)},
            "weight_bytes": sum(node.value.nbytes for node in dialect.read(module).nodes if node.is_const),
            "median_ms": model.benchmark().median_ms,
        }
    (noise := Noise()).add(*logits)
    agreeing = int((logits[0].argmax(1) == logits[1].argmax(1)).sum())
    sides = results.values()
    rows = [
        *([name, *(side["predictions"][name] for side in sides)] for name in photos),
        ["weights", *(f"{side['weight_bytes'] / 1e6:.1f} MB" for side in sides)],
        ["time", *(f"{side['median_ms']:.2f} ms" for side in sides)],
    ]
    speed_up = results["float"]["median_ms"] / results["int8"]["median_ms"]
    text = (
        f"{text_table(['', *results], rows, left=(0, 1, 2))}\n"
        f"int8 is {speed_up:.1f}x as fast. It agrees with float on {agreeing} of {len(photos)} photos that it wasn't "
        f"calibrated on, and its logits' SQNR is {noise.db:.1f} dB."
    )
    show(args.json, {**results, "agreement": agreeing / len(photos), "sqnr_db": noise.db}, text)
