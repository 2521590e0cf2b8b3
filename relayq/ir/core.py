"""Nodes, their types, and graphs of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, cast

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Symbol:
    """A dimension that is known only at run time."""

    name: str = "?"

    def __repr__(self) -> str:
        return self.name


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]
# How a function nests its results: an index into Graph.outputs, or a tuple of such.
Structure: TypeAlias = int | tuple["Structure", ...]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class TupleType:
    fields: tuple[Type, ...]


# None stands for what the graph doesn't model: shapes as values, closures, tensors of unknown rank.
Type: TypeAlias = TensorType | TupleType | None


@dataclass(frozen=True)
class Foreign:
    """An expression that the graph doesn't model, with the means to write it back as it came."""

    op: str
    rebuild: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Nodes are immutable, and equal only to themselves."""

    op: str
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    type: Type
    name: str = ""

    def __repr__(self) -> str:
        return f"<{self.op_name} {self.name!r}: {self.type}>"

    @property
    def op_name(self) -> str:
        """Relay's name for the op, for opaque nodes too."""
        return self.attrs["foreign"].op if self.op == "opaque" else self.op

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def is_float(self) -> bool:
        return self.is_tensor and "float" in self.dtype

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def is_static(self) -> bool:
        return is_static(self.type)

    @property
    def shape(self) -> Shape:
        return cast(TensorType, self.type).shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, for code that handles static shapes only."""
        return cast(tuple[int, ...], self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, with 1 for each symbolic dimension."""
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def dtype(self) -> str:
        return cast(TensorType, self.type).dtype

    @property
    def value(self) -> Array:
        return self.attrs["value"]

    def named(self, name: str) -> Node:
        return replace(self, name=name)


def is_static(type_: Type) -> bool:
    if isinstance(type_, TupleType):
        return all(map(is_static, type_.fields))
    return type_ is not None and all(isinstance(dim, int) for dim in type_.shape)


def topological(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node that `roots` need, inputs first. Nodes that satisfy `stop` are left out, unexplored."""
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
class Graph:
    """A function. Outputs that `structure` doesn't mention are kept for their side effects."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    structure: Structure
    origin: Any = field(default=None, compare=False)  # the dialect's function, whose attributes are kept

    @staticmethod
    def of(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """A graph that returns its one output, or a flat tuple of several."""
        return Graph(tuple(inputs), tuple(outputs), 0 if len(outputs) == 1 else tuple(range(len(outputs))))

    @cached_property
    def nodes(self) -> list[Node]:
        return topological((*self.inputs, *self.outputs))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The distinct nodes that read each node."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    def has_one_use(self, node: Node) -> bool:
        return len(self.users[node]) + (node in self.outputs) == 1

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        return replace(self, outputs=tuple(outputs))

    def rewrite(
        self,
        visit: Callable[[Node, list[Node]], Node],
        keep: Iterable[Node] = (),
        replacing: Mapping[Node, Node] | None = None,
    ) -> Graph:
        """Replace each op, inputs first, by `visit(old node, new inputs)`. `keep` and all that it needs stay."""
        new = {**{node: node for node in keep}, **(replacing or {})}
        for node in topological(self.outputs, stop=new.__contains__):
            is_leaf = node.op in ("var", "const")
            new[node] = node if is_leaf else visit(node, [new[source] for source in node.inputs])
        return self.with_outputs(new[output] for output in self.outputs)


def unflatten(structure: Structure, values: Sequence[Any], make_tuple: Callable[[list[Any]], Any]) -> Any:
    if isinstance(structure, int):
        return values[structure]
    return make_tuple([unflatten(part, values, make_tuple) for part in structure])
