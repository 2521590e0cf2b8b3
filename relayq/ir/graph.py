"""Defines graphs, and the ways to walk and rewrite them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias, TypeVar, cast

from ..compat import Module
from . import printer
from .mismatch import Mismatch
from .node import Node

T = TypeVar("T")


# How a function nests its results: an index into Graph.outputs, or a tuple of such.
Structure: TypeAlias = int | tuple["Structure", ...]


def topological(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Return every node that `roots` need, inputs first. Nodes that satisfy `stop` are left out, unexplored."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return order


@dataclass(frozen=True)
class Origin:
    """Records where a graph was read from. Writing it back keeps the module's other functions and attributes."""

    module: Module
    function: str


@dataclass(frozen=True)
class Graph:
    """Represents a function. Outputs that `structure` doesn't mention are kept for their side effects."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    structure: Structure
    origin: Origin | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return printer.text(self.inputs, self.nodes, self.outputs)

    @staticmethod
    def of(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """Return a graph that returns its one output, or a flat tuple of several."""
        return Graph(tuple(inputs), tuple(outputs), 0 if len(outputs) == 1 else tuple(range(len(outputs))))

    @cached_property
    def nodes(self) -> list[Node]:
        return topological((*self.inputs, *self.outputs))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """Return the distinct nodes that read each node."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    def has_one_use(self, node: Node) -> bool:
        return len(self.users[node]) + (node in self.outputs) == 1

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        """If they are its own, the graph stays, and with it what is known about it."""
        return self if (given := tuple(outputs)) == self.outputs else replace(self, outputs=given)

    def within(self, module: Module) -> Graph:
        """Return the graph as the same function of a later version of its module."""
        return replace(self, origin=self.origin and Origin(module, self.origin.function))

    def rewrite(
        self,
        visit: Callable[[Node, list[Node]], Node],
        keep: Iterable[Node] = (),
        replacing: Mapping[Node, Node] | None = None,
    ) -> Graph:
        """Replace each op, inputs first, by `visit(old node, new inputs)`. `keep` and all that it needs stay."""
        return cast(Graph, self.try_rewrite(visit, keep, replacing))

    def try_rewrite(
        self,
        visit: Callable[[Node, list[Node]], Node | Mismatch],
        keep: Iterable[Node] = (),
        replacing: Mapping[Node, Node] | None = None,
    ) -> Graph | Mismatch:
        """Rewrite as `rewrite` does, but stop at the first mismatch that `visit` returns, and return that."""
        new = {**{node: node for node in keep}, **(replacing or {})}
        for node in topological(self.outputs, stop=new.__contains__):
            result = node if node.is_leaf else visit(node, [new[source] for source in node.inputs])
            if isinstance(result, Mismatch):
                return result
            new[node] = result
        return self.with_outputs(new[output] for output in self.outputs)

    def with_replacements(self, replacements: Mapping[Node, Node]) -> Graph:
        """Replace some nodes. Unlike in `rewrite`, a replacement may read other replaced nodes."""
        new: dict[Node, Node] = {}
        stack = list(self.outputs)
        while stack:
            node = replacements.get(stack[-1], stack[-1])
            if missing := [x for x in node.inputs if x not in new]:
                stack += missing
            elif (old := stack.pop()) not in new:
                new[old] = node.with_inputs([new[x] for x in node.inputs])
        return self.with_outputs(new[x] for x in self.outputs)


def unflatten(structure: Structure, values: Sequence[T], make_tuple: Callable[[list[T]], T]) -> T:
    if isinstance(structure, int):
        return values[structure]
    return make_tuple([unflatten(part, values, make_tuple) for part in structure])
