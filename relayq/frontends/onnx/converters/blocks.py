"""Converts ONNX Runtime's ops on weights that are quantized in blocks, which relayq calls groups."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....dialects.tensor import Tensor, arange, of, tensor
from ....ir import Array, ops
from ....ir.passes.groups import LONGEST_GROUP
from ....ir.quantization import QuantType, Storage
from ....ir.quantized import QuantizedMatmul
from ....ir.weight_types import weight_type
from ..registry import MICROSOFT, OnnxCall, Runs, converts
from .integer_layers import plus

_INT8_INPUTS = 4  # the `accuracy_level` that lets a layer round its input


@dataclass(frozen=True)
class _Blocks:
    values: Array  # int8
    scales: Array
    zero_points: Array | None  # int8, or floats


def _signed(x: Tensor, bits: int, shape: tuple[int, ...]) -> Array:
    """Return int8 values. Unsigned ones are centered, and bytes are unpacked along the last axis of `shape`."""
    values = x.value.reshape(*shape[:-1], -1)
    if x.dtype == "int8":
        return values
    if x.dtype != "uint8":
        raise TypeError(f"it takes packed integers, and is given {x.dtype}")
    unpacked = values if x.packed_type else weight_type(bits).unpack(values, "uint8")
    if unpacked.shape[-1] < shape[-1]:
        raise ValueError(f"an operand of shape {x.shape} is too small for values of shape {shape}")
    return (unpacked[..., : shape[-1]] - np.uint8(1 << bits - 1)).view("int8")


def _blocks(call: OnnxCall, data: Tensor, bits: int, shape: tuple[int, ...], scales: Array) -> _Blocks:
    zero_points = None
    if (given := call.optional(3)) is not None and given.is_float:
        zero_points = given.value.reshape(scales.shape) - (1 << bits - 1)
    elif given is not None:
        zero_points = _signed(given, bits, scales.shape)
    return _Blocks(_signed(data, bits, shape), scales.astype("float32"), zero_points)


def _by_group(x: Array, count: int) -> Array:
    """Rearrange (output, element) as (group, element, output)."""
    return np.ascontiguousarray(x.T).reshape(count, -1, len(x))


def _in_groups(call: OnnxCall, x: Tensor, given: _Blocks, bits: int) -> Tensor:
    count, depth = given.scales.shape[1], call.get("K")
    zero_point = 0 if given.zero_points is None else _by_group(given.zero_points, count)
    type_ = QuantType.of(_by_group(given.scales, count), zero_point, Storage("int8", bits))
    weights = ops.const(_by_group(given.values, count), quantization=type_)
    # Relay may lose the length of a row, which the smoothing scales then tell.
    smoothing = None if x.shape[-1] == depth else np.ones(depth)
    input_type = QuantType(Storage(), (*[1] * (x.rank - 1), weights.dims[1]), None, 0, smoothing)
    call.scope.quantized.has_grouped_layers = True
    return of(QuantizedMatmul((x.node, weights), input_type=input_type, accumulator="int32", name=call.name))


@converts("MatMulNBits", Runs.INT8, MICROSOFT)
def _matmul_n_bits(call: OnnxCall) -> Tensor:
    rows, depth, size, bits = call.get("N"), call.get("K"), call.get("block_size"), call.choice("bits", 4, 2, 8)
    call.choice("weight_prepacked", 0)
    x, count = call[0], -(-depth // size)
    if isinstance(x.shape[-1], int) and x.shape[-1] != depth:
        raise ValueError(f"its input has rows of {x.shape[-1]}, but K is {depth}")
    given = _blocks(call, call[1], bits, (rows, count * size), call[2].value.reshape(rows, count))
    is_integer = given.zero_points is None or given.zero_points.dtype == "int8"
    has_kernel = is_integer and min(count, rows, x.rank) > 1 and size <= LONGEST_GROUP and x.dtype == "float32"
    if call.get("accuracy_level", 0) == _INT8_INPUTS and has_kernel and not x.is_const:
        return plus(_in_groups(call, x, given, bits), call.optional(5))
    zero_points = 0 if given.zero_points is None else given.zero_points[..., None]
    weights = (given.values.reshape(rows, count, size).astype("float32") - zero_points) * given.scales[..., None]
    return plus(x.matmul(tensor(weights.reshape(rows, -1)[:, :depth].T, x.dtype), call.name), call.optional(5))


@converts("GatherBlockQuantized", Runs.INT8, MICROSOFT)
def _gather_block_quantized(call: OnnxCall) -> Tensor:
    """The table stays in integers, so that a tied head shares it."""
    data, indices, size, bits = call[0], call[1], call.get("block_size", 128), call.choice("bits", 4, 2, 8)
    axis, blocked = data.axis(call.get("gather_axis", 0)), data.axis(call.get("quantize_axis", 1))
    shape, scales = data.node.dims, call[2].value
    if not data.packed_type:
        shape = (*shape[:-1], shape[-1] * 8 // bits)
    if scales.shape != (wanted := (*shape[:blocked], -(-shape[blocked] // size), *shape[blocked + 1 :])):
        raise ValueError(f"its scales have the shape {scales.shape}, where its blocks need {wanted}")
    given = _blocks(call, data, bits, shape, scales)

    def looked_up(table: Array) -> Tensor:
        return Tensor(ops.const(table)).look_up(indices, axis, call.name).astype("float32")

    def for_each_element(table: Array) -> Tensor:
        if axis == blocked:
            return looked_up(table.take(np.arange(shape[axis]) // size, axis))
        return looked_up(table).take(arange(shape[blocked]) / size, blocked + (indices.rank - 1) * (blocked > axis))

    values = looked_up(given.values)
    values = values if given.zero_points is None else values - for_each_element(given.zero_points)
    return values * for_each_element(given.scales)
