"""Chooses the runs of kernels that go band by band, and the size of their bands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ....ir import Graph, Mismatch, Node, ops
from ....ir.dims import ceil_div
from ....ir.graph import topological
from ....ir.passes.manager import explain
from ...fusion import fuse
from ..dynamic_shapes.loops import Repeat
from .loop import Body, in_bands
from .rows import row_count

# Of a core's cache: its part of a tensor that is too large for it, the weights of a run, and the largest band.
_LARGE_SHARE, _WEIGHTS_SHARE, _BAND_SHARE = 0.5, 0.6, 0.4
_LONGEST_RUN = 32
_FEWEST_BANDS = 8  # if threads share them: a model may run on more than it was tuned for
_MOST_WASTE = 1.25  # in rows that are computed twice, in weights that are read again, and in threads that wait
_WEIGHT_COST = 0.05  # of reading a byte of them from the cache, beside computing one


@dataclass(frozen=True)
class Cores:
    count: int
    cache_bytes: int  # of each


def _bytes(node: Node) -> int:
    return node.size * np.dtype(node.dtype).itemsize


class _Runs:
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

    def body(self, first: int, last: int) -> Body | Mismatch:
        def is_earlier(node: Node) -> bool:
            return node.is_leaf or not isinstance(node, ops.Op) or self.numbers.get(node, first) < first

        own = self.order[first : last + 1]
        members = {x for node in own for x in (node, self.kernels[node].anchor, *self.kernels[node].inlined) if x}
        reached = topological(own, stop=is_earlier)
        for node in reached:
            if not members.isdisjoint(node.inputs):
                members.add(node)
        return Body.of([x for x in reached if x in members], [x for x in own if self.last_reader[x] > last])

    def band_size(self, body: Body) -> int | None:
        """None if no size repays its waste."""
        cores, extent = self.cores, body.extent
        layers = [node for node in body.rows if isinstance(node, ops.Layer)]
        weights = sum(_bytes(layer.inputs[1]) for layer in layers)
        if not layers or weights > cores.cache_bytes * _WEIGHTS_SHARE:
            return None
        # The bytes in a row of each tensor that is stored.
        stored = [(_bytes(x) // row_count(x), rows) for x, rows in body.rows.items() if x in self.kernels]

        def sizes(size: int) -> list[int]:
            return [row_bytes * (rows.scale * size + rows.extra) for row_bytes, rows in stored]

        def cost(size: int) -> float:
            return ceil_div(ceil_div(extent, size), cores.count) * (sum(sizes(size)) + _WEIGHT_COST * weights)

        longest = extent // (_FEWEST_BANDS if cores.count > 1 else 2)
        fitting = (size for size in range(longest, 0, -1) if max(sizes(size)) <= cores.cache_bytes * _BAND_SHARE)
        best = min(fitting, key=cost, default=None)
        return best if best and cost(best) * cores.count <= _MOST_WASTE * sum(sizes(extent)) else None

    def _tried(self, run: range) -> tuple[Body, int] | Mismatch:
        if run.start < 0 or run.stop > len(self.order) or len(run) > _LONGEST_RUN:
            return Mismatch("a reader that is too far away, or outside the model")
        if isinstance(body := self.body(run[0], run[-1]), Mismatch):
            return body
        return (body, size) if (size := self.band_size(body)) else Mismatch("no tile size that saves time")

    def _is_light(self, number: int) -> bool:
        return not isinstance(self.kernels[self.order[number]].anchor, ops.Layer | ops.Window)

    def _longer(self, run: range, free: range) -> Iterator[range]:
        """With the light kernels on either side, such as a norm's, which a run would otherwise cut in two."""
        start, stop = run.start, run.stop
        while start > free.start and run.start - start < _LONGEST_RUN and self._is_light(start - 1):
            start -= 1
        while stop < free.stop and stop - run.stop < _LONGEST_RUN and self._is_light(stop):
            stop += 1
        yield from (range(start, stop), range(start, run.stop), range(run.start, stop), run)

    def chosen(self) -> Iterator[tuple[Body, int]]:
        """The largest tensors come first. Each joins the runs that its kernel or its readers are in already."""
        runs, least = list[range](), self.cores.count * self.cores.cache_bytes * _LARGE_SHARE
        for node in sorted((x for x in self.order if x.is_static and _bytes(x) > least), key=_bytes, reverse=True):
            first, last = self.numbers[node], self.last_reader[node]
            touched = [run for run in runs if run.start <= last and first < run.stop]
            run = range(min([first, *(x.start for x in touched)]), max([last + 1, *(x.stop for x in touched)]))
            if run in runs:
                continue
            if isinstance(tried := self._tried(run), Mismatch):
                explain(f"The result of {self.kernels[node].name!r} is not tiled", tried)
            else:
                runs = [*(other for other in runs if other not in touched), run]
        runs, taken = sorted(runs, key=lambda run: run.start), 0
        for run, following in zip(runs, [*(x.start for x in runs[1:]), len(self.order)], strict=False):
            candidates = ((x, self._tried(x)) for x in self._longer(run, range(taken, following)))
            run, choice = next((x, found) for x, found in candidates if not isinstance(found, Mismatch))
            taken = run.stop
            yield choice


def tile_depth_first(graph: Graph, cores: Cores) -> Graph:
    if any(isinstance(node, Repeat) for node in graph.nodes):
        return graph
    loops = (in_bands(body, size) for body, size in _Runs(graph, cores).chosen())
    return graph.with_replacements({old: new for loop in loops for old, new in loop.items()})
