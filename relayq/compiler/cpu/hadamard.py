"""The Hadamard transform of each group, by butterflies in registers."""

from __future__ import annotations

from ...compat import tir
from ...compat.tir import Expr
from ...ir import dims
from ...ir.quantized import Hadamard
from ..codegen.loops import epilogue_views
from ..fusion import Kernel
from .space import Space
from .writer import ANCHORED, Writer


def _within_a_vector(b: tir.Builder, x: Expr, lanes: int) -> Expr:
    for distance in (1 << n for n in range(lanes.bit_length() - 1)):
        partners = b.let(tir.shuffle([x], [lane ^ distance for lane in range(lanes)]))
        picks = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        x = b.let(tir.shuffle([b.let(partners + x), b.let(partners - x)], picks))
    return x


def _across_vectors(b: tir.Builder, vectors: list[Expr]) -> list[Expr]:
    if (half := len(vectors) // 2) == 0:
        return vectors
    pairs = list(zip(_across_vectors(b, vectors[:half]), _across_vectors(b, vectors[half:]), strict=True))
    return [*(b.let(x + y) for x, y in pairs), *(b.let(x - y) for x, y in pairs)]


@ANCHORED.writes(Hadamard)
def write_hadamard(writer: Writer, kernel: Kernel, node: Hadamard) -> None:
    b, (data, factors), size = writer.b, (writer.views[x] for x in node.inputs), node.inputs[1].dims[1]
    space = Space(writer, node.shape, epilogue_views(writer, kernel) | {"data": data, "factors": factors}, separate=1)
    rows, width = space.extents[:-1], min(size, writer.machine.lanes)
    lanes, work = {len(rows): width}, (size.bit_length() + len(kernel.inlined) / 2) / width
    with writer.grid(rows, dims.product(node.shape), work) as row:
        places = [[*row, start] for start in range(0, size, width)]
        scaled = (b.let(space.load("data", at, lanes) * space.load("factors", at, lanes)) for at in places)
        for at, value in zip(places, _across_vectors(b, [_within_a_vector(b, x, width) for x in scaled]), strict=True):
            space.finish(kernel, at, lanes, value)
