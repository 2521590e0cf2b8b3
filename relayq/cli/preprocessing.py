"""Chooses how images become a model's input."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..aliases import Json
from ..data import images
from ..data.images import Preprocessing
from ..errors import QuantizationError, RelayqWarning
from ..ir import Array, Node
from . import published

if TYPE_CHECKING:
    from PIL.Image import Image

_ARITHMETIC = ("scale", "mean", "std")
IMAGE_FLAGS = ("crop", "letterbox", *_ARITHMETIC, "bgr")
# People divide by either for 8 bits.
_LARGEST_8_BIT_SCALE = 256
_USUAL_SIDE = 224  # for a model that takes any


def _usual_scale(variable: Node) -> int:
    return 255 if variable.is_float else 1


def _warn(message: str) -> None:
    warnings.warn(message, RelayqWarning, stacklevel=1)


def _check(chosen: Json, given: Json, channels: int) -> None:
    for flag in ("mean", "std"):
        if len(chosen[flag]) not in (1, channels):
            raise QuantizationError(
                f"--mean and --std take {'1 or 3 numbers' if channels == 3 else '1 number'}, but --{flag} has "
                f"{len(chosen[flag])}. Write decimals with a point, as in 0.5."
            )
    if not all((*chosen["std"], chosen["scale"])):
        raise QuantizationError("--std and --scale can't be zero.")
    if not 0 <= chosen["crop"] <= 1:
        raise QuantizationError(f"--crop must be between 0 and 1, but it is {chosen['crop']:g}.")
    if chosen["scale"] >= 255 and max(chosen["mean"]) > 2:
        problem = f"--mean is far above 1, the most that pixel / {chosen['scale']:g} gives."
        if "mean" in given and "scale" not in given:
            raise QuantizationError(f"{problem} For 0 to 255, add --scale 1.")
        _warn(f"{problem} For 0 to 255, give --scale 1.")
    if chosen["bgr"] and channels == 1:
        _warn("--bgr has no effect: the model takes grey images.")


def takes_images(inputs: Sequence[Node]) -> bool:
    shape = inputs[0].dims if len(inputs) == 1 and inputs[0].is_tensor else ()
    return len(shape) == 4 and bool({shape[1], shape[3]} & {1, 3})


def is_imagenet_classifier(outputs: Sequence[Node]) -> bool:
    """Some such models have a further class for the background."""
    return len(outputs) == 1 and [dim for dim in outputs[0].shape[1:] if dim != 1] in ([1000], [1001])


def _given(args: argparse.Namespace) -> Json:
    given = {flag: getattr(args, flag) for flag in IMAGE_FLAGS if getattr(args, flag) is not None}
    if args.letterbox and "crop" in given:
        raise QuantizationError("--letterbox keeps the whole image, and --crop a part of it. Give one of them.")
    return {"letterbox": False, **given} if "crop" in given else {"crop": 0, **given} if args.letterbox else given


def _known(variable: Node, args: argparse.Namespace, stored: Json) -> tuple[Json, str]:
    """Return what is known without the flags, and from where. Models that are compared can share it."""
    if stored:
        return stored, "the saved model"
    for path in filter(None, dict.fromkeys([args.model, *getattr(args, "models", ())])):
        found, origin = published.preprocessing_of(Path(path))
        if found:
            # A model that takes integers scales them itself.
            return {key: found[key] for key in found if variable.is_float or key not in _ARITHMETIC}, origin
    return {}, ""


def _preprocessing(inputs: Sequence[Node], args: argparse.Namespace, known: Json, origin: str) -> Preprocessing:
    shape, given = inputs[0].dims, _given(args)
    channels_last = shape[1] not in (1, 3)
    height, width, channels = shape[1:] if channels_last else (*shape[2:], shape[1])
    if args.size:
        if any(isinstance(dim, int) and dim != size for dim, size in zip((height, width), args.size, strict=True)):
            raise QuantizationError(
                f"--size differs from the model's {height}x{width}. Drop it, or import the model with --shape."
            )
        height, width = args.size
    if not isinstance(height, int) or not isinstance(width, int):
        height = height if isinstance(height, int) else known.get("height", _USUAL_SIDE)
        width = width if isinstance(width, int) else known.get("width", _USUAL_SIDE)
    if any(len(known.get(flag, ())) > channels for flag in ("mean", "std") if flag not in given):
        raise QuantizationError(f"The model takes grey images, but {origin} is for colour. Fix it, or remove it.")
    is_plain = channels == 1 or not inputs[0].is_float
    mean, std = ((0.0,), (1.0,)) if is_plain else (images.IMAGENET_MEAN, images.IMAGENET_STD)
    assumed = {"crop": images.USUAL_CROP, "scale": _usual_scale(inputs[0]), "mean": mean, "std": std}
    merged = {**assumed, "bgr": False, "letterbox": False, **known, **given}
    chosen: Json = {flag: merged[flag] for flag in IMAGE_FLAGS}
    _check(chosen, given, channels)
    return Preprocessing(height, width, channels, channels_last, **chosen, bicubic=known.get("bicubic", False))


class ImageInput:
    """Follows the flags, or else what is `stored` or published with the model. The rest is `assumed`."""

    def __init__(self, inputs: Sequence[Node], args: argparse.Namespace, stored: Json) -> None:
        if not takes_images(inputs):
            takes = ", ".join(f"{x.name} {x.shape}" for x in inputs)
            raise QuantizationError(
                f"Images can feed only one input of 1 or 3 channels, but the model takes {takes}. Use a .npz file."
            )
        given, (known, origin) = _given(args), _known(inputs[0], args, stored)
        self.preprocessing = _preprocessing(inputs, args, known, origin)
        self.origins = ["the flags"] * bool(given) + [origin] * bool(known)
        needed = ("crop", *_ARITHMETIC) if inputs[0].is_float else ("crop",)
        self.assumed = [f"--{flag}" for flag in needed if flag not in given and flag not in known]
        self._variable = x = inputs[0]
        # The usual scale is meant for 8 bits, so without another a deep image is brought to their range.
        has_own_scale = args.scale is not None or self.preprocessing.scale != _usual_scale(x)
        self._keeps_own_units = has_own_scale or x.dtype in ("int16", "uint16")

    def __str__(self) -> str:
        origins = f" It comes from {' and '.join(self.origins)}." if self.origins else ""
        guess = f" ASSUMED, since nothing gives them: {', '.join(self.assumed)}. Check how the model was trained."
        return f"Preprocessing: {self.preprocessing}.{origins}{guess if self.assumed else ''}"

    def refuse_guesses(self, model: str) -> None:
        if missing := " and ".join(flag for flag in ("--mean", "--std") if flag in self.assumed):
            raise QuantizationError(
                f"Nothing says how {model} wants its images, and it is no ImageNet classifier. Give {missing}, "
                "as in `--mean 0 --std 1` for values from 0 to 1, and any of --scale, --crop, --letterbox and --bgr. "
                "Or put its preprocessor_config.json, or timm's config.json, beside it."
            )

    def _for_deep_image(self, image: Image, path: Path) -> Array:
        """Without --scale, white is 65535 for integers and 1 for floats."""
        pixels, scale, white = np.asarray(image), self.preprocessing.scale, 1 if image.mode == "F" else 65535
        low, high = pixels.min(), pixels.max()
        if self._keeps_own_units:
            if self._variable.is_float and scale <= _LARGEST_8_BIT_SCALE and high > 255:
                _warn(
                    f"Some images have values above 255, which --scale {scale:g} divides as they are. "
                    f"For a 16-bit image to act as an 8-bit one, give --scale {scale * 257:g}."
                )
            return self.preprocessing(image, scale if self._variable.is_float else white)
        advice = f"If white is another value, give --scale in those units, such as {4095 * scale / 255:g} for 12 bits."
        if low < 0 or high > white:
            raise QuantizationError(
                f"{path} has more than 8 bits, and its values, {low:g} to {high:g}, are outside 0 to {white}. {advice}"
            )
        if white > 1 and high <= white / 4:
            _warn(f"Some 16-bit images are dark, since white is taken to be {white}. {advice}")
        return replace(self.preprocessing, scale=scale * white / 255)(image, white)

    def __call__(self, image: Image, path: Path) -> Array:
        if images.is_deep(image):
            values = self._for_deep_image(image, path)
            # Resizing leaves fractions in a deep image.
            return values if self._variable.is_float else np.rint(values)
        if self._keeps_own_units and image.info.get(images.TRUNCATED):
            raise QuantizationError(
                f"{path} has 16-bit colour, of which only the top 8 bits are read, so it can't serve --scale or a "
                "16-bit input. Convert it to 8 bits, or give the model's inputs as a .npy file."
            )
        if (scale := self.preprocessing.scale) > _LARGEST_8_BIT_SCALE:
            _warn(f"Some images have 8 bits, so --scale {scale:g} leaves them dark. They need --scale 255.")
        return self.preprocessing(image)
