"""Defines the commands' flags."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..aliases import Untyped
from ..config import CHOICES, OPTION_TYPES, QConfig
from . import commands, demo, values

_MODELS = "an ONNX file, an MXNet NAME-symbol.json, a GluonCV name, or a TVM module from tvm.ir.save_json"
_DATA = "a folder of images or of NumPy files, an image, or a .npy or .npz file"
_LABELLED = "a folder with a subfolder for each class, one that --labels describes, or a .npz file with `labels`"
# The first two need a Python function.
_NOT_PLAIN_FLAGS = ("metric", "min_metric", "layer_options")
_NUMBER_LISTS = ("--mean", "--std", "--size", "--shape", "--skip-conv-layers")


class _Parser(argparse.ArgumentParser):
    def parse_args(self, args: Untyped = None, namespace: Untyped = None) -> Untyped:
        return super().parse_args(values.rejoined(sys.argv[1:] if args is None else args, _NUMBER_LISTS), namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model")
    group.add_argument("--params", type=Path, help="its weights, for MXNet, GluonCV or a TVM module")
    group.add_argument(
        "--shape",
        type=values.shape,
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help="fixes an input's shape",
    )
    group.add_argument("--cut-at", action="append", metavar="TENSOR", help="ends an ONNX model there; may be repeated")
    group.add_argument("--target", help='such as "cuda" (default: "llvm", this CPU); a saved model is rebuilt for it')
    group.add_argument("--threads", type=values.count, help="default: one for each core")
    group = parser.add_argument_group(
        "images", "A channel's value is (pixel / scale - mean) / std. These override the model's metadata or config."
    )
    group.add_argument("--size", type=values.size, metavar="HxW", help="if the model leaves it dynamic")
    group.add_argument(
        "--crop", type=values.number, help="the fraction of the shorter side that is kept (default 0.875); 0 stretches"
    )
    group.add_argument(
        "--letterbox", action=argparse.BooleanOptionalAction, help="keep the whole image's proportions, and pad in grey"
    )
    group.add_argument(
        "--scale", type=values.number, help="default 255; for more than 8 bits, in the image's own units"
    )
    group.add_argument("--mean", type=values.numbers, metavar="R,G,B", help="in the model's order of channels")
    group.add_argument("--std", type=values.numbers, metavar="R,G,B")
    group.add_argument("--bgr", action=argparse.BooleanOptionalAction, help="the model takes blue first")


def _add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options", "As for relayq.qconfig. Lists are separated by commas.")
    group.add_argument(
        "--layer-options",
        type=values.layer_options,
        action="append",
        metavar="LAYER:OPTION=VALUE,...",
        help="for the layers of one name or pattern; give it once for each",
    )
    for name, annotation in OPTION_TYPES.items():
        if name in _NOT_PLAIN_FLAGS:
            continue
        scalar = next(kind for kind in (bool, int, float, str) if kind.__name__ in annotation)
        how: dict[str, Untyped] = {"action": argparse.BooleanOptionalAction} if scalar is bool else {"type": scalar}
        if annotation.startswith("tuple"):
            how = {"type": values.integers if scalar is int else values.names, "action": "extend", "metavar": "A,B"}
        elif scalar is not bool:
            how.update({"choices": CHOICES[name]} if name in CHOICES else {"metavar": "N"})
        default = getattr(QConfig, name)
        group.add_argument(
            f"--{name.replace('_', '-')}", help="" if default in (None, ()) else f"default {default}", **how
        )


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="relayq", description="Post-training int8 quantization for Apache TVM.")
    top.add_argument("--version", action="version", version=f"relayq {__version__}")
    subparsers = top.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], None], summary: str, model: str = "") -> argparse.ArgumentParser:
        sub = subparsers.add_parser(command.__name__, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=command)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        if model:
            sub.add_argument("model", metavar="MODEL", help=model)
        return sub

    quantize = add(commands.quantize, "Quantize and compile a model, and save it.", _MODELS)
    quantize.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="such as model.rq, or int8.onnx"
    )
    quantize.add_argument(
        "--calibration",
        type=Path,
        metavar="DATA",
        help=f"{_DATA}; or saved Statistics. With none, quantization is dynamic",
    )
    quantize.add_argument(
        "--samples", type=values.count, help=f"the most to calibrate on (default {commands.MAX_SAMPLES})"
    )
    quantize.add_argument("--symmetric", action="store_true", default=None, help="write ONNX as TensorRT takes it")
    quantize.add_argument("--evaluation", type=Path, metavar="DATA", help=f"for --max-drop: {_LABELLED}")
    evaluate = add(commands.evaluate, "Measure classifiers' top-1 and top-5, and compare each with the first.")
    evaluate.add_argument("models", nargs="+", metavar="MODEL", help=f"a saved model, or {_MODELS}")
    evaluate.add_argument("input", type=Path, metavar="DATA", help=_LABELLED)
    for sub, effect in ((quantize, "layers return to float until it holds"), (evaluate, "more is an error")):
        sub.add_argument(
            "--max-drop", type=values.points, metavar="POINTS", help=f"the top-1 that may be lost; {effect}"
        )
        sub.add_argument(
            "--labels", type=Path, metavar="FILE", help="a line for each class, or for each file and its class"
        )
    benchmark = add(commands.benchmark, "Time a model.", f"a saved model, or {_MODELS}")
    benchmark.add_argument("--input", type=Path, metavar="DATA", help="default: made-up numbers")
    benchmark.add_argument("--runs", type=values.count, default=50)
    benchmark.add_argument("--profile", action="store_true", help="time each kernel too")
    run = add(commands.run, "Run a model on each sample.", f"a saved model, or {_MODELS}")
    run.add_argument("input", type=Path, metavar="DATA", help=_DATA)
    run.add_argument("-o", "--output", type=Path, metavar="OUT", help="a .npz file for the outputs")
    for sub in (benchmark, run):
        sub.add_argument("--remote", metavar="HOST:PORT", help="a TVM RPC server to run on")
    for sub in (quantize, evaluate, benchmark, run):
        add_model_flags(sub)
    _add_options(quantize)
    report = add(commands.report, "Show what became of each layer, and its error.", "a saved model")
    report.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")
    export = add(commands.export, "Write a model as a C library, which needs no Python or TVM.", "a saved model")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    export.add_argument(
        "--name", default="model", help="of the files, and the start of every function's (default model)"
    )
    export.add_argument("--target", help='such as "llvm -mtriple=aarch64-linux-gnu" (default: the model\'s own)')
    sub = add(demo.demo, "Quantize a pretrained ResNet-18, and compare it with float.")
    sub.add_argument(
        "--model", type=Path, metavar="FILE", help="a timm ResNet's .safetensors, or an ImageNet classifier's .onnx"
    )
    return top
