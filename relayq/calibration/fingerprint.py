"""Tells whether two graphs are the same model: by what they compute, however their ops are spelled."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..accuracy.sqnr import is_discrete
from ..arrays import fits
from ..errors import QuantizationError
from ..graph import Array, Graph, Node, ops
from ..runtime.shapes import probe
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
_UNREPEATABLE = ("random", "multinomial", "function", "globalvar")

Summary = list[float] | None


def weight_hash(graph: Graph) -> str:
    """Of the inputs' names and the float constants, however those are laid out or shared."""
    sums = {
        (node.size, int(node.value.astype("float32").view("uint32").sum(dtype="uint64")))
        for node in graph.nodes
        if node.is_const and node.is_float and node.size > 1
    }
    return hashlib.sha256(repr((sorted(x.name for x in graph.inputs), sorted(sums))).encode()).hexdigest()


def _made_up(variable: Node, shape: Sequence[int], highest: int, seed: int, draw: int, nudge: float) -> Array:
    rng = np.random.RandomState([seed, draw])  # its stream, unlike Generator's, is the same in every NumPy
    if not variable.is_float:
        return np.asarray(rng.randint(min(highest, 1), highest + 1, shape), variable.dtype)
    scale, is_signed = _DRAWS[draw]
    values = scale * rng.uniform(-2 if is_signed else 0.25, 2, shape)
    return np.asarray(values * (1 + nudge * rng.uniform(-1, 1, shape)), variable.dtype)


def _sums(x: Node, channel_axis: int) -> list[Node]:
    """Of |x|, x|x| and x², by channel."""
    x = ops.cast(x, "float64")
    size, others = ops.make("abs", x), [axis for axis in range(x.rank) if axis != channel_axis]
    return [ops.reduce("sum", term, others) for term in (size, ops.multiply(x, size), ops.multiply(x, x))]


def _summary(sizes: Array, signed: Array, squares: Array) -> Summary:
    """Means that weigh each element by its size, so that no layout, padding or broadcast changes them."""
    if not np.isfinite(squares).all():
        return None
    marked = np.cos(np.arange(squares.size) ** 2) @ squares.ravel()  # tells the channels apart
    return [float(total / (sizes.sum() or 1)) for total in (squares.sum(), signed.sum(), marked)]


def _agree(a: Sequence[float], b: Sequence[float], tolerance: float = _TOLERANCE) -> bool:
    return bool(np.abs(np.subtract(a, b)).max() <= tolerance * max(a[0], b[0]) + _NEGLIGIBLE)


def _tensors(graph: Graph) -> dict[str, tuple[Node, int]]:
    """What every importer's graph of a model has, with its channel axis: layers' inputs, and outputs."""
    layers = {
        f"the input of {layer.name!r}": (layer.inputs[0], geometry.channel_axis(layer))
        for layer in filter(geometry.has_matrices, graph.nodes)
    }
    return layers | {f"output {n}": (x, x.rank - 1) for n, x in enumerate(graph.outputs) if x.is_float}


def _repeatable(graph: Graph) -> set[Node]:
    """The nodes that no sorting, chance, loop or shape that depends on data leads to."""
    is_static = all(x.is_static for x in graph.inputs)
    found: set[Node] = set()
    for node in graph.nodes:
        is_erratic = is_discrete(node) or any(word in node.op_name for word in _UNREPEATABLE)
        if not is_erratic and (node.is_static or not is_static) and found.issuperset(node.inputs):
            found.add(node)
    return found


def _gives_integers_to_tvm(graph: Graph) -> bool:
    operands = (x for node in graph.nodes if node.op == "opaque" for x in node.inputs)
    return any(x.is_tensor and not x.is_float and not x.is_const for x in operands)


@dataclass(frozen=True)
class Behaviour:
    """What a graph computes from made-up inputs. Its fields are JSON."""

    shapes: Mapping[str, list[int]]
    highest: Mapping[str, int]  # of each input that isn't float
    summaries: Mapping[str, list[Summary]]  # of each tensor, for each draw

    @staticmethod
    def of(graph: Graph, example: Feed) -> Behaviour:
        """`example` shows which shapes and integers the model takes."""
        pairs = list(zip(graph.inputs, example, strict=True))
        highest = {x.name: min(int(array.max()), _HIGHEST_INTEGER) for x, array in pairs if not x.is_float}
        return Behaviour({x.name: list(array.shape) for x, array in pairs}, highest, {}).repeated_on(graph)

    def repeated_on(self, graph: Graph) -> Behaviour:
        """What `graph` computes from the same inputs. It has no summaries if it can't safely take them."""
        unknown, names = Behaviour(self.shapes, self.highest, {}), sorted(self.shapes)
        repeatable, wanted = _repeatable(graph), _tensors(graph)
        tensors = {name: pair for name, pair in wanted.items() if pair[0] in repeatable}
        if not tensors or not self._suits(graph.inputs):
            return unknown
        taps = probe(graph, [total for pair in tensors.values() for total in _sums(*pair)])
        try:
            build = taps.build_for([np.empty(self.shapes[x.name], x.dtype) for x in graph.inputs])
        except QuantizationError:
            return unknown
        if not build.program:
            return unknown
        # TVM's kernels don't check indices.
        most = 1 if _gives_integers_to_tvm(build.graph) else _HIGHEST_INTEGER
        highest = {name: min(value, most) for name, value in self.highest.items()}

        def run(draw: int, nudge: float) -> list[Summary]:
            recipes = ((x, self.shapes[x.name], highest.get(x.name, 0), names.index(x.name)) for x in graph.inputs)
            sums = taps.run([_made_up(*recipe, draw, nudge) for recipe in recipes])
            return [_summary(*sums[start : start + 3]) for start in range(0, len(sums), 3)]

        summaries: dict[str, list[Summary]] = {name: [] for name in wanted}
        for draw in range(len(_DRAWS)):
            for name, plain, nudged in zip(tensors, run(draw, 0), run(draw, _NUDGE), strict=True):
                summaries[name].append(plain if plain and nudged and _agree(plain, nudged, _TOLERANCE / 8) else None)
        return Behaviour(self.shapes, highest, summaries)

    def _suits(self, inputs: Sequence[Node]) -> bool:
        return {x.name for x in inputs} == self.shapes.keys() and all(
            x.is_tensor and fits(tuple(self.shapes[x.name]), x) and x.is_float != (x.name in self.highest)
            for x in inputs
        )

    def has_inputs_of(self, other: Behaviour) -> bool:
        return (self.shapes, self.highest) == (other.shapes, other.highest)

    def agreement(self, other: Behaviour) -> dict[str, bool | None]:
        """For each of `other`'s tensors, whether it is the same here, or None if that is unknown."""
        known = self.summaries if self.has_inputs_of(other) else {}
        verdicts = {
            name: [_agree(a, b) for a, b in zip(known.get(name, ()), theirs, strict=False) if a and b]
            for name, theirs in other.summaries.items()
        }
        return {name: all(draws) if draws else None for name, draws in verdicts.items()}
