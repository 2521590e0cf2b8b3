"""The two ops at the edges of quantization. The quantized ops between them are in `ir.quantized`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..node import Interval, Node, Op, QuantizedOp
from ..quantization import QuantType
from ..types import Array, TensorType, Type
from .elementwise import cast, subtract, truncated


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StorageCast(QuantizedOp, op="relayq.storage_cast"):
    """Ends each quantization, once that is lowered. It truncates its operand, which counts from `lowest`.

    It stays whole until the compiler has chosen whether the integers are signed.
    """

    out_type: QuantType
    lowest: int

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, self.out_type.storage.dtype, self.out_type)

    def decomposed(self) -> Node:
        return cast(subtract(cast(self.inputs[0], "int32"), -self.lowest), self.dtype)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        low, high = truncated(args[0])
        return low + self.lowest, high + self.lowest

    @property
    def keeps_samples_apart(self) -> bool:
        return self.out_type.static_scale.ndim < self.rank or len(self.out_type.static_scale) == 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FakeQuantize(Op, op="QuantizeLinear"):
    """A QDQ model's pair of ops, which rounds floats to int8 and back. Its rule always replaces it."""

    scale: float
    zero_point: int

    def infer_type(self) -> Type:
        return TensorType(self.inputs[0].shape, "float32")

    def reference(self, args: Sequence[Array]) -> Array:
        return np.clip(np.floor(args[0] / self.scale + 0.5), -128 - self.zero_point, 127 - self.zero_point) * self.scale
