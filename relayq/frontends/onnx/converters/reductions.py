"""Converts reductions, ArgMax and ArgMin, and cumulative sums and products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....dialects.host_ops import indexing
from ....dialects.tensor import Tensor, place_of, where
from ....ir import ops
from .. import tvm_ops
from ..registry import OnnxCall, Runs, converts
from .indexing import checked

_PLAIN = {f"Reduce{op.__name__}": op for op in (ops.Sum, ops.Mean, ops.Max, ops.Min)}


def _axes(call: OnnxCall) -> Sequence[int]:
    keeps_all = call.get("noop_with_empty_axes", 0)
    return call.integers("axes", 1) or (() if keeps_all else range(call[0].rank))


def norm(x: Tensor, axes: Sequence[int], power: float, keepdims: bool = True) -> Tensor:
    if power == 1:
        return abs(x).reduce(ops.Sum, axes, keepdims)
    if power == 2:
        return (x * x).reduce(ops.Sum, axes, keepdims).apply(ops.Sqrt)
    return (abs(x) ** power).reduce(ops.Sum, axes, keepdims) ** (1 / power)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    peak = x.reduce(ops.Max, axes)
    peak = where(abs(peak) < math.inf, peak, 0)
    result = (x - peak).apply(ops.Exp).reduce(ops.Sum, axes, keepdims).apply(ops.Log)
    return result + peak.reshape(*result.shape)


@converts(" ".join(_PLAIN))
def _plain(call: OnnxCall) -> Tensor:
    return call[0].reduce(_PLAIN[call.op], _axes(call), bool(call.get("keepdims", 1)))


@converts("ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp")
def _compound(call: OnnxCall) -> Tensor:
    axes, keepdims = _axes(call), bool(call.get("keepdims", 1))
    x = call[0] if call[0].is_float else call[0].astype("float64")
    match call.op:
        case "ReduceSumSquare":
            result = (x * x).reduce(ops.Sum, axes, keepdims)
        case "ReduceLogSum":
            result = x.reduce(ops.Sum, axes, keepdims).apply(ops.Log)
        case "ReduceLogSumExp":
            result = _log_sum_exp(x, axes, keepdims)
        case _:
            result = norm(x, axes, int(call.op[-1]), keepdims)
    return result.astype(call[0].dtype)


@converts("ReduceProd", Runs.TVM)
def _product(call: OnnxCall) -> Tensor:
    x, axes, keepdims = call[0], _axes(call), bool(call.get("keepdims", 1))
    if axes and not x.is_float and x.rank == 1 and x.node.is_static and 0 < x.node.size <= 8:
        # Such as a shape, which stays an expression this way.
        return math.prod(x.items()[1:], start=x.index(0, 0)).reshape(*[1] * keepdims)
    return tvm_ops.product(x, axes, keepdims)


@converts("ArgMax ArgMin")
def _arg_extreme(call: OnnxCall) -> Tensor:
    options = (axis := call.get("axis", 0)), bool(call.get("keepdims", 1)), bool(call.get("select_last_index", 0))
    places = place_of(ops.Max if call.op == "ArgMax" else ops.Min, call[0], *options)
    # An empty axis has no extreme.
    length = call[0].shape[axis]
    return places if isinstance(length, int) and length else checked(call, places, length, False)


@converts("CumSum CumProd", Runs.HOST)
def _running(call: OnnxCall) -> Tensor:
    x, axis, is_reversed = call[0], call[0].axis(call[1].value.item()), call.get("reverse", 0)
    x = x.flip(axis) if is_reversed else x
    op = ops.CumSum if call.op == "CumSum" else ops.CumProd
    result = indexing.accumulate(op, x, axis, bool(call.get("exclusive", 0)))
    return result.flip(axis) if is_reversed else result
