"""A decoder has one query for each new token. Its attention reads the KV cache where that lies."""

from __future__ import annotations

from ....compat import tir
from ....compat.tir import Expr
from ....ir import Dim, dims
from ....ir.dims import ceil_div
from ...fusion import Kernel
from ...passes.attention import Attention
from ..access import floor_power_of_two
from ..accumulators import new_accumulators
from ..writer import Writer, at_most
from .float32 import Float32Attention

_MOST_QUERIES = 2  # More would repay transposing the keys.
_KEYS_TOGETHER = 8


def pays_off(writer: Writer, node: Attention) -> Dim:
    """Return 1 at the sizes where it is the kernel to use."""
    query, key, *_ = node.inputs
    fits = query.is_float and query.dims[-1] % _KEYS_TOGETHER == 0 and writer.views[key].strides[-2] == 1
    return dims.one_if_less(query.shape[-2], _MOST_QUERIES + 1) if fits else 0


class DecodeAttention(Float32Attention):
    def __init__(self, writer: Writer, kernel: Kernel, node: Attention) -> None:
        super().__init__(writer, kernel, node)
        self.rows, self.part = 1, floor_power_of_two(min(node.dims[-1], 4 * self.lanes))
        self.parts = ceil_div(node.dims[-1], self.part)

    def _scratch(self) -> dict[str, tuple[str, Dim]]:
        sizes = super()._scratch() | {"weights": ("float32", _MOST_QUERIES * self.pitch)}
        return {name: size for name, size in sizes.items() if name != "keys"}

    def _pack_head(self, head: list[Expr]) -> None:
        self.head = head

    def _folded(self, a: Expr, b: Expr, run: int) -> Expr:
        """Each has runs of terms, one for each key. The result has both's keys, with runs half as long."""
        firsts = [lane for lane in range(2 * tir.lanes_of(a)) if lane % run < run // 2]
        return self.b.let(tir.shuffle([a, b], firsts) + tir.shuffle([a, b], [lane + run // 2 for lane in firsts]))

    def _products(self, groups: Expr) -> None:
        b, writer, width = self.b, self.writer, min(self.depth & -self.depth, self.lanes)
        with b.loop(groups) as row, writer.loops([ceil_div(self.length, width)]) as [turn]:
            accumulators = new_accumulators(b, "float32", width, width)
            keys = [b.hidden(at_most(turn * width + n, writer.size(self.length) - 1)) for n in range(width)]
            with b.loop(self.depth // width) as part:
                query = b.let(tir.load(self.queries, row * self.depth + part * width, width))
                for n, key in enumerate(keys):
                    elements = self.key.load("data", [*self.head, part * width, key], {len(self.head): width})
                    b.store(accumulators, n, query * elements + tir.load(accumulators, n), 1)
            sums = [tir.load(accumulators, n) for n in range(width)]
            while len(sums) > 1:
                sums = [self._folded(*pair, len(sums)) for pair in zip(sums[::2], sums[1::2], strict=True)]
            b.store(self.weights, row * writer.size(self.pitch) + turn * width, sums[0])

    @property
    def cycles(self) -> float:
        """Each product reads a float from beyond the core's caches."""
        return 4 / self.lanes
