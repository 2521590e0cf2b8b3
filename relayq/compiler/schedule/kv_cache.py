"""Lets a decoder's KV cache grow in place: the output extends the input in the same memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...ir import Graph, Mismatch, Node, Symbol, ops
from ...ir.types import Type
from ..views import View, contiguous_strides


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InPlaceKVCache(Node, op="in_place"):
    """Marks its first operand as one that extends input number `past` along `axis`.

    Both lie in one tensor, which is as long on that axis as the second operand is.
    """

    past: int
    axis: int

    def infer_type(self) -> Type:
        return self.inputs[0].type

    def views(self, graph: Graph) -> dict[Node, View]:
        capacity, past = self.inputs[1], graph.inputs[self.past]
        strides = contiguous_strides((*self.shape[: self.axis], *capacity.shape, *self.shape[self.axis + 1 :]))
        # The input may be empty, and then has no address to rely on.
        view = replace(View.whole(self, len(graph.inputs) + graph.outputs.index(self)), strides=strides)
        return {past: replace(view, shape=past.shape), self: view}


def cache_mismatch(graph: Graph) -> Mismatch | None:
    """Say why a KV cache of the graph can't grow in place, if one can't."""
    for cache in (x for x in graph.outputs if isinstance(x, InPlaceKVCache)):
        present, past = cache.inputs[0], graph.inputs[cache.past]
        extends = isinstance(present, ops.Concatenate) and (present.axis, present.inputs[0]) == (cache.axis, past)
        if not (extends and graph.has_one_use(past) and present.inputs.count(past) == 1):
            return Mismatch(f"an output for {past.name!r} that is not just that input with more appended")
    return None


def with_kv_caches(graph: Graph, caches: Mapping[int, tuple[int, int]]) -> Graph:
    """Add an input whose length is the capacity. `caches` maps an output's number to an input's and an axis."""
    capacity = ops.var("the KV cache's capacity", (Symbol(),), "uint8")
    outputs = (
        InPlaceKVCache((x, capacity), past=caches[number][0], axis=caches[number][1]) if number in caches else x
        for number, x in enumerate(graph.outputs)
    )
    return replace(graph, inputs=(*graph.inputs, capacity), outputs=tuple(outputs))
