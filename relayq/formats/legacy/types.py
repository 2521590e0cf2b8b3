"""Migrates how saved models up to version 5, and quantized modules up to version 3, stated quantized types."""

from __future__ import annotations

import numpy as np

from ...aliases import Json
from ...ir.quantization import QuantType, Storage


def _storage_cast(attrs: Json) -> Json:
    scheme = attrs["scheme"]
    out_type = {
        "storage": [attrs["dtype"], scheme["bits"]],
        "block_shape": [1 if length > 1 else None for length in (scheme["scale"] or {"shape": ()})["shape"]],
        "scale": scheme["scale"] and {"array": scheme["scale"]},
        "zero_point": scheme["zero_point"],
    }
    return {"out_type": out_type, "lowest": attrs["lowest"]}


def migrated_graph(description: Json) -> Json:
    """Their "relayq.quantize" was only the storage cast. A weight's type goes, since no kernel needs it."""

    def migrated(entry: Json) -> Json:
        if entry["op"] == "relayq.quantize":
            return {**entry, "op": "relayq.storage_cast", "attrs": _storage_cast(entry["attrs"])}
        return {**entry, "quantization": None}

    return {**description, "nodes": list(map(migrated, description["nodes"]))}


def _input_type(fields: Json, position: int) -> QuantType:
    """Text in place of a scale or a zero point named the node that computed it."""
    storage, zero_point = Storage(fields["dtype"], fields["bits"]), fields["zero_point"]
    if not isinstance(fields["scale"], str):
        return QuantType.of(fields["scale"], zero_point, storage)
    # The second operand of a product is summed along its last axis but one.
    axes, group = fields["axes"], fields.get("group")
    blocks = (1, group) if group else tuple(None if x in axes else 1 for x in range(max(axes) + 1 + position))
    return QuantType(storage, blocks, None, None if isinstance(zero_point, str) else zero_point, fields.get("shares"))


def migrated_records(content: Json) -> list[Json]:
    """Returns the fields of each op's record, from a module's metadata with its arrays filled in."""
    records = []
    for record, mean in zip(content["ops"], content.get("input_means") or [None] * len(content["ops"]), strict=True):
        inputs = [_input_type(fields, position) for position, fields in enumerate(record["inputs"])]
        renamed = {"sums_range": "accumulator_range"}
        own = {renamed.get(key, key): value for key, value in record.items() if key != "weight_zero_point"}
        if inputs and inputs[0].group_size and own["weight_scale"].ndim == 3:
            # The layer itself now applies the scales of its groups.
            own["weight_scale"] = np.ones(())
        records.append({**own, "inputs": inputs, "input_mean": mean})
    return records
