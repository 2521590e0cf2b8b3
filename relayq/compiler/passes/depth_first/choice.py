"""Chooses the chains of kernels to tile depth-first, and the size of their tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ....ir import Graph, Mismatch, Node, ops
from ....ir.dims import ceil_div
from ....ir.graph import topological
from ....ir.passes.manager import explain
from ...fusion import fuse
from ..dynamic_shapes.nodes import Repeat
from .loop import TiledRegion, as_tile_loop
from .rows import row_count

# Of a core's cache: its part of a tensor that is too large for it, the weights of a run, and the largest tile.
_LARGE_FRACTION, _WEIGHTS_FRACTION, _TILE_FRACTION = 0.5, 0.6, 0.4
_MAX_CHAIN = 32
_MIN_TILES = 8  # if threads share them: a model may run on more than it was tuned for
_MAX_WASTE = 1.25  # in rows that are computed twice, in weights that are read again, and in threads that wait
_WEIGHT_COST = 0.05  # of reading a byte of them from the cache, beside computing one


@dataclass(frozen=True)
class Cores:
    count: int
    cache_bytes: int  # of each


def _bytes(node: Node) -> int:
    return node.size * np.dtype(node.dtype).itemsize


class _Chains:
    def __init__(self, graph: Graph, cores: Cores) -> None:
        self.cores, self.kernels = cores, fuse(graph)
        self.order = [node for node in graph.nodes if node in self.kernels]
        self.numbers = {node: number for number, node in enumerate(self.order)}
        # The number of the last kernel that reads each kernel's result, through any views and assemblies.
        self.last_reader = dict.fromkeys(graph.outputs, len(self.order))
        for node in reversed(graph.nodes):
            is_other = not isinstance(node, ops.Op)
            reader = len(self.order) if is_other else self.numbers.get(node, self.last_reader.get(node, -1))
            for source in node.inputs:
                self.last_reader[source] = max(self.last_reader.get(source, -1), reader)

    def region(self, first: int, last: int) -> TiledRegion | Mismatch:
        def is_earlier(node: Node) -> bool:
            return node.is_leaf or not isinstance(node, ops.Op) or self.numbers.get(node, first) < first

        own = self.order[first : last + 1]
        if not all(node.is_static for node in own):
            return Mismatch("a kernel with a dynamic shape")
        members = {x for node in own for x in (node, self.kernels[node].anchor, *self.kernels[node].inlined) if x}
        reached = topological(own, stop=is_earlier)
        for node in reached:
            if not members.isdisjoint(node.inputs):
                members.add(node)
        return TiledRegion.of([x for x in reached if x in members], [x for x in own if self.last_reader[x] > last])

    def tile_size(self, region: TiledRegion) -> int | None:
        """Return the number of rows in a tile, or None if tiling would waste more than it saves."""
        cores, extent = self.cores, region.extent
        layers = [node for node in region.rows if isinstance(node, ops.Layer)]
        weights = sum(_bytes(layer.inputs[1]) for layer in layers)
        if not layers or weights > cores.cache_bytes * _WEIGHTS_FRACTION:
            return None
        # The bytes in a row of each tensor that is stored.
        stored = [(_bytes(x) // row_count(x), rows) for x, rows in region.rows.items() if x in self.kernels]

        def sizes(size: int) -> list[int]:
            return [row_bytes * (rows.scale * size + rows.extra) for row_bytes, rows in stored]

        def cost(size: int) -> float:
            return ceil_div(ceil_div(extent, size), cores.count) * (sum(sizes(size)) + _WEIGHT_COST * weights)

        longest = extent // (_MIN_TILES if cores.count > 1 else 2)
        fitting = (size for size in range(longest, 0, -1) if max(sizes(size)) <= cores.cache_bytes * _TILE_FRACTION)
        best = min(fitting, key=cost, default=None)
        return best if best and cost(best) * cores.count <= _MAX_WASTE * sum(sizes(extent)) else None

    def _tried(self, chain: range) -> tuple[TiledRegion, int] | Mismatch:
        if chain.start < 0 or chain.stop > len(self.order) or len(chain) > _MAX_CHAIN:
            return Mismatch("a reader that is too far away, or outside the model")
        if isinstance(region := self.region(chain[0], chain[-1]), Mismatch):
            return region
        return (region, size) if (size := self.tile_size(region)) else Mismatch("no tile size that saves time")

    def _is_light(self, number: int) -> bool:
        return not isinstance(self.kernels[self.order[number]].anchor, ops.Layer | ops.Window)

    def _longer(self, chain: range, free: range) -> Iterator[range]:
        """Yield the chain with the cheap kernels beside it, so that it doesn't cut a norm in two, and then without."""
        start, stop = chain.start, chain.stop
        while start > free.start and chain.start - start < _MAX_CHAIN and self._is_light(start - 1):
            start -= 1
        while stop < free.stop and stop - chain.stop < _MAX_CHAIN and self._is_light(stop):
            stop += 1
        yield from (range(start, stop), range(start, chain.stop), range(chain.start, stop), chain)

    def chosen(self) -> Iterator[tuple[TiledRegion, int]]:
        """Yield the regions to tile, with their tile sizes. The largest tensors are considered first."""
        chains, least = list[range](), self.cores.count * self.cores.cache_bytes * _LARGE_FRACTION
        for node in sorted((x for x in self.order if x.is_static and _bytes(x) > least), key=_bytes, reverse=True):
            first, last = self.numbers[node], self.last_reader[node]
            touched = [chain for chain in chains if chain.start <= last and first < chain.stop]
            chain = range(min([first, *(x.start for x in touched)]), max([last + 1, *(x.stop for x in touched)]))
            if chain in chains:
                continue
            if isinstance(tried := self._tried(chain), Mismatch):
                explain(f"The result of {self.kernels[node].name!r} is not tiled", tried)
            else:
                chains = [*(other for other in chains if other not in touched), chain]
        chains, taken = sorted(chains, key=lambda chain: chain.start), 0
        for chain, following in zip(chains, [*(x.start for x in chains[1:]), len(self.order)], strict=False):
            candidates = ((x, self._tried(x)) for x in self._longer(chain, range(taken, following)))
            chain, choice = next((x, found) for x, found in candidates if not isinstance(found, Mismatch))
            taken = chain.stop
            yield choice


def tile_depth_first(graph: Graph, cores: Cores) -> Graph:
    if any(isinstance(node, Repeat) for node in graph.nodes):
        return graph
    loops = (as_tile_loop(region, size) for region, size in _Chains(graph, cores).chosen())
    return graph.with_replacements({old: new for loop in loops for old, new in loop.items()})
