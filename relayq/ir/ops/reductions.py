"""Defines sums, means and extremes along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..dims import Dim, product, upper_bound
from ..node import Interval, Node, Op, interval_product
from ..types import Array, TensorType, Type
from .elementwise import multiply, subtract


def lowest(dtype: str) -> float:
    """Return the value that never wins a maximum."""
    return -math.inf if "float" in dtype else np.iinfo(dtype).min


def identity(op: str, dtype: str) -> float:
    """Return what a reduction starts from."""
    if op == "min":
        return math.inf if "float" in dtype else np.iinfo(dtype).max
    return lowest(dtype) if op == "max" else 0


def sum_bounds(term: Interval, count: Dim) -> Interval:
    most = upper_bound(count)
    return interval_product(term, (0, math.inf if most is None else most))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduction(Op):
    axis: tuple[int, ...]
    keepdims: bool

    def infer_type(self) -> Type:
        [x] = self.inputs
        kept = [(axis, dim) for axis, dim in enumerate(x.shape) if self.keepdims or axis not in self.axis]
        return TensorType(tuple(1 if axis in self.axis else dim for axis, dim in kept), x.dtype)

    def reference(self, args: Sequence[Array]) -> Array:
        start = {} if args[0].size or isinstance(self, Mean) else {"initial": identity(self.op, self.dtype)}
        return getattr(np, self.op)(args[0], axis=self.axis, keepdims=self.keepdims, **start)

    @property
    def count(self) -> Dim:
        """Return the number of elements that make one result."""
        return product(self.inputs[0].shape[axis] for axis in self.axis)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return args[0]

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return replace(self, inputs=tuple(inputs), axis=tuple(sorted(map(order.index, self.axis))))

    @property
    def keeps_samples_apart(self) -> bool:
        return 0 not in self.axis


class Sum(Reduction, op="sum"):
    def bounds(self, args: Sequence[Interval]) -> Interval:
        return sum_bounds(args[0], self.count)


class Mean(Reduction, op="mean"): ...


class Min(Reduction, op="min"): ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Max(Reduction, op="max"):
    in_softmax: bool = False  # which gets its NaN from the sum, so that this may drop them


REDUCTIONS: dict[str, type[Reduction]] = {"sum": Sum, "mean": Mean, "min": Min, "max": Max}


def reduce(op: type[Reduction], x: Node, axes: Sequence[int], keepdims: bool = True) -> Node:
    return op((x,), axis=tuple(sorted(axis % x.rank for axis in axes)), keepdims=keepdims).folded() if axes else x


def variance(x: Node, mean: Node, axes: Sequence[int], keepdims: bool) -> Node:
    centered = subtract(x, mean)
    return reduce(Mean, multiply(centered, centered), axes, keepdims)
