"""Tells whether two graphs are the same model, by what they compute, whichever ops they use for it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.jit import Probe
from ...config import current_qconfig
from ...data.arrays import fits
from ...errors import QuantizationError
from ...ir import Array, Graph, Node, ops, traits
from . import geometry
from .dataset import Feed

# What follows here, down to `_summary`, is part of the file format.
# The scale of each draw of float inputs, and whether it is signed. Large values reach the bounds of clips.
_DRAWS = ((1, True), (1, False), (256, True))
_HIGHEST_INTEGER = 15
# Far more than CPUs and importers differ by. A summary that this change of the inputs upsets is left out.
_NUDGE = 1e-5
_TOLERANCE, _NEGLIGIBLE = 2e-3, 1e-6
# Ops whose results are no plain function of their inputs, or that may never return on made-up ones.
_UNREPEATABLE = traits.DISCRETE | traits.RANDOM | {"function", "globalvar"}

Summary = list[float] | None


def _interpolation_weights(graph: Graph) -> set[Node]:
    """Return the constants that weigh a resize's gathered rows."""
    products = (x.inputs for x in graph.nodes if isinstance(x, ops.Multiply) and x.inputs[1].is_const)
    return {
        factor
        for rows, factor in products
        if isinstance(rows, ops.Take)
        and rows.inputs[1].rank == 1
        and factor.shape == (rows.shape[rows.axis], *[1] * (rows.rank - 1 - rows.axis))
    }


def weight_hashes(graph: Graph) -> list[str]:
    """Hash the inputs' names and the float constants, however those are laid out or shared.

    The first is the one to store. The second is that of the same model from an importer that keeps a resize whole.
    """
    constants = (node for node in graph.nodes if node.is_const and node.is_float and node.size > 1)
    sums = {
        x: (x.size, int(x.value.astype("float32", copy=False).view("uint32").sum(dtype="uint64"))) for x in constants
    }
    names = sorted(x.name for x in graph.inputs)
    kept = (sorted({sums[x] for x in sums.keys() - left_out}) for left_out in (set(), _interpolation_weights(graph)))
    return [hashlib.sha256(repr((names, each)).encode()).hexdigest() for each in kept]


def _made_up(variable: Node, shape: Sequence[int], highest: int, seed: int, draw: int, nudge: float) -> Array:
    rng = np.random.RandomState([seed, draw])  # its stream, unlike Generator's, is the same in every NumPy
    if not variable.is_float:
        return np.asarray(rng.randint(min(highest, 1), highest + 1, shape), variable.dtype)
    scale, is_signed = _DRAWS[draw]
    values = scale * rng.uniform(-2 if is_signed else 0.25, 2, shape)
    return np.asarray(values * (1 + nudge * rng.uniform(-1, 1, shape)), variable.dtype)


def _totals(x: Array, channel_axis: int) -> Array:
    """Return sums over the elements, which add up over the parts of a batch. The last is of their magnitudes."""
    if not np.isfinite(x).all():
        return np.full(4, np.nan)
    x = np.moveaxis(np.atleast_1d(x), channel_axis, 0).astype("float64", order="C")
    x = x.reshape(len(x), x.size // max(len(x), 1))
    sizes, squares = np.abs(x), np.einsum("cp,cp->c", x, x)
    marked = np.cos(np.arange(len(x)) ** 2) @ squares  # tells the channels apart
    return np.array([squares.sum(), np.vdot(x, sizes), marked, sizes.sum()])


def _summary(totals: Array) -> Summary:
    """Return means that weigh each element by its magnitude, so that no layout, padding or broadcast changes them."""
    return (totals[:-1] / (totals[-1] or 1)).tolist() if np.isfinite(totals).all() else None


def _if_stable(totals: Array, other: Array) -> Summary:
    plain, varied = _summary(totals), _summary(other)
    return plain if plain and varied and _agree(plain, varied, _TOLERANCE / 8) else None


def _agree(a: Sequence[float], b: Sequence[float], tolerance: float = _TOLERANCE) -> bool:
    return bool(np.abs(np.subtract(a, b)).max() <= tolerance * max(a[0], b[0]) + _NEGLIGIBLE)


def _layer_inputs(graph: Graph) -> dict[str, tuple[Node, int]]:
    layers = geometry.with_matrices(graph.nodes)
    return {f"the input of {layer.name!r}": (layer.inputs[0], layer.channel_axis) for layer in layers}


def _tensors(graph: Graph) -> dict[str, tuple[Node, int]]:
    """Return the layers' inputs and the outputs, which every importer's graph has, with their channel axes."""
    return _layer_inputs(graph) | {f"output {n}": (x, -1) for n, x in enumerate(graph.outputs) if x.is_float}


def _description(node: Node) -> str:
    """Describe an op, or return "" for one that a change of the inputs' shapes may add, remove or alter."""
    if not (node.is_float and isinstance(node, ops.Elementwise | ops.Composite)) or isinstance(node, ops.Cast):
        return ""
    scalars = [x.value.item() for x in node.inputs if x.is_const and x.is_float and x.size == 1]
    numbers = [*scalars, *(x for x in node.attrs.values() if isinstance(x, float))]
    is_described = numbers or len(node.inputs) == 1
    return " ".join([node.op_name, *(f"{number:.4g}" for number in numbers)]) if is_described else ""


def functions_before_layers(graph: Graph) -> dict[str, list[str]]:
    """Return the functions and scalars that each layer's input has met since earlier layers, for any shapes."""
    met: dict[Node, frozenset[str]] = dict.fromkeys(graph.inputs, frozenset())
    for node in graph.nodes:
        sources = [met[x] for x in node.inputs if x in met]
        if sources and node.op_name != "shape_of":
            met[node] = (
                frozenset() if ops.is_layer(node) else frozenset(filter(None, [_description(node)])).union(*sources)
            )
    return {name: sorted(met.get(x, ())) for name, (x, _) in _layer_inputs(graph).items()}


def _repeatable(graph: Graph) -> set[Node]:
    """Return the nodes that no sorting, chance, loop or shape that depends on data leads to."""
    is_static = all(x.is_static for x in graph.inputs)
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op_name not in _UNREPEATABLE and (node.is_static or not is_static) and found.issuperset(node.inputs):
            found.add(node)
    return found


def _highest_safe_integer(graph: Graph) -> int:
    """TVM's kernels don't check indices, and each column of them may have a limit of its own."""
    indexing = (x for x in graph.nodes if isinstance(x, ops.Opaque) and x.op_name in traits.INDEXING)
    operands = (x for node in indexing for x in node.inputs)
    return 1 if any(x.is_tensor and not x.is_float and not x.is_const for x in operands) else _HIGHEST_INTEGER


@dataclass(frozen=True)
class _OtherBatch:
    """Gives a batch of `stored` samples to a model whose batch is fixed at `size`."""

    axes: Sequence[int | None]  # of each input
    stored: int
    size: int

    @staticmethod
    def of(inputs: Sequence[Node], shapes: Mapping[str, list[int]]) -> _OtherBatch | None:
        """Match inputs that differ from `shapes` only in their batch size, which is some input's first axis."""
        axes, pairs = list[int | None](), set[tuple[int, int]]()
        for x in inputs:
            if len(shape := shapes[x.name]) != x.rank:
                return None
            differing = [axis for axis, dim in enumerate(x.shape) if isinstance(dim, int) and dim != shape[axis]]
            if len(differing) > 1:
                return None
            axes.append(differing[0] if differing else None)
            pairs.update((shape[axis], x.dims[axis]) for axis in differing)
        return _OtherBatch(axes, *min(pairs)) if len(pairs) == 1 and 0 in axes and all(min(pairs)) else None

    def _of_rows(self, feed: Feed, rows: Sequence[int]) -> Feed:
        return [x if axis is None else x.take(rows, axis) for x, axis in zip(feed, self.axes, strict=True)]

    def totals(self, run: Callable[[Feed], Array], feed: Feed) -> Array:
        """Each sample fills a batch by itself, so that all count alike."""
        return np.sum([run(self._of_rows(feed, [row] * self.size)) for row in range(self.stored)], 0)

    def keeps_samples_apart(self, run: Callable[[Feed], Array], feed: Feed, other: Feed) -> list[bool]:
        """Return, for each tensor, whether two samples give the same together as each does alone."""
        both = [
            x if axis is None else np.concatenate([x, y], axis)
            for x, y, axis in zip(feed, other, self.axes, strict=True)
        ]
        rows = [self.stored * (row % 2) for row in range(self.size)]
        apart = np.sum([rows.count(row) * run(self._of_rows(both, [row] * self.size)) for row in set(rows)], 0)
        return [_if_stable(*pair) is not None for pair in zip(run(self._of_rows(both, rows)), apart, strict=True)]


@dataclass(frozen=True)
class Fingerprint:
    """Records what a graph computes from made-up inputs. Its fields are JSON."""

    shapes: Mapping[str, list[int]]
    highest: Mapping[str, int]  # of each input that isn't float
    summaries: Mapping[str, list[Summary]]  # of each tensor, for each draw

    @staticmethod
    def of(graph: Graph, example: Feed) -> Fingerprint:
        """`example` shows which shapes and integers the model takes."""
        pairs = list(zip(graph.inputs, example, strict=True))
        most = _highest_safe_integer(graph)
        highest = {x.name: min(int(array.max(initial=0)), most) for x, array in pairs if not x.is_float}
        return Fingerprint({x.name: list(array.shape) for x, array in pairs}, highest, {}).repeated_on(graph)

    def repeated_on(self, graph: Graph) -> Fingerprint:
        """Return what `graph` computes from the same inputs, as far as it can safely take them."""
        repeatable, tensors = _repeatable(graph), _tensors(graph)
        summaries: dict[str, list[Summary]] = {name: [] for name in tensors}
        names = [name for name, (x, _) in tensors.items() if x in repeatable] if self._suits(graph) else []
        chunk_by = current_qconfig().calibrate_chunk_by
        size = chunk_by if chunk_by > 0 else max(len(names), 1)
        for chunk in (names[start : start + size] for start in range(0, len(names), size)):
            summaries.update(self._measure(graph, {name: tensors[name] for name in chunk}))
        return replace(self, summaries=summaries)

    def _feed(self, inputs: Sequence[Node], draw: int, nudge: float) -> Feed:
        seeds = sorted(self.shapes)
        return [
            _made_up(x, self.shapes[x.name], self.highest.get(x.name, 0), seeds.index(x.name), draw, nudge)
            for x in inputs
        ]

    def _measure(self, graph: Graph, tensors: Mapping[str, tuple[Node, int]]) -> dict[str, list[Summary]]:
        nodes, axes = zip(*tensors.values(), strict=True)
        taps, batch = Probe(graph, nodes, threads=1), _OtherBatch.of(graph.inputs, self.shapes)

        def run(feed: Feed) -> Array:
            if not taps.build.program:
                return np.full((len(nodes), 4), np.nan)
            return np.array(list(map(_totals, taps.run(feed), axes)))

        def summaries_of(draw: int) -> list[Summary]:
            feeds = [self._feed(graph.inputs, draw, nudge) for nudge in (0, _NUDGE)]
            return list(map(_if_stable, *(batch.totals(run, feed) if batch else run(feed) for feed in feeds)))

        try:
            draws = list(map(summaries_of, range(len(_DRAWS))))
            two = (self._feed(graph.inputs, draw, 0) for draw in (0, 1))
            are_comparable = batch.keeps_samples_apart(run, *two) if batch else [True] * len(nodes)
        except QuantizationError:
            return {}  # the model refuses these shapes or values
        # An output that has no axis for the batch, before its channels, may be a sum over the batch.
        kept = (n for n, x in enumerate(nodes) if not batch or x not in graph.outputs or batch.size in x.shape[:-1])
        names = list(tensors)
        return {names[n]: [draw[n] for draw in draws] for n in kept if are_comparable[n]}

    def _suits(self, graph: Graph) -> bool:
        if {x.name for x in graph.inputs} != self.shapes.keys():
            return False
        if not all(x.is_tensor and x.is_float != (x.name in self.highest) for x in graph.inputs):
            return False
        has_shapes = all(fits(tuple(self.shapes[x.name]), x) for x in graph.inputs)
        is_safe = max(self.highest.values(), default=0) <= _highest_safe_integer(graph)
        return is_safe and (has_shapes or _OtherBatch.of(graph.inputs, self.shapes) is not None)

    def has_inputs_of(self, other: Fingerprint) -> bool:
        return (self.shapes, self.highest) == (other.shapes, other.highest)

    def agreement(self, other: Fingerprint) -> dict[str, bool | None]:
        """Return, for each of `other`'s tensors, whether it is the same here, or None if that is unknown."""
        known = self.summaries if self.has_inputs_of(other) else {}
        verdicts = {
            name: [_agree(a, b) for a, b in zip(known.get(name, ()), theirs, strict=False) if a and b]
            for name, theirs in other.summaries.items()
        }
        return {name: all(draws) if draws else None for name, draws in verdicts.items()}
