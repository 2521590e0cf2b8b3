"""Converts matrix products, and Einsum as a chain of them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from ....dialects.tensor import Tensor, arange, common_shape, tensor
from ....ir import dims, ops
from ..registry import OnnxCall, Runs, converts


@converts("MatMul", Runs.INT8)
def _matmul(call: OnnxCall) -> Tensor:
    return call[0].matmul(call[1], call.name)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x * factor if x.is_float or float(factor).is_integer() else (x.astype("float64") * factor).astype(x.dtype)


def gemm(call: OnnxCall, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
    a, b = (x.swapped() if call.get(flag, 0) else x for x, flag in ((a, "transA"), (b, "transB")))
    product, beta = _scaled(a.matmul(b, call.name), call.get("alpha", 1.0)), call.get("beta", 1.0)
    call.get("broadcast", None)
    return product if c is None or not beta else product + _scaled(c, beta)


@converts("Gemm", Runs.INT8)
def _gemm(call: OnnxCall) -> Tensor:
    return gemm(call, call[0], call[1], call.optional(2))


@converts("LinearRegressor", Runs.INT8, "ai.onnx.ml")
def _linear_regressor(call: OnnxCall) -> Tensor:
    call.choice("post_transform", "NONE")
    x, weights = call[0].astype("float32"), tensor(call.get("coefficients"), "float32")
    product = x.matmul(weights.reshape(call.get("targets", 1), x.shape[-1]).swapped(), call.name)
    return product + tensor(call.get("intercepts", 0), "float32")


@dataclass(frozen=True)
class _Term:
    x: Tensor
    labels: list[str]

    def arranged(self, labels: list[str]) -> Tensor:
        """Transpose to the order of `labels`, with an axis of 1 for each label that the term lacks."""
        ordered = self.x.transpose(*(self.labels.index(label) for label in labels if label in self.labels))
        return ordered.unsqueeze(*(axis for axis, label in enumerate(labels) if label not in self.labels))

    def summed_to(self, needed: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(self.x.reduce(ops.Sum, axes, keepdims=False), [x for x in self.labels if x in needed])

    def on_its_diagonals(self) -> _Term:
        repeated = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if repeated is None:
            return self
        pair = [axis for axis, label in enumerate(self.labels) if label == repeated][:2]
        others = [axis for axis in range(self.x.rank) if axis not in pair]
        *kept, side, _ = (square := self.x.transpose(*others, *pair)).shape
        diagonal = square.reshape(*kept, side * side).take(arange(side) * (side + 1), -1)
        return _Term(diagonal, [*(self.labels[axis] for axis in others), repeated]).on_its_diagonals()


def _contract(a: _Term, b: _Term, needed: Collection[str], name: str) -> _Term:
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    a, b = (b, a) if a.x.is_const else (a, b)
    batch, summed = ([x for x in a.labels if x in b.labels and (x in needed) == kept] for kept in (True, False))
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    labels = batch + rows + columns
    if not summed:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    left, right = a.arranged(batch + rows + summed), b.arranged(batch + summed + columns)
    first, last = len(batch), len(batch) + len(summed)
    row_shape, column_shape = left.shape[first : first + len(rows)], right.shape[last:]
    inner = common_shape(left.shape[-len(summed) :], right.shape[first:last])
    left = left.broadcast_to((*left.shape[: -len(summed)], *inner))
    right = right.broadcast_to((*right.shape[:first], *inner, *column_shape))
    # Tokens that keep their own axes get a range each.
    leading = (*left.shape[:first], dims.product(row_shape)) if batch or not rows else row_shape
    right = right.reshape(*right.shape[:first], dims.product(inner), dims.product(column_shape))
    product = left.reshape(*leading, dims.product(inner)).matmul(right, name)
    return _Term(product.reshape(*product.shape[:first], *row_shape, *column_shape), labels)


def _labels(text: str, hidden: int) -> list[str]:
    """An ellipsis stands for `hidden` axes, which are numbered from the back, as they broadcast."""
    numbered = [str(count) for count in range(hidden, 0, -1)]
    return [label for token in re.findall(r"\.\.\.|.", text) for label in (numbered if token == "..." else [token])]


@converts("Einsum", Runs.INT8)
def _einsum(call: OnnxCall) -> Tensor:
    given, arrow, wanted = call.get("equation").replace(" ", "").partition("->")
    pairs = list(zip(call.tensors(), given.split(","), strict=True))
    hidden = [x.rank - len(text.replace("...", "")) for x, text in pairs]
    terms = [_Term(x, _labels(text, count)).on_its_diagonals() for (x, text), count in zip(pairs, hidden, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    output, result = _labels(wanted, max(hidden)), terms.pop(0)
    while terms:
        other = terms.pop(0)
        result = _contract(result, other, {*output, *(label for term in terms for label in term.labels)}, call.name)
    return result.summed_to(output).arranged(output)
