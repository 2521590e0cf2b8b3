"""Measures signal-to-noise ratios, and chooses the tensors at which a whole model's is taken."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import QuantizationError
from ...ir import Array, Graph, Node, ops, traits
from ...ir.ops import is_layer
from ..branches import BranchProbe
from ..calibration.collect import Collector
from ..calibration.dataset import Feed
from ..decisions import deciding_ops

_IN_CACHE = 1 << 15  # elements
NO_SIGNAL = (
    "The float model gives only NaN or infinities on this data, so accuracy can't be measured. "
    "Check its weights, and how the data is preprocessed."
)


@dataclass
class Noise:
    """Sums the energy of a signal and of its error, over samples."""

    signal: float = 0
    error: float = 0
    compared: int = 0
    skipped: int = 0  # elements whose expected value isn't finite, as under a mask

    def add(self, expected: Array | None, actual: Array | None) -> None:
        """None stands for a tensor in a branch that its model didn't take. Nor can another length be compared."""
        if expected is None or actual is None or expected.size != actual.size:
            return
        expected, actual = expected.ravel(), actual.ravel()
        for start in range(0, expected.size, _IN_CACHE):
            self._add(expected[start : start + _IN_CACHE].astype("float64"), actual[start : start + _IN_CACHE])

    def _add(self, expected: Array, actual: Array) -> None:
        finite = np.isfinite(expected)
        if not finite.all():
            if (np.isnan(actual) & np.isinf(expected)).any():
                self.error = math.inf
            expected, actual = expected[finite], actual[finite]
        self.compared, self.skipped = self.compared + expected.size, self.skipped + finite.size - expected.size
        difference = actual - expected
        self.signal += float(np.einsum("i,i", expected, expected))
        error = float(np.einsum("i,i", difference, difference))
        self.error += math.inf if math.isnan(error) else error

    @property
    def db(self) -> float:
        if not self.error or not self.signal or math.isinf(self.error):
            return -math.inf if self.error else math.inf
        return 10 * math.log10(self.signal / self.error)


def noise_of(db: float) -> float:
    """Return the noise over the signal. A result that is not even finite counts as very noisy."""
    return 10 ** (-max(db, -60) / 10)


def _parts(tensor: Node, values: Array | None) -> Sequence[Array | None]:
    """Split a concatenation, which may join unlike things, such as a detector's boxes and its scores.

    It looks through reshapes, transposes and other concatenations, as where a detector joins those for each level.
    """
    sources = tensor.inputs
    if isinstance(tensor, ops.Concatenate) and isinstance(tensor.shape[tensor.axis], int):
        ends = np.cumsum([x.dims[tensor.axis] for x in sources[:-1]])
        pieces = [None] * len(sources) if values is None else np.split(values, ends, tensor.axis)
        return [part for source, piece in zip(sources, pieces, strict=True) for part in _parts(source, piece)]
    if isinstance(tensor, ops.Transpose):
        return _parts(sources[0], None if values is None else values.transpose(np.argsort(tensor.axes)))
    if isinstance(tensor, ops.Reshape):
        shape = [dim if isinstance(dim, int) else -1 for dim in sources[0].shape]
        if shape.count(-1) <= 1 and 0 not in shape:
            return _parts(sources[0], None if values is None else values.reshape(shape))
    return [values]


class NoiseByPart:
    """Sums the noise of each part of a tensor."""

    def __init__(self, tensor: Node) -> None:
        self._tensor, self.noises = tensor, [Noise() for _ in _parts(tensor, None)]

    def add(self, expected: Array | None, actual: Array | None) -> None:
        if expected is not None and actual is not None and expected.size == actual.size:
            parts = (_parts(self._tensor, x) for x in (expected, actual.reshape(expected.shape)))
            for noise, *pair in zip(self.noises, *parts, strict=True):
                noise.add(*pair)


def worst_db(noises: Sequence[Noise]) -> float:
    if any(noise.skipped for noise in noises) and not any(noise.compared for noise in noises):
        raise QuantizationError(NO_SIGNAL)
    return min((noise.db for noise in noises), default=math.inf)


def _tests_finiteness(node: Node) -> bool:
    """No small error changes such a test, with which PyTorch's exporter guards every attention."""
    if not isinstance(node, ops.Equal | ops.NotEqual):
        return False
    x, other = node.inputs
    return x is other or (other.is_const and other.is_float and bool(np.isinf(other.value).all()))


def _operands(node: Node) -> Sequence[Node]:
    return node.operands if isinstance(node, ops.Opaque) else node.inputs


def _masks_before_layers(graph: Graph) -> set[Node]:
    """Return the bools that only choose between values on the way to a layer, as in an activation."""
    before_layers: set[Node] = set()
    masks: set[Node] = set()
    for node in reversed(graph.nodes):
        users = graph.users[node]
        if any(is_layer(x) or x in before_layers for x in users):
            before_layers.add(node)
            only_chooses = all(x in masks or (isinstance(x, ops.Elementwise) and x.is_float) for x in users)
            if node.is_tensor and node.dtype == "bool" and only_chooses:
                masks.add(node)
    return masks


def smooth_outputs(graph: Graph) -> list[Node]:
    """Return the outputs, or what feeds their sorting, NMS or argmax, where a small error would look like noise."""
    learned: set[Node] = set()
    discrete, exact, choosing = set[Node](), deciding_ops(graph), _masks_before_layers(graph)
    for node in graph.nodes:
        is_after_a_jump = not discrete.isdisjoint(_operands(node))
        if (node.op_name == "shape_of" and not is_after_a_jump) or _tests_finiteness(node):
            continue
        if (is_layer(node) and node not in exact) or not learned.isdisjoint(_operands(node)):
            learned.add(node)
            is_quantized = node.is_a_layer or node.quantization is not None
            is_whole = node.is_tensor and not (node.is_float or is_quantized or node in choosing)
            if node.op_name in traits.DISCRETE or is_whole or is_after_a_jump:
                discrete.add(node)
    smooth = [node for node in graph.nodes if node in learned and node not in discrete and node.is_float]
    last = {*graph.outputs, *(x for node in discrete for x in _operands(node))}
    return [node for node in smooth if node in last]


@dataclass(frozen=True)
class Reference:
    """Holds the float model's results on a few feeds."""

    tensors: Sequence[Node]
    feeds: Sequence[Feed]
    expected: Sequence[Sequence[Array | None]]  # the values of `tensors` for each feed

    @staticmethod
    def of(collector: Collector) -> Reference:
        return Reference(collector.watched, collector.feeds, collector.values)

    @property
    def is_all_nonfinite(self) -> bool:
        arrays = [x for values in self.expected for x in values if x is not None and x.size]
        return bool(arrays) and not any(np.isfinite(x).any() for x in arrays)

    def db(self, results: Iterable[Sequence[Array | None]]) -> float:
        """Return the SQNR of the worst tensor or part of one, given the values of `tensors` for each feed."""
        noises = list(map(NoiseByPart, self.tensors))
        for expected, actual in zip(self.expected, results, strict=True):
            for own, *pair in zip(noises, expected, actual, strict=True):
                own.add(*pair)
        return worst_db([noise for own in noises for noise in own.noises])

    def db_of(self, graph: Graph, tensors: Sequence[Node]) -> float:
        return self.db(map(BranchProbe(graph, tensors).run_in_place, self.feeds))
