"""Marks the result of a function that has integer layers, so that `relay.build` hands relayq the whole graph.

Relay's hooks are per op. The mark is an `on_device` that constrains nothing, which TVM alone simply drops.
"""

from __future__ import annotations

from typing import Any

from tvm import relay

from ....compat import tvm

OP, _SCOPE = "on_device", "relayq"


def no_op(expr: Any, scope: str = "") -> Any:
    device = tvm.target.VirtualDevice(memory_scope=scope)
    unconstrained = {"constrain_result": False, "constrain_body": False}
    attrs = tvm.ir.make_node("relay.attrs.OnDeviceAttrs", virtual_device=device, **unconstrained)
    return relay.Call(relay.op.get(OP), [expr], attrs)


def marked(expr: Any) -> Any:
    return no_op(expr, _SCOPE)


def is_mark(attrs: Any) -> bool:
    """For the attributes of a call of `OP`."""
    return attrs.virtual_device.memory_scope == _SCOPE
