"""Warns of each flag that has no effect, given the rest of the command."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterable, Sequence

from ..api.model import Model
from ..config import OPTION_TYPES, QConfig, is_integer_only
from ..errors import RelayqWarning
from ..ir import Node
from .data import Data
from .preprocessing import IMAGE_FLAGS


def warn(args: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    given = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    if flags := [f"--{'no-' * (value is False)}{name.replace('_', '-')}" for name, value in given.items()]:
        verb = "have" if len(flags) > 1 else "has"
        warnings.warn(f"{', '.join(flags)} {verb} no effect: {reason}.", RelayqWarning, stacklevel=1)


def image_flags(args: argparse.Namespace, inputs: Sequence[Node], data: Data | None) -> None:
    if data and data.preprocessing:
        return
    warn(args, IMAGE_FLAGS, "arrays are used as they are" if data else "no images are read")
    sides = [list(x.shape[start : start + 2]) for x in inputs if x.is_tensor and x.rank == 4 for start in (1, 2)]
    if args.size not in sides:
        warn(args, ["size"], "no images are read, and the model has no dynamic height and width")


def threads(args: argparse.Namespace, model: Model) -> None:
    if model._device.kind == "cuda":
        warn(args, ["threads"], "the model runs on a GPU")


def output_flags(args: argparse.Namespace, is_onnx: bool) -> None:
    if is_onnx:
        warn(args, ["target", "threads"], "an ONNX file holds no code")
    else:
        warn(args, ["symmetric"], "it is for an output that ends in .onnx")
    if args.evaluation is None:
        warn(args, ["labels"], "there is no --evaluation")


def all_options(args: argparse.Namespace) -> None:
    warn(args, ["calibration", "samples", "evaluation", "max_drop", *OPTION_TYPES], "the model is already quantized")


def options(args: argparse.Namespace, config: QConfig, has_samples: bool) -> None:
    if not has_samples:
        warn(args, ["samples", "calibrate_chunk_by"], "no samples are read")
    if args.calibration is None:
        # Each of these is then what it would be anyway: --no-equalize gets no equalization.
        as_asked = {"weight_rounding": "nearest", "bias_correction": False, "equalize": False, "token_ranges": True}
        warn(args, [name for name in as_asked if getattr(args, name) != as_asked[name]], "there is no --calibration")
    if config.calibrate_mode != "global_scale":
        if all(("calibrate_mode", "global_scale") not in own for _, own in config.layer_options):
            warn(args, ["global_scale"], "it needs --calibrate-mode global_scale")
    else:
        warn(args, [name for name in ("equalize", "token_ranges") if getattr(args, name)], "every range is the same")
    if is_integer_only(config) and args.token_ranges:
        warn(args, ["token_ranges"], "an integer-only model has no dynamic quantization")
    if is_integer_only(config) and args.quantize_attention is False:
        warn(args, ["quantize_attention"], "an integer-only model quantizes every product")
    if config.do_simulation:
        warn(args, ["integer_only", "rounding", "round_for_shift"], "--do-simulation computes in float")
    elif not config.round_for_shift:
        warn(args, ["rounding"], "--no-round-for-shift always rounds down")
    if config.partition_conversions == "enabled":
        warn(args, ["partition_conversions"], "a saved model is one function")
