"""Relax types the result of its NMS by the most boxes that it can keep, but its kernel returns only those that it kept.

So a `match_cast` gives that count a name, and the types of all that follows are inferred again.
"""

from __future__ import annotations

from typing import Any

from tvm import relax

from ...compat import arith
from .reader import dimensions

_NMS = "relax.vision.all_class_non_max_suppression"
_COUNT = "detections"


def _is_nms(expr: Any) -> bool:
    return getattr(getattr(expr, "op", None), "name", "") == _NMS and expr.attrs.output_format == "onnx"


@relax.expr_functor.mutator
class _Counted(relax.PyExprMutator):
    def visit_tuple_getitem_(self, item: Any) -> Any:
        item = self.visit_expr_post_order(item)
        source = self.lookup_binding(item.tuple_value) if isinstance(item.tuple_value, relax.Var) else None
        if item.index or not _is_nms(source):
            return item
        return self.builder_.match_cast(item, relax.TensorType([arith.variable(_COUNT), 3], "int64"))


def _is_counted(binding: Any) -> bool:
    return isinstance(binding, relax.MatchCast) and list(map(arith.parse, dimensions(binding.ty))) == [_COUNT, 3]


def with_counted_detections(mod: Any, name: str) -> Any:
    function = mod[name]
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    if not any(_is_nms(x.value) for x in bindings) or any(map(_is_counted, bindings)):
        return mod
    untyped = relax.Function(function.params, function.body, relax.AnyType(), function.is_pure, function.attrs)
    result = mod.clone()
    result[name] = _Counted(mod).visit_expr(untyped)
    return result
