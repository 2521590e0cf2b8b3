"""Finds the values of a Relax function's parameters, in each form that its front ends give them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relax
from tvm.relax.frontend.nn import Parameter

from ...errors import QuantizationError
from ..reading import check_params


def _weights(function: Any, count: int) -> list[Any]:
    """Return the parameters after the inputs. With no `num_input`, the last `count`."""
    return list(function.params)[int(function.attrs.get("num_input", len(function.params) - count)) :]


def _is_packed(weights: Sequence[Any]) -> bool:
    return len(weights) == 1 and isinstance(weights[0].ty, relax.TupleType)


def _by_position(function: Any, values: Sequence[Any]) -> dict[str, Any]:
    weights = _weights(function, len(values))
    if _is_packed(weights):
        return {weights[0].name: list(values)}
    # The TFLite front end lists weights that it has also made constants, and then has no parameters for them.
    if weights and len(weights) != len(values):
        raise QuantizationError(
            f"`params` lists {len(values)} arrays, but the model has {len(weights)} weights. Give them by name. "
            "If this is the calibration data, pass it as `dataset=`."
        )
    return {var.name: value for var, value in zip(weights, values, strict=False)}


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _field_names(function: Any) -> list[str]:
    """`nn.Module` names each field of its packed parameters where it unpacks them."""
    [packed] = _weights(function, 0)
    bindings = (x for block in function.body.blocks for x in block.bindings if isinstance(x.value, relax.TupleGetItem))
    names = {x.value.index: _identifier(x.var.name) for x in bindings if x.value.tuple_value.same_as(packed)}
    return [name for _, name in sorted(names.items())]


def _packed(mod: Any, given: Mapping[str, Any]) -> list[Any]:
    """Every method takes the same fields. Only the first has their names with no number after them."""
    methods = (x for x in mod.functions.values() if isinstance(x, relax.Function) and _is_packed(_weights(x, 0)))
    names = min(map(_field_names, methods), key=lambda names: (-len(names), len("".join(names))))
    for name in (name for name in names if name not in given):
        raise QuantizationError(f"`params` lacks {name!r} of the packed ones. Give every weight, by name or as a list.")
    return [given[name] for name in names]


def _from_export(pairs: Sequence[Any]) -> dict[str, Any]:
    """Read the parameters that `nn.Module.export_tvm` returns beside the module."""
    for name in (name for name, value in pairs if getattr(value, "data", value) is None):
        raise QuantizationError(f"The parameter {name!r} has no data. Load the weights before you export the model.")
    return {name: value.data if isinstance(value, Parameter) else value for name, value in pairs}


def by_name(mod: Any, name: str, params: Any) -> Mapping[str, Any]:
    """Return the weights by name, from a dict, a list, `detach_params`, or the function's own attributes."""
    function = mod[name]
    listed = function.attrs.get("params")
    if hasattr(params, "get") and isinstance(params.get(name), list | tuple):
        listed, params = params[name], None
    elif isinstance(params, list | tuple) and params and "num_input" in function.attrs:
        if all(isinstance(x, tuple) and isinstance(x[0], str) for x in params):
            params = _from_export(params)
        elif _weights(function, 0):
            listed, params = params, None
    named, weights = check_params(params), _weights(function, 0)
    by_identifier = {_identifier(key): value for key, value in named.items()}
    if named and _is_packed(weights) and weights[0].name not in named:
        return {**named, weights[0].name: _packed(mod, by_identifier)}
    renamed = {var.name: by_identifier[var.name] for var in weights if var.name in by_identifier}
    return {**(_by_position(function, listed) if listed else {}), **renamed, **named}
