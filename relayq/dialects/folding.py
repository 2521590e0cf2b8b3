"""Evaluates ops that have no canonical form on constants. Exporters compute shapes, masks and positions with these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..compat import TvmObject
from ..ir import Array, Node, ops

Attrs = Mapping[str, TvmObject]


def _arange(attrs: Attrs, *values: Array) -> Array | None:
    bounds = values or [attrs["start"], attrs["stop"], attrs["step"]]
    # The rounding of float steps is TVM's business.
    return np.arange(*bounds) if all(np.asarray(bound).dtype.kind == "i" for bound in bounds) else None


def _product(attrs: Attrs, x: Array) -> Array | None:
    is_plain = not attrs.get("exclude") and attrs["axis"] != ()
    return np.prod(x, attrs["axis"], keepdims=bool(attrs["keepdims"])) if is_plain else None


def _places(attrs: Attrs, indices: Array) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[attrs["axis"]] = indices
    return tuple(places)


def _scatter(attrs: Attrs, x: Array, indices: Array, updates: Array) -> Array | None:
    if attrs["reduction"] != "update":
        return None
    result = x.copy()
    result[_places(attrs, indices)] = updates
    return result


_FOLDS: dict[str, Callable[..., Array | None]] = {
    "arange": _arange,
    "floor_divide": lambda _, x, y: x // y,
    "floor_mod": lambda _, x, y: x % y,
    "gather": lambda attrs, x, indices: x[_places(attrs, indices)],
    "gather_elements": lambda attrs, x, indices: x[_places(attrs, indices)],
    "isnan": lambda _, x: np.isnan(x),
    "prod": _product,
    "scatter_elements": _scatter,
}


def fold(op: str, args: Sequence[Node], attrs: Attrs, dtype: str) -> Node | None:
    if op not in _FOLDS or not all(arg.is_const for arg in args):
        return None
    value = _FOLDS[op](attrs, *(arg.value for arg in args))
    return None if value is None else ops.const(value, dtype)
