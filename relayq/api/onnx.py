"""Implements `from_onnx` and `to_onnx`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from ..compat import Module
from ..dialects import dialect
from ..dialects.dynamic_ops import with_shape_ops
from ..errors import QuantizationError, Unsupported, require
from ..files import PathLike
from ..formats import metadata, onnx_metadata, output_names
from ..formats.quantized import with_whole_ops
from ..garbage import fewer_collections
from ..ir import Array, Mismatch
from ..quantizer import given_groups, qdq

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(
    model: PathLike | ModelProto, shape: Mapping[str, Sequence[int]] | None = None, outputs: Sequence[str] | None = None
) -> tuple[Module, dict[str, Array]]:
    """Import an ONNX file or `onnx.ModelProto` as `(mod, params)` in the installed TVM's dialect.

    `shape` fixes the shapes of inputs, by name; dimensions that it leaves dynamic stay symbolic.
    An input that has a default value becomes that constant, unless `shape` names it.
    `outputs` cuts the model at the tensors that it names, and drops the inputs that those don't need.
    The weights are bound in `mod`, so `params` is empty. A model that is already quantized comes out so, with its
    own scales, ready for `build`.
    """
    require("onnx")
    from ..frontends.onnx.importer import import_onnx

    with fewer_collections():
        mod, given = import_onnx(model, shape or {}, outputs)
    if given.has_quantized_activations or given.has_integer_layers:
        graph = dialect.read(mod)
        return qdq.adopt(given_groups.in_float(graph) if given.has_grouped_layers else graph, given.weight_scales), {}
    return given_groups.adopt(dialect.read(mod)) if given.has_grouped_layers else mod, {}


def _not_in_onnx(cause: str) -> QuantizationError:
    return QuantizationError(
        f"The model has {cause}, which relayq can't write as ONNX. Cut that part off before you quantize."
    )


def to_onnx(qmod: Module, symmetric: bool = False) -> ModelProto:
    """Convert a result of `quantize` to a standard ONNX model in QDQ form, with the same quantized weights.

    Activations are uint8, as ONNX Runtime and OpenVINO want them on a CPU. With `symmetric`, they are int8 with a
    zero point of 0, as TensorRT requires.
    """
    require("onnx")
    from ..exporters.onnx.writer import write_model

    if not metadata.is_quantized(qmod := dialect.as_module(qmod)):
        raise QuantizationError("to_onnx takes the result of `relayq.quantize`, but this module is not one.")
    if isinstance(read := with_shape_ops(dialect.read(qmod)), Mismatch):
        raise _not_in_onnx(read.reason)
    try:
        graph = with_whole_ops(read)
        names = output_names.from_notes(output_names.as_notes(qmod, dialect.entry_point(qmod)), len(graph.outputs))
        taken = (x.name for x in graph.inputs)
        model = write_model(graph, output_names.distinct(names, taken), metadata.read(qmod), symmetric)
    except Unsupported as cause:
        raise _not_in_onnx(str(cause)) from None
    model.MergeFrom(type(model)(**onnx_metadata.properties(qmod)))
    return model


def as_exported(qmod: Module, symmetric: bool) -> Module:
    """Return a module that rounds wherever the ONNX file of `qmod` does, so that it has that file's accuracy."""
    return from_onnx(to_onnx(qmod, symmetric))[0]


def metadata_props(path: PathLike) -> dict[str, str]:
    require("onnx")
    from ..frontends.onnx import files

    return {x.key: x.value for x in files.load_onnx(path)[0].metadata_props}


def dynamic_dimensions(model: PathLike | ModelProto, named: Collection[str] = ()) -> dict[str, list[int | None]]:
    """Return each input's shape, with None where it is dynamic. One with a default is left out, unless `named`."""
    require("onnx")
    from ..frontends.onnx import files, importer

    return importer.dynamic_dimensions(files.load_onnx(model)[0], named)
