"""Runs the float graph over a dataset, a feed on each core, and observes its tensors."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...errors import QuantizationError
from ...ir import Array, Graph, Node, ops
from ...runtime.cores import default_threads
from ...runtime.sizing import shapes_of
from ...runtime.workers import Workers, numpy_workers
from ..branches import BranchProbe, Results
from . import geometry, kernels, padding
from .dataset import Feed, Spool
from .measuring import MomentsObserver, ranges_of
from .observers import Histogram, Observation, Visits, merged
from .sites import ObservedTensor, stored_name
from .statistics import Observations

# Each thread holds every tensor of its sample.
_BYTES_AT_ONCE = 2 << 30


class Taps:
    """Runs the float model, compiled to give the tensors of `sites`, channels last, and then `others`."""

    def __init__(self, graph: Graph, sites: Sequence[ObservedTensor], others: Sequence[Node]) -> None:
        self.sites, self.others = sites, others
        tensors = [*(site.tap() for site in sites), *others]
        # Each thread takes whole samples, and observes them while they are in its cache.
        within = {number: site.branch for number, site in enumerate(sites)}
        with Workers(min(default_threads(), 2)) as workers:
            # Another core would be idle while the probe is planned.
            observing = workers.start(kernels.compiled)
            self.probe = BranchProbe(graph, tensors, threads=1, within=within, may_refuse=True)
            observing.result()

    def bytes_for(self, feed: Feed) -> int:
        if not (program := self.probe.runner.build.program):
            return 0
        sizes = program.sizes_for(shapes_of(feed))
        return sizes.arena + 4 * sum(map(math.prod, sizes.outputs))


@dataclass(frozen=True)
class _Sample:
    """Holds what one feed shows of a tensor."""

    observations: dict[str, Observation]
    vectors: list[Array]  # for each layer


class _TensorObserver:
    def __init__(self, site: ObservedTensor, histogram: bool, moments: bool, workers: Workers) -> None:
        self.site = site
        self.seen: dict[tuple[str, str], Observation] = {}  # all but `later`
        self.later: Observation | None = None  # the ranges of the samples after those that are kept
        self.channels = site.channels
        self.importance = geometry.importance(site.layers, self.channels) if histogram else None
        # Dense layers all multiply the same vectors, so the widest stands for the others.
        layers = geometry.with_matrices(site.layers) if moments else []
        widest = max((x for x in layers if isinstance(x, ops.Dense)), key=lambda x: x.size, default=None)
        self.stand_ins = {x: widest if widest and isinstance(x, ops.Dense) else x for x in layers}
        self.layers = {layer: MomentsObserver(workers) for layer in self.stand_ins.values()}

    def sample(self, data: Array, seed: int) -> _Sample:
        """Observe one sample's data. Any thread may call this."""
        if self.site.channel_axis is not None and data.shape[-1] != self.channels:
            raise QuantizationError(
                f"A sample gives {self.site.layers[0].name!r} {data.shape[-1]} channels, where it takes "
                f"{self.channels}, so the model can't take its shape. Resize it, or give the samples one at a time."
            )
        rows = data.reshape(-1, self.channels) if data.size else np.zeros((1, self.channels), data.dtype)
        seen: dict[str, Observation] = {"ranges": (ranges := ranges_of(rows, seed % 2))}
        if self.site.branch:
            seen["visits"] = Visits(np.ones((), "int64"))
        if not math.isfinite(peak := float(np.abs(ranges.extent).max())):
            # The ranges now say so, and the tensor will be quantized dynamically.
            data, rows, peak = np.zeros_like(data), np.zeros_like(rows), 0
        if self.importance is not None:
            seen["histogram"] = Histogram.of(rows, peak, self.importance)
        vectors = []
        for layer in self.layers:
            last = data if self.site.channel_axis is not None else np.moveaxis(data, layer.channel_axis, -1)
            vectors.append(geometry.input_vectors(layer, last, np.random.default_rng(seed)))
        return _Sample(seen, vectors)

    def add(self, sample: _Sample, is_kept: bool) -> None:
        for kind, observation in sample.observations.items():
            if kind == "ranges" and not is_kept:
                self.later = merged(self.later, observation) if self.later else observation
                continue
            key = kind, self.site.name
            self.seen[key] = merged(self.seen[key], observation) if key in self.seen else observation
        for observer, vectors in zip(self.layers.values(), sample.vectors, strict=True):
            observer.observe(vectors)

    def results(self) -> Observations:
        """Return the observations. There are none if no sample took the site's branch."""
        seen, key = dict(self.seen), ("ranges", self.site.name)
        if self.later:
            seen[key] = merged(seen[key], self.later) if key in seen else self.later
        names = {stored_name(x.name, self.site.branch): y for x, y in self.stand_ins.items() if seen}
        return {**seen, **{("moments", name): self.layers[x].result() for name, x in names.items()}}


def _seed(feed: Feed) -> int:
    """Derive a seed from the sample, so that statistics don't depend on how a dataset is ordered or sharded."""
    return zlib.crc32(b"".join(array.tobytes() for array in feed)) >> 1


@dataclass
class Collector(contextlib.ExitStack):
    """Collects observations, and keeps the first `feeds_kept` feeds, with the values of `watched` for each.

    Until it is closed, its `workers` keep the memory in which they ran the last pass, for any further runs.
    """

    graph: Graph
    histograms: bool
    moments: bool
    feeds_kept: int
    watched: Sequence[Node] = ()
    most_kept: float = math.inf  # of those values, beyond which it keeps no further feed
    observations: dict[tuple[str, str], Observation] = field(default_factory=dict)
    # The ranges without the feeds that are kept, if those are at most half of all.
    held_out: dict[tuple[str, str], Observation] = field(default_factory=dict)
    samples: int = 0
    feeds: list[Feed] = field(default_factory=list)
    values: list[Results] = field(default_factory=list)
    taps: Taps | None = None  # of the last pass; its `others` start with `watched`
    workers: Workers = field(init=False)

    def __post_init__(self) -> None:
        super().__init__()

    def collect(self, sites: Sequence[ObservedTensor], feeds: Iterable[Feed], chunk_by: int = -1) -> None:
        """With `chunk_by`, each pass over the data holds that many tensors."""
        masks = padding.key_scores(self.graph)
        if not 0 < chunk_by < len(sites):
            taps = Taps(self.graph, sites, [*self.watched, *masks])
            self.taps = taps
            first = list(itertools.islice(rest := iter(feeds), 1))
            threads = _BYTES_AT_ONCE // max(sum(map(taps.bytes_for, first)), 1)
            self._one_pass(taps, itertools.chain(first, rest), len(self.watched), threads)
            return
        with contextlib.closing(Spool(feeds)) as spool:
            for start in range(0, len(sites), chunk_by):
                watched = self.watched if start + chunk_by >= len(sites) else ()
                taps = Taps(self.graph, sites[start : start + chunk_by], [*watched, *masks])
                self.taps = taps
                self._one_pass(taps, spool, len(watched), 1)

    @property
    def _has_room(self) -> bool:
        return sum(x.size for kept in self.values for x in kept if x is not None) < self.most_kept

    def _one_pass(self, taps: Taps, feeds: Iterable[Feed], watched: int, most_threads: int) -> None:
        def observe(numbered: tuple[int, Feed]) -> tuple[Feed, list[tuple[_TensorObserver, _Sample]], Results]:
            number, feed = numbered
            results, seed, samples = taps.probe.run_in_place(feed), _seed(feed), []
            others = results[len(observers) :]
            mask = next((x for x in others[watched:] if x is not None), None)
            for observer, data in zip(observers, results, strict=False):
                if data is not None:
                    if mask is not None and observer.site.is_read_by_rows:
                        data = padding.without_padding(data, mask)
                    samples.append((observer, observer.sample(data, seed)))
            may_be_kept = number < self.feeds_kept and self._has_room
            return feed, samples, [copy.copy(x) for x in others[:watched] if may_be_kept]

        self.samples, self.feeds, self.values = 0, [], []
        self.close()
        self.workers = workers = self.enter_context(numpy_workers(most_threads))
        observers = [_TensorObserver(site, self.histograms, self.moments, workers) for site in taps.sites]
        # A loader may fill the same buffer again.
        copies = ([array.copy() for array in feed] for feed in feeds)
        for feed, samples, values in workers.stream(observe, enumerate(copies)):
            self.samples += 1
            if self.samples <= self.feeds_kept and self._has_room:
                self.feeds.append(feed)
                self.values.append(values)
            for observer, sample in samples:
                observer.add(sample, is_kept=len(self.feeds) == self.samples)
        for moments in (moments for observer in observers for moments in observer.layers.values()):
            moments.flush()
        for observer in observers:
            self.observations.update(observer.results())
            if observer.later and self.samples >= 2 * len(self.feeds):
                self.held_out["ranges", observer.site.name] = observer.later
