"""Defines ops that scale each row by a statistic of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..dims import require_equal
from ..node import Composite, Interval, Node
from ..types import Array, TensorType, Type
from .elementwise import Exp, Rsqrt, add, divide, multiply, subtract
from .reductions import Max, Mean, Sum, reduce, variance


class Normalization(Composite):
    def infer_type(self) -> Type:
        data, *factors = self.inputs
        for factor in (x for x in factors if x.size > 1):
            require_equal(data.shape[-1], factor.shape[-1], "the lengths of a row and of its weights")
        return TensorType(data.shape, data.dtype)

    @property
    def keeps_samples_apart(self) -> bool:
        return self.rank > 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Softmax(Normalization, op="nn.softmax"):
    axis: int

    def reference(self, args: Sequence[Array]) -> Array:
        weights = np.exp(args[0] - args[0].max(self.axis, keepdims=True))
        return weights / weights.sum(self.axis, keepdims=True)

    def decomposed(self) -> Node:
        [x], axes = self.inputs, (self.axis % self.rank,)
        peak = Max((x,), axis=axes, keepdims=True, in_softmax=True)
        weights = Exp((subtract(x, peak),), name=self.name, in_softmax=True)
        return multiply(weights, divide(1, reduce(Sum, weights, axes)))

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return 0, 1

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return replace(self, inputs=tuple(inputs), axis=order.index(self.axis))

    @property
    def keeps_samples_apart(self) -> bool:
        return self.axis > 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerNorm(Normalization, op="nn.layer_norm"):
    """Normalizes along the last axis. Its operands are the data, a scale and a shift."""

    epsilon: float

    def reference(self, args: Sequence[Array]) -> Array:
        x, gamma, beta = args
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.epsilon) * gamma + beta

    def decomposed(self) -> Node:
        x, gamma, beta = self.inputs
        mean = reduce(Mean, x, [-1])
        normal = multiply(subtract(x, mean), Rsqrt.of(add(variance(x, mean, [-1], True), self.epsilon)))
        return add(multiply(normal, gamma), beta).named(self.name)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RmsNorm(Normalization, op="nn.rms_norm"):
    """Divides each row by its root mean square. Its operands are the data and a scale. Relay lacks it."""

    axes: tuple[int, ...]
    epsilon: float

    @classmethod
    def accepts(cls, inputs: Sequence[Node], attrs: Mapping[str, object]) -> bool:
        data, weight = inputs
        return attrs["axes"] in ((-1,), (data.rank - 1,)) and weight.dtype == data.dtype

    def reference(self, args: Sequence[Array]) -> Array:
        x, weight = args
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self.epsilon) * weight

    def decomposed(self) -> Node:
        x, weight = self.inputs
        factor = Rsqrt.of(add(reduce(Mean, multiply(x, x), [-1]), self.epsilon))
        return multiply(multiply(x, factor), weight).named(self.name)


def softmax(x: Node, axis: int) -> Node:
    return Softmax((x,), axis=axis % x.rank).folded()
