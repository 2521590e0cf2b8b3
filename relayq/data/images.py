"""Finds photos, and turns them into a model's input."""

from __future__ import annotations

import os
import struct
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from ..aliases import Untyped
from ..errors import QuantizationError, RelayqWarning, require
from ..ir import Array

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"})
USUAL_CROP = 0.875
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A key of `Image.info`, which is true if the file has 16-bit colour, of which Pillow reads the top 8 bits.
TRUNCATED = "relayq.truncated"
_BORDER = 114  # the grey that YOLO models are trained with
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_PLANAR = 258, 262, 284


def find_files(folder: Path) -> list[Path]:
    """List the files in a folder and its subfolders, linked ones among them, but nothing hidden."""
    found, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(root, name) for name in sorted(names) if not name.startswith(".")]
    return found


def is_deep(image: Image) -> bool:
    """Return whether the image holds grey values of more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _file_bits(image: Untyped) -> int:
    if image.format == "TIFF":
        return max(image.tag_v2.get(_TIFF_BITS, (1,)))
    decoder_args = image.tile[0][3] if image.format in ("PNG", "PPM") else ""
    if isinstance(decoder_args, tuple) and image.format == "PPM":
        return int(decoder_args[1]).bit_length()
    return 16 if ";16" in decoder_args else 8


def _is_misread(image: Untyped) -> bool:
    """Pillow ignores a deep TIFF's inversion and planes, and other depths don't end where their dtype does."""
    bits, tags = _file_bits(image), getattr(image, "tag_v2", {})
    has_planes = tags.get(_TIFF_PLANAR) == 2 and not is_deep(image)
    return bits > 8 and (bits not in (16, 32) or tags.get(_TIFF_PHOTOMETRIC) == 0 or has_planes)


def _read(path: Path, file: IO[bytes]) -> Image:
    pil = require("PIL.Image", "pillow")
    image = pil.open(file)
    # A camera's JPEG may hold a preview too.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        warnings.warn(f"{path} has several frames, and only the first is read.", RelayqWarning, stacklevel=1)
    if _is_misread(image):
        raise QuantizationError(
            f"{path} has 9 to 15 bits, or is a TIFF of more than 8 that is inverted or planar, which Pillow misreads. "
            "Convert it to a 16-bit PNG, or give the model's inputs as a .npy file."
        )
    has_more_bits, image = _file_bits(image) > 8, require("PIL.ImageOps", "pillow").exif_transpose(image)
    if is_deep(image):
        if not np.isfinite(np.asarray(image)).all():
            raise QuantizationError(f"{path} holds NaN or infinity.")
        return image
    image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    image.info[TRUNCATED] = has_more_bits
    return image


def open_image(path: Path) -> Image:
    """Read an image upright: as it is if it `is_deep`, and else as 8-bit RGB, with white behind what is transparent."""
    too_large = require("PIL.Image", "pillow").DecompressionBombError
    with path.open("rb") as file:
        try:
            return _read(path, file)
        except QuantizationError:
            raise
        except (OSError, ValueError, SyntaxError, LookupError, struct.error, zlib.error, too_large):
            is_tiff = path.suffix.lower() in (".tif", ".tiff")
            hint = " If it holds doubles or float colour, give the model's inputs as a .npy file." * is_tiff
            raise QuantizationError(f"{path} is not an image, or is damaged or cut short.{hint}") from None


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    channels: int
    channels_last: bool
    crop: float  # the fraction of the shorter side that is kept; 0 stretches the whole image
    scale: float
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool
    letterbox: bool = False  # the whole image keeps its proportions, between grey borders
    bicubic: bool = False

    def __str__(self) -> str:
        size = f"{self.height}x{self.width}"
        fit = f"the centre {self.crop:.1%} resized to {size}" if self.crop else f"stretched to {size}"
        fit = (f"letterboxed to {size}" if self.letterbox else fit) + " (bicubic)" * self.bicubic
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        layout = "NHWC" if self.channels_last else "NCHW"
        return f"{colours}, {fit}, (pixel / {self.scale:g} - mean {mean}) / std {std}, {layout}"

    def _resized(self, image: Image, white: float) -> Image:
        pil, (width, height), size = require("PIL.Image"), image.size, (self.width, self.height)
        method = pil.Resampling.BICUBIC if self.bicubic else pil.Resampling.BILINEAR
        if self.letterbox:
            zoom = min(self.width / width, self.height / height)
            inner = image.resize((max(round(width * zoom), 1), max(round(height * zoom), 1)), method)
            whole = pil.new(image.mode, size, _BORDER * white / 255 if is_deep(image) else (_BORDER,) * 3)
            whole.paste(inner, ((self.width - inner.width) // 2, (self.height - inner.height) // 2))
            return whole
        zoom = self.crop * min(width / self.width, height / self.height)
        kept = (self.width * zoom, self.height * zoom) if self.crop else image.size
        left, top = (max(whole - part, 0) / 2 for whole, part in zip(image.size, kept, strict=True))
        return image.resize(size, method, (left, top, width - left, height - top))

    def __call__(self, image: Image, white: float = 255) -> Array:
        """Return the preprocessed image as a batch of one. `white` is that of a deep image, for a letterbox's grey."""
        if is_deep(image):
            pixels = np.dstack([np.asarray(self._resized(image.convert("F"), white))] * self.channels)
        else:
            image = self._resized(image, white)
            pixels = np.atleast_3d(np.asarray(image.convert("L") if self.channels == 1 else image))
        pixels = pixels[..., :: -1 if self.bgr else 1]
        values = ((pixels / self.scale - np.array(self.mean)) / np.array(self.std)).astype("float32")
        return np.ascontiguousarray(values if self.channels_last else values.transpose(2, 0, 1))[None]
