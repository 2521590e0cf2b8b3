"""Keeps the names of a model's outputs in an attribute of the module, since neither dialect has any."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from ..aliases import Json
from ..compat import Module
from ..ir.names import Names

_KEY = "relayq_outputs"


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    return list(map(Names(taken).new, names))


def attach(mod: Module, names: Sequence[str]) -> Module:
    return mod.with_attr(_KEY, json.dumps(distinct(names)))


def as_notes(mod: Module, entry_point: str) -> Json:
    """Some of Relay's own importers name the outputs too."""
    if _KEY in (mod.attrs or ()):
        return {"outputs": json.loads(str(mod.attrs[_KEY]))}
    attrs = mod[entry_point].attrs or {}
    return {"outputs": distinct(map(str, attrs["output_tensor_names"]))} if "output_tensor_names" in attrs else {}


def from_notes(notes: Json, count: int) -> list[str]:
    """Return the outputs' names. They are numbered if they have none, or if the module's outputs have changed."""
    names = notes.get("outputs", ())
    return list(names) if len(names) == count else [f"output{number}" for number in range(count)]
