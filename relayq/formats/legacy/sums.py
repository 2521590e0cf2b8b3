"""Reads the arithmetic between layers back as a sum of scaled tensors and an offset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Graph, Node, ops

_DEEPEST = 32
_LARGEST = 1e30  # beyond this a constant is a mask


@dataclass(frozen=True)
class Sum:
    terms: Mapping[Node, Array]
    offset: Array

    @staticmethod
    def of(node: Node) -> Sum:
        return Sum({node: np.ones(())}, np.zeros(()))

    def times(self, factor: Array | float) -> Sum:
        return Sum({x: own * factor for x, own in self.terms.items()}, self.offset * factor)

    def plus(self, other: Sum) -> Sum:
        terms = {x: np.add(self.terms.get(x, 0), other.terms.get(x, 0)) for x in (*self.terms, *other.terms)}
        return Sum(terms, self.offset + other.offset)

    def shifted(self, offset: Array | float) -> Sum:
        return Sum(self.terms, self.offset + offset)


class SumReader:
    """`is_quantized` knows the terms that are worth finding. A float with other readers is a term too."""

    def __init__(self, graph: Graph, is_quantized: Callable[[Node], bool]) -> None:
        self._graph, self._is_quantized = graph, is_quantized

    def operand(self, node: Node, depth: int = 0) -> Sum:
        if node.is_const and (np.abs(values := node.value.astype("float64")) < _LARGEST).all():
            return Sum({}, values)
        is_own = not node.is_float or self._graph.has_one_use(node)
        return self.read(node, depth + 1) if is_own and depth < _DEEPEST else Sum.of(node)

    def read(self, node: Node, depth: int = 0) -> Sum:
        is_wide = node.dtype in ("float32", "int32", "int64")
        if self._is_quantized(node) or not (
            is_wide and isinstance(node, ops.Add | ops.Subtract | ops.Multiply | ops.Cast)
        ):
            return Sum.of(node)
        if isinstance(node, ops.Cast):
            [source] = node.inputs
            inner = Sum.of(node) if source.is_float or source.dtype == "int64" else self.operand(source, depth)
            return inner if all(map(self._is_quantized, inner.terms)) else Sum.of(node)
        varying = [x for x in node.inputs if not x.is_const]
        # A constant may do no more than broadcast the other operand, which a sum wouldn't show.
        if varying[0].shape != node.shape if len(varying) == 1 else isinstance(node, ops.Multiply):
            return Sum.of(node)
        a, b = (self.operand(x, depth) for x in node.inputs)
        if not isinstance(node, ops.Multiply):
            return a.plus(b if isinstance(node, ops.Add) else b.times(-1))
        return Sum.of(node) if a.terms and b.terms else a.times(b.offset) if a.terms else b.times(a.offset)
