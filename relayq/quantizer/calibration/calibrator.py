"""Implements the calibrate stage, which gives each quantized tensor its type, and each layer its weights."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...config import PER_LAYER, QConfig, for_layer, group_size, input_options, is_integer_only
from ...errors import QuantizationError
from ...ir import Array, Graph, Node, ops
from ...ir.node import Branch
from ...ir.passes.groups import SHORTEST_GROUP
from ...ir.quantization import QuantType, Storage
from ...numerics.values import LayerWeights
from ...progress import with_progress
from ...runtime.workers import numpy_workers
from . import geometry
from .dynamic import dynamic_layers
from .equalize import channel_scales
from .group_scales import exact_scales
from .observers import Histogram, Moments, Ranges, Visits
from .ranges import Range, choose_range, clipped
from .sites import ObservedTensor, Sites, stored_name
from .smoothing import smoothing_scales
from .statistics import Statistics
from .weights import round_layer, round_rotated

# Outside these, a range says that the tensor was dead or had diverged, and nothing about new data.
_USABLE_SPAN = (1e-25, 1e25)
# A branch that fewer samples took, while others went elsewhere, has shown too little of its ranges.
_MIN_VISITS = 4
# Two of 16 bits are room for data beyond the calibrated range, since clipping would cost far more.
_INT16_HEADROOM = 4
# An op's input options and its branch. Ops for which both are equal can share a quantized input.
Rounding = tuple[tuple[object, ...], Branch]


def needs_histograms(config: QConfig) -> bool:
    return config.calibrate_mode not in ("minmax", "global_scale")


def needs_moments(config: QConfig) -> bool:
    return config.weight_rounding == "compensated" or config.bias_correction


def refuse_without_data(config: QConfig) -> None:
    """Raise if an option needs a dataset. Dynamic quantization has no histogram, and no fixed-point scale."""
    needs = {
        f"calibrate_mode={config.calibrate_mode!r}": needs_histograms(config),
        "An integer-only model": is_integer_only(config),
    }
    for option, is_asked_for in needs.items():
        if is_asked_for and config.calibrate_mode != "global_scale":
            raise QuantizationError(f"{option} needs a dataset: `quantize(mod, params, dataset)`.")


def input_storage(config: QConfig) -> Storage:
    return Storage(config.dtype_input, config.nbit_input)


def covering(extent: Range, config: QConfig, per_channel: Array | float = 1.0) -> QuantType:
    """Returns the finest type that covers `extent` and holds zero exactly."""
    (low, high), storage = extent, input_storage(config)
    zero = min(max(round(-low / (high - low) * storage.span), low < 0), storage.span - (high > 0))
    scale = max(-low / zero if low < 0 else 0, high / (storage.span - zero) if high > 0 else 0)
    return QuantType.of(np.asarray(scale * per_channel), int(zero) + storage.low, storage)


class Calibrator:
    """Chooses scales and weights. With no statistics, quantization is dynamic, and weights round to the nearest."""

    def __init__(self, graph: Graph, statistics: Statistics | None, config: QConfig) -> None:
        self.graph, self.statistics, self.config = graph, statistics, config
        self.sites = Sites(graph)
        self._dynamic = dynamic_layers(graph)
        self._clipped: Mapping[Node, float] = {}
        self._types: dict[Hashable, QuantType | None] = {}
        self._smoothing: dict[Hashable, Array | None] = {}
        self._are_exact: dict[Hashable, bool] = {}
        self._groups: dict[Hashable, list[ops.Layer]] = {}
        self._weights: dict[Hashable, LayerWeights] = {}

    def with_config(self, config: QConfig) -> Calibrator:
        """Return one for other `layer_options`, which does again only the work that they change."""
        twin = copy.copy(self)
        twin.config = config
        return twin

    def with_ranges(self, dynamic: Mapping[Node, str], fractions: Mapping[Node, float]) -> Calibrator:
        """Return one that makes more layers dynamic, for those reasons, and clips others' ranges to those fractions."""
        twin = copy.copy(self)
        twin._dynamic, twin._clipped = {**self._dynamic, **dynamic}, fractions
        return twin

    def _options(self, nodes: Sequence[Node]) -> Hashable:
        configs = (for_layer(self.config, node.name) for node in nodes)
        return tuple(getattr(config, name) for config in configs for name in PER_LAYER)

    def why_dynamic(self, reader: Node) -> str:
        """Return why it ignores its calibrated range, or nothing if it doesn't."""
        is_allowed = for_layer(self.config, reader.name).token_ranges and not is_integer_only(self.config)
        return self._dynamic.get(reader, "") if is_allowed and self.statistics else ""

    def group_of(self, reader: Node) -> int:
        """Return how many elements of the reader's input share a scale, or 0 if it has no groups."""
        if not (isinstance(reader, ops.Dense) and reader.has_matrices and reader.rank > 1):
            return 0
        # A row has at least two, or a dialect would read the product back as a plain dense layer.
        size = min(
            group_size(for_layer(self.config, reader.name)), 1 << (reader.inputs[1].dims[1] - 1).bit_length() >> 1
        )
        return size if size >= SHORTEST_GROUP else 0

    def rotates(self, reader: Node) -> bool:
        """Return whether the groups of the reader's input and weights are rotated."""
        config = for_layer(self.config, reader.name)
        is_wanted = config.rotate_groups and config.weight_scale == "channel" and self.group_of(reader)
        return bool(is_wanted) and isinstance(reader, ops.Layer) and not self._is_rounded_already(reader)

    def _is_calibrated(self, site: ObservedTensor) -> bool:
        if self.statistics is None:
            return False
        if not site.branch:
            return self.statistics._has(Ranges, site.name) or site.tensor not in self.sites.large_scores
        visits = self.statistics._get(Visits, site.name).samples if self.statistics._has(Visits, site.name) else 0
        return bool(visits >= (1 if is_integer_only(self.config) else min(_MIN_VISITS, self.statistics.samples)))

    def static_type(self, tensor: Node, readers: Sequence[Node]) -> QuantType | None:
        """Return the type for ops that read `tensor` as an INPUT, in one branch and with the same input options.

        None means dynamic quantization.
        """
        key = (tensor, *readers, self._options(readers), *((x in self._dynamic, self._clipped.get(x)) for x in readers))
        if key not in self._types:
            self._types[key] = self._choose_type(tensor, readers)
        return self._types[key]

    def _choose_type(self, tensor: Node, readers: Sequence[Node]) -> QuantType | None:
        config = for_layer(self.config, readers[0].name) if readers else self.config
        if config.calibrate_mode == "global_scale":
            half = 1 << (config.nbit_input - 1)
            zero_point = half if config.dtype_input.startswith("u") else 0
            return QuantType.of(np.asarray(config.global_scale / half), zero_point, input_storage(config))
        if self.statistics is None or any(self.why_dynamic(x) or self.group_of(x) for x in readers):
            return None
        if not self._is_calibrated(site := self.sites.of(tensor, readers)):
            if is_integer_only(config):
                name = (*readers, tensor)[0].name
                problem = (
                    f"statistics hold no range for the long attention at {name!r}. Pass the dataset itself."
                    if tensor in self.sites.large_scores
                    else f"no sample took the branch of {name!r}, so it has no range. Give samples for every branch."
                )
                raise QuantizationError(f"The model can't be integer-only: {problem}")
            return None
        ranges = self.statistics._get(Ranges, site.name)
        extent = ranges.extent
        if not _USABLE_SPAN[0] < extent[1] - extent[0] < _USABLE_SPAN[1]:
            return covering((-1, 1), config) if is_integer_only(config) and math.isfinite(sum(extent)) else None
        if needs_histograms(config):
            extent = choose_range(self.statistics._get(Histogram, site.name), extent, config)
        extent = clipped(extent, max((self._clipped.get(x, 1) for x in readers), default=1))
        axis, layers = site.channel_axis, self._absorbing(site, readers)
        extent, per_channel = channel_scales(ranges, extent, layers, self.config) if layers else (extent, None)
        if config.nbit_input == 16:
            extent = extent[0] * _INT16_HEADROOM, extent[1] * _INT16_HEADROOM
        if per_channel is None or axis is None:
            return covering(extent, config)
        return covering(extent, config, per_channel.reshape(-1, *[1] * (tensor.rank - 1 - axis)))

    def _absorbing(self, site: ObservedTensor, readers: Sequence[Node]) -> list[ops.Layer]:
        """Return the readers, if all their weights can take on a scale for each channel."""
        layers = [layer for layer in geometry.with_matrices(readers) if layer in site.layers]
        are_free = all(len(self._tied(x)) == 1 and for_layer(self.config, x.name).equalize for x in layers)
        return layers if site.channel_axis is not None and len(layers) == len(readers) and are_free else []

    def smoothing(self, tensor: Node, readers: Sequence[Node]) -> Array | None:
        """Return the smoothing scale of each channel, for per-token quantization, if `readers` gain from that."""
        if self.statistics is None or not all(isinstance(reader, ops.Dense) for reader in readers):
            return None
        if not self._is_calibrated(site := self.sites.of(tensor, readers)):
            return None
        if (key := (tensor, *readers, self._options(readers))) not in self._smoothing:
            layers = self._absorbing(site, readers)
            is_free = layers and not any(map(self._is_rounded_already, layers))
            ranges, config = self.statistics._get(Ranges, site.name), for_layer(self.config, readers[0].name)
            self._smoothing[key] = smoothing_scales(ranges, layers, config) if is_free else None
        return self._smoothing[key]

    def smoothing_of(self, layer: Node, readers: Sequence[Node]) -> Array | None:
        """Return the smoothing scales of the layer's input, given all ops that read that quantized."""
        return self.smoothing(layer.inputs[0], [x for x in readers if self.rounding_of(x) == self.rounding_of(layer)])

    def _is_rounded_already(self, layer: ops.Layer) -> bool:
        config = for_layer(self.config, layer.name)
        size = self.group_of(layer) if config.weight_group_size else 0
        if (key := (layer.inputs[1], size, config.nbit_weight)) not in self._are_exact:
            self._are_exact[key] = bool(size and exact_scales(layer.inputs[1].value, size, config.nbit_weight))
        return self._are_exact[key]

    def _tied(self, layer: ops.Layer) -> list[ops.Layer]:
        """Return the dense layers that share its weights and its options, such as a recurrent one's time steps."""
        weight, config = layer.inputs[1], for_layer(self.config, layer.name)
        if not isinstance(layer, ops.Dense) or len(users := self.graph.users[weight]) == 1:
            return [layer]
        if (key := (weight, config)) not in self._groups:
            dense = (x for x in users if isinstance(x, ops.Dense) and x.inputs[1] is weight)
            self._groups[key] = [x for x in dense if for_layer(self.config, x.name) == config]
        return self._groups[key]

    def _moments(self, layers: Sequence[ops.Layer]) -> Moments | None:
        """Merge the layers' moments. One that stays float, or lies in a branch, may not have been observed."""
        if (statistics := self.statistics) is None:
            return None
        names = {x: stored_name(x.name, self.sites.branches[x]) for x in layers}
        seen = [x for x in layers if statistics._has(Moments, names[x])]
        needed = seen or [x for x in layers if not self.sites.branches[x]]
        return (
            functools.reduce(Moments.merged, (statistics._get(Moments, names[x]) for x in needed)) if needed else None
        )

    def _rounded(self, layers: Sequence[ops.Layer], input_scale: Array) -> LayerWeights:
        key = (layers[0], input_scale.tobytes(), self._options(layers[:1]))
        if key not in self._weights:
            config = for_layer(self.config, layers[0].name)
            moments = self._moments(layers) if needs_moments(config) and layers[0].has_matrices else None
            rounding = round_rotated if self.rotates(layers[0]) else round_layer
            self._weights[key] = rounding(layers[0], input_scale, moments, config, self.group_of(layers[0]))
        return self._weights[key]

    def weights(self, layer: ops.Layer, input_scale: Array) -> LayerWeights:
        """Return the layer's quantized weights. Shared weights are quantized once, so that they stay shared."""
        if len(tied := self._tied(layer)) == 1 or input_scale.size > 1:
            return self._rounded([layer], input_scale)
        shared = self._rounded(tied, np.ones(()))
        return replace(shared, scale=shared.scale * input_scale.item())

    def rounding_of(self, reader: Node) -> Rounding:
        return input_options(for_layer(self.config, reader.name)), self.sites.branches[reader]

    def work_ahead(self, readers_of: Mapping[Node, Sequence[Node]]) -> None:
        """Compute, on every core, the types and weights that the realize stage will most likely ask for."""

        def work(tensor: Node) -> None:
            readers = readers_of[tensor]
            layers = [x for x in geometry.with_matrices(readers) if x.inputs[0] is tensor and len(self._tied(x)) == 1]
            if layers and len(set(map(self.rounding_of, readers))) == 1:
                static = self.static_type(tensor, readers)
                scale = static.scale if static else self.smoothing(tensor, readers)
                for layer in layers:
                    self.weights(layer, scale if isinstance(scale, np.ndarray) else np.ones(()))

        with numpy_workers() as workers:
            # The last layers are the largest.
            tensors = [tensor for tensor in reversed(list(readers_of)) if not tensor.is_const]
            for job in with_progress(
                [workers.start(functools.partial(work, x)) for x in tensors], "rounding", "layers"
            ):
                job.result()
