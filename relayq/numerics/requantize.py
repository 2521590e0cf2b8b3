"""Converts between float, ACTIVATION and INPUT. Every narrowing in a quantized graph is written here.

The rounding: scale in float32, one op at a time with no fused multiply-add; add the zero point and a half; clip;
truncate. So ties round up. `fixed_point` does the same in integers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..config import QConfig, is_integer_only, uses_fixed_point
from ..ir import Array, Node, ops
from . import fixed_point
from .values import Grid, Narrow, Term, Wide

# Keeps the reciprocal of a run-time scale finite when a sample is all zeros.
SMALLEST_RANGE = 1e-30


def _float_sum(terms: Sequence[Term], offset: Array, factor: Array | float = 1.0) -> Node:
    products = (ops.multiply(ops.cast(term.data, "float32"), term.scale * factor) for term in terms)
    return ops.add(functools.reduce(ops.add, products), offset)


def to_float(x: Wide) -> Node:
    if x.stored:
        return ops.Dequantize((x.stored.data,), scheme=x.stored.grid.scheme(x.stored.data.rank)).folded()
    total = _float_sum(x.terms, x.offset)
    if x.low > -math.inf and x.high < math.inf:
        return ops.clip(total, x.low, x.high)
    if x.low > -math.inf:
        return ops.Relu.of(total) if x.low == 0 else ops.binary(ops.Maximum, total, x.low)
    return ops.binary(ops.Minimum, total, x.high) if x.high < math.inf else total


def settle(x: Wide, config: QConfig, headroom: float = 1) -> Wide:
    """Compute `x` now, as one term with a scalar scale. Integers leave room for a sum of `headroom` of them."""
    return settle_alike([x], config, headroom)[0]


def settle_alike(values: Sequence[Wide], config: QConfig, headroom: float = 1) -> list[Wide]:
    """Settle each of `values`, with one scale for all."""
    if is_integer_only(config) and all(x.is_integer for x in values):
        return fixed_point.settle_alike(values, config, headroom)
    return [Wide.of(to_float(x)) for x in values]


def _bounded(levels: Node, x: Wide, grid: Grid, zero_level: int) -> Node:
    """Apply `x`'s bounds and the grid's in one clip, unless they differ from channel to channel.

    A float keeps its bounds apart too, so that the check of an input can tell the model's own clip from saturation.
    """
    bounds = []
    for op, bound, end in ((ops.Maximum, x.low, 0), (ops.Minimum, x.high, grid.steps)):
        level = np.clip(np.floor(bound / grid.static_scale + zero_level + 0.5), 0, grid.steps)
        if level.min() != level.max() or (math.isfinite(bound) and not x.is_integer):
            levels = ops.binary(op, levels, level)
        bounds.append(level.min() if level.min() == level.max() else end)
    return ops.clip(levels, *bounds)


def _stored(levels: Node, grid: Grid, axes: Sequence[int] = ()) -> Node:
    return ops.Quantize(
        (levels,), scheme=grid.scheme(levels.rank, axes), lowest=grid.low, out_dtype=grid.dtype
    ).folded()


def narrow(x: Wide, grid: Grid, config: QConfig) -> Narrow:
    """Round `x` onto a grid that is known now."""
    assert isinstance(grid.zero_point, int)
    zero_level, scale = grid.zero_point - grid.low, grid.static_scale
    if uses_fixed_point(config) and x.is_integer:
        levels = ops.add(fixed_point.in_units_of(x, scale, config), zero_level)
    else:
        levels = _float_sum(x.terms, x.offset / scale + zero_level + 0.5, 1 / scale)
    return Narrow(_stored(_bounded(levels, x, grid, zero_level), grid), grid)


def narrow_at_run_time(
    x: Node, axes: Sequence[int], is_signed: bool, config: QConfig, name: str = "", shares: Array | None = None
) -> Narrow:
    """Round float `x` onto the grid that just spans each of its slices along `axes`."""
    x = x if shares is None else ops.multiply(x, 1 / shares)
    layout = Grid(np.ones(()), 0, config.nbit_input, config.dtype_input)
    span = ops.binary(ops.Maximum, ops.reduce(ops.Max, x, axes), SMALLEST_RANGE)
    zero_point: int | Node = layout.low
    if is_signed:
        depth = ops.Negative.of(ops.binary(ops.Minimum, ops.reduce(ops.Min, x, axes), 0))
        span = ops.add(span, depth)
        level = ops.clip(ops.add(ops.multiply(ops.divide(depth, span), layout.steps), 0.5), 0, layout.steps)
        zero_point = ops.add(ops.cast(level, "int32"), layout.low).named(name and f"{name}/zero_point")
    scale = ops.multiply(span, 1 / layout.steps).named(name and f"{name}/scale")
    grid = Grid(scale, zero_point, layout.bits, layout.dtype, shares)
    return Narrow(on_run_time_grid(x, grid, axes), grid, x, tuple(axes))


def on_run_time_grid(x: Node, grid: Grid, axes: Sequence[int], unused: int = 0) -> Node:
    """The lowest `unused` levels stay so."""
    scaled = ops.multiply(x, ops.divide(1, grid.scale))
    zero_point = ops.cast(grid.zero_point, "float32") if isinstance(grid.zero_point, Node) else grid.zero_point
    offset = ops.add(zero_point, 0.5 - grid.low) if isinstance(zero_point, Node) else zero_point + 0.5 - grid.low
    return _stored(ops.clip(ops.add(scaled, offset), unused, grid.steps), grid, axes)


def pad_with_zeros(x: Narrow, padding: Sequence[int]) -> Node:
    """The data of `x`, with a convolution's `padding` of real zeros."""
    if not isinstance(x.grid.zero_point, Node):
        return ops.pad_spatial(x.data, padding, x.grid.zero_point)
    if not any(padding):
        return x.data
    # A pad value is a constant, so the zeros go in while they are still floats.
    source = to_float(Wide.of_narrow(x)) if x.source is None else x.source
    return on_run_time_grid(ops.pad_spatial(source, padding), x.grid, x.axes)
