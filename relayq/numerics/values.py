"""The forms that a quantized tensor takes while a graph is realized."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ..ir import Array, Node, ops
from ..ir.quantization import QuantType


@dataclass(frozen=True, eq=False)
class Narrow:
    """An INPUT or a WEIGHT: integers of a few bits, whose quantization parameters are `grid`."""

    data: Node
    grid: QuantType
    source: Node | None = None  # the float tensor, under dynamic quantization

    def with_data(self, data: Node) -> Narrow:
        """Returns other integers with the same parameters, such as the result of an op that only moves them."""
        return Narrow(data, self.grid)

    def zero_point(self, dtype: str) -> Node:
        zero_point = self.grid.zero_point
        return ops.cast(zero_point, dtype) if isinstance(zero_point, Node) else ops.const(zero_point or 0, dtype)

    def centered(self, dtype: str = "int32") -> Node:
        """Returns the data less its zero point."""
        wide = ops.cast(self.data, dtype)
        return wide if self.grid.zero_point == 0 else ops.subtract(wide, self.zero_point(dtype))


@dataclass(frozen=True, eq=False)
class Term:
    """It stands for `(data - zero_point) * scale`, where `data` holds integers or float32."""

    data: Node
    scale: Array
    zero_point: int = 0


@dataclass(frozen=True, eq=False)
class Wide:
    """An ACTIVATION: real = clip(sum of the terms + offset, low, high).

    Nothing is computed until a reader needs it, so a bias, a batch norm, a residual and a ReLU cost one requantize.
    """

    terms: tuple[Term, ...]
    offset: Array = field(default_factory=lambda: np.zeros(()))
    low: float = -math.inf
    high: float = math.inf
    stored: Narrow | None = None  # the same values, if they are statically quantized

    @staticmethod
    def of(data: Node, scale: Array | Node | float | None = 1.0) -> Wide:
        """Returns `data * scale`."""
        if isinstance(scale, Node):
            return Wide.of(ops.multiply(ops.cast(data, "float32"), scale))
        return Wide((Term(data, np.asarray(scale, "float64")),))

    @staticmethod
    def of_narrow(x: Narrow) -> Wide:
        if not x.grid.is_static:
            return Wide.of(x.centered(), x.grid.scale).scaled(x.grid.static_scale)
        return Wide((Term(x.data, x.grid.static_scale.astype("float64"), x.grid.static_zero_point),), stored=x)

    @property
    def is_clipped(self) -> bool:
        return self.low > -math.inf or self.high < math.inf

    @property
    def is_integer(self) -> bool:
        return not any(term.data.is_float for term in self.terms)

    def clipped(self, low: float, high: float) -> Wide:
        return Wide(self.terms, self.offset, min(max(self.low, low), high), min(max(self.high, low), high))

    def scaled(self, factor: Array) -> Wide:
        """The bounds of a clipped value follow only a positive scalar."""
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms)
        bounds = (self.low * factor.item(), self.high * factor.item()) if self.is_clipped else (self.low, self.high)
        return Wide(terms, self.offset * factor, *bounds)

    def shifted(self, offset: Array) -> Wide:
        """The bounds of a clipped value follow only a scalar."""
        bounds = (self.low + offset.item(), self.high + offset.item()) if self.is_clipped else (self.low, self.high)
        return Wide(self.terms, self.offset + offset, *bounds)


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """The WEIGHT of a convolution or product, whose real result is `scale` times the quantized layer's, plus `bias`.

    `scale` and `bias` broadcast against the result, and the input's static scale is part of them.
    """

    data: Node
    scale: Array
    bias: Array


Value = Node | Narrow | Wide
