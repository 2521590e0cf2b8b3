"""Lowers the functions of a module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...compat import Module
from ...dialects import dialect
from ...dialects.interface import LOOP_BODY, LOWERED_FOR
from ...ir import Graph, ops
from .operators import Lowering
from .targets import platform


def _loops(mod: Module) -> dict[str, str]:
    """Return the name of each loop's body, by that of the function that repeats it."""
    functions = ((name, mod[name].attrs or {}) for name in dialect.function_names(mod))
    return {name: str(attrs[LOOP_BODY]) for name, attrs in functions if LOOP_BODY in attrs}


def _bodies_called(graphs: Iterable[Graph]) -> set[str]:
    return {x.body for graph in graphs for x in graph.nodes if isinstance(x, ops.LoopCall)}


def lowered_graphs(mod: Module, names: Sequence[str], lowering: Lowering, params: object = None) -> list[Graph]:
    """A loop's body is lowered by itself only if its loop is left to TVM."""
    graphs: dict[str, Graph] = {}
    wanted = {name for name in names if dialect.is_plain_function(mod[name])}.difference(_loops(mod).values())
    while wanted:
        for name in sorted(wanted):
            graphs[name] = lowering.of_graph(
                dialect.read(mod, params if dialect.takes_params(mod, name) else None, name)
            )
        wanted = _bodies_called(graphs.values()) - graphs.keys()
    return list(graphs.values())


def with_graphs(mod: Module, graphs: list[Graph], lowering: Lowering) -> Module:
    for graph in graphs:
        mod = dialect.write(graph.within(mod))
    return lowering.link(mod).with_attr(LOWERED_FOR, platform(lowering.backend.target))


def without_lowered_loops(mod: Module, graphs: Sequence[Graph]) -> Module:
    """Drop the functions of the loops that are now within operators, which TVM would compile for nothing."""
    mod, called = mod.clone(), _bodies_called(graphs)
    for loop, body in _loops(mod).items():
        for name in () if body in called else (loop, body):
            del mod[mod.get_global_var(name)]
    return mod
