"""Marks the result of a function that has integer layers, so that `relay.build` hands relayq the whole graph.

Relay's hooks are per op. The mark is an `on_device` that constrains nothing, which TVM alone simply drops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relay

from ...compat import tvm

OP, _SCOPE = "on_device", "relayq"
_SAME_SHAPE = [-2]  # in a reshape's codes


def hides_a_layout(expr: Any) -> bool:
    is_reshape = isinstance(expr, relay.Call) and expr.op == relay.op.get("reshape")
    return is_reshape and list(map(int, expr.attrs.newshape)) == _SAME_SHAPE


def _without_layout(expr: Any) -> Any:
    """AlterOpLayout drops a marked tuple's later fields if one has a layout, and the graph tuner fails on it."""
    return expr if hides_a_layout(expr) or isinstance(expr, relay.Constant) else relay.reshape(expr, _SAME_SHAPE)


def no_op(expr: Any, are_tensors: Sequence[bool], scope: str = "") -> Any:
    """`are_tensors` describes the fields of `expr`, if it is a tuple."""
    if isinstance(expr, relay.Tuple):
        fields = zip(expr.fields, are_tensors, strict=True)
        expr = relay.Tuple([_without_layout(x) if is_tensor else x for x, is_tensor in fields])
    device = tvm.target.VirtualDevice(memory_scope=scope)
    unconstrained = {"constrain_result": False, "constrain_body": False}
    attrs = tvm.ir.make_node("relay.attrs.OnDeviceAttrs", virtual_device=device, **unconstrained)
    return relay.Call(relay.op.get(OP), [expr], attrs)


def marked(expr: Any, are_tensors: Sequence[bool]) -> Any:
    return no_op(expr, are_tensors, _SCOPE)


def is_marked(function: Any) -> bool:
    body = getattr(function, "body", None)
    return isinstance(body, relay.Call) and body.op == relay.op.get(OP) and is_mark(body.attrs)


def is_mark(attrs: Any) -> bool:
    """Return whether these attributes of a call of `OP` are relayq's mark."""
    return attrs.virtual_device.memory_scope == _SCOPE
