"""Graph to Relay."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relay

from ...compat import tensor, tvm
from ...ir import Graph, Node, ops
from ...ir.dims import broadcast
from ...ir.graph import topological, unflatten
from ...ir.types import BYTE_DTYPES
from ..interface import LOOP_BODY
from ..quantized_ops import OpWriter, head
from ..reading import plain
from ..writing import constructor, has_integer_layers, in_ops_of, scoped, slice_bounds, window_arguments
from . import mark

# What 8-bit operands are cast to. `operands` says why.
WIDE = "int16"


def variable(node: Node, name: str | None = None) -> Any:
    if isinstance(node, ops.Var) and node.dialect_type is not None:
        return relay.Var(name or node.name, node.dialect_type)
    shape = [dim if isinstance(dim, int) else relay.Any() for dim in node.shape]
    return relay.var(name or node.name, shape=shape, dtype=node.dtype)


def _span(name: str) -> Any:
    return tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0)


def _with_name(call: Any, name: str) -> Any:
    if not name or not isinstance(call, relay.Call) or call.span or not isinstance(call.op, tvm.ir.Op):
        return call
    return relay.Call(call.op, call.args, call.attrs, span=_span(name))


@functools.lru_cache(2)
def _widened_weights(constant: Any) -> Any:
    """The steps of a recurrent layer share one cast of them.

    AutoTVM's graph tuner takes any op for a second input of the layer, but for a change of layout. This one is none.
    """
    layout = string.ascii_uppercase[: len(constant.data.shape)]
    return relay.layout_transform(relay.cast(constant, WIDE), layout, layout)


def widened(expr: Any) -> Any:
    return _widened_weights(expr) if isinstance(expr, relay.Constant) else relay.cast(expr, WIDE)


def _operands(layer: Node, args: Sequence[Any]) -> list[Any]:
    """Relay's schedules need operands of one width."""
    dtypes = [x.dtype for x in layer.inputs]
    if BYTE_DTYPES.issuperset(dtypes):
        return list(map(widened, args))
    common = str(np.result_type(*dtypes))
    return [arg if dtype == common else relay.cast(arg, common) for dtype, arg in zip(dtypes, args, strict=True)]


def _dense(node: Node, x: Any, weight: Any) -> Any:
    data = node.inputs[0]
    rows = x if data.rank == 2 else relay.reshape(x, (-1, node.inputs[1].shape[1]))
    # `units` is left out: for VNNI, TVM pads the weights and not that attribute.
    product = _with_name(relay.nn.dense(*_operands(node, (rows, weight)), out_dtype=node.dtype), node.name)
    return product if data.rank == 2 else _unflattened(node, product, x)


def _unflattened(node: Node, matrix: Any, like: Any) -> Any:
    if sum(not isinstance(dim, int) for dim in node.shape) <= 1:
        return relay.reshape(matrix, [dim if isinstance(dim, int) else -1 for dim in node.shape])
    leading = relay.strided_slice(relay.shape_of(like, "int64"), [0], [node.rank - 1])
    return relay.reshape(matrix, relay.concatenate([leading, relay.const([node.shape[-1]], "int64")], 0))


def _batch_matmul(node: Node, a: Any, b: Any) -> Any:
    """Relay's has exactly one batch axis, and is fastest with its second operand transposed."""
    batch = broadcast(*(operand.shape[:-2] for operand in node.inputs))
    stacks = []
    for operand, expr in zip(node.inputs, (a, b), strict=True):
        if node.rank != 3 and operand.shape[:-2] != batch:
            expr = relay.broadcast_to(expr, (*batch, *operand.shape[-2:]))
        elif operand.rank == 2:
            expr = relay.expand_dims(expr, 0)
        stacks.append(expr if node.rank == 3 or not batch else relay.reshape(expr, (-1, *operand.shape[-2:])))
    operands = _operands(node, (stacks[0], relay.transpose(stacks[1], (0, 2, 1))))
    product = _with_name(relay.nn.batch_matmul(*operands, node.dtype), node.name)
    if node.inputs[1].is_const and not node.is_static:
        # Relay can't compile it together with what scales each row.
        product = relay.annotation.stop_fusion(product)
    if node.rank == 2:
        return relay.squeeze(product, [0])
    return product if node.rank == 3 else relay.reshape(product, node.shape)


def _fixed_axes(node: Node) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in node.shape]


def _with_fixed_axes(result: Any, node: Node) -> Any:
    """Every dimension of `result` is Any, and the next layer needs the fixed ones."""
    codes = [dim or 0 for dim in _fixed_axes(node)]
    return relay.reshape(result, codes) if any(codes) else result


def _sized(node: ops.DynamicShapeOp, args: Sequence[Any]) -> Any:
    if isinstance(node, ops.Arange):
        zero, one = (relay.const(number, node.dtype) for number in (0, 1))
        return relay.arange(zero, relay.squeeze(*args), one, node.dtype)
    # In a reshape, 0 keeps the operand's dimension.
    codes, data = [dim if isinstance(dim, int) else 0 for dim in node.shape], node.inputs[0]
    if isinstance(node, ops.DynamicReshape):
        kept = [code or data.shape[axis : axis + 1] == (node.shape[axis],) for axis, code in enumerate(codes)]
        if sum(not x for x in kept) <= 1 and 0 not in node.shape:
            return relay.reshape(args[0], [code if x else -1 for code, x in zip(codes, kept, strict=True)])
    result = relay.reshape(*args, allowzero=True) if isinstance(node, ops.DynamicReshape) else relay.broadcast_to(*args)
    return _with_fixed_axes(result, node)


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


def expression(node: Node, args: Sequence[Any]) -> Any:
    if isinstance(node, ops.Conv):
        args = _operands(node, args)
    match node:
        case ops.Constant():
            return relay.Constant(tensor(node.value))
        case ops.Opaque():
            return _with_name(node.write(args), node.name)
        case ops.Tuple():
            return relay.Tuple(list(args))
        case ops.TupleGetItem():
            return relay.TupleGetItem(*args, node.index)
        case ops.ShapeOf():
            return relay.shape_of(*args, node.dtype)
        case ops.DynamicShapeOp():
            return _sized(node, args)
        case ops.Unflatten():
            return _unflattened(node, *args)
        case ops.RunNumber():
            return relay.min(expression(ops.const(ops.RUN_NUMBER_MARK), []))
        case ops.Dense():
            return _dense(node, args[0], args[1])
        case ops.BatchMatmul():
            return _batch_matmul(node, args[0], args[1])
    call = _with_name(_call(node, args), node.name)
    if isinstance(node, ops.Elementwise) and sum(not x.is_static for x in node.inputs) > 1:
        # Relay can't tell that two Any are equal, and its time to compile a fused run of such ops is exponential.
        return relay.annotation.stop_fusion(call)
    return call


def _if(group: Sequence[Node], written: dict[Node, Any]) -> list[Any]:
    """Relay gives both branches one type, so where their fixed dimensions differ, all must become Any."""
    differ = [_fixed_axes(node.inputs[1]) != _fixed_axes(node.inputs[2]) for node in group]

    def branch(position: int) -> Any:
        results = (written[node.inputs[position]] for node in group)
        fields = [
            relay.reshape(x, relay.shape_of(x, "int64"), allowzero=True) if is_open else x
            for x, is_open in zip(results, differ, strict=True)
        ]
        return fields[0] if len(fields) == 1 else relay.Tuple(fields)

    whole = relay.If(written[group[0].inputs[0]], branch(1), branch(2))
    results = [whole] if len(group) == 1 else [relay.TupleGetItem(whole, number) for number in range(len(group))]
    return [
        _with_fixed_axes(x, node) if is_open else x for x, node, is_open in zip(results, group, differ, strict=True)
    ]


def _annotation(node: Node) -> Any:
    return variable(node).type_annotation


def _loop(node: ops.Loop, args: Sequence[Any], functions: dict[Any, Any]) -> Any:
    def parameters() -> list[Any]:
        return [relay.Var(f"value{number}", _annotation(x)) for number, x in enumerate(node.parameters)]

    count, state = len(node.state), relay.TupleType(list(map(_annotation, node.state)))
    results = write_body(Graph(node.parameters, node.results, tuple(range(count))), own := parameters(), functions)
    loop = relay.GlobalVar(f"relayq_loop{len(functions) // 2}")
    functions[body := relay.GlobalVar(f"{loop.name_hint}_body")] = relay.Function(own, results, state)
    new = body(*(own := parameters()))
    again = loop(*(relay.TupleGetItem(new, index) for index in range(count)), *own[count:])
    function = relay.Function(own, relay.If(own[0], again, relay.Tuple(own[:count])), state)
    functions[loop] = function.with_attr(LOOP_BODY, body.name_hint)
    return loop(*args)


def parts(expr: Any) -> tuple[Any, Sequence[Any]]:
    """Takes an expression apart, for the digest of a quantized op's body."""
    if isinstance(expr, relay.Constant):
        return expr.data.numpy(), ()
    if isinstance(expr, relay.Tuple):
        return "tuple", expr.fields
    if not (isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op)):
        return "other", ()
    attrs = {} if expr.attrs is None else {str(key): plain(expr.attrs[key]) for key in expr.attrs.keys()}  # noqa: SIM118
    return head(expr.op.name, attrs), expr.args


def _quantized_op(op: ops.QuantizedOp, written: dict[Node, Any], whole: OpWriter) -> Any:
    for node in topological([body := whole.body(op)], stop=written.__contains__):
        written[node] = expression(node, [written[source] for source in node.inputs])
    result = relay.Call((call := written[body]).op, call.args, call.attrs, span=_span(whole.next_label(op)))
    whole.add(op, result, [written[x] for x in op.inputs])
    return result


def write_body(
    graph: Graph, inputs: Sequence[Any], functions: dict[Any, Any] | None = None, whole: OpWriter | None = None
) -> Any:
    """The functions of its loops are added to `functions`, and its quantized ops to `whole`."""
    graph, written, whole = in_ops_of(relay, graph), dict(zip(graph.inputs, inputs, strict=True)), whole or OpWriter()

    def write(outputs: Sequence[Node]) -> None:
        for group in scoped(outputs, written):
            if isinstance(node := group[0], ops.If):
                write_if(group)
            elif isinstance(node, ops.Loop) and functions is not None:
                written[node] = _loop(node, [written[source] for source in node.inputs], functions)
            elif isinstance(node, ops.QuantizedOp):
                written[node] = _quantized_op(node, written, whole)
            elif node not in written:
                written[node] = expression(node, [written[source] for source in node.inputs])

    def write_if(group: Sequence[Node]) -> None:
        """What two `if`s share would be computed before both, so those of one condition are written as one."""
        for position in (1, 2):
            write([node.inputs[position] for node in group])
        written.update(zip(group, _if(group, written), strict=True))

    write(graph.outputs)
    return unflatten(graph.structure, [written[node] for node in graph.outputs], relay.Tuple)


def write_function(graph: Graph, attrs: Any = None, functions: dict[Any, Any] | None = None) -> Any:
    params, whole = list(map(variable, graph.inputs)), OpWriter()
    body = write_body(graph, params, functions, whole)
    if has_integer_layers(graph):
        fields = graph.structure if isinstance(graph.structure, tuple) else ()
        body = mark.marked(body, [isinstance(field, int) and graph.outputs[field].is_tensor for field in fields])
    attrs = whole.attributes({str(key): value for key, value in (attrs or {}).items()}, parts)
    return relay.Function(params, body, attrs=tvm.ir.make_node("DictAttrs", **attrs))
