"""Recognizes the kernels that Relax's ONNX importer emits for Clip and Pad, where Relay's emits ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import relax, topi

from ...compat import structural_equal, tvm
from ...ir import Node, ops
from ..reading import plain


def _stored_values(function: Any) -> list[Any]:
    values: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tvm.tirx.BufferStore, lambda store: values.append(store.value)))
    return values


def multiplies_and_adds(function: Any) -> bool:
    """Return whether it sums products of two different tensors, as a convolution or a matrix product does."""

    def source(value: Any) -> Any:
        return source(value.value) if isinstance(value, tvm.tirx.Cast) else getattr(value, "source", None)

    sums = (x for x in _stored_values(function) if isinstance(x, tvm.tirx.Add) and isinstance(x.b, tvm.tirx.Mul))
    factors = ((source(x.b.a), source(x.b.b)) for x in sums)
    return any(a is not None and b is not None and not a.same_as(b) for a, b in factors)


def _is_generated_by(function: Any, compute: Any, *args: Any) -> bool:
    """A guess from the kernel's name and body counts only if it generates the same kernel."""
    builder = relax.BlockBuilder()
    call = builder.call_te(compute, *args)
    return structural_equal(builder.get()[call.args[0]], function)


def _pad(function: Any, tensor: Any, x: Node, value: Any, shape: Sequence[int]) -> Node | None:
    if len(getattr(value, "args", ())) != 3:
        return x if _is_generated_by(function, topi.nn.pad, tensor, [0] * x.rank, [0] * x.rank, 0.0) else None
    _, inside, fill = value.args
    before = [plain(index.b) if isinstance(index, tvm.tirx.Sub) else 0 for index in getattr(inside, "indices", ())]
    if len(before) != x.rank or not all(isinstance(number, int | float) for number in (*before, plain(fill))):
        return None
    after = [0 if new == old else new - old - start for new, old, start in zip(shape, x.dims, before, strict=True)]
    if min(before + after) < 0 or not _is_generated_by(function, topi.nn.pad, tensor, before, after, plain(fill)):
        return None
    return ops.pad(x, list(zip(before, after, strict=True)), plain(fill))


def recognize(mod: Any, call: Any, args: Sequence[Node], result: Any) -> Node | None:
    """Return the canonical form of a `call_tir`, if it is known to have one."""
    name = call.args[0].name_hint.rstrip("0123456789")
    if name not in ("maximum", "minimum", "pad") or not all(arg.is_tensor for arg in args):
        return None
    function, tensors = mod[call.args[0]], list(call.args[1].fields)
    values = _stored_values(function)
    if len(values) != 1 or len(args) > 2:
        return None
    if name == "pad":
        pairs = zip(result.shape, args[0].shape, strict=False)
        sized = all(new == old or (isinstance(new, int) and isinstance(old, int)) for new, old in pairs)
        return _pad(function, tensors[0], args[0], values[0], result.shape) if sized and len(args) == 1 else None
    bound = [] if len(args) == 2 else [plain(getattr(values[0], "b", None))]
    if not all(isinstance(number, int | float) for number in bound):
        return None
    return (
        ops.binary(ops.OPS[name], *args, *bound)
        if _is_generated_by(function, getattr(topi, name), *tensors, *bound)
        else None
    )
