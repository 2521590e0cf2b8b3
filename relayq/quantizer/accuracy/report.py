"""Defines the report, which says what became of each layer, and what that cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ...aliases import Json
from ...errors import QuantizationError, suggestion
from ...files import PathLike, replacing
from ...formats.metadata import OpRecord
from ...tables import cell, json_text, text_table
from . import page

_VERSION = 2
_HEADER = ("layer", "op", "precision", "scale", "clipped", "own dB", "accumulated dB", "MACs", "ms", "why")
_TEXT_COLUMNS = (0, 1, 2, 9)
# An exact result has an infinite SQNR, which JSON can't hold.
EXACT_DB = 999.0


@dataclass(frozen=True)
class Layer:
    """Describes a layer, or another op that stays float. What wasn't measured, or doesn't apply, is None."""

    name: str
    op: str
    precision: str
    reason: str  # why it stays float
    scale: float | None  # of its input, the largest if channels differ; None if it is computed at run time
    mac_share: float
    clipped_share: float | None = None  # of its input's values
    own_db: float | None = None  # its SQNR on the float model's input
    accumulated_db: float | None = None  # its SQNR in the quantized model
    ms: float | None = None
    note: str = ""  # why it has wider integers or another range than the options give


def _cells(layer: Layer) -> list[str]:
    scale = "run time" if layer.scale is None and layer.precision.startswith("int") else cell(layer.scale, ".3g")
    errors = cell(layer.clipped_share, ".3%"), cell(layer.own_db, ".1f"), cell(layer.accumulated_db, ".1f")
    costs = cell(layer.mac_share or None, ".1%"), cell(layer.ms, ".3f")
    return [layer.name, layer.op, layer.precision, scale, *errors, *costs, layer.reason or layer.note]


def finite_db(db: float) -> float:
    return math.copysign(min(abs(db), EXACT_DB), db)


@dataclass(frozen=True, repr=False)
class Report:
    """Lists each layer's precision and error. Print it, show it in a notebook, or save it. Index it by layer name."""

    layers: tuple[Layer, ...]
    output_db: float | None = None

    @staticmethod
    def _of(records: Sequence[OpRecord]) -> Report:
        total = sum(record.macs for record in records) or 1

        def layer(record: OpRecord) -> Layer:
            scales = [float(x.static_scale.max()) for x in record.inputs[:1] if x.is_static]
            scale = scales[0] if scales else None
            return Layer(
                record.name, record.op, record.precision, record.reason, scale, record.macs / total, note=record.note
            )

        return Report(tuple(map(layer, records)))

    @staticmethod
    def _from_dict(fields: Json) -> Report:
        return Report(tuple(Layer(**layer) for layer in fields["layers"]), fields["output_db"])

    def _as_dict(self) -> Json:
        return {"version": _VERSION, **asdict(self)}

    def __getitem__(self, name: str) -> Layer:
        by_name = {layer.name: layer for layer in self.layers}
        if name not in by_name:
            raise KeyError(f"The report has no layer {name!r}.{suggestion(str(name), by_name)}")
        return by_name[name]

    def worst(self, count: int = 5) -> list[Layer]:
        """Return the layers that add the most error themselves, the worst first."""
        if self.output_db is None:
            raise QuantizationError("Errors were not measured. Call `report(qmod, mod, params, dataset)`.")
        return sorted((x for x in self.layers if x.own_db is not None), key=lambda x: x.own_db or 0)[:count]

    def _summary(self) -> str:
        fraction = sum(layer.mac_share for layer in self.layers if not layer.reason)
        text = f"{fraction:.1%} of the multiply-adds are quantized."
        if self.output_db is None:
            return text
        worst = ", ".join(f"{layer.name!r} ({layer.own_db:.1f} dB)" for layer in self.worst(3))
        return f"{text} The output's SQNR is {self.output_db:.1f} dB." + (worst and f" The most error is in {worst}.")

    def __repr__(self) -> str:
        return f"{text_table(_HEADER, list(map(_cells, self.layers)), _TEXT_COLUMNS)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        layers = [layer for layer in self.layers if layer.mac_share]
        names = [layer.name for layer in layers]
        errors = {"own": [x.own_db for x in layers], "accumulated": [x.accumulated_db for x in layers]}
        plots = [page.plot("SQNR by layer, in dB", names, errors, highest=80)] if self.output_db is not None else []
        plots.append(page.plot("Share of the multiply-adds, in %", names, {"": [100 * x.mac_share for x in layers]}))
        return page.section(self._summary(), plots, _HEADER, list(map(_cells, self.layers)), _TEXT_COLUMNS)

    def to_json(self, path: PathLike | None = None) -> str:
        """Return the report as JSON, and also write it to `path` if that is given."""
        return _written(json_text(self._as_dict()), path)

    def to_html(self, path: PathLike | None = None) -> str:
        """Return a page that needs no other file, and also write it to `path` if that is given."""
        return _written(page.document("relayq report", self._repr_html_()), path)


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        with replacing(path) as file:
            file.write(text.encode())
    return text
