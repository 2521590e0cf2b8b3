"""Lists the places at which calibration observes tensors, and the names under which statistics hold them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...ir import Graph, Node, ops
from ...ir.branches import branches_of
from ...ir.node import Branch
from . import geometry
from .scores import tensors_of_scores

# It is part of the file format. Such a name is missing if no sample took its branch.
IN_A_BRANCH = " in a branch"
_MAX_SCORES = 1 << 24  # elements


@dataclass(frozen=True)
class ObservedTensor:
    """Describes a tensor that may be quantized, as one branch reads it, with the layers there whose data it is."""

    tensor: Node
    name: str
    layers: tuple[ops.Layer, ...]
    branch: Branch

    @property
    def channel_axis(self) -> int | None:
        axes = {layer.channel_axis for layer in self.layers if layer.has_matrices}
        return axes.pop() if len(axes) == 1 else None

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else geometry.input_channels(geometry.with_matrices(self.layers)[0])

    @property
    def is_read_by_rows(self) -> bool:
        return bool(self.layers) and all(isinstance(layer, ops.Dense) for layer in self.layers)

    def tap(self) -> Node:
        axis, x = self.channel_axis, self.tensor
        return x if axis is None else ops.transpose(x, [*range(axis), *range(axis + 1, x.rank), axis])


def stored_name(name: str, branch: Branch) -> str:
    return name + IN_A_BRANCH if branch else name


class Sites:
    """Finds a graph's sites. Each branch that reads a tensor sees other samples of it, so it has its own."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.branches = graph, branches_of(graph)

    def _where_read(self, tensor: Node, reader: Node) -> Branch:
        """An `if` lies outside the branches whose results it reads."""
        return self.branches[tensor] | self.branches[reader]

    def of(self, tensor: Node, readers: Sequence[Node] = ()) -> ObservedTensor:
        """Return the site as `readers` see it, which lie in one branch, or with none as the tensor is computed."""
        branch = self._where_read(tensor, readers[0]) if readers else self.branches[tensor]
        users = [user for user in self.graph.users[tensor] if self._where_read(tensor, user) == branch]
        # Layers' names come from the user's framework, so they outlast changes in how other ops are folded.
        layers = [user for user in (users if branch else self.graph.users[tensor]) if isinstance(user, ops.Layer)]
        naming = layers or (users if branch != self.branches[tensor] else [])
        name = f"{naming[0].name}:{naming[0].inputs.index(tensor)}" if naming else tensor.name
        own = tuple(layer for layer in layers if layer.inputs[0] is tensor and self.branches[layer] == branch)
        return ObservedTensor(tensor, stored_name(name, branch), own, branch)

    def _in_each_branch(self, tensor: Node, readers: Iterable[Node]) -> list[ObservedTensor]:
        one_of_each = {self._where_read(tensor, reader): reader for reader in (tensor, *readers)}
        return [self.of(tensor, [reader]) for reader in one_of_each.values()]

    def read_by(self, readers: Mapping[Node, Sequence[Node]]) -> list[ObservedTensor]:
        """Return the sites of the tensors that are quantized, given the ops that read each so."""
        return [site for x in readers if not x.is_const for site in self._in_each_branch(x, readers[x])]

    @functools.cached_property
    def large_scores(self) -> set[Node]:
        """Return the large attention scores. Only unusual options quantize them, so `calibrate` skips them."""
        large = (x for x in tensors_of_scores(self.graph) if x.is_float and (not x.is_static or x.size > _MAX_SCORES))
        return {x for x in large if not geometry.with_matrices(self.graph.users[x])}

    def under_any_options(self) -> list[ObservedTensor]:
        tensors = (x for x in self.graph.nodes if x.is_float and x.dtype == "float32" and x not in self.large_scores)
        return self.read_by({x: self.graph.users[x] for x in tensors})
