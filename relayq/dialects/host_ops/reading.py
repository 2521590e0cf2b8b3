"""Converts both dialects' sorts, running totals, gathers, scatters and searches for distinct or non-zero elements."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import HAS_RELAY
from ...ir import Dim, dims, ops
from ..opaque_calls import OpaqueCall, converts
from ..tensor import Tensor, common_shape, positions, stack, where
from . import indexing


def _typed(call: OpaqueCall, results: Sequence[Tensor]) -> Tensor | list[Tensor]:
    cast = [new.astype(old.dtype) for new, old in zip(results, call.results, strict=True)]
    return cast[0] if call.node.is_tensor else cast


def _count(call: OpaqueCall) -> Dim:
    """To TVM, a count below 1 means all."""
    length = call.args[0].shape[call.attrs["axis"]]
    if len(call.args) == 1:
        return count if (count := call.attrs.get("k") or 0) > 0 else length
    given = call.args[1].reshape().astype("int64")
    return where(given > 0, given, length).length()


@converts("sort argsort topk dyn.topk")
def _sort(call: OpaqueCall) -> Tensor | list[Tensor]:
    attrs = call.attrs
    largest = attrs.get("largest", attrs.get("descending", not attrs.get("is_ascend")))
    values, indices = indexing.top_k(call.args[0], attrs["axis"], _count(call), bool(largest), call.name)
    wanted = attrs.get("ret_type", "values" if call.node.op_name == "sort" else "indices")
    return _typed(call, {"both": [values, indices], "values": [values], "indices": [indices]}[wanted])


@converts("cumsum cumprod")
def _accumulate(call: OpaqueCall) -> Tensor | None:
    if call.node.dtype == "bool":
        return None
    x, axis = call.args[0].astype(call.node.dtype), call.attrs["axis"]
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis)
    op = ops.CumSum if call.node.op_name == "cumsum" else ops.CumProd
    return indexing.accumulate(op, x, axis, bool(call.attrs["exclusive"])).named(call.node.name)


@converts("gather gather_elements")
def _gather_elements(call: OpaqueCall) -> Tensor:
    (x, indices), axis = call.args, call.attrs["axis"]
    return indexing.gather_elements(x, indexing.checked(indices, x.shape[axis], call.name), axis)


def _rows(call: OpaqueCall, indices: Sequence[Tensor], shared: int = 0) -> tuple[Tensor, Tensor]:
    """The data and the indices have their first `shared` axes in common."""
    x = call.args[0]
    own = [indexing.checked(y, length, call.name) for y, length in zip(indices, x.shape[shared:], strict=False)]
    return indexing.as_rows(x, [*(positions(own[0], axis) for axis in range(shared)), *own])


def _tuples(indices: Tensor) -> list[Tensor] | None:
    """Split index tuples into their parts, which Relay has along the first axis, and Relax along the last."""
    axis = 0 if HAS_RELAY else -1
    return [indices.index(axis, n) for n in range(count)] if isinstance(count := indices.shape[axis], int) else None


@converts("gather_nd")
def _gather_nd(call: OpaqueCall) -> Tensor | None:
    if not (parts := _tuples(call.args[1])):
        return None
    rows, places = _rows(call, parts, call.attrs["batch_dims"] or 0)
    return rows.take(places, 0)


@converts("adv_index index_tensor")
def _advanced_index(call: OpaqueCall) -> Tensor | None:
    if any(x.dtype == "bool" for x in call.args[1:]):
        return None
    rows, places = _rows(call, call.args[1:])
    return rows.take(places, 0)


@converts("scatter_elements")
def _scatter_elements(call: OpaqueCall) -> Tensor | None:
    (x, indices, updates), axis, reduction = call.args, call.attrs["axis"], call.attrs["reduction"]
    if reduction not in ops.SCATTER_REDUCTIONS:
        return None
    indices = indexing.checked(indexing.unbroadcast(indices), x.shape[axis], call.name)
    return indexing.scatter_elements(x, indices, updates, axis, reduction, call.node.name)


def _scatter_at(call: OpaqueCall, indices: Sequence[Tensor], reduction: str) -> Tensor:
    rows, places = _rows(call, indices)
    updates = call.args[-1].broadcast_to((*places.shape, *rows.shape[1:]))
    return indexing.scatter_rows(rows, places, updates, reduction, call.node.name).reshape(*call.args[0].shape)


@converts("scatter_nd")
def _scatter_nd(call: OpaqueCall) -> Tensor | None:
    parts, reduction = _tuples(call.args[1]), call.attrs["mode" if HAS_RELAY else "reduction"]
    return _scatter_at(call, parts, reduction) if parts and reduction in ops.SCATTER_REDUCTIONS else None


@converts("index_put")
def _index_put(call: OpaqueCall) -> Tensor | None:
    _, *indices, updates = call.args
    if any(x.dtype == "bool" for x in indices) or updates.rank > len(common_shape(*(x.shape for x in indices))):
        return None
    return _scatter_at(call, indices, "add" if call.attrs["accumulate"] else "update")


@converts("argwhere nonzero")
def _non_zero(call: OpaqueCall) -> Tensor | None:
    if not call.args[0].rank and HAS_RELAY:
        return None
    return stack(indexing.non_zero(call.args[0]), 1 if HAS_RELAY else 0).astype(call.node.dtype)


@converts("unique")
def _unique(call: OpaqueCall) -> Tensor | list[Tensor] | None:
    [x], attrs = call.args, call.attrs
    if HAS_RELAY:
        # Its results are padded.
        found = indexing.distinct(x, 0, bool(attrs["sorted"]))
        results = [x.take(found.firsts, 0), found.firsts, found.inverse, found.number.reshape(1), found.counts]
        return _typed(call, results[: len(call.results)])
    if (axis := attrs["axis"]) is not None and not isinstance(dims.product(x.with_length(axis)), int):
        return None
    values, *others = indexing.unique(x, axis, bool(attrs["sorted"]))
    flags = (attrs[f"return_{what}"] for what in ("index", "inverse", "counts"))
    return _typed(call, [values, *(y for y, is_wanted in zip(others, flags, strict=True) if is_wanted)])
