"""Graph to Relay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relay

from ....compat import tensor, tvm
from ....ir import Graph, Node, ops
from ....ir.dims import broadcast
from ....ir.graph import unflatten
from ....ir.types import BYTE_DTYPES
from ..writing import constructor, has_integer_layers, in_ops_of, slice_bounds, window_arguments
from . import mark

# Relay's x86 schedules for bytes saturate without VNNI, and abort in LLVM 22 with it. Those for 16 bits are exact.
WIDE = "int16"


def variable(node: Node, name: str | None = None) -> Any:
    if isinstance(node, ops.Var) and node.dialect_type is not None:
        return relay.Var(name or node.name, node.dialect_type)
    shape = [dim if isinstance(dim, int) else relay.Any() for dim in node.shape]
    return relay.var(name or node.name, shape=shape, dtype=node.dtype)


def _with_name(call: Any, name: str) -> Any:
    if not name or not isinstance(call, relay.Call):
        return call
    return relay.Call(call.op, call.args, call.attrs, span=tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0))


def _operands(layer: Node, args: Sequence[Any], widen: bool) -> list[Any]:
    """Relay's schedules need operands of one width."""
    dtypes = [x.dtype for x in layer.inputs]
    if BYTE_DTYPES.issuperset(dtypes):
        return [relay.cast(arg, WIDE) if widen else arg for arg in args]
    common = str(np.result_type(*dtypes))
    return [arg if dtype == common else relay.cast(arg, common) for dtype, arg in zip(dtypes, args, strict=True)]


def _dense(node: Node, x: Any, weight: Any, widen: bool) -> Any:
    data, units = node.inputs[0], node.shape[-1]
    rows = x if data.rank == 2 else relay.reshape(x, (-1, node.inputs[1].shape[1]))
    # `units` is left out: for VNNI, TVM pads the weights and not that attribute.
    product = _with_name(relay.nn.dense(*_operands(node, (rows, weight), widen), out_dtype=node.dtype), node.name)
    if data.rank == 2:
        return product
    if sum(not isinstance(dim, int) for dim in node.shape) <= 1:
        return relay.reshape(product, [dim if isinstance(dim, int) else -1 for dim in node.shape])
    leading = relay.strided_slice(relay.shape_of(x, "int64"), [0], [data.rank - 1])
    return relay.reshape(product, relay.concatenate([leading, relay.const([units], "int64")], 0))


def _batch_matmul(node: Node, a: Any, b: Any, widen: bool) -> Any:
    """Relay's has exactly one batch axis, and is fastest with its second operand transposed."""
    batch = broadcast(*(operand.shape[:-2] for operand in node.inputs))
    stacks = []
    for operand, expr in zip(node.inputs, (a, b), strict=True):
        if node.rank != 3 and operand.shape[:-2] != batch:
            expr = relay.broadcast_to(expr, (*batch, *operand.shape[-2:]))
        elif operand.rank == 2:
            expr = relay.expand_dims(expr, 0)
        stacks.append(expr if node.rank == 3 or not batch else relay.reshape(expr, (-1, *operand.shape[-2:])))
    operands = _operands(node, (stacks[0], relay.transpose(stacks[1], (0, 2, 1))), widen)
    product = _with_name(relay.nn.batch_matmul(*operands, node.dtype), node.name)
    if node.rank == 2:
        return relay.squeeze(product, [0])
    return product if node.rank == 3 else relay.reshape(product, node.shape)


def _call(node: Node, args: Sequence[Any]) -> Any:
    match node:
        case ops.Conv():
            return constructor(relay, node.op)(
                *args, channels=node.inputs[1].dims[0], kernel_size=node.taps, **window_arguments(node)
            )
        case ops.Pool():
            return constructor(relay, node.op)(*args, **window_arguments(node))
        case ops.StridedSlice():
            axes, begin, end, strides = slice_bounds(node)
            return relay.strided_slice(*args, begin, end, strides, axes=axes)
        case ops.Pad():
            return relay.nn.pad(*args, node.pad_width, relay.const(node.pad_value, node.dtype))
        case ops.Concatenate():
            return relay.concatenate(list(args), node.axis)
        case ops.Take():
            return relay.take(*args, node.axis, mode="clip")
    return constructor(relay, node.op)(*args, **node.attrs)


def expression(node: Node, args: Sequence[Any], widen: bool = True) -> Any:
    if isinstance(node, ops.Conv):
        args = _operands(node, args, widen)
    match node:
        case ops.Constant():
            return relay.Constant(tensor(node.value))
        case ops.Opaque():
            return node.write(args)
        case ops.Tuple():
            return relay.Tuple(list(args))
        case ops.TupleGetItem():
            return relay.TupleGetItem(*args, node.index)
        case ops.If():
            return relay.If(*args)
        case ops.Dense():
            return _dense(node, args[0], args[1], widen)
        case ops.BatchMatmul():
            return _batch_matmul(node, args[0], args[1], widen)
    call = _with_name(_call(node, args), node.name)
    if isinstance(node, ops.Elementwise) and sum(not x.is_static for x in node.inputs) > 1:
        # Relay can't tell that two Any are equal, and its time to compile a fused run of such ops is exponential.
        return relay.annotation.stop_fusion(call)
    return call


def write_body(graph: Graph, inputs: Sequence[Any], widen: bool = True) -> Any:
    graph, written = in_ops_of(relay, graph), dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if node not in written:
            written[node] = expression(node, [written[source] for source in node.inputs], widen)
    return unflatten(graph.structure, [written[node] for node in graph.outputs], relay.Tuple)


def write_function(graph: Graph, attrs: Any = None) -> Any:
    params = list(map(variable, graph.inputs))
    body = write_body(graph, params)
    return relay.Function(params, mark.marked(body) if has_integer_layers(graph) else body, attrs=attrs)
