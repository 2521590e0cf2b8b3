"""The result type of each canonical op."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from . import traits
from .core import Dim, Node, Shape, Symbol, TensorType, TupleType, Type


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Dim] = []
    for position in range(-max(map(len, shapes)), 0):
        dims = [shape[position] for shape in shapes if len(shape) >= -position and shape[position] != 1]
        known = {dim for dim in dims if isinstance(dim, int)}
        if len(known) > 1:
            raise ValueError(f"shapes {shapes} don't broadcast")
        result.append(known.pop() if known else dims[0] if dims else 1)
    return tuple(result)


def _total(*dims: Dim) -> Dim:
    known = [dim for dim in dims if isinstance(dim, int)]
    return sum(known) if len(known) == len(dims) else Symbol()


def _windowed(data: Node, window: Sequence[int], attrs: Mapping[str, Any], channels: Dim | None = None) -> Shape:
    last = attrs.get("channels_last", False)
    spatial = data.shape[1:-1] if last else data.shape[2:]
    out: list[Dim] = []
    for axis, dim in enumerate(spatial):
        padded = _total(dim, *attrs["padding"][axis :: len(spatial)])
        span = (window[axis] - 1) * attrs["dilation"][axis] + 1
        out.append((padded - span) // attrs["strides"][axis] + 1 if isinstance(padded, int) else padded)
    channels = data.shape[-1 if last else 1] if channels is None else channels
    return (data.shape[0], *out, channels) if last else (data.shape[0], channels, *out)


def _reshaped(data: Node, newshape: tuple[int, ...]) -> Shape:
    if not data.is_static:
        return tuple(Symbol() if dim == -1 else dim for dim in newshape)
    shape = tuple(data.size // -math.prod(newshape) if dim == -1 else dim for dim in newshape)
    if math.prod(shape) != data.size:
        raise ValueError(f"can't reshape {data.shape} to {newshape}")
    return shape


def _shape(op: str, inputs: Sequence[Node], attrs: Mapping[str, Any]) -> Shape:
    data = inputs[0]
    shape = data.shape
    if op in traits.ELEMENTWISE:
        return broadcast_shape(*(node.shape for node in inputs))
    if op in traits.CONVS:
        return _windowed(data, inputs[1].dims[2:], attrs, inputs[1].shape[0])
    if op in traits.POOLS:
        return _windowed(data, attrs["pool_size"], attrs)
    if op in traits.REDUCTIONS:
        kept = [(axis, dim) for axis, dim in enumerate(shape) if attrs["keepdims"] or axis not in attrs["axis"]]
        return tuple(1 if axis in attrs["axis"] else dim for axis, dim in kept)
    match op:
        case "nn.dense":
            return (*shape[:-1], inputs[1].shape[0])
        case "nn.batch_matmul":
            return (*broadcast_shape(shape[:-2], inputs[1].shape[:-2]), shape[-2], inputs[1].shape[-1])
        case "reshape":
            return _reshaped(data, attrs["newshape"])
        case "transpose":
            return tuple(shape[axis] for axis in attrs["axes"])
        case "broadcast_to":
            return attrs["shape"]
        case "strided_slice":
            return tuple(dim if part is None else len(part) for dim, part in zip(shape, attrs["ranges"], strict=True))
        case "nn.pad":
            return tuple(_total(d, *pad) if any(pad) else d for d, pad in zip(shape, attrs["pad_width"], strict=True))
        case "concatenate":
            axis = attrs["axis"]
            return (*shape[:axis], _total(*(node.shape[axis] for node in inputs)), *shape[axis + 1 :])
        case "take":
            return (*shape[: attrs["axis"]], *inputs[1].shape, *shape[attrs["axis"] + 1 :])
        case "nn.softmax" | "nn.layer_norm":
            return shape
    raise KeyError(f"{op} is not a canonical op")


def infer_type(op: str, inputs: Sequence[Node], attrs: Mapping[str, Any]) -> Type:
    if op == "tuple_getitem":
        fields = inputs[0].type
        return fields.fields[attrs["index"]] if isinstance(fields, TupleType) else None
    if op == "if":
        first, second = (cast(TensorType, node.type) for node in inputs[1:])
        pairs = zip(first.shape, second.shape, strict=True)
        return TensorType(tuple(a if a == b else Symbol() for a, b in pairs), first.dtype)
    operands = inputs[1:] if op == "where" else inputs
    if (op in traits.ELEMENTWISE or op == "concatenate") and len({node.dtype for node in operands}) > 1:
        raise TypeError(f"{op} mixes {', '.join(node.dtype for node in operands)}")
    dtype = "bool" if op in traits.PREDICATES else attrs.get("dtype") or operands[0].dtype
    return TensorType(_shape(op, inputs, attrs), dtype)


def macs(layer: Node) -> int:
    """The multiply-adds of a layer, with 1 for each symbolic dimension."""
    data, weight = layer.inputs
    summed = data.shape[-1:] if layer.op == "nn.batch_matmul" else weight.shape[1:]
    return layer.size * math.prod(dim for dim in summed if isinstance(dim, int))


def is_layer(node: Node) -> bool:
    """Whether or not it has a canonical form."""
    return node.op not in ("var", "const") and any(word in node.op_name for word in traits.LAYER_WORDS)


# Ops whose result jumps when their input barely moves.
_DISCRETE = ("nms", "non_max", "valid_counts", "sort", "topk", "argm", "unique", "nonzero", "argwhere")


def is_discrete(node: Node) -> bool:
    return any(word in node.op_name for word in _DISCRETE)
