"""Each op as it stands, in ONNX's words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import Unsupported
from ...ir import Array, Node, ops
from ...ir.intervals import interval
from . import host_ops
from .assembly import Call, Value, call, cast, floats, integers

_CAPITALIZED = "abs ceil equal erf exp floor greater less log sigmoid sign sqrt where"
_TRIGONOMETRIC = [f"{arc}{name}{h}" for arc in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")]
_SAME = {
    **{name: name.capitalize() for name in (*_CAPITALIZED.split(), *_TRIGONOMETRIC)},
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg"},
    **{"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
    **{"logical_and": "And", "logical_or": "Or", "logical_not": "Not", "logical_xor": "Xor", "isnan": "IsNaN"},
    **{"nn.relu": "Relu", "relayq.shape_of": "Shape", "relayq.broadcast_to": "Expand"},
}
_BEFORE_THE_START = np.iinfo("int64").min


def window_attributes(node: ops.Window, padding: Sequence[int] | None = None) -> dict[str, object]:
    attrs = {"kernel_shape": node.taps, "strides": node.strides, "pads": padding or node.padding}
    grouped = {"group": node.groups} if isinstance(node, ops.Conv) else {}
    return {**attrs, **grouped, **({"dilations": node.dilation} if max(node.dilation) > 1 else {})}


def product(layer: ops.Layer, data: Value, weights: Value, integer: str = "") -> Call:
    """The weights of a dense layer are (input, output)."""
    if isinstance(layer, ops.Conv):
        return Call(f"Conv{integer}", (data, weights), window_attributes(layer), layer.name)
    return call(f"MatMul{integer}", data, weights, name=layer.name)


def _unsigned(x: Node) -> tuple[Value, Array]:
    """Bytes as uint8, and their zero point. Without VNNI, ONNX Runtime's products of uint8 and int8 saturate."""
    if x.dtype == "uint8":
        return x, np.zeros((), "uint8")
    return ops.cast(ops.add(ops.cast(x, "int32"), 128), "uint8"), np.array(128, "uint8")


def _layer(node: ops.Layer) -> Value:
    data, weights = node.inputs
    weights = ops.swap_last_axes(weights) if isinstance(node, ops.Dense) else weights
    if node.is_float:
        return product(node, data, weights)
    if node.dtype == "int32" and {data.dtype, weights.dtype} <= {"int8", "uint8"}:
        (a, a_zero), (b, b_zero) = _unsigned(data), _unsigned(weights)
        integer = product(node, a, b, "Integer")
        return replace(integer, inputs=(a, b, a_zero, b_zero))
    if isinstance(node, ops.Conv):
        raise Unsupported(f"a convolution of {data.dtype} into {node.dtype}")
    return product(node, cast(data, node.dtype), cast(weights, node.dtype))


def _average(node: ops.AvgPool, x: Value) -> Value:
    if max(node.dilation) > 1 or not node.is_float:
        raise Unsupported("an average pool that is dilated, or of integers")
    return Call("AveragePool", [x], {**window_attributes(node), "count_include_pad": 1})


def _slice(node: ops.StridedSlice, x: Value) -> Value:
    rows = [
        (part.start, part.stop if part.stop >= 0 else _BEFORE_THE_START, axis, part.step)
        for axis, part in enumerate(node.ranges)
        if isinstance(part, range)
    ]
    return call("Slice", x, *map(integers, zip(*rows, strict=True)))


def _take(node: ops.Take, x: Value) -> Value:
    """An index that a `Model` would refuse is left for the runtime to refuse."""
    indices, length = node.inputs[1], node.inputs[0].shape[node.axis]
    low, high = interval(indices)
    if node.is_checked:
        given, _ = ops.given_indices(indices, length) or (indices, False)
        return call("Gather", x, ops.cast(given, "int64"), axis=node.axis)
    if isinstance(length, int):
        wide = ops.cast(indices, "int64")
        return call("Gather", x, wide if low >= 0 and high < length else ops.clip(wide, 0, length - 1), axis=node.axis)
    last = call("Sub", call("Gather", call("Shape", x), integers(node.axis)), integers(1))
    return call("Gather", x, call("Clip", ops.cast(indices, "int64"), integers(0), last), axis=node.axis)


def moved(node: ops.Movement, data: Sequence[Value], fill: np.generic | None = None) -> Value:
    """On other values of the moved operands, and with another value for a pad."""
    x = data[0]
    match node:
        case ops.Reshape():
            return call("Reshape", x, integers(node.newshape))
        case ops.Transpose():
            return call("Transpose", x, perm=node.axes)
        case ops.BroadcastTo():
            return call("Expand", x, integers(node.out_shape))
        case ops.StridedSlice():
            return _slice(node, x)
        case ops.Pad():
            value = np.asarray(node.pad_value, node.dtype) if fill is None else np.asarray(fill)
            return call("Pad", x, integers(node.pad_width).T.ravel(), value)
        case ops.Concatenate():
            return call("Concat", *data, axis=node.axis)
        case ops.Take():
            return _take(node, x)
        case ops.MaxPool() if fill is None and node.dtype not in ("float32", "int8", "uint8"):
            return cast(Call("MaxPool", [cast(x, "float64")], window_attributes(node)), node.dtype)
        case ops.MaxPool():
            return Call("MaxPool", [x], window_attributes(node))
    raise Unsupported(node.op)


def _floor_divide(a: Value, b: Value) -> Value:
    """Of integers."""
    return call("Div", call("Sub", a, call("Mod", a, b)), b)


def _quotient(a: Node, b: Node) -> Value:
    """An integer divided by zero is zero. A runtime refuses that, even where the dividend is empty."""
    is_zero = cast(call("Equal", b, np.zeros((), b.dtype)), b.dtype)
    return call("Mul", call("Div", a, call("Add", b, is_zero)), call("Sub", np.ones((), b.dtype), is_zero))


def _of_tvm(node: ops.Opaque) -> Value:
    (x, *others), attrs = node.inputs or [node], node.arguments
    match node.op_name:
        case "mod":
            return call("Mod", *node.inputs, fmod=1)
        case "floor_mod" if not node.is_float:
            return call("Mod", *node.inputs)
        case "floor_divide":
            return call("Floor", call("Div", x, *others)) if node.is_float else _floor_divide(x, *others)
        case "prod" if attrs["axis"] and not attrs.get("exclude"):
            return call("ReduceProd", x, axes=attrs["axis"], keepdims=int(attrs["keepdims"]))
        case "argmax" | "argmin" if (
            np.size(attrs["axis"]) == 1 and attrs["axis"] is not None and not attrs.get("exclude")
        ):
            how = {"keepdims": int(attrs["keepdims"]), "select_last_index": int(attrs.get("select_last_index", 0))}
            return cast(
                Call(f"Arg{node.op_name[3:].capitalize()}", [x], {"axis": np.ravel(attrs["axis"]).item(), **how}),
                node.dtype,
            )
    raise Unsupported(node.op_name)


def write(node: Node) -> Value:
    """Raises Unsupported, naming the op, if ONNX has no words for it."""
    x = node.inputs[0] if node.inputs else node
    match node:
        case ops.Constant():
            return node.value
        case ops.Layer():
            return _layer(node)
        case ops.Movement():
            return moved(node, node.moved)
        case ops.AvgPool():
            return _average(node, x)
        case ops.Sum():
            return call("ReduceSum", x, integers(node.axis), keepdims=int(node.keepdims))
        case ops.Reduction():
            return call(f"Reduce{node.op.capitalize()}", x, axes=node.axis, keepdims=int(node.keepdims))
        case ops.Cast():
            return cast(x, node.dtype)
        case ops.Clip():
            return call("Clip", x, *(np.asarray(bound, node.dtype) for bound in (node.a_min, node.a_max)))
        case ops.Relu() if not node.is_float:
            return ops.binary(ops.Maximum, x, 0)
        case ops.LeakyRelu():
            return call("LeakyRelu", x, alpha=float(node.alpha))
        case ops.Divide() if node.dtype in ("int32", "int64") and not node.inputs[1].is_const:
            return _quotient(*node.inputs)
        case ops.Rsqrt():
            return call("Reciprocal", call("Sqrt", x))
        case ops.NotEqual():
            return call("Not", call("Equal", *node.inputs))
        case ops.RightShift() if node.inputs[1].is_const:
            return _floor_divide(x, np.asarray(1 << node.inputs[1].value, node.dtype))
        case ops.If():
            return call("If", *node.inputs)
        case ops.RunNumber():
            return integers(0)
        case ops.Where() if node.dtype == "bool":
            return cast(ops.Where.of(x, *(ops.cast(y, "int32") for y in node.inputs[1:])), "bool")
        case ops.Softmax():
            return call("Softmax", x, axis=node.axis)
        case ops.LayerNorm():
            vectors = (ops.broadcast_to(ops.reshape(y, [-1]), node.shape[-1:]) for y in node.inputs[1:])
            return call("LayerNormalization", x, *vectors, epsilon=float(node.epsilon))
        case ops.HostOp():
            return host_ops.write(node)
        case ops.Composite():
            return node.decomposed()
        case ops.DynamicReshape():
            return call("Reshape", *node.inputs, allowzero=1)
        case ops.Unflatten():
            leading = call("Shape", node.inputs[1], end=-1)
            return call("Reshape", x, call("Concat", leading, integers(node.shape[-1:]), axis=0), allowzero=1)
        case ops.Arange():
            return call("Range", integers(0), call("Squeeze", x), integers(1))
    if node.op_name in _SAME:
        return call(_SAME[node.op_name], *node.inputs)
    if isinstance(node, ops.Opaque):
        return _of_tvm(node)
    if isinstance(node, ops.TupleGetItem):
        return write(x)
    raise Unsupported(node.op_name)


def scaled(x: Value, factor: np.ndarray) -> Value:
    if np.allclose(factor, factor.flat[0], 1e-6, 0):
        factor = factor.flat[0]
    return x if np.allclose(factor, 1, 1e-6, 0) else call("Mul", x, floats(factor))
