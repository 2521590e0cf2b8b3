"""What a quantized module says about itself, in attributes that survive `tvm.ir.save_json`.

Only `report` reads it. docs/formats.md describes it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.program import macs
from ..compat import tensor
from ..errors import QuantizationError
from ..graph import Array, Graph, Node, traits
from ..numerics.values import LayerWeights, Narrow
from .prepare import is_layer

_KEY, _TABLES_KEY, _VERSION = "relayq", "relayq_tables", 2


@dataclass(frozen=True)
class InputRecord:
    """A grid. With run-time ranges along `axes`, text names the node that computes the scale or the zero point."""

    scale: Array | str
    zero_point: int | str
    bits: int
    dtype: str
    axes: Sequence[int] = ()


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


def _input_record(x: Narrow) -> InputRecord:
    scale, zero_point = (getattr(part, "name", part) for part in (x.grid.scale, x.grid.zero_point))
    return InputRecord(scale, zero_point, x.grid.bits, x.grid.dtype, x.axes)  # type: ignore[arg-type]


def describe(graph: Graph, reasons: Mapping[Node, str], operands: Mapping[Node, Sequence[Any]]) -> list[OpRecord]:
    """A record for each layer, and for each other op that stays float."""
    records = []
    for node in graph.nodes:
        op = node.op_name + "_transpose" * node.attrs.get("transposed", False)
        count = macs(node) if node.op in traits.LAYERS else 0
        if node in reasons:
            records.append(OpRecord(node.name, op, node.dtype if node.is_tensor else "float", reasons[node], count))
        elif is_layer(node) and node in operands:
            inputs = [_input_record(x) for x in operands[node] if isinstance(x, Narrow)]
            weights: list[Any] = [(x.scale, x.bias) for x in operands[node] if isinstance(x, LayerWeights)] or [()]
            precision = f"int{inputs[0].bits}" if inputs else "custom"
            records.append(OpRecord(node.name, op, precision, "", count, inputs, *weights[0]))
    return records


def attach(mod: Any, records: Sequence[OpRecord]) -> Any:
    """Arrays go into one tensor, which TVM doesn't spell out when it prints the module."""
    tables = [np.zeros(1, "float32")]

    def encode(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return vars(value)
        tables.append(np.ravel(value).astype("float32"))
        return {"start": sum(map(len, tables[:-1])), "shape": value.shape}

    text = json.dumps({"version": _VERSION, "ops": records}, default=encode)
    return mod.with_attr(_KEY, text).with_attr(_TABLES_KEY, tensor(np.concatenate(tables)))


def is_quantized(mod: Any) -> bool:
    return mod.attrs is not None and _KEY in mod.attrs


def read(mod: Any) -> list[OpRecord]:
    text = str(mod.attrs[_KEY])
    if (version := json.loads(text)["version"]) > _VERSION:
        raise QuantizationError(f"The module was quantized by a newer relayq (format {version}). Upgrade relayq.")
    tables = mod.attrs[_TABLES_KEY].numpy().astype("float64")

    def decode(fields: dict[str, Any]) -> Any:
        if "start" in fields:
            return tables[fields["start"] :][: int(np.prod(fields["shape"]))].reshape(fields["shape"])
        return fields["ops"] if "ops" in fields else OpRecord(**fields) if "op" in fields else InputRecord(**fields)

    return json.loads(text, object_hook=decode)
