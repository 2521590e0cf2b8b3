"""Chooses each dense layer's width, so that the outputs lose least and the saved file stays within its budget."""

from __future__ import annotations

import glob
import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...config import QConfig, for_layer, matches
from ...errors import QuantizationError
from ...ir import Graph, Node, ops
from ...ir.dims import ceil_div
from ...ir.weight_types import WEIGHT_TYPES
from ..accuracy.sqnr import Reference
from ..annotate import Annotations, annotate
from ..calibration.calibrator import Calibrator
from ..language_models import tables
from ..stages import Quantized, realize
from ..tied_tables import tied_layers
from .noise import losses

_NARROWEST, _WIDEST = WEIGHT_TYPES[0].bits, WEIGHT_TYPES[-1].bits
# A first guess at the code and the graph, in bytes. The file itself then tells.
_BYTES_OF_CODE, _BYTES_OF_A_LAYER = 40_000, 5_000
# Another build of the module has other notes, and may have slightly other code.
_SPARE_BYTES, _SPARE_FRACTION = 2_000, 0.001
# Each try compiles the model, so a file that fills this much of the budget is kept.
_FULL_ENOUGH = 0.985


@dataclass(frozen=True)
class _Matrix:
    """The weights of one or more layers."""

    layers: Sequence[ops.Dense]
    size: int  # with the padding of its groups
    loss: float

    def worth(self, bits: int) -> float:
        """Return what one more bit for each weight gains, over its cost. It leaves a quarter of the noise."""
        return self.loss * 4.0**-bits / self.size


def _widths(matrices: Sequence[_Matrix], room: float) -> list[int]:
    """Return widths whose weights take at most `room` bytes, or else the narrowest."""
    widths = [_NARROWEST] * len(matrices)
    room -= _bytes_of(matrices, widths)
    heapq.heapify(offers := [(-x.worth(_NARROWEST), number) for number, x in enumerate(matrices)])
    while offers:
        _, number = heapq.heappop(offers)
        if (cost := matrices[number].size / 8) <= room:
            room, widths[number] = room - cost, widths[number] + 1
            if widths[number] < _WIDEST:
                heapq.heappush(offers, (-matrices[number].worth(widths[number]), number))
    return widths


def _bytes_of(matrices: Sequence[_Matrix], widths: Sequence[int]) -> float:
    return sum(x.size * bits for x, bits in zip(matrices, widths, strict=True)) / 8


def _weights(graph: Graph) -> set[Node]:
    """Return the weights of the layers, and the tables that no layer shares."""
    of_layers = {x.inputs[1] for x in graph.nodes if isinstance(x, ops.Layer) and x.inputs[1].is_const}
    return of_layers | (set(tables(graph)) - {lookup.inputs[0] for lookup in tied_layers(graph)})


def _has_own_width(layer: Node, config: QConfig) -> bool:
    return any("nbit_weight" in dict(own) and matches(layer.name, [pattern]) for pattern, own in config.layer_options)


def _matrices(calibrator: Calibrator, annotations: Annotations, reference: Reference | None) -> list[_Matrix]:
    dense = (x for x in annotations.of_op if isinstance(x, ops.Dense) and x.has_matrices)
    layers = [x for x in dense if not _has_own_width(x, calibrator.config)]
    found: dict[Node, _Matrix] = {}
    for layer, loss in zip(layers, losses(calibrator, annotations, layers, reference), strict=True):
        (outputs, length), group = layer.inputs[1].dims, calibrator.group_of(layer) or 1
        known = found.get(layer.inputs[1], _Matrix((), outputs * ceil_div(length, group) * group, 0))
        found[layer.inputs[1]] = replace(known, layers=(*known.layers, layer), loss=known.loss + loss)
    return list(found.values())


def _other_bytes(calibrator: Calibrator, annotations: Annotations, matrices: Sequence[_Matrix]) -> float:
    """Estimate all that the file holds beside the integers of `matrices`."""
    graph, chosen = calibrator.graph, {x.layers[0].inputs[1] for x in matrices}
    weights, total = _weights(graph), float(_BYTES_OF_CODE)
    for x in weights:
        user = next((user for user in graph.users[x] if ops.is_layer(user)), graph.users[x][0])
        bits = for_layer(calibrator.config, user.name).nbit_weight if user in annotations.of_op else 32
        # A group's scale takes two bytes, and a row's four. The program and its graph both have the smoothing scales.
        scales = 2 * x.size / group + 8 * x.dims[1] if (group := calibrator.group_of(user)) else 4 * x.dims[0]
        total += _BYTES_OF_A_LAYER + scales + (x not in chosen) * x.size * bits / 8
    others = {x for x in graph.nodes if x.is_const} - weights - set(tables(graph))
    return total + sum(x.value.nbytes for x in others)


def spend(
    calibrator: Calibrator,
    reasons: Mapping[Node, str],
    reference: Reference | None,
    size_of: Callable[[Quantized], int],
) -> Quantized:
    """`size_of` gives the bytes of a saved file. `reference` is None where there are no feeds."""
    graph, config = calibrator.graph, calibrator.config
    assert config.bits_per_weight
    if not (count := sum(x.size for x in _weights(graph))):
        raise QuantizationError("bits_per_weight needs a model with weights. Pass them in `params`.")
    annotations, limit = annotate(graph, reasons, config), config.bits_per_weight * count / 8
    matrices, usable = _matrices(calibrator, annotations, reference), limit * (1 - _SPARE_FRACTION) - _SPARE_BYTES
    widths, is_first = _widths(matrices, usable - _other_bytes(calibrator, annotations, matrices)), True
    while True:
        chosen = ((x, bits) for matrix, bits in zip(matrices, widths, strict=True) for x in matrix.layers)
        own = tuple((glob.escape(x.name), (("nbit_weight", bits),)) for x, bits in chosen)
        result = realize(calibrator.with_config(replace(config, layer_options=(*config.layer_options, *own))), reasons)
        size = size_of(result)
        # After the first try, each plan is smaller than the last, so this ends.
        better = _widths(matrices, _bytes_of(matrices, widths) + usable - size - _SPARE_BYTES * (size > usable))
        if size <= usable and (not is_first or size >= _FULL_ENOUGH * limit or better == widths):
            return result
        if better == widths:
            least = 8 * (size + _SPARE_BYTES) / (1 - _SPARE_FRACTION) / count
            raise QuantizationError(
                f"bits_per_weight={config.bits_per_weight:g} can't be met: with dense layers of {_NARROWEST} bits, the "
                f"file has {size:,} bytes for {count:,} weights. Give {least + 0.05:.1f} or more."
            )
        widths, is_first = better, False
