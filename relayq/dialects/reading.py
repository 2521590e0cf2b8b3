"""Holds what both readers share: plain attributes, bound parameters and nested results."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ..aliases import Untyped
from ..compat import Expr, TvmObject, tvm
from ..data.arrays import to_numpy
from ..errors import QuantizationError
from ..ir import Graph, Node, Symbol, TensorType, TupleType, dims, ops, traits
from ..ir.graph import Origin, Structure, unflatten
from ..ir.types import Type

# Tuples exist only while reading: the graph refers to their fields directly.
Value: TypeAlias = Node | tuple["Value", ...]

_CPU = 1  # in DLPack
_is_borrowing = contextvars.ContextVar("is_borrowing", default=False)


@contextlib.contextmanager
def borrowing_weights() -> Iterator[None]:
    """Read weights without copying them. The graph must not outlive the call that was given its module."""
    token = _is_borrowing.set(True)
    try:
        yield
    finally:
        _is_borrowing.reset(token)


def constant(tensor: TvmObject) -> Node:
    if not (_is_borrowing.get() and str(tensor.dtype) == "float32" and tensor.__dlpack_device__()[0] == _CPU):
        return ops.const(tensor.numpy())
    (shared := np.from_dlpack(tensor)).flags.writeable = False
    return ops.const(shared)


def plain(value: TvmObject) -> TvmObject:
    """Return a TVM attribute value as Python numbers, strings and tuples, as far as it is made of those."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, tvm.ir.Array | list | tuple):
        return tuple(map(plain, value))
    number = getattr(value, "value", None)
    return number if isinstance(number, int | float | str) else value


def flatten(value: Value | Sequence[Value]) -> list[Node]:
    return [value] if isinstance(value, Node) else [node for part in value for node in flatten(part)]


def structure_of(value: Value, start: int = 0) -> Structure:
    if isinstance(value, Node):
        return start
    parts = []
    for part in value:
        parts.append(structure_of(part, start))
        start += len(flatten(part))
    return tuple(parts)


def unpacked(node: Node) -> Value:
    if not isinstance(node.type, TupleType):
        return node
    return tuple(unpacked(ops.get_item(node, index)) for index in range(len(node.type.fields)))


def packed(value: Value) -> Node:
    return value if isinstance(value, Node) else ops.Tuple(tuple(map(packed, value)))


def on_flat_operands(
    rebuild: Callable[[list[Expr]], Expr], args: Sequence[Value], make_tuple: Callable[[list[Expr]], Expr]
) -> Callable[[Sequence[Expr]], Expr]:
    """Adapt `rebuild`, whose operands nest as `args` do, to the flat operands of an opaque node."""
    structure = structure_of(tuple(args))
    assert isinstance(structure, tuple)
    return lambda flat: rebuild([unflatten(part, flat, make_tuple) for part in structure])


def with_known_bounds(type_: Type, op: str, inputs: Sequence[Node]) -> Type:
    """Return an opaque op's result type, with a bound on each dimension that depends on data, if one is known."""
    if isinstance(type_, TupleType):
        return TupleType(tuple(with_known_bounds(field, op, inputs) for field in type_.fields))
    if type_ is None or not (op in traits.SELECTING and inputs[0].is_tensor):
        return type_
    most = dims.upper_bound(dims.product(inputs[0].shape))
    shape = (
        Symbol(most=most) if isinstance(x, Symbol) and x.name.startswith(dims.ANONYMOUS) else x for x in type_.shape
    )
    return replace(type_, shape=tuple(shape))


def choose(condition: Node, then: Value, otherwise: Value) -> Value | None:
    """Return an `if` for each tensor of the branches' results, or None if they hold anything else."""
    if condition.is_const:
        return then if condition.value.item() else otherwise
    if isinstance(then, Node) and isinstance(otherwise, Node):
        alike = then.is_tensor and otherwise.is_tensor and (then.rank, then.dtype) == (otherwise.rank, otherwise.dtype)
        return ops.If.of(condition, then, otherwise) if alike else None
    if isinstance(then, Node) or isinstance(otherwise, Node):
        return None
    fields = [choose(condition, *pair) for pair in zip(then, otherwise, strict=True)]
    return None if None in fields else tuple(field for field in fields if field is not None)


def _bind_fields(variable: Node, type_: TupleType, values: Untyped) -> Node:
    if len(values) != len(type_.fields):
        raise QuantizationError(
            f"params[{variable.name!r}] has {len(values)} arrays, but the model declares {len(type_.fields)}. "
            "Pass the params that were imported with this model."
        )
    fields = (ops.Var((), declared=field, name=f"{variable.name}[{n}]") for n, field in enumerate(type_.fields))
    return ops.Tuple(tuple(bind(field, {field.name: value}) for field, value in zip(fields, values, strict=True)))


def bind(variable: Node, params: Mapping[str, object]) -> Node:
    """Return the constant that `params` gives for an input, or else the input itself."""
    if variable.name not in params:
        return variable
    if isinstance(variable.type, TupleType):
        return _bind_fields(variable, variable.type, params[variable.name])
    value = to_numpy(params[variable.name], f"params[{variable.name!r}]")
    if not isinstance(variable.type, TensorType):
        return ops.const(value, name=variable.name)
    if variable.is_static and value.shape != variable.shape:
        raise QuantizationError(
            f"params[{variable.name!r}] has shape {value.shape}, but the model declares {variable.shape}. "
            "Pass the params that were imported with this model."
        )
    return ops.const(value, variable.dtype, variable.name)


def check_params(params: Untyped) -> Mapping[str, object]:
    if params is not None and not hasattr(params, "items"):
        raise TypeError(
            f"`params` must map names to arrays, but it is a {type(params).__name__}. "
            "If this is the calibration data, pass it as `dataset=`."
        )
    return {str(name): value for name, value in (params or {}).items()}


def to_graph(bound: Sequence[Node], result: Value, origin: Origin, effects: Sequence[Node] = ()) -> Graph:
    inputs = tuple(node for node in bound if isinstance(node, ops.Var))
    return Graph(inputs, (*flatten(result), *effects), structure_of(result), origin)
