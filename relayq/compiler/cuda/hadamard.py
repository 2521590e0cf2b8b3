"""Writes the Hadamard transform of each group, by butterflies: first in a lane's registers, and then between lanes."""

from __future__ import annotations

from ...compat import tir
from ...compat.gpu import KernelBuilder
from ...compat.tir import Buffer, Expr
from ...ir import dims
from ...ir.dims import ceil_div
from ...ir.quantized import Hadamard
from ..codegen.loops import epilogue_views
from ..fusion import Kernel
from . import intrinsics
from .writer import ANCHORED, THREADS, WARP, Space, Writer, at_most


def _distances(count: int) -> list[int]:
    return [1 << level for level in range(count.bit_length() - 1)]


def transform(b: KernelBuilder, values: Buffer, count: int, lanes: int) -> None:
    """Transforms a group in place, of which each of `lanes` neighbours holds `count` consecutive elements."""
    for distance in _distances(count):
        for low in (n for n in range(count) if not n & distance):
            x, y = (b.let(tir.load(values, n)) for n in (low, low + distance))
            b.store(values, low, x + y)
            b.store(values, low + distance, x - y)
    for distance in _distances(lanes):
        sign = b.let(tir.tir.Select((b.thread & distance) < 1, *(tir.constant(x, "float32") for x in (1, -1))))
        with b.loop(count, "unrolled") as n:
            own: Expr = b.let(tir.load(values, n))
            b.store(values, n, intrinsics.fma(b, own, sign, intrinsics.from_partner(b, own, distance)))


@ANCHORED.writes(Hadamard)
def write_hadamard(writer: Writer, kernel: Kernel, node: Hadamard) -> None:
    b, (data, factors), size = writer.b, (writer.views[x] for x in node.inputs), node.inputs[1].dims[1]
    space = Space(writer, node.shape, epilogue_views(writer, kernel) | {"data": data, "factors": factors}, separate=1)
    count, groups = max(min(size, 4), size // WARP), dims.product(node.shape[:-1])
    lanes = size // count
    writer.blocks = ceil_div(groups, THREADS // lanes)
    own, lane = writer.unravel(b.thread, [THREADS // lanes, lanes])
    # Lanes past the end repeat the last group, since all must reach the shuffles.
    group = b.let(at_most(b.block * (THREADS // lanes) + own, writer.size(groups) - 1))
    at, values = [*writer.unravel(group, space.extents[:-1]), lane * count], b.local("float32", count)
    x, factor = (space.load(key, at, count) for key in ("data", "factors"))
    with b.loop(count, "unrolled") as n:
        b.store(values, n, tir.tir.call_pure_extern("float32", "__fmul_rn", x(n), factor(n)))
    transform(b, values, count, lanes)
    space.finish(kernel, at, count, lambda n: tir.load(values, n))
