"""Multiplies groups with `dp4a`, which serves a few rows, and any number on a GPU with no int8 tensor cores."""

from __future__ import annotations

from .....compat import tir
from .....compat.tir import Buffer, Expr
from ... import intrinsics
from ...writer import WARP
from .panels import PANEL, PARTS, QUAD
from .rows import Rows, sharing_warps
from .weights import LaneWeights

_UNROLLED_DEPTH = 512


def _add_group(rows: Rows, weights: LaneWeights, totals: Buffer, iteration: Expr, group: Expr, part: Expr) -> None:
    writer, b, panels = rows.writer, rows.writer.b, rows.panels
    chunks = panels.group_size // panels.chunk
    with b.loop(rows.height, "unrolled") as row:
        sums, data_sum = b.local("int32", QUAD), None
        if panels.zero_points:
            # One of the group's parts makes up for its zero point.
            whole = b.let(tir.load(*rows.group_at(row, iteration, group, is_sum=True)))
            data_sum = b.let(tir.tir.Select(part < 1, whole, tir.like(0, whole)))
        with b.loop(QUAD, "unrolled") as channel:
            b.store(sums, channel, weights.first_sum(group, channel, data_sum))
        with b.loop(chunks, "unrolled") as within:
            data = rows.part(row, iteration, chunk := group * chunks + within, part)
            with writer.loops([panels.chunk_words, QUAD], "unrolled") as (word, channel):
                operands = tir.load(sums, channel), tir.load(data, word), weights.dot(chunk, word, channel)
                b.store(sums, channel, intrinsics.dp4a(b, *operands))
        scale = b.let(tir.load(*rows.group_at(row, iteration, group)))
        with b.loop(QUAD, "unrolled") as channel:
            weights.add(totals, row * QUAD + channel, tir.load(sums, channel), group, channel, scale)


def write(rows: Rows) -> None:
    """A block narrower than a panel has several k-iterations in each warp, so that few channels still fill the GPU."""
    writer, b, at_once = rows.writer, rows.writer.b, PANEL // rows.width
    warps = sharing_warps(rows, at_once)
    writer.threads = warps * WARP
    first, own = writer.unravel(b.thread, [warps * at_once, rows.width])
    # A lane's number in its panel is also that of the channel whose total it ends with.
    panel, lane = writer.unravel(b.let(rows.first_channel + own), [rows.panels.count, PANEL])
    weights, totals = LaneWeights(writer, rows.panels, panel, lane), writer.filled("float32", rows.height * QUAD)
    # With one row, nvcc has the registers to start the loads of several k-iterations at once.
    most_unrolled = _UNROLLED_DEPTH // rows.panels.depth if rows.height == 1 else 1
    for iteration in weights.iterations(first, warps * at_once, most_unrolled):
        with b.loop(rows.panels.iteration_groups, "unrolled") as group:
            _add_group(rows, weights, totals, iteration, group, b.thread & (PARTS - 1))
    shared = rows.partial_sums()
    with b.loop(rows.height, "unrolled") as row:
        total = intrinsics.sums_by_lane(b, [tir.load(totals, row * QUAD + n) for n in range(QUAD)], b.thread)
        total = intrinsics.subwarp_sum(b, total, WARP, rows.width)
        with b.when(at_once == 1 or b.thread % WARP < rows.width):
            b.store(shared, (b.thread // WARP * rows.height + row) * rows.width + own, total)
    rows.finish_sums(shared, weights)
