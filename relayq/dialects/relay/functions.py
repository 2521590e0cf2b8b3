"""Copies Relay modules, infers their types, and finds which of their functions are in use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tvm import relay

from ...compat import own_pass_context, tvm
from ...errors import QuantizationError


def with_functions(mod: Any, functions: Mapping[Any, Any]) -> Any:
    """Return a new module, with the types and attributes of `mod`."""
    return tvm.IRModule(dict(functions), mod.type_definitions, mod.attrs)


def replaced(mod: Any, name: str, function: Any) -> Any:
    return with_functions(mod, {var: function if var.name_hint == name else old for var, old in mod.functions.items()})


def returning(function: Any, type_: Any) -> Any:
    """Give a function its return type, without which a call of it can't be checked."""
    return relay.Function(function.params, function.body, type_, attrs=function.attrs)


def typed(mod: Any) -> Any:
    with own_pass_context():
        try:
            # InferType updates its argument in place, so it gets a copy.
            return relay.transform.InferType()(mod.clone())
        except tvm.error.TVMError as error:
            raise QuantizationError(
                "The module doesn't pass Relay's type check; TVM's diagnostics are above."
            ) from error


def parts(expr: Any, kind: type) -> list[Any]:
    """Return the subexpressions of that class."""
    found: list[Any] = []
    relay.analysis.post_order_visit(expr, found.append)
    return [x for x in found if isinstance(x, kind)]


def callees(expr: Any) -> set[str]:
    """Return the names of the global functions that `expr` mentions."""
    return set() if isinstance(expr, tvm.tir.PrimFunc) else {x.name_hint for x in parts(expr, relay.GlobalVar)}


def reached(mod: Any, roots: Iterable[str]) -> set[str]:
    found, waiting = set[str](), list(roots)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += callees(mod[name])
    return found


def only(mod: Any, names: Iterable[str]) -> Any:
    return with_functions(mod, {mod.get_global_var(name): mod[name] for name in names})


def _has_data_type(type_: Any) -> bool:
    if isinstance(type_, relay.TupleType):
        return any(map(_has_data_type, type_.fields))
    return isinstance(type_, tvm.ir.TypeCall | tvm.ir.GlobalTypeVar)


def _is_of_the_prelude(function: Any) -> bool:
    """Return whether it is from Relay's prelude, whose functions are generic or use its data types."""
    if not isinstance(function, relay.Function):
        return False
    signature = [*(x.type_annotation for x in function.params), function.ret_type]
    return bool(function.type_params) or any(map(_has_data_type, signature))


def own_copy(mod: Any) -> Any:
    """Copy a module without the prelude's unused functions, whose types take seconds to infer.

    InferType writes each function's type into its GlobalVar, so those can't be the caller's.
    """
    roots = [var.name_hint for var, x in mod.functions.items() if var.name_hint == "main" or not _is_of_the_prelude(x)]
    mod = only(mod, reached(mod, roots)) if roots else mod
    if any(map(callees, mod.functions.values())):
        return tvm.ir.load_json(tvm.ir.save_json(mod))
    return with_functions(mod, {relay.GlobalVar(var.name_hint): function for var, function in mod.functions.items()})
