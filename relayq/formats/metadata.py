"""What a quantized module says about itself, in attributes that survive `tvm.ir.save_json`.

Only `report` and `to_onnx` read it. docs/formats.md describes it.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..aliases import Json
from ..compat import Module, tensor
from ..errors import QuantizationError
from ..ir import Array

_KEY, _TABLES_KEY, _VERSION = "relayq", "relayq_tables", 3


@dataclass(frozen=True)
class InputRecord:
    """A grid. With run-time ranges along `axes`, text names the node that computes the scale or the zero point."""

    scale: Array | str
    zero_point: int | str
    bits: int
    dtype: str
    axes: Sequence[int] = ()
    shares: Array | None = None  # of a run-time scale, by channel
    group: int = 0  # the elements of a row that share a run-time scale, if not all do


@dataclass(frozen=True)
class OpRecord:
    name: str
    op: str
    precision: str
    reason: str
    macs: int
    inputs: Sequence[InputRecord] = ()
    weight_scale: Array | None = None
    bias: Array | None = None
    weight_zero_point: Array | None = None
    sums_range: Array | None = None  # the least and the most of each channel's, on the calibration data
    input_mean: Array | None = None  # of each element that the weights multiply, in steps from the zero point


def attach(mod: Module, records: Sequence[OpRecord]) -> Module:
    """Arrays go into one tensor, which TVM doesn't spell out when it prints the module."""
    tables = [np.zeros(1, "float32")]

    def encode(value: object) -> Json:
        if not isinstance(value, np.ndarray | np.generic):
            return {key: x for key, x in vars(value).items() if key != "input_mean"}
        tables.append(np.ravel(value).astype("float32"))
        return {"start": sum(map(len, tables[:-1])), "shape": value.shape}

    # Earlier releases refuse a field of an op that they don't know, and ignore one beside the ops.
    means = [record.input_mean for record in records]
    text = json.dumps({"version": _VERSION, "ops": records, "input_means": means}, default=encode)
    return mod.with_attr(_KEY, text).with_attr(_TABLES_KEY, tensor(np.concatenate(tables)))


def is_quantized(mod: Module) -> bool:
    return mod.attrs is not None and _KEY in mod.attrs


def version(mod: Module) -> int | None:
    """The module's format, if it is a quantized one."""
    return json.loads(str(mod.attrs[_KEY]))["version"] if is_quantized(mod) else None


def read(mod: Module) -> list[OpRecord]:
    text = str(mod.attrs[_KEY])
    if (number := json.loads(text)["version"]) > _VERSION:
        raise QuantizationError(f"The module was quantized by a newer relayq (format {number}). Upgrade relayq.")
    tables = mod.attrs[_TABLES_KEY].numpy().astype("float64")

    def decode(fields: Json) -> object:
        if "start" in fields:
            return tables[fields["start"] :][: int(np.prod(fields["shape"]))].reshape(fields["shape"])
        if "ops" in fields:
            pairs = itertools.zip_longest(fields["ops"], fields.get("input_means", ()))
            return [replace(record, input_mean=mean) for record, mean in pairs]
        return OpRecord(**fields) if "op" in fields else InputRecord(**fields)

    return json.loads(text, object_hook=decode)
