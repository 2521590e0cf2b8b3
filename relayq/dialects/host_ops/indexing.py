"""Builds sorts, running totals, gathers and scatters, for any dimensions and dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir import Dim, dims, ops
from ...ir.intervals import interval
from ..tensor import Tensor, arange, full, of, positions, total, where


def checked(indices: Tensor, length: Dim, name: str) -> Tensor:
    """Return the indices counted from the front, through a take, which is the op that refuses a bad one."""
    low, high = interval(indices.node)
    if isinstance(length, int) and 0 <= low <= high < length:
        return indices.astype("int64")
    return of(ops.take_in_mode(arange(length).node, indices.node, 0, "fast")).named(name)


def unbroadcast(x: Tensor) -> Tensor:
    """Return the smaller tensor, of the same rank, that `x` is a broadcast of."""
    node = x.node
    while isinstance(node, ops.BroadcastTo | ops.DynamicBroadcast):
        node = node.inputs[0]
    return Tensor(node).unsqueeze(*range(x.rank - node.rank))


def flat_index(coordinates: Sequence[Tensor], shape: Sequence[Dim]) -> Tensor:
    return total(x.astype("int64") * dims.product(shape[axis + 1 :]) for axis, x in enumerate(coordinates))


def unravel(places: Tensor, shape: Sequence[Dim]) -> list[Tensor]:
    wholes = [places / dims.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return [wholes[0], *(whole - outer * dim for whole, outer, dim in zip(wholes[1:], wholes, shape[1:], strict=False))]


def as_rows(x: Tensor, coordinates: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `x` with the axes that `coordinates` cover as one, and each tuple's place along that."""
    covered = x.shape[: len(coordinates)]
    return x.reshape(dims.product(covered), *x.shape[len(covered) :]), flat_index(coordinates, covered)


def _element_places(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    own = indices.astype("int64").clip(0, x.shape[axis] - 1)
    return flat_index([own if other == x.axis(axis) else positions(indices, other) for other in range(x.rank)], x.shape)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Indices out of range are clipped."""
    return x.reshape(x.size).take(_element_places(x, indices, axis), 0)


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str = "update", name: str = "") -> Tensor:
    """Apply `updates`, which have a part for each of `rows`, along the first axis. Rows out of range are clipped."""
    if x.dtype == "bool":
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
        return scatter_rows(x.astype("int32"), rows, updates.astype("int32"), reduction, name).differs(0)
    width = dims.product(x.shape[1:])
    operands = x.reshape(x.shape[0], width), rows.astype("int64").reshape(rows.size), updates.reshape(rows.size, width)
    return of(ops.Scatter(tuple(y.node for y in operands), reduction=reduction, name=name).folded()).reshape(*x.shape)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "update", name: str = ""
) -> Tensor:
    """The indices broadcast to the updates. Those out of range are clipped."""
    has_whole_rows = x.axis(axis) == 0 and all(map(dims.are_equal, x.shape[1:], updates.shape[1:]))
    if has_whole_rows and all(dim == 1 for dim in indices.shape[1:]):
        return scatter_rows(x, indices.broadcast_to(indices.with_length(0, updates.shape[0])), updates, reduction, name)
    places = _element_places(x, indices.broadcast_to(updates.shape), axis)
    return scatter_rows(x.reshape(x.size), places, updates, reduction, name).reshape(*x.shape)


def accumulate(op: type[ops.Cumulative], x: Tensor, axis: int, is_exclusive: bool = False) -> Tensor:
    if is_exclusive:
        x = x.pad_axis(axis, 1, 0, int(op is ops.CumProd)).slice(axis, 0, x.shape[axis])
    return of(op((x.node,), axis=x.axis(axis)).folded())


def _sortable(x: Tensor) -> Tensor:
    """Map `x` to a dtype that TVM sorts, in the same order."""
    if x.is_float:
        return x
    if x.dtype == "uint64":
        return x.astype("int64") + np.iinfo("int64").min
    return x.astype("int32" if np.can_cast(x.dtype, "int32") else "int64")


def best(x: Tensor, axis: int, count: Dim, largest: bool, name: str = "") -> Tensor:
    """Return the indices of the `count` largest or smallest, best first. There must be so many."""
    fixed = count if isinstance(count, int) and count != x.shape[axis] else None
    order = ops.TopK((_sortable(x).node,), axis=x.axis(axis), largest=largest, count=fixed, name=name)
    return of(order.folded()).slice(axis, 0, count)


def argsort(x: Tensor) -> Tensor:
    return best(x, -1, x.shape[-1], largest=False)


def top_k(x: Tensor, axis: int, count: Dim, largest: bool, name: str) -> tuple[Tensor, Tensor]:
    """Return the values and the indices. A run on fewer than `count` elements is refused."""
    indices = best(x, axis, count, largest, name)
    if dims.is_less(x.shape[axis], count) is not False:
        indices = indices.take(checked(arange(count), x.shape[axis], name), axis)
    return gather_elements(x, indices, axis), indices


def compact(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices at which a vector is true, padded to its length, and their number."""
    [length], ones = mask.shape, mask.astype("int64")
    slots = where(mask, accumulate(ops.CumSum, ones, 0) - 1, length)
    packed = scatter_rows(full([length + 1], length, "int64"), slots, arange(length))
    return packed.slice(0, 0, length), ones.reduce(ops.Sum, [0], keepdims=False)


def where_true(mask: Tensor) -> Tensor:
    """Return the indices at which a vector is true. Their number depends on the data."""
    packed, count = compact(mask)
    return packed.slice(0, 0, count.length())


def non_zero(x: Tensor) -> list[Tensor]:
    """Return a vector of coordinates for each axis. A scalar counts as a vector."""
    return unravel(where_true(x.astype("bool").reshape(x.size)), x.shape or (1,))


class Distinct(NamedTuple):
    """Describes the distinct slices of a tensor. Each vector has an element for every slice, so two are padded."""

    firsts: Tensor  # where each first occurs
    counts: Tensor  # how often each occurs
    inverse: Tensor  # which of them each slice is
    number: Tensor


def _placed(values: Tensor, order: Tensor) -> Tensor:
    return scatter_rows(full(order.shape, 0, "int64"), order, values)


def distinct(x: Tensor, axis: int, is_sorted: bool) -> Distinct:
    """They come in the order of their values, or else in that of their first occurrences."""
    length = x.shape[axis]
    rows, order = x.move_axis(axis, 0).reshape(length, dims.product(x.with_length(axis))), arange(length)
    rows = rows.astype("uint8") if x.dtype == "bool" else rows
    for column in reversed(range(rows.fixed(1))):
        order = order.take(argsort(rows.index(1, column).take(order, 0)), 0)
    ordered, earlier = (rows.take(order.take(arange(length) - shift, 0), 0) for shift in (0, 1))
    differs = ordered.differs(earlier) & (ordered.equals(ordered) | earlier.equals(earlier))
    is_first = differs.reduce(ops.Max, [1], keepdims=False) | arange(length).equals(0)
    starts, number = compact(is_first)
    firsts, counts = order.take(starts, 0), starts.pad_axis(0, 0, 1, length).slice(0, 1, length) - starts
    inverse = _placed(accumulate(ops.CumSum, is_first.astype("int64"), 0) - 1, order)
    if is_sorted:
        return Distinct(firsts, counts, inverse, number)
    by_first = argsort(where(arange(length) < number, firsts, length))
    inverse = _placed(arange(length), by_first).take(inverse, 0)
    return Distinct(firsts.take(by_first, 0), counts.take(by_first, 0), inverse, number)


def unique(x: Tensor, axis: int | None, is_sorted: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what NumPy's `unique` does: the values, their first indices, the inverse and the counts."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, x.axis(axis))
    found = distinct(x, axis, is_sorted)
    firsts, counts = (y.slice(0, 0, found.number.length()) for y in (found.firsts, found.counts))
    return x.take(firsts, axis), firsts, found.inverse, counts
