"""Opens an ONNX file, and has TVM import it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...compat import Module
from ...errors import QuantizationError, require
from ...files import PathLike
from ...ir import Array
from ..dialects import dialect

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto


def load_onnx(source: object) -> ModelProto:
    onnx = require("onnx")
    from google.protobuf.message import DecodeError

    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected the path of an ONNX file or an onnx.ModelProto, but got {type(source).__name__}.")
    try:
        model = onnx.load(os.fspath(source), "protobuf")
    except DecodeError:
        raise QuantizationError(f"{source} is not an ONNX model, or is cut short. Export or copy it again.") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise QuantizationError(f"{source} keeps its weights in another file, which can't be read: {error}") from None
    if not model.graph.output:
        raise QuantizationError(f"{source} holds no ONNX graph. Export or copy it again.")
    return model


def _inputs(model: ModelProto) -> dict[str, ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return {value.name: value for value in model.graph.input if value.name not in constants}


def open_dimensions(model: ModelProto) -> dict[str, list[int | None]]:
    """Each input's shape, with None where the file leaves it open."""
    shapes = {name: value.type.tensor_type.shape.dim for name, value in _inputs(model).items()}
    return {name: [dim.dim_value if dim.dim_value > 0 else None for dim in dims] for name, dims in shapes.items()}


def _declared_inputs(model: ModelProto, shape: Mapping[str, Sequence[int]]) -> list[ValueInfoProto]:
    from onnx import helper

    inputs = _inputs(model)
    for name, sizes in shape.items():
        if name not in inputs:
            raise QuantizationError(f"The model has no input {name!r}. Its inputs are: {', '.join(inputs)}.")
        declared = inputs[name].type.tensor_type
        if declared.HasField("shape") and len(declared.shape.dim) != len(sizes):
            raise QuantizationError(
                f"Input {name!r} has {len(declared.shape.dim)} dimensions, but its shape was given as {tuple(sizes)}."
            )
        inputs[name] = helper.make_tensor_value_info(name, declared.elem_type, [int(size) for size in sizes])
    return list(inputs.values())


def _import(model: ModelProto, opset: int) -> Module:
    try:
        return dialect.import_onnx(model, opset)
    except Exception as error:  # TVM's importers raise every kind
        cause = [type(error).__name__, *filter(str.strip, str(error).splitlines())][-1].strip()
        still_open = [name for name, dims in open_dimensions(model).items() if None in dims]
        fix = (
            f"Many ops need fixed shapes: give those of {', '.join(map(repr, still_open))} in `shape`."
            if still_open
            else "Export the model without that op, or with another opset."
        )
        raise QuantizationError(f"TVM's ONNX importer failed ({cause}). {fix}") from error


def import_onnx(
    model: PathLike | ModelProto, shape: Mapping[str, Sequence[int]]
) -> tuple[Module, Sequence[Array] | None]:
    """The module and, for a model in the QDQ format, the scales of its weights."""
    loaded = load_onnx(model)
    from .folding import fold_constants

    opset = next((entry.version for entry in loaded.opset_import if entry.domain in ("", "ai.onnx")), 1)
    folded, weight_scales = fold_constants(loaded, _declared_inputs(loaded, shape))
    is_quantized = any(node.op_type == "QuantizeLinear" for node in folded.graph.node)
    return _import(folded, opset), weight_scales if is_quantized else None
