"""Chooses which of a module's functions the dataset calibrates, and finds the others that have work for `quantize`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ..compat import Module
from ..dialects import dialect
from ..dialects.interface import ENTRY_POINT
from ..dialects.reading import borrowing_weights
from ..errors import QuantizationError
from ..ir import Graph, Node, ops
from ..ir.ops import is_layer
from .calibration.dataset import feeds, samples_of
from .calibration.statistics import Statistics
from .prepare import prepare


def _read(mod: Module, params: object, name: str) -> Graph:
    with borrowing_weights():
        return dialect.read(mod, params if dialect.takes_params(mod, name) else None, name)


def _takes(graph: Graph, sample: object) -> bool:
    with contextlib.suppress(QuantizationError):
        return bool(list(feeds([sample], graph.inputs)))
    return False


def with_entry_point(mod: Module, params: object, dataset: object) -> tuple[Module, object]:
    """Of several methods, none of them `forward`, that is the first with layers that takes the dataset's samples.

    The dataset that is returned still has its first sample.
    """
    names = dialect.entry_points(mod)
    if len(names) == 1 or names != dialect.methods(mod) or isinstance(dataset, Statistics):
        return mod, dataset
    first: list[object] = []
    if dataset is not None:
        first = list(itertools.islice(rest := iter(samples_of(dataset)), 1))
        dataset = itertools.chain(first, rest) if isinstance(dataset, Iterator) else dataset
    for name in names:
        graph = _read(mod, params, name)
        if any(map(is_layer, graph.nodes)) and all(_takes(graph, sample) for sample in first):
            return mod.with_attr(ENTRY_POINT, name), dataset
    if first and not dialect.has_legalized_layers(mod):
        raise QuantizationError(
            f"None of the module's methods ({', '.join(names)}) has layers and takes the dataset's samples. "
            "Name the one to calibrate `forward`, or pass no dataset."
        )
    return mod.with_attr(ENTRY_POINT, names[0]), dataset


def others(mod: Module, params: object) -> list[Graph]:
    """The prepared functions beside the entry point that have layers, or are methods, whose weights must be bound.

    Calls to most are inlined, but they stay in the module, where a user may call them.
    """
    names = [name for name in dialect.function_names(mod) if name != dialect.entry_point(mod)]
    graphs = {name: _read(mod, params, name) for name in names if dialect.is_plain_function(mod[name])}
    return [prepare(x) for name, x in graphs.items() if name in dialect.methods(mod) or any(map(is_layer, x.nodes))]


def loop_bodies(nodes: Iterable[Node], functions: Sequence[Graph]) -> set[Graph]:
    """Return those of `functions` that the loops among `nodes` repeat, at any depth."""
    by_name = {x.origin.function: x for x in functions if x.origin}
    bodies, waiting = set[Graph](), list(nodes)
    while waiting:
        if isinstance(node := waiting.pop(), ops.LoopCall) and node.body in by_name:
            bodies.add(by_name[node.body])
            waiting += by_name[node.body].nodes
    return bodies
