"""The ops at the edges of quantized tensors. Neither dialect has them, so a module spells them out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..node import Composite, Interval, Node, Op
from ..quantization import PerAxis, PerGroup, Quantization
from ..types import Array, TensorType, Type
from .elementwise import cast, multiply, subtract, truncated


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Conversion(Composite):
    scheme: Quantization

    @property
    def keeps_samples_apart(self) -> bool:
        return self.scheme.granularity != PerAxis(0) and not isinstance(self.scheme.granularity, PerGroup)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantize(Conversion, op="relayq.quantize"):
    """Truncates its operand, which counts steps above `lowest`, and stores it.

    The division by the scale, the zero point and the clip come before it, where they fold into the neighbouring ops.
    """

    lowest: int
    out_dtype: str

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, self.out_dtype, self.scheme)

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].astype("int32") + self.lowest

    def decomposed(self) -> Node:
        return cast(subtract(cast(self.inputs[0], "int32"), -self.lowest), self.out_dtype)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        low, high = truncated(args[0])
        return low + self.lowest, high + self.lowest


class Dequantize(Conversion, op="relayq.dequantize"):
    """For a scheme that is known before run time."""

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, "float32")

    def reference(self, args: Sequence[Array]) -> Array:
        steps = args[0].astype("int32") - (self.scheme.zero_point or 0)
        return steps.astype("float32") * self.scheme.broadcast_scale(args[0].shape).astype("float32")

    def decomposed(self) -> Node:
        steps = subtract(cast(self.inputs[0], "int32"), self.scheme.zero_point or 0)
        return multiply(cast(steps, "float32"), self.scheme.broadcast_scale(self.shape))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FakeQuantize(Op, op="QuantizeLinear"):
    """A QDQ model's pair of ops, which rounds floats to int8 and back. Its rule always replaces it."""

    scale: float
    zero_point: int

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, "float32")

    def reference(self, args: Sequence[Array]) -> Array:
        return np.clip(np.floor(args[0] / self.scale + 0.5), -128 - self.zero_point, 127 - self.zero_point) * self.scale
