"""An op's attributes as JSON, which means the same on every TVM. The caller stores the arrays among them."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..aliases import Array, Json
from . import dims
from .quantization import QuantType, Storage

# These turn an array into what stands for it in the JSON, and back.
StoreArray = Callable[[Array], Json]
LoadArray = Callable[[Json], Array]


def encoded(value: object, store: StoreArray) -> Json:
    match value:
        case range():
            return {"range": [int(value.start), int(value.stop), int(value.step)]}
        case dims.Symbol(name, most):
            return {"symbol": name, **({} if most is None else {"most": most})}
        case dims.Binary(op, left, right):
            return {"op": op, "of": encoded((left, right), store)}
        case QuantType(storage):
            fields = {key: encoded(field, store) for key, field in vars(value).items()}
            return {**fields, "storage": [storage.dtype, storage.bits]}
        case np.ndarray():
            return {"array": store(value)}
        case tuple() | list():
            return [encoded(part, store) for part in value]
    return value.item() if isinstance(value, np.generic) else value


class Decoder:
    """It is the inverse of `encoded`."""

    def __init__(self, load: LoadArray, simplifies: bool = True) -> None:
        self._load, self._combine = load, dims.combine if simplifies else dims.Binary
        # Anonymous symbols get new names, since theirs are unique only within the process that made them.
        self._anonymous = collections.defaultdict[str, dims.Symbol](dims.Symbol)

    def __call__(self, value: Json) -> Json:
        match value:
            case {"range": bounds}:
                return range(*bounds)
            case {"symbol": dims.ANONYMOUS}:
                return dims.Symbol()
            case {"symbol": name}:
                symbol = self._anonymous[name] if name.startswith(dims.ANONYMOUS) else dims.Symbol(name)
                return replace(symbol, most=value.get("most"))
            case {"op": op, "of": operands}:
                return self._combine(op, *self(operands))
            case {"storage": storage}:
                return QuantType(**{**self.fields(value), "storage": Storage(*storage)})
            case {"array": entry}:
                return self._load(entry)
        return tuple(map(self, value)) if isinstance(value, list) else value

    def fields(self, record: Json) -> Json:
        return {key: self(value) for key, value in record.items()}
