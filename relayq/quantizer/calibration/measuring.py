"""Measures the ranges and the moments of samples, with compiled kernels."""

from __future__ import annotations

import functools
import math
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from ...compiler.cpu.calibration import COLUMNS, PANEL
from ...ir import Array
from ...ir.dims import ceil_div
from ...runtime.memory import aligned_empty
from ...runtime.workers import Workers
from . import kernels
from .observers import Moments, Ranges

_BATCH_ROWS = 256
_FLOAT32 = np.dtype("float32")


def ranges_of(rows: Array, half: int) -> Ranges:
    """`rows` is (position, channel). Each range holds 0, and is NaN if any of its values is."""
    data, found = np.require(rows, _FLOAT32, ["C", "A", "W"]), np.zeros((3, channels := rows.shape[1]))
    kernels.call("ranges", (data, found), (data.size, channels, math.lcm(channels, COLUMNS)))
    ends, count = np.zeros((2, 2, channels)), np.zeros(2, "int64")
    ends[:, half], count[half] = np.where(np.isnan(found[2]), np.nan, found[:2]), len(rows)
    return Ranges(ends[0], ends[1], found[2], count)


@dataclass
class _Totals:
    """These are flat, with the spare elements that the kernel needs."""

    count: int
    size: int
    sums: Array
    products: Array
    rows: int = 0


def _with_batch(earlier: Future[_Totals] | None, batch: list[Array]) -> _Totals:
    """Batches add up in order, so the thread count changes nothing."""
    (_, count, size), rows = batch[0].shape, sum(map(len, batch))
    data = np.empty(count * rows * size + PANEL, _FLOAT32)
    np.concatenate(batch, out=data[:-PANEL].reshape(count, rows, size).swapaxes(0, 1))
    batch.clear()
    if earlier:
        total = earlier.result()
    else:
        total = _Totals(count, size, np.zeros(count * size + PANEL), np.zeros(count * size * size + PANEL, _FLOAT32))
    panels = aligned_empty([ceil_div(size, PANEL) * PANEL * rows], _FLOAT32)
    kernels.call("moments", (data, panels, total.products, total.sums), (count, rows, size))
    total.rows += rows
    return total


@dataclass
class MomentsObserver:
    """Collects rows into batches, since a few rows would not repay a pass over the products."""

    workers: Workers
    total: Future[_Totals] | None = None
    waiting: list[Array] = field(default_factory=list)

    def observe(self, vectors: Array) -> None:
        """`vectors` is (row, block, element)."""
        self.waiting.append(vectors)
        if sum(map(len, self.waiting)) >= min(_BATCH_ROWS, 2 * vectors.shape[2]):
            self.flush()

    def flush(self) -> None:
        if self.waiting:
            self.total = self.workers.start(functools.partial(_with_batch, self.total, self.waiting))
            self.waiting = []

    def result(self) -> Moments:
        self.flush()
        assert self.total is not None
        count, size = (total := self.total.result()).count, total.size
        products = total.products[:-PANEL].reshape(count, size, size)
        for start in range(PANEL, size, PANEL):
            products[:, :start, start : start + PANEL] = products[:, start : start + PANEL, :start].swapaxes(1, 2)
        return Moments(total.sums[:-PANEL].reshape(count, size), products, np.array(total.rows, "int64"))
