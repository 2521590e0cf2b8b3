"""A group of kernels takes a few rows at a time. What they only pass to each other stays on the stack, if it fits."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from ...compat import tir
from ...compat.tir import Buffer
from ...ir import dims
from ...ir.dims import ceil_div
from ..codegen.loops import Rows, stored_dtype
from ..schedule.calls import RowGroup
from ..schedule.dispatch import KernelSet
from ..schedule.row_groups import row_space
from ..views import Storage, View, contiguous_strides
from .machine import CACHE_LINE
from .writer import Writer, at_most

_ROWS_TOGETHER = 4  # One row's reduction then overlaps the next one's.
_STACK_BYTES = 32 << 10  # A caller's thread may have only four times as much, as under musl.


def _on_the_stack(writer: Writer, views: list[View]) -> dict[Storage, Buffer]:
    """Return an array for a few rows of each of `views` that has a fixed length, for as many as there is room."""
    b, arrays, room = writer.b, dict[Storage, Buffer](), _STACK_BYTES
    for view in views:
        is_whole = view.offset == 0 and view.strides == contiguous_strides(view.shape)
        if not (is_whole and isinstance(length := view.shape[-1], int)):
            continue
        if (size := _ROWS_TOGETHER * length * np.dtype(view.dtype).itemsize) <= room:
            # An array of vectors is aligned as they are.
            lines = b.local(tir.vector_dtype("uint8", CACHE_LINE), ceil_div(size, CACHE_LINE) + 1)
            arrays[view.storage], room = b.array_at(tir.address(lines, 0), stored_dtype(view.dtype)), room - size
    return arrays


def write_row_group(writer: Writer, kernels: KernelSet[Writer], group: RowGroup, private: Container[Storage]) -> None:
    """No other call touches the `private` storage."""
    shape = max(map(row_space, group.kernels), key=lambda shape: dims.estimate(shape[-1]))
    rows, ops_per_element = dims.product(shape[:-1]), sum(2 + len(kernel.inlined) / 2 for kernel in group.kernels)
    b, work = writer.b, (dims.product(shape), ops_per_element / writer.machine.lanes)
    results = [writer.views[kernel.result] for kernel in group.kernels]
    with writer.grid([ceil_div(rows, _ROWS_TOGETHER)], *work) as [block]:
        first = b.let(block * _ROWS_TOGETHER)
        local = _on_the_stack(writer, [x for x in results if x.storage in private])
        writer.rows = Rows(first, b.let(at_most(_ROWS_TOGETHER, writer.size(rows) - first)), local)
        for kernel in group.kernels:
            kernels.compute(writer, kernel)
