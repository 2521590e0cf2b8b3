"""Lets a decoder's KV cache grow in place, in the same code that copies it for a caller with no session."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import Graph, Node, Symbol, dims, ops
from ...ir.shapes.definitions import Definitions
from ...ir.types import Type
from ..views import View, contiguous_strides


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KVCache(Node, op="kv_cache"):
    """Marks an output that is input number `past` with more appended along `axis`.

    If the caller sets `capacity`, the output has room for so many positions, and holds the past already.
    """

    past: int
    axis: int
    capacity: Symbol
    room: Symbol  # the capacity or, if that is 0, the output's own length

    def infer_type(self) -> Type:
        return self.inputs[0].type

    def spread(self, view: View) -> View:
        return replace(
            view, strides=contiguous_strides((*self.shape[: self.axis], self.room, *self.shape[self.axis + 1 :]))
        )


def with_kv_caches(graph: Graph, definitions: Definitions) -> Graph:
    """Mark the outputs that only append to an input. `definitions` gets the room of each."""

    def marked(present: Node) -> Node:
        if not (isinstance(present, ops.Concatenate) and (past := present.inputs[0]) in graph.inputs):
            return present
        is_only_use = graph.has_one_use(past) and present.inputs.count(past) == graph.outputs.count(present) == 1
        if not is_only_use or isinstance(past.shape[present.axis], int):
            return present
        definitions[room := Symbol()] = dims.Binary("max", capacity := Symbol(), present.shape[present.axis])
        return KVCache((present,), past=graph.inputs.index(past), axis=present.axis, capacity=capacity, room=room)

    return graph.with_outputs(map(marked, graph.outputs))
