"""`from_onnx`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..compat import Module
from ..errors import require
from ..files import PathLike
from ..ir import Array
from ..quantizer import qdq

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(
    model: PathLike | ModelProto, shape: Mapping[str, Sequence[int]] | None = None
) -> tuple[Module, dict[str, Array]]:
    """Import an ONNX file or `onnx.ModelProto` as `(mod, params)` in the installed TVM's dialect.

    `shape` fixes the shapes of inputs, by name; dimensions that it leaves open stay symbolic.
    The weights are bound in `mod`, so `params` is empty. A model that is already quantized comes out so, with its
    own scales, ready for `build`.
    """
    require("onnx")
    from ..io.onnx.importer import import_onnx

    mod, given = import_onnx(model, shape or {})
    is_quantized = given.has_rounding or given.has_integer_layers
    return qdq.adopt(mod, given.weight_scales) if is_quantized else mod, {}


def open_dimensions(model: PathLike | ModelProto) -> dict[str, list[int | None]]:
    """Each input's shape, with None where the model leaves it open."""
    require("onnx")
    from ..io.onnx import files, importer

    return importer.open_dimensions(files.load_onnx(model)[0])
