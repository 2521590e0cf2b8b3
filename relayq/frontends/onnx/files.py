"""Opens an ONNX file, and reads its tensors. Large ones are read only when they are needed."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, numpy_helper

from ...errors import QuantizationError
from ...ir import Array, Node, TensorType, ops
from ...ir.weight_types import weight_type

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# By ONNX's name for each type, the dtype that holds it in the graph.
HELD_AS = {
    **{name: name for name in ("bool", *_INTEGERS)},
    **dict.fromkeys(("float", "float16", "bfloat16"), "float32"),
    "double": "float64",
    "int4": "int8",
    "uint4": "uint8",
}
_STORED_AS = {"float16": "float16", "bfloat16": "uint16", "int4": "uint8"}
_READ_AT_ONCE = 1024  # elements


def load_onnx(source: object) -> tuple[onnx.ModelProto, Path | None]:
    """Return the model, and the path of its file, if it came from one."""
    if isinstance(source, onnx.ModelProto):
        return source, None
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected the path of an ONNX file or an onnx.ModelProto, but got {type(source).__name__}.")
    try:
        model = onnx.load(os.fspath(source), "protobuf", load_external_data=False)
    except DecodeError:
        raise QuantizationError(f"{source} is not an ONNX model, or is cut short. Export or copy it again.") from None
    if not model.graph.output:
        raise QuantizationError(f"{source} holds no ONNX graph. Export or copy it again.")
    return model, Path(source)


def type_name(code: int) -> str:
    name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"
    if name not in HELD_AS:
        raise ValueError(f"relayq has no tensors of {name}")
    return name


def _is_external(proto: TensorProto) -> bool:
    """`onnx.save` writes the file, and until then a tensor that is meant for it still holds its data."""
    return proto.data_location == TensorProto.EXTERNAL and not proto.HasField("raw_data")


def has_external_data(part: object) -> bool:
    """Return whether any tensor in this part of a model, such as a node and its subgraphs, has external data."""
    if isinstance(part, TensorProto):
        return part.data_location == TensorProto.EXTERNAL
    if isinstance(part, Message):
        return any(has_external_data(value) for field, value in part.ListFields() if field.message_type)
    return isinstance(part, Iterable) and any(map(has_external_data, part))


def _place(proto: TensorProto, model_path: Path | None, size: int) -> tuple[Path, int]:
    """Return the file and the offset of external data."""
    fields = {entry.key: entry.value for entry in proto.external_data}
    location, offset = Path(fields.get("location", "")), int(fields.get("offset", 0))
    if model_path is None:
        raise QuantizationError(
            f"The model keeps its weights in another file, {location}, and a ModelProto doesn't know its folder. "
            "Give `from_onnx` the model's path, or load the model with its external data."
        )
    path, problem = model_path.parent / location, ""
    target = Path(os.path.realpath(path))
    # In Hugging Face's cache, the model and its data are both links into one folder of blobs.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if location.is_absolute() or ".." in location.parts:
        problem = "is outside the model's folder"
    elif not any(map(target.is_relative_to, folders)):
        problem = f"is a link to {target}, outside the model's folder"
    elif not target.is_file():
        problem = "is missing"
    elif offset < 0 or target.stat().st_size < offset + size:
        problem = "is cut short"
    if problem:
        raise QuantizationError(
            f"The model keeps its weights in another file, and {path} {problem}. "
            "Put a whole copy of that file beside the model."
        )
    return target, offset


def _widened(stored: Array, kind: str, shape: tuple[int, ...]) -> Array:
    if kind == "bfloat16":
        stored = (stored.astype("uint32") << 16).view("float32")
    elif kind.endswith("int4"):
        stored = weight_type(4).unpack(stored, HELD_AS[kind])[: math.prod(shape)]
    return stored.astype(HELD_AS[kind], copy=False).reshape(shape)


def _in_the_model(proto: TensorProto, kind: str) -> Array:
    dtype = _STORED_AS.get(kind, HELD_AS[kind])
    if proto.HasField("raw_data"):
        return np.frombuffer(proto.raw_data, dtype)
    if kind in _STORED_AS or kind == "uint4":
        return np.array(proto.int32_data).astype(f"uint{8 * np.dtype(dtype).itemsize}").view(dtype)
    return numpy_helper.to_array(proto)


def constant(proto: TensorProto, model_path: Path | None) -> Node:
    kind, shape = type_name(proto.data_type), tuple(proto.dims)
    count, dtype = math.prod(shape), np.dtype(_STORED_AS.get(kind, HELD_AS[kind]))
    read = functools.partial(_in_the_model, proto, kind)
    if _is_external(proto):
        stored = (count + 1) // 2 if kind.endswith("int4") else count
        path, offset = _place(proto, model_path, stored * dtype.itemsize)
        read = functools.partial(np.fromfile, path, dtype, stored, offset=offset)

    def fetch() -> Array:
        return _widened(read(), kind, shape)

    if count <= _READ_AT_ONCE:
        return ops.const(fetch())
    return ops.Constant((), declared=TensorType(shape, HELD_AS[kind]), fetch=fetch, on_demand=True)


def sparse_constant(proto: onnx.SparseTensorProto, model_path: Path | None) -> Node:
    values, places = (constant(part, model_path).value for part in (proto.values, proto.indices))
    dense = np.zeros(tuple(proto.dims), values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    return ops.const(dense)
