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

from ..errors import QuantizationError, RelayqWarning, require
from ..ir import Array
from . import deep_images
from .deep_images import DeepImage

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"})
USUAL_CROP = 0.875
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def find_files(folder: Path) -> list[Path]:
    """In subfolders too, linked ones among them, but nothing hidden."""
    found, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(root, name) for name in sorted(names) if not name.startswith(".")]
    return found


def _read(path: Path, file: IO[bytes]) -> Image | DeepImage:
    pil = require("PIL.Image", "pillow")
    try:
        image = pil.open(file)
    except pil.UnidentifiedImageError:
        if path.suffix.lower().startswith(".tif"):
            return deep_images.read_tiff(path)
        raise
    # A camera's JPEG may hold a preview too.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        warnings.warn(f"{path} has several frames, and only the first is read.", RelayqWarning, stacklevel=1)
    if deep := deep_images.read(image, file, path):
        return deep
    image = require("PIL.ImageOps", "pillow").exif_transpose(image)
    return pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def open_image(path: Path) -> Image | DeepImage:
    """Upright, and with white behind what is transparent. Pillow's RGB for 8 bits, and a DeepImage for more."""
    too_large = require("PIL.Image", "pillow").DecompressionBombError
    with path.open("rb") as file:
        try:
            return _read(path, file)
        except QuantizationError as error:
            raise QuantizationError(f"{path} {error}") from None
        except (OSError, ValueError, SyntaxError, LookupError, struct.error, zlib.error, too_large):
            raise QuantizationError(f"{path} is not an image, or is damaged or cut short.") from None


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    channels: int
    channels_last: bool
    crop: float  # the share of the shorter side that is kept; 0 stretches the whole image
    scale: float
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool

    def __str__(self) -> str:
        size = f"{self.height}x{self.width}"
        fit = f"the centre {self.crop:.1%} resized to {size}" if self.crop else f"stretched to {size}"
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        layout = "NHWC" if self.channels_last else "NCHW"
        return f"{colours}, {fit}, (pixel / {self.scale:g} - mean {mean}) / std {std}, {layout}"

    def __call__(self, image: Image | DeepImage) -> Array:
        """A batch of one."""
        width, height = image.size
        zoom = self.crop * min(width / self.width, height / self.height)
        kept = (self.width * zoom, self.height * zoom) if self.crop else image.size
        left, top = (max(whole - part, 0) / 2 for whole, part in zip(image.size, kept, strict=True))
        size, box = (self.width, self.height), (left, top, width - left, height - top)
        if isinstance(image, DeepImage):
            pixels = image.resized(size, box, self.channels)
        else:
            image = image.resize(size, require("PIL.Image").Resampling.BILINEAR, box)
            pixels = np.atleast_3d(np.asarray(image.convert("L") if self.channels == 1 else image))
        pixels = pixels[..., :: -1 if self.bgr else 1]
        values = ((pixels / self.scale - np.array(self.mean)) / np.array(self.std)).astype("float32")
        return np.ascontiguousarray(values if self.channels_last else values.transpose(2, 0, 1))[None]
