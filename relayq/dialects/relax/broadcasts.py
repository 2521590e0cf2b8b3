"""Relax has no kernel for operands whose dynamic dimensions may differ, since it can't tell which one broadcasts."""

from __future__ import annotations

import functools
from typing import Any

from tvm import relax

from ...compat import arith, tvm
from ...ir import dims
from .reader import dimensions


@relax.expr_functor.mutator
class _Explicit(relax.PyExprMutator):
    """Gathers each operand to the larger length. Clipped indices repeat one of length 1, and keep any other."""

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        is_unknown = isinstance(call.ty, relax.TensorType) and call.ty.ndim > 0 and not dimensions(call.ty)
        if not (is_unknown and isinstance(call.op, tvm.ir.Op)):
            return call
        is_concat = call.op.name == "relax.concat" and isinstance(call.args[0], relax.Tuple)
        operands = list(call.args[0].fields if is_concat else call.args)
        if not (is_concat or call.attrs is None) or not all(isinstance(x.ty, relax.TensorType) for x in operands):
            return call
        for axis in range(-call.ty.ndim, 0):
            if not (is_concat and (axis - call.attrs.axis) % call.ty.ndim == 0):
                operands = self._alike(operands, axis)
        return relax.Call(call.op, [relax.Tuple(operands)] if is_concat else operands, call.attrs)

    def _alike(self, operands: list[Any], axis: int) -> list[Any]:
        known: dict[Any, dims.Dim] = {}
        lengths = {n: dimensions(x.ty)[axis] for n, x in enumerate(operands) if len(dimensions(x.ty)) >= -axis}
        lengths = {n: length for n, length in lengths.items() if arith.parse(length) != 1}
        if len({dims.from_tvm(length, known) for length in lengths.values()}) < 2:
            return operands
        longest = functools.reduce(functools.partial(arith.node, "max"), lengths.values())
        indices = self.builder_.emit(relax.op.arange(0, longest, 1, "int64"))
        return [relax.op.take(x, indices, axis, "clip") if n in lengths else x for n, x in enumerate(operands)]


def with_explicit_broadcasts(mod: Any) -> Any:
    mutator, mod = _Explicit(mod), mod.clone()
    for variable, function in list(mod.functions.items()):
        if isinstance(function, relax.Function):
            mod[variable] = mutator.visit_expr(function)
    return mod
