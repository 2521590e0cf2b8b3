"""Changes the width of layers' operands in Relay itself, so that a user's composites and annotations stay.

Relay's x86 schedules for bytes saturate without VNNI, and abort in LLVM 22 with it. Those for 16 bits are exact. So a
module casts its 8-bit operands to int16, and an accelerator or another target gets them back.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relay
from tvm.relay import dataflow_pattern

from ...compat import own_pass_context
from ...ir import ops
from ...ir.types import BYTE_DTYPES
from . import writer

Change = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]  # of typed operands, and the same ones as rewritten


class _Layers(dataflow_pattern.DFPatternCallback):
    def __init__(self, change: Change) -> None:
        super().__init__(require_type=True, rewrite_once=True)
        layer = functools.reduce(operator.or_, map(dataflow_pattern.is_op, sorted(ops.Layer.names())))
        self.pattern, self.change = layer(dataflow_pattern.wildcard(), dataflow_pattern.wildcard()), change

    def callback(self, pre: Any, post: Any, node_map: Any) -> Any:
        return relay.Call(post.op, list(self.change(pre.args, post.args)), post.attrs, span=post.span)


def _changed(expr: Any, mod: Any, change: Change) -> Any:
    """`expr` is a function of `mod`, or part of one."""
    if isinstance(expr, relay.Function):
        with own_pass_context():
            return dataflow_pattern.rewrite(_Layers(change), expr, mod)
    # Type inference would give the free variables new identities.
    variables = list(relay.analysis.free_vars(expr))
    function = _changed(relay.Function(variables, expr), mod, change)
    return relay.bind(function.body, dict(zip(function.params, variables, strict=True)))


def _as_bytes(typed: Any, operand: Any) -> Any:
    """Return the 8-bit operand that was widened to this one, or None if it was never 8-bit."""
    if typed.checked_type.dtype != writer.WIDE:
        return None
    if isinstance(typed, relay.Constant):
        values = typed.data.numpy()
        fitting = (values.astype(dtype) for dtype in ("int8", "uint8") if np.array_equal(values.astype(dtype), values))
        return next(map(relay.const, fitting), None)
    op = getattr(typed, "op", None)
    if op == relay.op.get("layout_transform"):
        # ConvertLayout puts one between a cast and its layer.
        source, is_identity = (
            _as_bytes(typed.args[0], operand.args[0]),
            typed.attrs.src_layout == typed.attrs.dst_layout,
        )
        return source if source is None or is_identity else relay.Call(op, [source], typed.attrs)
    return operand.args[0] if op == relay.op.get("cast") and typed.args[0].checked_type.dtype in BYTE_DTYPES else None


def narrowed(expr: Any, mod: Any) -> Any:
    def change(typed: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
        narrow = list(map(_as_bytes, typed, operands))
        return operands if any(x is None for x in narrow) else narrow

    return _changed(expr, mod, change)


def widened(expr: Any, mod: Any) -> Any:
    def change(typed: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
        are_bytes = all(x.checked_type.dtype in BYTE_DTYPES for x in typed)
        return list(map(writer.widened, operands)) if are_bytes else operands

    return _changed(expr, mod, change)


def in_each_function(mod: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Return a new module, with `narrowed` or `widened` applied to the functions that TVM itself compiles."""
    result = mod.clone()
    for name, function in mod.functions.items():
        if isinstance(function, relay.Function) and not (function.type_params or "Compiler" in (function.attrs or ())):
            result.update_func(name, change(function, mod))
    with own_pass_context():
        return relay.transform.InferType()(result)


def weight_shapes(expr: Any, mod: Any) -> set[tuple[int, ...]]:
    """Return the static shapes of the integer layers' weights."""
    shapes = set()

    def note(typed: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
        weight = typed[1].checked_type
        if "int" in weight.dtype and not relay.ty.is_dynamic(weight):
            shapes.add(tuple(map(int, weight.shape)))
        return operands

    _changed(expr, mod, note)
    return shapes
