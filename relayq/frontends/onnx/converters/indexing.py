"""Converts gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable

from ....dialects.host_ops import indexing
from ....dialects.tensor import Tensor, arange, full, positions, tensor, where
from ....ir import Dim, dims
from ..registry import OnnxCall, Runs, converts
from .elementwise import remainder


def checked(call: OnnxCall, indices: Tensor, length: Dim, may_be_negative: bool = True) -> Tensor:
    """Return the indices counted from the front, through a take, which is the op that refuses a bad one."""
    return arange(length).look_up(indices, 0, f"{call.name or call.op}/indices", may_be_negative)


@converts("Gather", Runs.INT8)
def _gather(call: OnnxCall) -> Tensor:
    return call[0].look_up(call[1], call.get("axis", 0))


@converts("GatherElements", Runs.INT8)
def _gather_elements(call: OnnxCall) -> Tensor:
    x, axis = call[0], call[0].axis(call.get("axis", 0))
    return indexing.gather_elements(x, checked(call, call[1], x.shape[axis]), axis)


def _rows(call: OnnxCall, shared: int = 0) -> tuple[Tensor, Tensor]:
    """Return the data with the axes that the index tuples cover as one, and each tuple's place along that."""
    x, indices = call[0], call[1]
    own = [checked(call, indices.index(-1, n), x.shape[shared + n]) for n in range(indices.fixed(-1))]
    return indexing.as_rows(x, [*(positions(own[0], axis) for axis in range(shared)), *own])


@converts("GatherND", Runs.INT8)
def _gather_nd(call: OnnxCall) -> Tensor:
    rows, places = _rows(call, call.get("batch_dims", 0))
    return rows.take(places, 0)


def _scatter(call: OnnxCall, apply: Callable[[Tensor, Tensor, str], Tensor], x: Tensor) -> Tensor:
    """`apply` takes the data, the updates and a reduction."""
    updates, reduction = call[2], call.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction != "mean":
        return apply(x, updates, reduction.replace("none", "update"))
    sums, counts = apply(x, updates, "add"), apply(full(x.shape, 1, x.dtype), full(updates.shape, 1, x.dtype), "add")
    # The mean of integers rounds down.
    return (sums if x.is_float else sums - remainder(sums, counts)) / counts


@converts("Scatter ScatterElements", Runs.HOST)
def _scatter_elements(call: OnnxCall) -> Tensor:
    axis = call[0].axis(call.get("axis", 0))
    indices = checked(call, indexing.unbroadcast(call[1]), call[0].shape[axis])
    return _scatter(call, lambda x, new, how: indexing.scatter_elements(x, indices, new, axis, how, call.name), call[0])


@converts("ScatterND", Runs.HOST)
def _scatter_nd(call: OnnxCall) -> Tensor:
    rows, places = _rows(call)
    result = _scatter(call, lambda x, new, how: indexing.scatter_rows(x, places, new, how, call.name), rows)
    return result.reshape(*call[0].shape)


@converts("TensorScatter")
def _tensor_scatter(call: OnnxCall) -> Tensor:
    cache, update, starts = call[0], call[1], call.optional(2)
    axis = cache.axis(call.get("axis", -2))
    is_circular = call.choice("mode", "linear", "circular") == "circular"
    if starts is not None and not is_circular:
        starts = checked(call, starts, dims.combine("max", cache.shape[axis] - update.shape[axis] + 1, 0), False)
    source = positions(cache, axis) - (0 if starts is None else starts.along(0, cache.rank))
    if is_circular:
        source = remainder(source, tensor(cache.shape[axis]))
    written = indexing.gather_elements(update, source.broadcast_to(cache.shape), axis)
    return where((source >= 0) & (source < update.shape[axis]), written, cache)


def reverse_each(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the first `lengths` steps of each sequence, for axes of (step, sequence, ...)."""
    steps, sequences = x.shape[:2]
    step, ends = arange(steps).unsqueeze(1), lengths.astype("int64")
    places = where(step < ends, ends - 1 - step, step) * sequences + arange(sequences)
    return x.reshape(steps * sequences, *x.shape[2:]).take(places, 0)


@converts("ReverseSequence", Runs.INT8)
def _reverse_sequence(call: OnnxCall) -> Tensor:
    time_axis, _ = call.get("time_axis", 0), call.get("batch_axis", 1)
    lengths = checked(call, call[1], call[0].shape[time_axis] + 1, may_be_negative=False)
    return reverse_each(call[0].move_axis(time_axis, 0), lengths).move_axis(0, time_axis)


@converts("Col2Im", Runs.HOST)
def _col2im(call: OnnxCall) -> Tensor:
    x, image, block = call[0], [size.length() for size in call[1].items()], call[2].value.tolist()
    rank, batch, channels = len(block), x.shape[0], x.shape[1] // math.prod(block)
    strides, dilations = call.get("strides", [1] * rank), call.get("dilations", [1] * rank)
    pads = call.get("pads", [0] * 2 * rank)
    padded = [dim + before + after for dim, before, after in zip(image, pads[:rank], pads[rank:], strict=True)]
    coordinates = []
    for axis, (dim, taps, stride, dilation) in enumerate(zip(padded, block, strides, dilations, strict=True)):
        starts = arange((dim - (taps - 1) * dilation - 1) // stride + 1) * stride
        coordinates.append((arange(taps) * dilation).along(axis, 2 * rank) + starts.along(rank + axis, 2 * rank))
    places = indexing.flat_index(coordinates, padded)
    updates = x.reshape(batch * channels, places.size).swapped()
    zeros = full((dims.product(padded), batch * channels), 0, x.dtype)
    result = indexing.scatter_rows(zeros, places, updates, "add", call.name).swapped().reshape(batch, channels, *padded)
    for axis, dim in enumerate(image):
        result = result.slice(2 + axis, pads[axis], dim)
    return result
