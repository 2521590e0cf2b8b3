"""Finds each channel's least value, greatest value and sum of squares in one compiled pass. NumPy would take three."""

from __future__ import annotations

import functools
import math

import numpy as np

from ... import compat
from ...compat import PrimFunc, TvmObject, tir
from ...compat.tir import Buffer, Expr
from ...compiler.backend import Probing
from ...ir import Array

_LANES = 16
# So many rows stay in the cache while their columns pass, and their squares add up well in float32.
_ROWS_IN_A_BLOCK = 256


def _updated(totals: list[Expr], low: Expr, high: Expr, squares: Expr) -> list[Expr]:
    return [tir.tir.Min(totals[0], low), tir.tir.Max(totals[1], high), totals[2] + squares]


def _add(b: tir.Builder, results: Buffer, channels: Expr, position: Expr, values: list[Expr]) -> None:
    """Add what some elements came to, of which the first is at `position`, to their channel's results."""
    channel = b.hidden(tir.tir.truncmod(position, channels))
    places = [channel + n * channels for n in range(3)]
    totals = _updated([tir.load(results, x) for x in places], *(tir.cast(x, "float64") for x in values))
    for place, total in zip(places, totals, strict=True):
        b.store(results, place, total)


def _function() -> PrimFunc:
    """It takes the data as rows of `width`, which is a multiple of both the channels and the lanes."""
    b = tir.Builder()
    size, outputs = tir.tir.Var("size", "int64"), tir.tir.Var("outputs", "int64")
    data = b.tensor_argument("data", [size], "float32", "float32", is_aligned=False)
    results = b.tensor_argument("results", [outputs], "float64", "float64", is_aligned=False)
    channels, width, rows = map(b.scalar_argument, ("channels", "width", "rows"))
    totals, lanes = b.local(tir.vector_dtype("float32", _LANES), 3), b.local("float32", 3 * _LANES)
    with b.loop(tir.tir.truncdiv(rows + (_ROWS_IN_A_BLOCK - 1), _ROWS_IN_A_BLOCK)) as block:
        first = b.hidden(block * _ROWS_IN_A_BLOCK)
        with b.loop(tir.tir.truncdiv(width, _LANES)) as column:
            for n in range(3):
                b.store(totals, n, tir.constant(0, "float32", _LANES), 1)
            with b.loop(tir.tir.Min(rows - first, tir.index(_ROWS_IN_A_BLOCK))) as row:
                x = b.let(tir.load(data, (first + row) * width + column * _LANES, _LANES))
                for n, total in enumerate(_updated([tir.load(totals, n) for n in range(3)], x, x, x * x)):
                    b.store(totals, n, total, 1)
            for n in range(3):
                b.store(lanes, n * _LANES, tir.load(totals, n))
            with b.loop(_LANES) as lane:
                values = [tir.load(lanes, n * _LANES + lane) for n in range(3)]
                _add(b, results, channels, column * _LANES + lane, values)
    with b.loop(size - rows * width) as rest:
        x = b.let(tir.load(data, rows * width + rest))
        _add(b, results, channels, rest, [x, x, x * x])
    return b.entry()


@functools.cache
def _compiled() -> TvmObject:
    return tir.compile_functions({"ranges": _function()}, {}, {}, Probing(1).quick_target)["ranges"]


def channel_ranges(rows: Array) -> Array:
    """Return those three for float32 `rows` of (position, channel). Each range holds 0, or is NaN if a value is."""
    channels, width = rows.shape[1], math.lcm(rows.shape[1], _LANES)
    data, results = np.require(rows, "float32", ["C", "A", "W"]).reshape(-1), np.zeros(3 * channels)
    _compiled()(compat.host_view(data), compat.host_view(results), channels, width, data.size // width)
    results = results.reshape(3, channels)
    results[:2, np.isnan(results[2])] = np.nan
    return results
