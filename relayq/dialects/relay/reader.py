"""Relay to graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relay

from ...compat import own_pass_context, tvm
from ...ir import Graph, Node, Symbol, TensorType, TupleType, ops, traits
from ...ir.graph import Origin, unflatten
from ...ir.types import BYTE_DTYPES, Type, is_static
from ..canonical import DialectCall, canonicalize
from ..interface import LOOP_BODY
from ..quantized_ops import OpReader, without_label
from ..reading import (
    Value,
    bind,
    check_params,
    choose,
    constant,
    flatten,
    on_flat_operands,
    plain,
    structure_of,
    to_graph,
    unpacked,
    with_known_bounds,
)
from . import mark, writer

# So that weights which layers share are copied once.
_narrow_constants: weakref.WeakKeyDictionary[Node, Node | None] = weakref.WeakKeyDictionary()


def read_type(type_: Any, name: str = "") -> Type:
    """Relay's `Any` says nothing of a dimension, so each is a symbol of its own. An input's take its `name`."""
    if isinstance(type_, relay.TensorType):
        dims = enumerate(plain(type_.shape))
        return TensorType(
            tuple(dim if isinstance(dim, int) else Symbol(f"{name}[{n}]") if name else Symbol() for n, dim in dims),
            type_.dtype,
        )
    return TupleType(tuple(map(read_type, type_.fields))) if isinstance(type_, relay.TupleType) else None


def _label(expr: Any) -> str:
    span = expr.span
    while isinstance(span, tvm.ir.SequentialSpan):
        span = span.spans[0]
    return str(span.source_name.name) if span is not None and span.source_name is not None else ""


def _name(expr: Any) -> str:
    return without_label(_label(expr))


def _is_closure(let: Any) -> bool:
    return isinstance(let.value, relay.Function) and let.body == let.var


def _as_bytes(x: Node) -> Node | None:
    if x.dtype != writer.WIDE:
        return None
    if x.is_const:
        if x not in _narrow_constants:
            narrow = (ops.const(x.value, dtype) for dtype in ("int8", "uint8"))
            _narrow_constants[x] = next((each for each in narrow if np.array_equal(each.value, x.value)), None)
        return _narrow_constants[x]
    if isinstance(x, ops.Transpose) and (source := _as_bytes(x.inputs[0])):
        # ConvertLayout puts one between a cast and its layer.
        return x.with_inputs([source])
    return x.inputs[0] if isinstance(x, ops.Cast) and x.inputs[0].dtype in BYTE_DTYPES else None


def _narrowed(operands: list[Node]) -> list[Node]:
    """A layer's operands from before the writer widened them."""
    narrow = list(filter(None, map(_as_bytes, operands)))
    if len(narrow) == len(operands):
        return narrow
    # Beside 16-bit data, only the weights were widened.
    weights = _as_bytes(operands[-1])
    return [*operands[:-1], weights] if weights and weights.is_const and weights.dtype == "int8" else operands


class Reader:
    """Reads one function body. Relay graphs are deep, so it keeps its own stack."""

    def __init__(self, mod: Any, values: dict[Any, Value], callers: tuple[Any, ...] = ()) -> None:
        self.mod = mod
        self.values = values
        self.callers = callers
        self.whole = OpReader(mod)

    def read(self, root: Any) -> Value:
        stack = [root]
        while stack:
            expr = stack[-1]
            missing = None if expr in self.values else self._first_unread(expr)
            if missing is not None:
                stack.append(missing)
                continue
            if expr not in self.values:
                self.values[expr] = self._convert(expr)
            stack.pop()
        return self.values[root]

    def _first_unread(self, expr: Any) -> Any:
        if isinstance(expr, relay.Let) and not _is_closure(expr):
            if isinstance(expr.value, relay.Function) and expr.value not in self.values:
                # It may call itself, so it keeps its own `let`. What follows it is read like any other code.
                self.values[expr.value] = self._convert(relay.Let(expr.var, expr.value, expr.var))
            if expr.value in self.values:
                self.values[expr.var] = self.values[expr.value]
            children = [expr.value, expr.body]
        elif isinstance(expr, relay.Call):
            children = expr.args
        elif isinstance(expr, relay.Tuple):
            children = expr.fields
        elif isinstance(expr, relay.TupleGetItem):
            children = [expr.tuple_value]
        elif isinstance(expr, relay.If):
            children = [expr.cond, expr.true_branch, expr.false_branch]
        else:
            children = []
        return next((child for child in children if child not in self.values), None)

    def _convert(self, expr: Any) -> Value:
        values = self.values
        if isinstance(expr, relay.Constant):
            return constant(expr.data)
        if isinstance(expr, relay.Tuple):
            return tuple(values[field] for field in expr.fields)
        if isinstance(expr, relay.TupleGetItem):
            return values[expr.tuple_value][expr.index]  # type: ignore[index]
        if isinstance(expr, relay.Let) and not _is_closure(expr):
            return values[expr.body]
        if isinstance(expr, relay.Call):
            whole = self.whole.read(_label(expr), expr, writer.parts, values.__getitem__)
            return whole or self._call(expr, [values[arg] for arg in expr.args])
        if isinstance(expr, relay.If):
            [condition] = flatten(values[expr.cond])
            chosen = choose(condition, values[expr.true_branch], values[expr.false_branch])
            if chosen is not None:
                return chosen
        free = list(relay.analysis.free_vars(expr))
        return opaque(
            type(expr).__name__.lower(),
            [values[variable] for variable in free],
            lambda args: relay.bind(expr, dict(zip(free, args, strict=True))),
            expr,
        )

    def _call(self, call: Any, args: list[Value]) -> Value:
        op, attrs = call.op, call.attrs
        if isinstance(op, tvm.ir.Op):
            if (op.name == mark.OP and mark.is_mark(attrs)) or mark.hides_a_layout(call):
                return args[0]
            if (fixed := self._with_static_type(call, args)) is not None:
                return fixed
            fields = {} if attrs is None else {str(key): plain(attrs[key]) for key in attrs.keys()}  # noqa: SIM118
            operands = _narrowed(flatten(args)) if op.name in ops.Layer.names() else flatten(args)
            value = canonicalize(DialectCall(op.name, operands, fields, read_type(call.checked_type), _name(call)))
            if value is not None:
                return value
            return opaque(op.name, args, lambda new: relay.Call(op, new, attrs, span=call.span), call, fields)
        function = self.mod[op] if isinstance(op, relay.GlobalVar) else op
        if isinstance(function, relay.Function) and LOOP_BODY in (function.attrs or ()):
            body, type_ = str(function.attrs[LOOP_BODY]), read_type(call.checked_type)
            return unpacked(
                ops.LoopCall(tuple(flatten(args)), callee="call", write=lambda new: op(*new), declared=type_, body=body)
            )
        if isinstance(function, relay.Function) and self._can_inline(op, function):
            scope = {variable: self.values[variable] for variable in relay.analysis.free_vars(function)}
            scope.update(zip(function.params, args, strict=True))
            return Reader(self.mod, scope, (*self.callers, op)).read(function.body)
        return opaque("call", [self.read(op), *args], lambda new: relay.Call(new[0], new[1:], attrs), call)

    def _with_static_type(self, call: Any, args: list[Value]) -> Value | None:
        """Reading folds the shapes that a model computes, so it may know a type that Relay's inference didn't."""
        nodes, is_dynamic = flatten(args), call.op.name in traits.DYNAMIC
        if is_static(read_type(call.checked_type)) or not all(x.is_tensor and x.is_static for x in nodes):
            return None
        # A dynamic op takes its data, if it has any, and then what the static one has as attributes.
        inlined = range(len(nodes) > 1, len(nodes)) if is_dynamic else range(0)
        if not all(nodes[position].is_const for position in inlined):
            return None
        flat = [
            writer.expression(x, [])
            if position in inlined
            else relay.var(f"input{position}", shape=x.dims, dtype=x.dtype)
            for position, x in enumerate(nodes)
        ]
        passed = {expr: x for expr, x in zip(flat, nodes, strict=True) if isinstance(expr, relay.Var)}
        operands = unflatten(structure_of(tuple(args)), flat, relay.Tuple).fields
        function = relay.Function(list(passed), relay.Call(call.op, operands, call.attrs, span=call.span))
        with own_pass_context(3):
            mod = relay.transform.InferType()(tvm.IRModule.from_expr(function))
            main = (relay.transform.DynamicToStatic()(mod) if is_dynamic else mod)["main"]
        if not is_static(read_type(main.body.checked_type)):
            return None
        return Reader(mod, dict(zip(main.params, passed.values(), strict=True))).read(main.body)

    def _can_inline(self, callee: Any, function: Any) -> bool:
        external = function.attrs is not None and "Compiler" in function.attrs
        return not (external or function.type_params or callee in self.callers)


def opaque(
    op: str, args: Sequence[Value], rebuild: Callable[[list[Any]], Any], expr: Any, arguments: Any = ()
) -> Value:
    inputs, write = tuple(flatten(args)), on_flat_operands(rebuild, args, relay.Tuple)
    declared = with_known_bounds(read_type(expr._checked_type_), op, inputs)
    node = ops.Opaque(inputs, callee=op, write=write, declared=declared, name=_name(expr), arguments=dict(arguments))
    return unpacked(replace(node, expression=expr) if op == "let" else node)


def read(mod: Any, params: Any, name: str, kept: Sequence[Any] = ()) -> Graph:
    """`mod` has its types inferred. Calls of the global functions in `kept` stay calls."""
    function, given = mod[name], check_params(params)
    declared = [
        ops.Var((), declared=read_type(p.checked_type, p.name_hint), dialect_type=p.checked_type, name=p.name_hint)
        for p in function.params
    ]
    bound = [bind(variable, given) for variable in declared]
    values = dict(zip(function.params, map(unpacked, bound), strict=True))
    reader = Reader(mod, values, (mod.get_global_var(name), *kept))
    return to_graph(bound, reader.read(function.body), Origin(mod, name))
