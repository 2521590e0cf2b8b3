"""Lowers the functions of a module."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import Module
from ...dialects import dialect
from ...dialects.interface import LOWERED_FOR
from ...ir import Graph
from .operators import Lowering
from .targets import platform


def lowered_graphs(mod: Module, names: Sequence[str], lowering: Lowering, params: object = None) -> list[Graph]:
    given = {name: params if dialect.takes_params(mod, name) else None for name in names}
    return [lowering.of_graph(dialect.read(mod, given[x], x)) for x in names if dialect.is_plain_function(mod[x])]


def with_graphs(mod: Module, graphs: list[Graph], lowering: Lowering) -> Module:
    for graph in graphs:
        mod = dialect.write(graph.within(mod))
    return lowering.link(mod).with_attr(LOWERED_FOR, platform(lowering.backend.target))
