"""Attention for a block of queries at a time: their scores, masks and softmax stay in a thread's own memory."""

from __future__ import annotations

from collections.abc import Callable

from ....compat import tir
from ....ir import Dim
from ...fusion import Kernel
from ...passes.attention import Attention
from ..amx.instructions import request
from ..writer import ANCHORED, Writer
from . import single, words
from .floats import InFloats
from .tiles import OnTiles, fits_tiles


def _write_in_16_bits(writer: Writer, kernel: Kernel, node: Attention) -> None:
    if not fits_tiles(node, writer.machine):
        words.InWords(writer, kernel, node).write()
        return
    with writer.b.when(has_tiles := request(writer.b)):
        OnTiles(writer, kernel, node).write()
    with writer.b.when(tir.tir.Not(has_tiles)):
        words.InWords(writer, kernel, node).write()


@ANCHORED.writes(Attention)
def write_attention(writer: Writer, kernel: Kernel, node: Attention) -> None:
    few, many = single.pays_off(writer, node), words.pays_off(node, writer.machine)
    kinds: list[tuple[Dim, Callable[[], None]]] = [
        (few, lambda: single.OneByOne(writer, kernel, node).write()),
        (many, lambda: _write_in_16_bits(writer, kernel, node)),
        (1 - few - many, lambda: InFloats(writer, kernel, node).write()),
    ]
    for is_chosen, write in kinds:
        if is_chosen != 0:
            with writer.b.when(is_chosen == 1 or writer.size(is_chosen) > 0):
                write()
