"""QuantizeLinear and DequantizeLinear, with one scale and zero point for each 8-bit tensor, as ONNX's runtimes want.

relayq may give each channel a scale of its own. The integers don't depend on what they are said to stand for, so
such a tensor is given its largest scale, and the ops that write and read it make up for that.
"""

from __future__ import annotations

import numpy as np

from ...ir import Array, Graph, Node, ops, quantized
from ...ir.quantization import QuantType, Storage
from ...ir.types import BYTE_DTYPES
from .assembly import Call, Value, call, floats


def per_tensor(scale: float | Array, zero_point: int, dtype: str) -> QuantType:
    return QuantType.of(np.asarray(scale, "float64"), int(zero_point), Storage(dtype))


def covering(low: float, high: float) -> QuantType:
    """Returns the finest uint8 type for that range and zero."""
    low, high = min(low, 0), max(high, 0)
    scale = (high - low) / 255 or 1
    return per_tensor(scale, round(-low / scale), "uint8")


def real(integer: float | Array, type_: QuantType) -> Array:
    return (integer - type_.static_zero_point) * type_.static_scale


def ends(type_: QuantType) -> tuple[Array, Array]:
    """Returns the least and the greatest real value."""
    return real(type_.storage.low, type_), real(type_.storage.low + 255, type_)


def unsigned(type_: QuantType) -> QuantType:
    """Returns the type of the same real values in uint8, since x86 multiplies uint8 by int8."""
    return per_tensor(type_.static_scale, type_.static_zero_point - type_.storage.low, "uint8")


def symmetric(type_: QuantType) -> QuantType:
    low, high = ends(type_)
    return up_to(np.maximum(-low - type_.static_scale, high))


def up_to(peak: float | Array) -> QuantType:
    """Returns the int8 type with a zero point of 0 that reaches `peak`."""
    return per_tensor(peak / 127, 0, "int8")


def _parameters(type_: QuantType) -> tuple[Array, Array]:
    return floats(type_.static_scale), np.asarray(type_.zero_point, type_.storage.dtype)


def quantize(x: Value, type_: QuantType) -> Call:
    return call("QuantizeLinear", x, *_parameters(type_))


def dequantize(x: Value, type_: QuantType) -> Call:
    return call("DequantizeLinear", x, *_parameters(type_))


def rounded(x: Value, type_: QuantType) -> Call:
    return dequantize(quantize(x, type_), type_)


def int16_types(graph: Graph) -> dict[Node, QuantType]:
    """Returns the type of each int16 result of a requantize, and of what is only moved from those."""
    found: dict[Node, QuantType] = {}
    for node in graph.nodes:
        is_rounded = isinstance(node, quantized.Requantize) and node.dtype == "int16" and not node.fixed_point
        is_moved = isinstance(node, ops.Movement) and all(x in found for x in node.moved)
        if (is_rounded or is_moved) and node.quantization:
            found[node] = node.quantization
    return found


def tensor_types(graph: Graph) -> dict[Node, QuantType]:
    """Returns a type for the 8-bit result of each requantize. Tensors that are moved into one share theirs."""
    sets: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node, quantized.Requantize) and node.dtype in BYTE_DTYPES and not node.fixed_point:
            sets[node] = [node]
        elif isinstance(node, ops.Movement):
            joined = [sets.get(x, []) for x in node.moved if not x.is_const]
            if joined and all(joined):
                members = [*dict.fromkeys(x for part in joined for x in part), node]
                sets.update(dict.fromkeys(members, members))
    types: dict[Node, QuantType] = {}
    for members in {id(x): x for x in sets.values()}.values():
        own = [x.out_type for x in members if isinstance(x, quantized.Requantize)]
        scale = max(x.static_scale.max() for x in own)
        types.update(dict.fromkeys(members, per_tensor(scale, own[0].static_zero_point, members[0].dtype)))
    return types
