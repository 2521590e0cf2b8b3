"""`from_onnx`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..compat import Module
from ..files import PathLike
from ..io.onnx.importer import import_onnx
from ..ir import Array
from ..quantizer import qdq

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(
    model: PathLike | ModelProto, shape: Mapping[str, Sequence[int]] | None = None
) -> tuple[Module, dict[str, Array]]:
    """Import an ONNX file or `onnx.ModelProto` as `(mod, params)` in the installed TVM's dialect.

    `shape` fixes the shapes of inputs, by name; dimensions that it leaves open stay symbolic.
    The weights are bound in `mod`, so `params` is empty. A model in the QDQ format comes out quantized, with its
    own scales, ready for `build`.
    """
    mod, weight_scales = import_onnx(model, shape or {})
    return mod if weight_scales is None else qdq.adopt(mod, weight_scales), {}
