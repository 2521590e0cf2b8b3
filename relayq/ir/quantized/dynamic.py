"""Dynamic quantization, which computes the scale of each block from the block's own range at run time."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .. import ops
from ..node import Node, QuantizedOp
from ..quantization import QuantType
from ..types import Type
from .rotation import Hadamard, signs

# This keeps the reciprocal of a scale finite when a block is all zeros.
_SMALLEST_RANGE = 1e-30


@dataclass(frozen=True)
class DynamicParts:
    """The lowered form of a dynamic quantization. In groups, `data` and `scale` are (row, group, element)."""

    data: Node
    scale: Node
    zero_point: int | Node


def rounded(x: Node, scale: Node, zero_point: int | Node, out_type: QuantType, lowest_level: int = 0) -> Node:
    """Returns the integers of `x`, for a scale and a zero point that are already computed."""
    scaled, low = ops.multiply(x, ops.divide(1, scale)), out_type.storage.low
    offset = (
        ops.add(ops.cast(zero_point, "float32"), 0.5 - low) if isinstance(zero_point, Node) else zero_point + 0.5 - low
    )
    levels = ops.clip(ops.add(scaled, offset), lowest_level, out_type.storage.span)
    return ops.StorageCast((levels,), out_type=out_type, lowest=low).folded()


def input_groups(x: Node, out_type: QuantType) -> Node:
    """Returns the floats that are rounded, as (row, group, element)."""
    size, length = out_type.group_size, x.dims[-1] if out_type.smoothing is None else len(out_type.smoothing)
    spare = -length % size
    padded = ops.pad(x, [*[(0, 0)] * (x.rank - 1), (0, spare)])
    # The op's body must read `x` itself, and `ops.reshape` would read through a reshape before it.
    shape = (padded.size // (length + spare) if x.is_static else -1, (length + spare) // size, size)
    groups = ops.Reshape((padded,), newshape=shape).folded()
    factors = np.pad(np.ones(length) / out_type.static_scale, (0, spare)).reshape(-1, size)
    if out_type.is_rotated:
        return Hadamard((groups, ops.const(factors * signs(size), "float32"))).folded()
    return groups if out_type.smoothing is None else ops.multiply(groups, factors)


def _in_groups(x: Node, out_type: QuantType) -> DynamicParts:
    """Groups are symmetric, and leave the lowest integer unused, since some instruction sets negate them."""
    groups = input_groups(x, out_type)
    peak = ops.binary(ops.Maximum, ops.reduce(ops.Max, ops.Abs.of(groups), [2]), _SMALLEST_RANGE)
    scale = ops.multiply(peak, 1 / (out_type.storage.span // 2))
    stored = replace(out_type, block_shape=(1, 1, None), smoothing=None, is_rotated=False)
    return DynamicParts(rounded(groups, scale, 0, stored, lowest_level=1), scale, 0)


def dynamic_parts(x: Node, out_type: QuantType) -> DynamicParts:
    """Lowers the quantization of `x`. If `out_type` has a zero point, it is that of values that are never negative."""
    if out_type.group_size:
        return _in_groups(x, out_type)
    x = x if out_type.smoothing is None else ops.multiply(x, 1 / out_type.smoothing)
    axes, storage = out_type.reduced_axes, out_type.storage
    span = ops.binary(ops.Maximum, ops.reduce(ops.Max, x, axes), _SMALLEST_RANGE)
    zero_point: int | Node = storage.low
    if out_type.zero_point is None:
        depth = ops.Negative.of(ops.binary(ops.Minimum, ops.reduce(ops.Min, x, axes), 0))
        span = ops.add(span, depth)
        level = ops.clip(ops.add(ops.multiply(ops.divide(depth, span), storage.span), 0.5), 0, storage.span)
        zero_point = ops.add(ops.cast(level, "int32"), storage.low)
    scale = ops.multiply(span, 1 / storage.span)
    return DynamicParts(rounded(x, scale, zero_point, replace(out_type, smoothing=None)), scale, zero_point)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DynamicQuantize(QuantizedOp, op="relayq.dynamic_quantize"):
    """Rounds floats to a dynamic `out_type`. A quantized layer does this to its own input, and needs no such op."""

    out_type: QuantType

    def infer_type(self) -> Type:
        return self.definition.type

    def decomposed(self) -> Node:
        return dynamic_parts(self.inputs[0], self.out_type).data
