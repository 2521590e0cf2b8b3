"""Quantize, requantize and dequantize, which all compute a clipped sum of scaled operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .. import ops
from ..dims import Shape, broadcast
from ..intervals import interval, magnitude
from ..node import Interval, Node, QuantizedOp
from ..quantization import QuantType
from ..types import Array, TensorType, Type

_SUM_BITS = 61
_LONGEST_SHIFT = 52
_LARGEST_INT64 = float(np.nextafter(2.0**63, 0))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rescale(QuantizedOp):
    """real = clip(sum of (operand - zero_point) * scale + bias, low, high).

    The operands are accumulators, quantized tensors or floats. So one op holds a layer's bias and batch norm, a
    residual and a ReLU. The arrays broadcast against the result.
    """

    scales: tuple[Array, ...]
    zero_points: tuple[int, ...]
    bias: Array
    low: float | Array = -math.inf
    high: float | Array = math.inf

    def infer_shape(self) -> Shape:
        return broadcast(*(x.shape for x in self.inputs), *(x.shape for x in self.scales), self.bias.shape)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return interval(self.definition)

    def centered(self) -> list[Node]:
        """Returns each operand less its zero point."""
        wide = (x if x.is_float or x.dtype == "int64" else ops.cast(x, "int32") for x in self.inputs)
        return list(map(ops.subtract, wide, self.zero_points))

    def float_sum(self, factor: Array | float, offset: Array) -> Node:
        """Returns `factor` times the sum of the scaled operands, plus `offset`."""
        pairs = zip(self.centered(), self.scales, strict=True)
        products = (ops.multiply(ops.cast(x, "float32"), scale * factor) for x, scale in pairs)
        return ops.add(functools.reduce(ops.add, products), offset)

    def reach(self, unit: Array | float = 1.0) -> float:
        """Returns a bound on the magnitude of the sum before its clip, counted in `unit`."""
        pairs = zip(self.centered(), self.scales, strict=True)
        terms = sum(max(magnitude(x), 1) * np.abs(scale / unit).max() for x, scale in pairs)
        return float(terms + np.abs(self.bias / unit).max())

    def fixed_point_sum(self, unit: Array | float, rounding: str) -> Node:
        """Returns the sum before its clip, over `unit`, by 64-bit multiplies and a shift, which need no FPU.

        `rounding` is "UPWARD", "TONEAREST" or "DOWN". Where the scales are too far apart, its bounds show an overflow.
        """
        shift = min(max(_SUM_BITS - math.ceil(math.log2(min(self.reach(unit), 2.0**64) + 1)), 1), _LONGEST_SHIFT)
        *multipliers, offset = (
            np.round(x * (2.0**shift / unit)).clip(-_LARGEST_INT64, _LARGEST_INT64).astype("int64")
            for x in (*self.scales, self.bias)
        )
        products = map(ops.multiply, (ops.cast(x, "int64") for x in self.centered()), multipliers)
        total, half = functools.reduce(ops.add, products), 0 if rounding == "DOWN" else 1 << (shift - 1)
        if rounding == "TONEAREST":
            # Ties go away from zero, so one less is added to what is negative.
            total = ops.add(total, offset)
            total, offset = (
                ops.subtract(total, ops.cast(ops.binary(ops.Less, total, 0), "int64")),
                np.zeros((), "int64"),
            )
        return ops.binary(ops.RightShift, ops.add(total, offset + half), shift)


class Dequantize(Rescale, op="relayq.dequantize"):
    """Gives the real values as float32."""

    def infer_type(self) -> Type:
        return TensorType(self.infer_shape(), "float32")

    def decomposed(self) -> Node:
        total, low, high = self.float_sum(1.0, self.bias), float(self.low), float(self.high)
        if low > -math.inf and high < math.inf:
            return ops.clip(total, low, high)
        if low > -math.inf:
            return ops.Relu.of(total) if low == 0 else ops.binary(ops.Maximum, total, low)
        return ops.binary(ops.Minimum, total, high) if high < math.inf else total


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Requantize(Rescale, op="relayq.requantize"):
    """Rounds the real values to a static `out_type`."""

    out_type: QuantType
    fixed_point: str | bool = False  # or the rounding of `fixed_point_sum`, which is then used in place of floats

    def infer_type(self) -> Type:
        return TensorType(self.infer_shape(), self.out_type.storage.dtype, self.out_type)

    @property
    def zero_level(self) -> int:
        """The zero point, counted from the lowest integer."""
        return self.out_type.static_zero_point - self.out_type.storage.low

    def level_of(self, real: float | Array) -> Array:
        """Returns the integer that `real` rounds to, counted from the lowest."""
        levels = np.floor(real / self.out_type.static_scale + self.zero_level + 0.5)
        return np.clip(levels, 0, self.out_type.storage.span)

    def decomposed(self) -> Node:
        scale, bounds = self.out_type.static_scale, []
        if isinstance(self.fixed_point, str):
            levels = ops.add(self.fixed_point_sum(scale, self.fixed_point), self.zero_level)
        else:
            levels = self.float_sum(1 / scale, self.bias / scale + self.zero_level + 0.5)
        # One clip applies both its own bounds and the type's, unless its own differ from channel to channel.
        # A float keeps them apart too, so that the check of an input can tell the model's clip from saturation.
        has_floats = any(x.is_float for x in self.inputs)
        for op, bound, end in ((ops.Maximum, self.low, 0), (ops.Minimum, self.high, self.out_type.storage.span)):
            level = self.level_of(bound)
            if level.min() != level.max() or (has_floats and np.isfinite(bound).any()):
                levels = ops.binary(op, levels, level)
            bounds.append(level.min() if level.min() == level.max() else end)
        return ops.StorageCast(
            (ops.clip(levels, *bounds),), out_type=self.out_type, lowest=self.out_type.storage.low
        ).folded()


class Quantize(Requantize, op="relayq.quantize"):
    """It is a requantize whose operands are all floats."""
