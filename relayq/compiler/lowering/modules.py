"""Lowers the functions of a module."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import Module
from ...io.dialects import dialect
from ...io.dialects.interface import LOWERED_FOR
from ...ir import Graph
from .operators import Lowering
from .targets import platform


def lowered_graphs(mod: Module, names: Sequence[str], lowering: Lowering, params: object = None) -> list[Graph]:
    """`params` belong to the entry point."""
    names = [name for name in names if dialect.is_plain_function(mod[name])]
    entry = None if params is None else dialect.entry_point(mod)
    return [lowering.of_graph(dialect.read(mod, params if name == entry else None, name)) for name in names]


def with_graphs(mod: Module, graphs: list[Graph], lowering: Lowering) -> Module:
    for graph in graphs:
        mod = dialect.write(graph.within(mod))
    return lowering.link(mod).with_attr(LOWERED_FOR, platform(lowering.backend.target))
