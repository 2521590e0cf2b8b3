"""Writes attention in one pass over the keys, with an online softmax that stores no score."""

from __future__ import annotations

from ....ir import Node, dims
from ...fusion import Kernel
from ...passes.attention import Attention
from ..writer import ANCHORED, Writer
from . import float16, float32
from .heads import widest

_FEW_QUERIES = 4


def _has_kernel(node: Node) -> bool:
    return widest(node) <= float32.WIDEST


@ANCHORED.writes(Attention, when=_has_kernel)
def write_attention(writer: Writer, kernel: Kernel, node: Attention) -> None:
    suits_tensor_cores = node.follows_bytes and writer.device.has_tensor_cores and widest(node) <= float16.WIDEST
    for own, has_few_queries in writer.either(dims.one_if_less(node.shape[-2], _FEW_QUERIES + 1)):
        if suits_tensor_cores and not has_few_queries:
            float16.Float16Attention(own, kernel, node).write()
        else:
            float32.Float32Attention(own, kernel, node, has_few_queries).write()
