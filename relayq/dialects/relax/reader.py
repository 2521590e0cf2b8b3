"""Relax to graph."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from ...compat import arith, dtype_of, tvm
from ...ir import Dim, Graph, Node, Symbol, TensorType, TupleType, dims, ops
from ...ir.graph import Origin
from ...ir.types import Type, is_static
from ..canonical import DialectCall, canonicalize
from ..interface import LOOP_BODY
from ..quantized_ops import OpReader, head, without_label
from ..reading import (
    Value,
    bind,
    choose,
    constant,
    flatten,
    on_flat_operands,
    plain,
    to_graph,
    unpacked,
    with_known_bounds,
)
from . import kernels
from .params import by_name

_RELAY_NAMES = {
    "astype": "cast",
    "concat": "concatenate",
    "flip": "reverse",
    "nn.leakyrelu": "nn.leaky_relu",
    "permute_dims": "transpose",
}
# Relay's attributes that Relax passes as arguments, after the tensors.
_ARGUMENT_ATTRS = {
    "arange": ("start", "stop", "step"),
    "clip": ("a_min", "a_max"),
    "strided_slice": ("axes", "begin", "end", "strides"),
    "unique": ("sorted", "return_index", "return_inverse", "return_counts", "axis"),
}
_GENERATED_NAME = re.compile(r"[lg]v[\d_]*")


Symbols = dict[Any, Dim]  # by TVM's variable


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MatchCast(ops.Opaque):
    """It defines the symbolic dimensions in `pattern`."""

    pattern: Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnownShape(ops.Opaque):
    """A shape as a value."""

    sizes: tuple[int, ...]


def known_shape(sizes: Sequence[int]) -> KnownShape:
    return KnownShape(
        (),
        callee="shape",
        write=lambda _: relax.ShapeExpr(list(sizes)),
        declared=None,
        sizes=tuple(sizes),
        arguments={"shape": tuple(sizes)},
    )


def dimensions(type_: Any) -> Sequence[Any]:
    """Those that the type of a tensor or of a shape states."""
    shape = type_.shape if isinstance(type_, relax.TensorType) else type_
    return getattr(shape, "values", None) or ()


def read_type(type_: Any, symbols: Symbols) -> Type:
    if isinstance(type_, relax.TupleType):
        return TupleType(tuple(read_type(field, symbols) for field in type_.fields))
    if not isinstance(type_, relax.TensorType) or type_.ndim < 0 or not dtype_of(type_):
        return None
    if not isinstance(type_.shape, relax.ShapeExpr):
        return TensorType(tuple(Symbol() for _ in range(type_.ndim)), dtype_of(type_))
    return TensorType(tuple(dims.from_tvm(dim, symbols) for dim in type_.shape.values), dtype_of(type_))


def _is_literal(expr: Any) -> bool:
    """Whether `expr` is a shape, a number, a string or a function's name, rather than a value of the graph."""
    if isinstance(expr, relax.Tuple):
        return all(map(_is_literal, expr.fields))
    if isinstance(expr, relax.Var):
        return isinstance(expr.ty, tvm.ir.PrimType)
    return not isinstance(expr.ty, relax.TensorType | relax.TupleType)


def _relay_call(call: Any, args: Sequence[Value], name: str, sizes: Mapping[Any, Dim], symbols: Symbols) -> DialectCall:
    op = call.op.name.removeprefix("relax.")
    op = _RELAY_NAMES.get(op, op)
    attrs = _attributes(call)
    literals = [plain(getattr(arg, "fields", arg)) for arg in call.args if _is_literal(arg)]
    literals = [sizes.get(x, x) if isinstance(x, tvm.ir.Var) else x for x in literals]
    attrs.update(zip(_ARGUMENT_ATTRS.get(op, ()), [*literals, None], strict=False))
    tensors = flatten(args)
    if op == "nn.pad" and tensors[0].is_tensor:
        attrs["pad_width"] = tuple(zip(attrs["pad_width"][::2], attrs["pad_width"][1::2], strict=True))
        tensors.append(ops.const(attrs["pad_value"], tensors[0].dtype))
    return DialectCall(op, tensors, attrs, read_type(call.ty, symbols), name)


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [key for key in dir(kind) if not (key.startswith("_") or hasattr(tvm.ir.Attrs, key))]


def _attributes(call: Any) -> dict[str, Any]:
    attrs = call.attrs
    return {} if attrs is None else {key: plain(getattr(attrs, key)) for key in _fields(attrs.__class__)}


def parts(bindings: Mapping[Any, Any], expr: Any) -> tuple[Any, Sequence[Any]]:
    """Takes an expression apart, for the digest of a quantized op's body. `bindings` has each variable's value."""
    value = bindings.get(expr, expr)
    if isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType):
        return value.value.numpy(), ()
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
        args = list(value.args)
        numbers = {"numbers": [x for x in map(plain, args) if isinstance(x, int | float)]}
        return head(value.op.name, _attributes(value) | numbers), [x for x in args if not _is_literal(x)]
    return ("same", [value]) if value is not expr and isinstance(value, relax.Var) else ("other", ())


class Reader:
    """Reads one function body."""

    def __init__(
        self, mod: Any, values: dict[Any, Value], callers: tuple[str, ...] = (), symbols: Symbols | None = None
    ) -> None:
        self.mod = mod
        self.values = values
        self.callers = callers
        self.symbols = symbols or {}
        self.whole, self.bindings = OpReader(mod), dict[Any, Any]()
        self.effects: list[Node] = []
        self.matches: list[Node] = []
        self.sizes: dict[Any, Dim] = {}  # of the symbolic dimensions that were matched to known ones

    def read(self, expr: Any, name: str = "") -> Value:
        if isinstance(expr, relax.Var) and expr in self.values:
            return self.values[expr]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            if expr not in self.values:
                self.values[expr] = constant(expr.value)
            return self.values[expr]
        if isinstance(expr, relax.ShapeExpr) and all(isinstance(size, int) for size in plain(expr.values)):
            return known_shape(plain(expr.values))
        if isinstance(expr, relax.Tuple):
            return tuple(map(self.read, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self.read(expr.tuple_value)[expr.index]  # type: ignore[index]
        if isinstance(expr, relax.SeqExpr):
            for block in expr.blocks:
                for binding in block.bindings:
                    self._bind(binding)
            return self.read(expr.body)
        if isinstance(expr, relax.Call):
            return self._call(expr, name)
        if isinstance(expr, relax.If) and not relax.analysis.contains_impure_call(expr):
            [condition] = flatten(self.read(expr.cond))
            matches = list(self.matches)
            chosen = choose(condition, self.read(expr.true_branch), self.read(expr.false_branch))
            self.matches = matches
            if chosen is not None:
                return chosen
        free = [variable for variable in relax.analysis.free_vars(expr) if variable in self.values]
        return self._opaque(
            type(expr).__name__.lower(),
            [self.values[variable] for variable in free],
            lambda args: _Substitute(dict(zip(free, args, strict=True))).visit_expr(expr),
            expr,
            name,
        )

    def _bind(self, binding: Any) -> None:
        name = "" if _GENERATED_NAME.fullmatch(binding.var.name) else without_label(binding.var.name)
        self.bindings[binding.var] = binding.value
        whole = self.whole.read(binding.var.name, binding.var, functools.partial(parts, self.bindings), self.read)
        value = whole or self.read(binding.value, name)
        if isinstance(binding, relax.MatchCast) and not (is_static(read_type(binding.ty, {})) and _all_static(value)):
            [source] = flatten(value)
            given = source.sizes if isinstance(source, KnownShape) else source.shape if source.is_tensor else ()
            for variable, dim in zip(dimensions(binding.ty), given, strict=False):
                if isinstance(variable, tvm.ir.Var) and isinstance(source, KnownShape):
                    self.sizes[variable] = dim
                elif isinstance(variable, tvm.ir.Var) and isinstance(dim, Symbol):
                    self.symbols.setdefault(variable, dim)
            declared = read_type(binding.ty, self.symbols)
            value = MatchCast(
                (source, *self.matches),
                callee="match_cast",
                write=lambda args: args[0],
                declared=declared,
                pattern=binding.ty,
                arguments={"shape": tuple(dims.from_tvm(dim, self.symbols) for dim in dimensions(binding.ty))},
                waits=len(self.matches),
                name=name,
            )
            self.matches = [value]
        self.values[binding.var] = value

    def _call(self, call: Any, name: str) -> Value:
        callee = call.op
        positions = [index for index, arg in enumerate(call.args) if not self._stays_literal(arg)]
        args = [self.read(call.args[index]) for index in positions]
        op, arguments = "call", {}
        if isinstance(callee, tvm.ir.Op):
            relay_call = _relay_call(call, args, name, self.sizes, self.symbols)
            op, arguments = relay_call.op, self._with_dimensions(call, relay_call.attrs)
            value = self._canonical(call, relay_call)
            if value is not None:
                return value
            if op == "tensor_to_shape" and relay_call.data.is_const:
                return known_shape(relay_call.data.value.tolist())
            if op == "shape_of" and relay_call.data.is_static:
                return known_shape(relay_call.data.dims)
        elif isinstance(callee, relax.GlobalVar) and len(args) == len(call.args) and self._can_inline(callee):
            function = self.mod[callee]
            scope = dict(zip(function.params, args, strict=True))
            return Reader(self.mod, scope, (*self.callers, callee.name_hint)).read(function.body)
        elif isinstance(callee, relax.Var):
            args.append(self.read(callee))

        def rebuild(new: list[Any]) -> Any:
            replaced = dict(zip(positions, new, strict=False))
            arguments = [replaced.get(index, arg) for index, arg in enumerate(call.args)]
            return relax.Call(new[-1] if isinstance(callee, relax.Var) else callee, arguments, call.attrs, call.ty_args)

        is_global = isinstance(callee, relax.GlobalVar)
        body = (self.mod[callee].attrs or {}).get(LOOP_BODY) if is_global else None
        kind = functools.partial(ops.LoopCall, body=str(body)) if body else ops.Opaque
        return self._opaque(op, args, rebuild, call, name, functools.partial(kind, arguments=arguments))

    def _with_dimensions(self, call: Any, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """With TVM's expressions as the graph's, and a shape that the call spells out as "shape"."""

        def converted(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(converted, value))
            return value if arith.parse(value) is None or isinstance(value, int) else dims.from_tvm(value, self.symbols)

        shapes = [("shape", plain(arg.values)) for arg in call.args if isinstance(arg, relax.ShapeExpr)]
        return {key: converted(value) for key, value in (*attrs.items(), *shapes)}

    def _canonical(self, call: Any, relay_call: DialectCall) -> Value | None:
        if relay_call.op == "call_tir" and isinstance(relay_call.type, TensorType):
            known = kernels.recognize(self.mod, call, relay_call.args, relay_call.type)
            return known and (known.named(relay_call.name) if known not in relay_call.args else known)
        if relay_call.op == "shape_to_tensor":
            shapes = [x.sizes for x in relay_call.args if isinstance(x, KnownShape)]
            sizes = shapes[0] if shapes else plain(dimensions(call.args[0].ty))
            return ops.const(sizes, "int64") if sizes and all(isinstance(size, int) for size in sizes) else None
        return canonicalize(relay_call) if relay_call.op != "shape_of" else None

    def _stays_literal(self, arg: Any) -> bool:
        if isinstance(arg, relax.Tuple):
            return all(map(self._stays_literal, arg.fields))
        return _is_literal(arg) and not (isinstance(arg, relax.Var) and arg in self.values)

    def _can_inline(self, callee: Any) -> bool:
        function = self.mod[callee]
        if not isinstance(function, relax.Function) or callee.name_hint in self.callers or LOOP_BODY in function.attrs:
            return False
        # A callee's symbolic dimensions are its own, and would be undefined in the caller.
        return (
            function.is_pure and "Codegen" not in function.attrs and not relax.analysis.defined_symbolic_vars(function)
        )

    def _opaque(
        self,
        op: str,
        args: Sequence[Value],
        rebuild: Callable[..., Any],
        expr: Any,
        name: str,
        kind: Callable[..., Node] = ops.Opaque,
    ) -> Value:
        inputs = flatten(args)
        type_ = with_known_bounds(read_type(expr.ty, self.symbols), op, inputs)
        # A match_cast defines symbolic dimensions, so it must be written before an expression that may name them.
        is_symbolic = not is_static(type_) or bool(relax.analysis.free_symbolic_vars(expr))
        is_impure = not isinstance(expr, relax.Function) and relax.analysis.contains_impure_call(expr)
        earlier = (*(self.matches if is_symbolic else ()), *(self.effects[-1:] if is_impure else ()))
        node = kind(
            (*inputs, *earlier),
            waits=len(earlier),
            callee=op,
            write=on_flat_operands(rebuild, args, relax.Tuple),
            declared=type_,
            expression=expr,
            is_impure=is_impure,
            is_symbolic=is_symbolic,
            name=name,
        )
        if is_impure:
            self.effects.append(node)
        return unpacked(node)


def _all_static(value: Value) -> bool:
    return all(node.is_static for node in flatten(value))


@relax.expr_functor.mutator
class _Substitute(relax.PyExprMutator):
    def __init__(self, replacements: Mapping[Any, Any]) -> None:
        super().__init__()
        self.replacements = replacements

    def visit_var_(self, variable: Any) -> Any:
        return self.replacements.get(variable, variable)

    visit_dataflow_var_ = visit_var_


def read(mod: Any, params: Any, name: str) -> Graph:
    function = mod[name]
    given = by_name(mod, name, params)
    symbols: Symbols = {}
    declared = (ops.Var((), declared=read_type(p.ty, symbols), dialect_type=p.ty, name=p.name) for p in function.params)
    bound = [bind(variable, given) for variable in declared]
    reader = Reader(mod, dict(zip(function.params, map(unpacked, bound), strict=True)), (name,), symbols)
    result = reader.read(function.body)
    return to_graph(bound, result, Origin(mod, name), reader.effects)
