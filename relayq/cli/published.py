"""Reads the preprocessing that a model's makers published: in its ONNX metadata, or in a config beside it."""

from __future__ import annotations

import json
import math
from pathlib import Path

from ..aliases import Json
from ..api.onnx import metadata_props
from ..errors import QuantizationError
from ..formats.archive import is_zip_file

_PILLOWS_BICUBIC = 3
# From this size on, a ConvNeXt's image processor stretches the whole image.
_LEAST_UNCROPPED_SIDE = 384
_UNNORMALIZED = {"mean": [0.0], "std": [1.0]}


def _is_number(value: object, least: float = -math.inf) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least < value < math.inf


class _Config:
    """Gives a config's values, and refuses those of the wrong kind."""

    def __init__(self, values: Json, origin: str) -> None:
        self.values, self.origin = values, origin
        if not isinstance(values, dict):
            raise QuantizationError(f"{origin} must hold a JSON object. Fix it, or move it away from the model.")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _wrong(self, key: str, kind: str) -> QuantizationError:
        value = json.dumps(self.values.get(key))[:80]
        return QuantizationError(f"{key!r} in {self.origin} must be {kind}, but it is {value}. Fix it, or remove it.")

    def flag(self, key: str, default: bool = False) -> bool:
        if key in self and not isinstance(self.values[key], bool):
            raise self._wrong(key, "true or false")
        return self.values[key] if key in self else default

    def positive(self, key: str, default: float) -> float:
        if key in self and not _is_number(self.values[key], 0):
            raise self._wrong(key, "a positive number")
        return self.values[key] if key in self else default

    def channels(self, key: str, least: float = -math.inf) -> list[float]:
        values = value if isinstance(value := self.values[key], list) else [value]
        if len(values) not in (1, 3) or not all(_is_number(x, least) for x in values):
            raise self._wrong(key, f"1 or 3 {'positive ' * (least == 0)}numbers")
        return values if len(set(values)) > 1 else values[:1]

    def normalization(self, mean: str, std: str) -> Json:
        wanted = ("mean", mean, -math.inf), ("std", std, 0)
        return {name: self.channels(key, least) for name, key, least in wanted if key in self}

    def size(self, key: str) -> Json:
        """Return a height and a width, from a side, from the end of a shape, or from any of Hugging Face's forms."""
        if key not in self:
            return {}
        if isinstance(value := self.values[key], dict):
            side = value.get("shortest_edge") or value.get("longest_edge")
            value = [value.get(name) or value.get(f"max_{name}") or side for name in ("height", "width")]
        sides = value[-2:] if isinstance(value, list) else [value, value]
        if len(sides) != 2 or not all(isinstance(x, int) and _is_number(x, 0) for x in sides):
            raise self._wrong(key, "a size in pixels")
        return {"height": sides[0], "width": sides[1]}


def _hugging_face_fit(config: _Config) -> Json:
    size = config.size("size") if config.flag("do_resize", True) else {}
    if config.flag("do_center_crop", True) and (kept := config.size("crop_size")):
        return {**kept, **({"crop": min(min(kept.values()) / min(size.values()), 1)} if size else {})}
    if not size:
        return {}
    if "crop_pct" in config:
        return {**size, "crop": min(config.positive("crop_pct", 1), 1) if size["height"] < _LEAST_UNCROPPED_SIDE else 0}
    edges = config.values["size"] if isinstance(config.values["size"], dict) else {}
    if edges.get("longest_edge") or edges.get("max_height") or "max_size" in config:
        return {**size, "crop": 0, "letterbox": True}
    return {**size, "crop": 1 if edges.get("shortest_edge") else 0}


def _hugging_face(config: _Config) -> Json:
    if not (fit := _hugging_face_fit(config)) and "image_mean" not in config:
        return {}
    is_normalized = config.flag("do_normalize", "image_mean" in config)
    found = config.normalization("image_mean", "image_std") if is_normalized else {**_UNNORMALIZED}
    # Only EfficientNet's processor has these two.
    if config.flag("rescale_offset") and "mean" in found:
        found["mean"] = [x + 1 for x in found["mean"]]
    if config.flag("include_top") and "std" in found:
        found["std"] = [x * x for x in found["std"]]
    scale = round(1 / config.positive("rescale_factor", 1 / 255), 4) if config.flag("do_rescale", True) else 1
    is_bicubic = config.values.get("resample") == _PILLOWS_BICUBIC
    return {**fit, **found, "scale": scale, "bgr": config.flag("do_flip_channel_order"), "bicubic": is_bicubic}


def _timm(whole: _Config) -> Json:
    if "pretrained_cfg" not in whole:
        return {}
    config = _Config(whole.values["pretrained_cfg"], f"'pretrained_cfg' of {whole.origin}")
    mode = config.values.get("crop_mode")
    fit = {"crop": min(config.positive("crop_pct", 1), 1)} if "crop_pct" in config else {}
    return {
        **config.size("input_size"),
        **config.normalization("mean", "std"),
        **({"crop": 0, "letterbox": mode == "border"} if mode in ("squash", "border") else fit),
        "scale": 255,
        "bicubic": config.values.get("interpolation") == "bicubic",
    }


def _parsed(text: str | bytes, origin: str) -> Json:
    try:
        return json.loads(text)
    except ValueError as error:
        raise QuantizationError(f"{origin} is not valid JSON ({error}). Fix it, or remove it.") from None


def _ultralytics(properties: dict[str, str], origin: str) -> Json:
    if properties.get("author") != "Ultralytics":
        return {}
    sides = _parsed(properties.get("imgsz", "null"), f"'imgsz' in {origin}")
    is_classifier = properties.get("task") == "classify"
    is_stretched = "rtdetr" in properties.get("description", "").lower().replace("-", "")
    fit = {"crop": int(is_classifier), "letterbox": not (is_classifier or is_stretched)}
    return {**_Config({"imgsz": sides}, origin).size("imgsz"), **fit, **_UNNORMALIZED, "scale": 255}


def preprocessing_of(model: Path) -> tuple[Json, str]:
    """Return the fields of `Preprocessing` that are published for a model's file, and where they were found."""
    # A saved model has its own notes, and a config beside it may be another model's.
    if not model.is_file() or is_zip_file(model):
        return {}, ""
    origin = f"the metadata of {model}"
    if model.suffix.lower() == ".onnx" and (found := _ultralytics(metadata_props(model), origin)):
        return found, origin
    # Links are not followed, since those in Hugging Face's cache lead away from the config.
    own = model.absolute().parent
    for folder in (own, own.parent) if own.name == "onnx" else (own,):
        for path, read in ((folder / "preprocessor_config.json", _hugging_face), (folder / "config.json", _timm)):
            if path.is_file() and (found := read(_Config(_parsed(path.read_bytes(), str(path)), str(path)))):
                return found, str(path)
    return {}, ""
