"""Gives each block of an attention kernel its head and its queries, and evaluates the scores' expression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Dim, Node, dims
from ....ir.dims import ceil_div, is_multiple
from ...codegen.loops import ViewKey, epilogue_views
from ...fusion import Kernel
from ...passes.attention import Attention
from ...views import View
from ..writer import Run, Space, Writer, at_most, float32, int32

LOWEST = float(np.finfo("float32").min)


def widest(node: Node) -> int:
    return max(node.inputs[0].dims[-1], node.dims[-1])


def _space(writer: Writer, shape: Sequence[Dim], views: dict[ViewKey, View]) -> Space:
    return Space(writer, (1, *shape), views, separate=len(shape))


class Vectors:
    """Reads queries, keys or values as float32s. Those of an int8 cache have `codes`, which pick their scales."""

    def __init__(self, writer: Writer, view: View, codes: View | None = None, scales: Node | None = None) -> None:
        views: dict[ViewKey, View] = {"data": view, "codes": codes} if codes else {"data": view}
        self.writer, self.width, self._space = writer, dims.estimate(view.shape[-1]), _space(writer, view.shape, views)
        self._scales = writer.constant(scales.value) if scales else None

    def load(self, at: Sequence[Expr], start: Expr, count: int) -> Run:
        run = self._space.load("data", [*at, start], count)
        if self._scales is None:
            return lambda n: tir.cast(run(n), "float32")
        code = tir.cast(self._space.load("codes", [*at, 0], 1)(0), "int32")
        scale = self.writer.b.let(tir.load(self._scales, code + 128))
        return lambda n: tir.cast(run(n), "float32") * scale


class Head:
    """A block takes `rows` queries of one head. Queries and keys past the end repeat the last, for the shuffles."""

    def __init__(self, writer: Writer, kernel: Kernel, node: Attention, rows: int) -> None:
        self.writer, self.node = writer, node
        query, key, value, *others = (writer.views[x] for x in node.inputs)
        self.queries, self.keys = node.shape[-2], key.shape[-1]
        counts = [1, *node.shape[:-2], ceil_div(self.queries, rows)]
        writer.blocks = dims.product(counts)
        *self.own, block = writer.unravel(writer.b.block, counts)
        self.first_row, self._shared = block * rows, [*self.own[:-1], self.own[-1] // node.group]
        by_key = [*range(node.rank - 2), node.rank - 1, node.rank - 2]
        value_codes, key_codes = (others.pop(), others.pop().transposed(by_key)) if node.row_scales else (None, None)
        self.query, self.key = (
            Vectors(writer, query),
            Vectors(writer, key.transposed(by_key), key_codes, node.row_scales),
        )
        self.value = Vectors(writer, value, value_codes, node.row_scales)
        self.result = _space(writer, node.shape, epilogue_views(writer, kernel))
        raw, *operands = node.scores.inputs
        self._operands = _space(writer, raw.shape, dict(zip(operands, others, strict=True)))
        self._scores = Kernel(node.scores.outputs[0], raw, frozenset(x for x in node.scores.nodes if not x.is_leaf))

    def _known(self, position: Expr, count: Dim) -> Expr:
        return self.writer.b.let(at_most(position, self.writer.size(count) - 1))

    def query_at(self, row: Expr) -> list[Expr]:
        """Returns the coordinates of the block's query of that number."""
        return [*self.own, self._known(self.first_row + row, self.queries)]

    def key_at(self, key: Expr) -> list[Expr]:
        """Returns the coordinates of a key, or of its value."""
        return [*self._shared, self._known(key, self.keys)]

    def score(self, query_at: Sequence[Expr], key: Expr, product: Expr, step: int) -> Expr:
        """Keys come `step` at a time, and those past the end score minus infinity."""
        is_whole, raw = is_multiple(self.keys, step), tir.cast(product, self.node.scores.inputs[0].dtype)
        at = [*query_at, key if is_whole else self._known(key, self.keys)]
        score = self._operands.evaluate(self._scores, self._scores.result, at, 1, lambda _: raw)(0)
        if not is_whole:
            score = tir.tir.Select(key < self.writer.size(self.keys), score, float32(-np.inf))
        return self.writer.b.let(score)

    def guarded(self, total: Expr, result: Expr) -> Expr:
        """Gives 0 to a query with no keys at all, and to one whose `total` of weights meets the model's guard."""
        is_zero = int32(self.writer.size(self.keys)) < 1
        if self.node.zero_rows:
            is_zero = tir.tir.Not(total > float32(0)) if self.node.zero_rows == "nan" else total <= float32(0)
        return tir.tir.Select(is_zero, float32(0), result)
