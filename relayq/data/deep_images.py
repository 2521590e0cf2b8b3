"""Images of more than 8 bits. Pillow reads some of them whole, and keeps only the high byte of others."""

from __future__ import annotations

import io
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from ..aliases import Untyped
from ..errors import QuantizationError, require
from ..ir import Array

if TYPE_CHECKING:
    from PIL.Image import Image

# TIFF's tags.
_BITS, _PHOTOMETRIC, _PLANAR = 258, 262, 284
_FULL, _NARROWER = 65535, (255, 1023, 4095, 16383)
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class DeepImage:
    pixels: Array  # float32, by row, column and channel: grey or RGB
    whites: tuple[float, ...]  # the values of white that the file suggests
    is_white_stated: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def peak(self) -> float:
        return float(self.pixels.max())

    def _white(self) -> float | None:
        """Cameras store 10 to 14 bits in 16, which looks like a dark image unless it was widened from 8."""
        for white in self.whites if self.pixels.min() >= 0 else ():
            is_widened = white == _FULL and not (self.pixels % 257).any()
            if self.peak <= white and (self.peak > white / 4 or white == 1 or self.is_white_stated or is_widened):
                return white
        return None

    def in_8_bit_range(self, path: Path, usual_scale: int) -> Image | DeepImage:
        """With white at 255. An image that was made from an 8-bit one becomes that again."""
        if (white := self._white()) is None:
            twelve, sixteen = (f"{level * usual_scale / 255:g}" for level in (4095, _FULL))
            raise QuantizationError(
                f"{path} has more than 8 bits, and its values, {self.pixels.min():g} to {self.peak:g}, don't show "
                f"which is white. Give --scale in its own units: {twelve} for 12 bits, or {sixteen} for all 16."
            )
        is_shifted = white == _FULL and not (self.pixels % 256).any()
        levels = self.pixels / 256 if is_shifted else self.pixels * np.float32(255 / white)
        if np.abs(levels - np.rint(levels)).max() > 1e-3:
            return replace(self, pixels=levels)
        whole = np.broadcast_to(np.rint(levels).astype("uint8"), (*levels.shape[:2], 3))
        return require("PIL.Image").fromarray(np.ascontiguousarray(whole))

    def resized(self, size: tuple[int, int], box: tuple[float, ...], channels: int) -> Array:
        pil = require("PIL.Image")
        planes = [pil.fromarray(np.ascontiguousarray(plane)) for plane in self.pixels.transpose(2, 0, 1)]
        pixels = np.dstack([plane.resize(size, pil.Resampling.BILINEAR, box) for plane in planes])
        return (pixels @ _LUMA)[..., None] if channels < len(planes) else pixels.repeat(channels // len(planes), -1)


def _of(array: Array, stated_white: int | None = None) -> DeepImage:
    """From grey or RGB values, each with alpha or without."""
    whites = (stated_white,) if stated_white else (1, 255) if array.dtype.kind == "f" else (_FULL,)
    pixels = np.atleast_3d(array).astype("float32")
    if not np.isfinite(pixels).all():
        raise QuantizationError("holds NaN or infinity.")
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        white = alpha.max() if alpha.max() in _NARROWER else whites[0]
        pixels = pixels + (white - pixels) * (1 - alpha / white)
    return DeepImage(pixels, whites, stated_white is not None)


def _raw_mode(image: Untyped) -> str:
    args = image.tile[0][3] if image.tile else ""
    return str(args[0] if isinstance(args, tuple) and args else args)


def _decoded(path: Path, raw_mode: str) -> Array:
    """As if the file's bytes had another layout."""
    image = require("PIL.Image").open(io.BytesIO(path.read_bytes()))
    for index, tile in enumerate(image.tile):
        args = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
        image.tile[index] = getattr(tile, "_make", tuple)((*tile[:3], args))  # named, since Pillow 11
    return np.asarray(require("PIL.ImageOps").exif_transpose(image), "uint16")


def _netpbm(image: Untyped, file: IO[bytes]) -> DeepImage | None:
    """Pillow would rescale these."""
    decoder, _, offset, args = image.tile[0]
    white = (_FULL if image.mode == "I" else 255) if decoder == "raw" else args[1]
    if white <= 255:
        return None
    file.seek(offset)
    shape = (image.height, image.width, len(image.getbands()))
    body = file.read()
    values = np.array(re.sub(rb"#.*", b"", body).split(), int) if decoder == "ppm_plain" else np.frombuffer(body, ">u2")
    return _of(values[: np.prod(shape)].reshape(shape), white if white < _FULL else None)


def read_tiff(path: Path) -> DeepImage:
    """For what Pillow can't read: colour in floats, or in a plane for each channel."""
    try:
        with require("tifffile").TiffFile(path) as tiff:
            page = tiff.pages[0]
            if page.photometric not in (1, 2) or page.bitspersample <= 8 or page.samplesperpixel > 4:
                raise QuantizationError("is not a grey or RGB image that relayq can read.")
            if page.compression not in require("tifffile").TIFF.DECOMPRESSORS:
                raise QuantizationError("has a compression that needs `pip install imagecodecs`.")
            array = page.asarray()
    except ImportError:
        raise QuantizationError("is damaged, or is a TIFF that needs `pip install tifffile imagecodecs`.") from None
    return _of(np.moveaxis(array, 0, -1) if page.axes.startswith("S") else array)


def read(image: Untyped, file: IO[bytes], path: Path) -> DeepImage | None:
    """`image` is `file`, opened by Pillow but not yet loaded. None if it has only 8 bits."""
    tags, raw_mode = getattr(image, "tag_v2", {}), _raw_mode(image)
    bits = max(tags.get(_BITS, (0,)))
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        return _netpbm(image, file)
    if bits > 8 and tags.get(_PLANAR) == 2 and image.mode.startswith("RGB"):
        return read_tiff(path)
    if image.mode.startswith(("I", "F")):
        array = np.asarray(require("PIL.ImageOps").exif_transpose(image))
        is_inverted = bits == 16 and tags.get(_PHOTOMETRIC) == 0
        return _of(_FULL - array if is_inverted else array, 4095 if bits == 12 else None)
    if raw_mode == "LA;16B":
        both = _decoded(path, "RGBA")
        return _of(both[..., ::2] << 8 | both[..., 1::2])
    if re.fullmatch("RGB[AX]?;16[BLN]", raw_mode):
        # Read in the other byte order, the bytes that Pillow keeps are the low ones.
        is_little = raw_mode[-1] == "L" or (raw_mode[-1] == "N" and sys.byteorder == "little")
        return _of(_decoded(path, raw_mode) << 8 | _decoded(path, raw_mode[:-1] + "LB"[is_little]))
    return None
