"""Attention takes a block of queries at a time, so their scores, masks and softmax stay in a thread's own memory."""

from __future__ import annotations

from collections.abc import Callable

from ....compat import tir
from ....ir import Dim
from ...fusion import Kernel
from ...passes.attention import Attention
from ..isa.amx import request
from ..writer import ANCHORED, Writer
from . import decode, int16
from .bfloat16 import Bfloat16Attention, fits_amx
from .float32 import Float32Attention
from .inner_product import InnerProductAttention, fits_inner_products


def _write_in_16_bits(writer: Writer, kernel: Kernel, node: Attention) -> None:
    if fits_inner_products(node, writer.machine):
        InnerProductAttention(writer, kernel, node).write()
        return
    if not fits_amx(node, writer.machine):
        int16.Int16Attention(writer, kernel, node).write()
        return
    with writer.b.when(has_amx := request(writer.b)):
        Bfloat16Attention(writer, kernel, node).write()
    with writer.b.when(tir.tir.Not(has_amx)):
        int16.Int16Attention(writer, kernel, node).write()


@ANCHORED.writes(Attention)
def write_attention(writer: Writer, kernel: Kernel, node: Attention) -> None:
    few, many = decode.pays_off(writer, node), int16.pays_off(node, writer.machine)
    kinds: list[tuple[Dim, Callable[[], None]]] = [
        (few, lambda: decode.DecodeAttention(writer, kernel, node).write()),
        (many, lambda: _write_in_16_bits(writer, kernel, node)),
        (1 - few - many, lambda: Float32Attention(writer, kernel, node).write()),
    ]
    for is_chosen, write in kinds:
        if is_chosen != 0:
            with writer.b.when(is_chosen == 1 or writer.size(is_chosen) > 0):
                write()
