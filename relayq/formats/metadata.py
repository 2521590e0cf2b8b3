"""What became of each op of a quantized module, in attributes that survive `tvm.ir.save_json`.

The report and the ONNX export are made from it. docs/formats.md describes it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..aliases import Json
from ..compat import Module, tensor
from ..errors import QuantizationError
from ..ir import Array
from ..ir.attributes import Decoder, encoded
from ..ir.quantization import QuantType
from .legacy.types import migrated_records

_KEY, _TABLES_KEY, _VERSION = "relayq", "relayq_tables", 5


@dataclass(frozen=True)
class OpRecord:
    """A layer's real result is `weight_scale` times that of its quantized op, plus `bias`."""

    name: str
    op: str
    precision: str
    reason: str
    macs: int
    inputs: Sequence[QuantType] = ()
    weight_scale: Array | None = None
    bias: Array | None = None
    accumulator_range: Array | None = None  # the least and the most of each channel's, on the calibration data
    input_mean: Array | None = None  # of each integer that the weights multiply, less the zero point
    sensitivity: float | None = None  # the factor by which noise in its result shows in the model's outputs
    note: str = ""  # why it has wider integers or another range than the options give
    input_range: Array | None = None  # the least and the most of each smoothed channel, if it is quantized dynamically


def attach(mod: Module, records: Sequence[OpRecord]) -> Module:
    """Arrays go into one tensor, which TVM leaves out when it prints the module."""
    tables, end = [np.zeros(1, "float32")], 1

    def store(array: Array) -> Json:
        nonlocal end
        tables.append(array.ravel().astype("float32"))
        end += array.size
        return {"start": end - array.size, "shape": array.shape}

    fields = [{key: encoded(value, store) for key, value in vars(record).items()} for record in records]
    text = json.dumps({"version": _VERSION, "ops": fields})
    return mod.with_attr(_KEY, text).with_attr(_TABLES_KEY, tensor(np.concatenate(tables)))


def without_records(mod: Module) -> Module:
    """A saved model has its report among its notes. Only a module from before version 4 needs its records to build."""
    return attach(mod, ()) if (version(mod) or 0) >= 4 else mod


def is_quantized(mod: Module) -> bool:
    return mod.attrs is not None and _KEY in mod.attrs


def version(mod: Module) -> int | None:
    """Returns the version of the module's format, if it is a quantized one."""
    return json.loads(str(mod.attrs[_KEY]))["version"] if is_quantized(mod) else None


def read(mod: Module) -> list[OpRecord]:
    content = json.loads(text := str(mod.attrs[_KEY]))
    if (number := content["version"]) > _VERSION:
        raise QuantizationError(f"The module was quantized by a newer relayq (format {number}). Upgrade relayq.")
    tables = mod.attrs[_TABLES_KEY].numpy().astype("float64")

    def load(entry: Json) -> Array:
        return tables[entry["start"] :][: math.prod(entry["shape"])].reshape(entry["shape"])

    if number < 4:
        records = migrated_records(json.loads(text, object_hook=lambda x: load(x) if "start" in x else x))
    else:
        records = list(map(Decoder(load).fields, content["ops"]))
    return [OpRecord(**fields) for fields in records]
