"""Runs the float graph over a dataset, one feed at a time, and observes its tensors."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.jit import Probe
from ...errors import QuantizationError
from ...ir import Array, Graph, Node, ops
from ...runtime.cores import default_threads
from . import geometry, padding
from .dataset import Feed, Spool
from .observers import Histogram, MomentsObserver, Observation, Ranges, merged
from .statistics import Observations


@dataclass(frozen=True)
class ObservedTensor:
    """A tensor that may be rounded to 8 bits, with the layers that have it as their data."""

    tensor: Node
    name: str
    layers: tuple[ops.Layer, ...]

    @staticmethod
    def of(graph: Graph, tensor: Node) -> ObservedTensor:
        readers = [user for user in graph.users[tensor] if isinstance(user, ops.Layer)]
        # Layers' names come from the user's framework, so they outlast changes in how other ops are folded.
        name = f"{readers[0].name}:{readers[0].inputs.index(tensor)}" if readers else tensor.name
        return ObservedTensor(tensor, name, tuple(layer for layer in readers if layer.inputs[0] is tensor))

    @property
    def channel_axis(self) -> int | None:
        axes = {layer.channel_axis for layer in self.layers if layer.has_matrices}
        return axes.pop() if len(axes) == 1 else None

    @property
    def is_read_by_rows(self) -> bool:
        return bool(self.layers) and all(isinstance(layer, ops.Dense) for layer in self.layers)

    def tap(self) -> Node:
        axis, x = self.channel_axis, self.tensor
        return x if axis is None else ops.transpose(x, [*range(axis), *range(axis + 1, x.rank), axis])


class _TensorObserver:
    def __init__(self, site: ObservedTensor, histogram: bool, moments: bool) -> None:
        self.site = site
        self.seen: dict[tuple[str, str], Observation] = {}
        self.channels = (
            1 if site.channel_axis is None else geometry.input_channels(geometry.with_matrices(site.layers)[0])
        )
        self.importance = geometry.importance(site.layers, self.channels) if histogram else None
        self.layers = {layer: MomentsObserver() for layer in site.layers if moments and layer.has_matrices}

    def _add(self, kind: str, observation: Observation) -> None:
        key = kind, self.site.name
        self.seen[key] = merged(self.seen[key], observation) if key in self.seen else observation

    def observe(self, data: Array, seed: int) -> None:
        if self.site.channel_axis is not None and data.shape[-1] != self.channels:
            raise QuantizationError(
                f"A sample gives {self.site.layers[0].name!r} {data.shape[-1]} channels, where it takes "
                f"{self.channels}, so the model can't take its shape. Resize it, or give the samples one at a time."
            )
        rows = data.reshape(-1, self.channels) if data.size else np.zeros((1, self.channels), data.dtype)
        with np.errstate(all="ignore"):
            self._add("ranges", ranges := Ranges.of(rows, seed % 2))
        peak = max(map(abs, ranges.extent))
        if not np.isfinite(ranges.extent).all():
            # The ranges now say so, and the tensor will get run-time ones.
            data, rows, peak = np.zeros_like(data), np.zeros_like(rows), 0
        if self.importance is not None:
            self._add("histogram", Histogram.of(rows, peak, self.importance))
        for layer, observer in self.layers.items():
            last = data if self.site.channel_axis is not None else np.moveaxis(data, layer.channel_axis, -1)
            observer.observe(geometry.input_vectors(layer, last, np.random.default_rng(seed)))

    def results(self) -> Observations:
        return {**self.seen, **{("moments", layer.name): seen.result() for layer, seen in self.layers.items()}}


def _seed(feed: Feed) -> int:
    """From the sample itself, so that statistics don't depend on how a dataset is ordered or sharded."""
    return zlib.crc32(b"".join(array.tobytes() for array in feed)) >> 1


def collect(
    graph: Graph,
    sites: Sequence[ObservedTensor],
    feeds: Iterable[Feed],
    histograms: bool,
    moments: bool,
    chunk_by: int = -1,
) -> tuple[Observations, int]:
    """The observations, and the number of feeds. With `chunk_by`, each pass over the data holds that many tensors."""
    size = chunk_by if chunk_by > 0 else max(len(sites), 1)
    observations: dict[tuple[str, str], Observation] = {}
    # TVM's threads and NumPy's both spin while they wait, and starve each other if together they outnumber the cores.
    threads = 1 if moments else default_threads()
    masks = padding.key_weights(graph)
    with contextlib.ExitStack() as stack:
        if size < len(sites):
            feeds = stack.enter_context(contextlib.closing(Spool(feeds)))
        for start in range(0, max(len(sites), 1), size):
            observers = [_TensorObserver(site, histograms, moments) for site in sites[start : start + size]]
            taps, count = Probe(graph, [*(observer.site.tap() for observer in observers), *masks], threads), 0
            for feed in feeds:
                count, seed = count + 1, _seed(feed)
                results = taps.run(feed)
                for observer, data in zip(observers, results, strict=False):
                    is_tokens = masks and observer.site.is_read_by_rows
                    observer.observe(padding.without_padding(data, results[-1]) if is_tokens else data, seed)
            for observer in observers:
                observations.update(observer.results())
    return observations, count
