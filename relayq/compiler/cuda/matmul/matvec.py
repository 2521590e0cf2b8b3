"""Writes a layer with a few rows, as in decoding. It is bound by its weights, so each channel gets a sub-warp."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Dim, dims, ops
from ....ir.dims import ceil_div
from .. import intrinsics
from ..writer import WARP, at_most, int32
from .gather import Gather
from .product import Operands, has_byte_planes
from .warps import TILE_VECTORS, VECTOR_WORDS

MOST_ROWS = 4
_THREADS, _THREADS_PER_PROCESSOR, _MOST_UNROLLED = 128, 1024, 8


def suits(node: ops.Layer) -> Dim:
    """Returns 1 if this kernel should run the layer, and else 0. That may depend on the shapes of a request."""
    rows, is_grouped = dims.product(node.shape[:-1]), isinstance(node, ops.Conv) and node.groups > 1
    dtypes = [x.dtype for x in (*node.inputs, node)]
    has_dtypes = has_byte_planes(node) or dtypes in (["int8", "int8", "int32"], ["float32"] * 3)
    if not node.has_matrices or is_grouped or not has_dtypes:
        return 0
    # An image of dynamic size is hardly ever so small.
    may_be_few = dims.known_factor(rows) <= MOST_ROWS and (isinstance(node, ops.Dense) or _is_fixed(node.shape[1:]))
    return dims.one_if_less(rows, MOST_ROWS + 1) if may_be_few else 0


def _is_fixed(shape: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def _subwarp_size(channels: int, vectors: int, processors: int) -> int:
    """Returns enough lanes to fill the GPU, and to read whole cache lines. Each row needs a lane for its epilogue."""
    wanted = max(processors * _THREADS_PER_PROCESSOR // channels, 8)
    return max(1 << (min(wanted, vectors, WARP).bit_length() - 1), MOST_ROWS)


def _own_row(lane: Expr, totals: Sequence[Expr]) -> Expr:
    """Returns the total of the row whose number is `lane`, or that of the last row in later lanes."""
    return functools.reduce(lambda x, row: tir.tir.Select(lane < row, x, totals[row]), range(1, len(totals)), totals[0])


def write(operands: Operands) -> None:
    writer, b, micro, channels = operands.writer, operands.writer.b, operands.micro, operands.node.inputs[1].dims[0]
    weights = operands.space.views["weights"]
    words, row_words = writer.buffer(weights, micro.word), dims.estimate(weights.strides[-1]) // micro.depth
    rows = operands.rows if isinstance(operands.rows, int) else MOST_ROWS
    vectors = ceil_div(dims.estimate(operands.node.depth), VECTOR_WORDS * micro.depth)
    if micro.planes > 1:
        # The weights are interleaved within each k-tile, so all of the last one may be in use.
        vectors += -vectors % TILE_VECTORS
    subwarp = _subwarp_size(channels, vectors, writer.device.processors)
    subwarps, turns = _THREADS // subwarp, ceil_div(vectors, subwarp)
    writer.blocks, writer.threads = ceil_div(channels, subwarps) * dims.one_if_less(0, operands.rows), _THREADS
    own_subwarp, lane = writer.unravel(b.thread, [subwarps, subwarp])
    # Sub-warps past the end repeat the last channel, since every lane must reach the shuffles.
    channel = b.let(b.block * subwarps + own_subwarp)
    known_channel = b.let(at_most(channel, channels - 1))
    gathers = [Gather(writer, matrix, micro, rows, int32) for matrix in operands.data([0], 0)]
    accumulators = [writer.filled(micro.word, rows) for _ in range(micro.planes)]
    with b.loop(turns, "unrolled" if turns <= _MOST_UNROLLED else "serial") as turn:
        vector = b.let(turn * subwarp + lane)
        with writer.below(vector, vectors, subwarp):
            held = b.local(micro.word, VECTOR_WORDS)
            data = [b.local(micro.word, rows * VECTOR_WORDS) for _ in gathers]
            start = b.let(known_channel * row_words + vector * VECTOR_WORDS)
            writer.copy(held, 0, words, start, VECTOR_WORDS, VECTOR_WORDS)
            for gather, registers in zip(gathers, data, strict=True):
                gather.into_registers(registers, vector)
            with writer.loops([rows, VECTOR_WORDS], "unrolled") as (row, slot):
                for plane, word in enumerate(micro.split(b, data, row * VECTOR_WORDS + slot)):
                    total = micro.multiply_add(b, tir.load(accumulators[plane], row), word, tir.load(held, slot), plane)
                    b.store(accumulators[plane], row, total)
    results = (micro.joined([tir.load(x, row) for x in accumulators], operands.node.dtype) for row in range(rows))
    own = _own_row(lane, [intrinsics.subwarp_sum(b, result, subwarp) for result in results])
    with b.when(lane < writer.size(operands.rows)), writer.below(channel, channels, subwarps):
        operands.space.finish(operands.kernel, operands.at([0], lane, channel), 1, lambda _: own)
