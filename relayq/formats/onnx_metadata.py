"""Keeps an ONNX model's metadata in an attribute of the module. docs/formats.md describes it."""

from __future__ import annotations

import json

from ..aliases import Json
from ..compat import Module

_KEY = "relayq_onnx"


def attach(mod: Module, defaults: list[str], properties: Json) -> Module:
    """`defaults` names the inputs that became constants, and `properties` are fields of the `ModelProto`."""
    notes = {"defaults": defaults, "properties": properties}
    return mod.with_attr(_KEY, json.dumps(notes)) if defaults or properties else mod


def _read(mod: Module) -> Json:
    return json.loads(str(mod.attrs[_KEY])) if _KEY in (mod.attrs or ()) else {}


def defaults(mod: Module) -> list[str]:
    """Return the inputs that `from_onnx` fixed at their default values, and that no feed may therefore give."""
    return _read(mod).get("defaults", [])


def as_notes(mod: Module) -> Json:
    """Return the part of the metadata that a built model keeps."""
    return {"defaults": names} if (names := defaults(mod)) else {}


def properties(mod: Module) -> Json:
    """Return the `metadata_props` and the other descriptive fields of the `ModelProto`, by name."""
    return _read(mod).get("properties", {})
