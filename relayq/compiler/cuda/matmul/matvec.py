"""A layer with a few rows, as in decoding, whose time is that of reading its weights: a team for each channel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ....compat import tir
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from .. import intrinsics
from ..writer import WARP, at_most, int32
from .gather import Gather
from .product import Operands
from .warps import QUAD

MOST_ROWS = 4
_THREADS, _THREADS_PER_PROCESSOR, _MOST_UNROLLED = 128, 1024, 8


def suits(node: ops.Layer) -> Dim:
    """1 or 0, which may depend on the shapes of a request."""
    rows, is_grouped = dims.product(node.shape[:-1]), isinstance(node, ops.Conv) and node.groups > 1
    dtypes = [x.dtype for x in (*node.inputs, node)]
    if not node.has_matrices or is_grouped or dtypes not in (["int8", "int8", "int32"], ["float32"] * 3):
        return 0
    # An image of open size is hardly ever so small.
    may_be_few = dims.known_factor(rows) <= MOST_ROWS and (isinstance(node, ops.Dense) or _is_fixed(node.shape[1:]))
    return dims.one_if_less(rows, MOST_ROWS + 1) if may_be_few else 0


def _is_fixed(shape: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def _team_size(channels: int, pieces: int, processors: int) -> int:
    """Enough to fill the GPU, and to read whole lines of the cache. Each row needs a lane to finish it."""
    wanted = max(processors * _THREADS_PER_PROCESSOR // channels, 8)
    return max(1 << (min(wanted, pieces, WARP).bit_length() - 1), MOST_ROWS)


def write(operands: Operands) -> None:
    writer, b, micro, channels = operands.writer, operands.writer.b, operands.micro, operands.node.inputs[1].dims[0]
    weights = operands.space.views["weights"]
    words, row_words = writer.buffer(weights, micro.word), dims.estimate(weights.strides[-1]) // micro.depth
    rows = operands.rows if isinstance(operands.rows, int) else MOST_ROWS
    pieces = ceil_div(dims.estimate(operands.node.depth), QUAD * micro.depth)
    team = _team_size(channels, pieces, writer.device.processors)
    teams, turns = _THREADS // team, ceil_div(pieces, team)
    writer.blocks, writer.threads = ceil_div(channels, teams) * dims.one_if_less(0, operands.rows), _THREADS
    own_team, member = writer.unravel(b.thread, [teams, team])
    # Teams past the end repeat the last channel, since every lane must reach the shuffles.
    channel = b.let(b.block * teams + own_team)
    known_channel = b.let(at_most(channel, channels - 1))
    gather, sums = Gather(writer, operands.data([0], 0), micro, rows, int32), writer.filled(micro.word, rows)
    with b.loop(turns, "unrolled" if turns <= _MOST_UNROLLED else "serial") as turn:
        piece = b.let(turn * team + member)
        with writer.below(piece, pieces, team):
            quad, data = b.local(micro.word, QUAD), b.local(micro.word, rows * QUAD)
            writer.copy(quad, 0, words, b.let(known_channel * row_words + piece * QUAD), QUAD, QUAD)
            gather.into_registers(data, piece)
            with b.loop(rows, "unrolled") as row:
                total = tir.load(sums, row)
                for slot in range(QUAD):
                    total = micro.multiply_add(total, tir.load(data, row * QUAD + slot), tir.load(quad, slot))
                b.store(sums, row, total)
    totals = [intrinsics.team_sum(b, tir.load(sums, row), team) for row in range(rows)]
    own = functools.reduce(lambda x, row: tir.tir.Select(member < row, x, totals[row]), range(1, rows), totals[0])
    with b.when(member < writer.size(operands.rows)), writer.below(channel, channels, teams):
        operands.space.finish(operands.kernel, operands.at([0], member, channel), 1, lambda lane: own)
