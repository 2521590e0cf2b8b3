"""Gives every stored tensor a view, and lists the steps that compute them.

A kernel writes its result straight into the padded tensor, concatenation or output that it is part of,
whenever its other readers can follow those strides. Only what can't be placed that way is copied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..ir import Graph, Node, TupleType, ops, traits
from .decompose import is_depthwise
from .fusion import Kernel, fuse
from .signedness import is_byte_layer
from .views import VIEW_OPS, View

_ASSEMBLIES = ("nn.pad", "concatenate", "copy")
_LONGEST_STEP = 8  # the most bytes of data that a micro-kernel takes at once


@dataclass(frozen=True)
class Compute:
    kernel: Kernel


@dataclass(frozen=True)
class Copy:
    source: View
    target: View


@dataclass(frozen=True)
class Fill:
    value: float
    targets: tuple[View, ...]


@dataclass(frozen=True)
class CallPrimFunc:
    node: Node
    tensors: tuple[View, ...]

    def tensors_at(self, pointers: Sequence[Any]) -> list[tuple[Any, Sequence[int], str]]:
        return [(pointer, view.shape, view.dtype) for pointer, view in zip(pointers, self.tensors, strict=True)]


Step = Compute | Copy | Fill | CallPrimFunc


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    steps: list[Step]
    views: dict[Node, View]


def _copy(node: Node) -> Node:
    return Node("copy", (node,), {}, node.type)


def _reads_past_the_end(user: Node) -> bool:
    return is_byte_layer(user) and user.inputs[1].dims[1] % _LONGEST_STEP != 0 and not is_depthwise(user)


def _can_read(user: Node, view: View) -> bool:
    if view.storage.argument is not None and _reads_past_the_end(user):
        # Only the arena has slack after its last tensor.
        return False
    if user.op in VIEW_OPS:
        return view.through(user) is not None
    if user.op == "prim_func":
        return view.is_plain
    return view.has_contiguous_rows or user.op not in traits.LAYERS | traits.POOLS


def _view_if_contiguous(node: Node) -> View:
    """The view of `node` if the tensor that it is a view of were contiguous."""
    if node.op in VIEW_OPS:
        return cast(View, _view_if_contiguous(node.inputs[0]).through(node))
    return View.whole(node, argument=0 if node.op == "var" else None)


def _insert_copies(graph: Graph) -> Graph:
    """Afterwards every reader can follow its operands' strides if all computed tensors are contiguous."""
    copies: dict[Node, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        for position, source in enumerate(inputs):
            if source.op in VIEW_OPS | {"var"} and not _can_read(node, _view_if_contiguous(source)):
                inputs[position] = copies.setdefault(source, _copy(source))
        return Node(node.op, tuple(inputs), node.attrs, node.type, node.name)

    graph = graph.rewrite(visit)
    return graph.with_outputs(map(_copy, graph.outputs))


def _parts(node: Node, view: View) -> Iterator[tuple[Node, View]]:
    """Each input of an assembly, with the part of `view` that it fills."""
    start = 0
    for source in node.inputs:
        ranges = list(map(range, source.dims))
        if node.op == "nn.pad":
            ranges = [
                range(pad[0], pad[0] + dim) for pad, dim in zip(node.attrs["pad_width"], source.dims, strict=True)
            ]
        elif node.op == "concatenate":
            axis = node.attrs["axis"]
            ranges[axis] = range(start, start := start + source.dims[axis])
        yield source, view.sliced(ranges)


def _borders(node: Node, view: View) -> Iterator[View]:
    for axis, (before, after) in enumerate(node.attrs["pad_width"]):
        size, whole = view.shape[axis], [None] * node.rank
        for part in (range(before), range(size - after, size)):
            if part:
                yield view.sliced([*whole[:axis], part, *whole[axis + 1 :]])
        view = view.sliced([*whole[:axis], range(before, size - after), *whole[axis + 1 :]])


class _Placer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels = fuse(graph)
        tensors = (*graph.inputs, *graph.outputs)
        self.views = {node: View.whole(node, argument) for argument, node in enumerate(tensors)}

    def readers_accept(self, node: Node, view: View) -> bool:
        return all(
            _can_read(user, view)
            and (user.op not in VIEW_OPS or self.readers_accept(user, cast(View, view.through(user))))
            for user in self.graph.users[node]
        )

    def try_to_place(self, node: Node, view: View | None) -> None:
        while view and node.op in ("transpose", "reshape"):
            undo = np.argsort(node.attrs["axes"]).tolist() if node.op == "transpose" else None
            node, view = node.inputs[0], view.transposed(undo) if undo else view.reshaped(node.inputs[0].dims)
        if view is None or node in self.views or not (node in self.kernels or node.op in _ASSEMBLIES):
            return
        stores_rows = node in self.kernels and self.kernels[node].anchor is not None
        if (view.has_contiguous_rows or not stores_rows) and self.readers_accept(node, view):
            self.views[node] = view

    def steps(self, node: Node) -> Iterator[Step]:
        """Those that compute `node`. Its inputs have their views by now."""
        views = self.views
        if node.op in VIEW_OPS:
            views[node] = cast(View, views[node.inputs[0]].through(node))
        elif node.is_const or node in self.kernels:
            views.setdefault(node, View.whole(node))
            if not node.is_const:
                yield Compute(self.kernels[node])
        elif node.op == "prim_func":
            results = [node]
            if isinstance(node.type, TupleType):
                read = {user.attrs["index"]: user for user in self.graph.users[node]}
                results = [
                    read.get(i) or ops.make("tuple_getitem", node, index=i) for i in range(len(node.type.fields))
                ]
            views.update({result: View.whole(result) for result in results})
            yield CallPrimFunc(node, tuple(views[x] for x in (*node.inputs, *results)))
        elif node.op in _ASSEMBLIES:
            for source, part in _parts(node, views[node]):
                if not _same_elements(views[source], part):
                    yield Copy(views[source], part)
            if node.op == "nn.pad":
                yield Fill(node.attrs["pad_value"], tuple(_borders(node, views[node])))


def _same_elements(a: View, b: View) -> bool:
    return (a.storage, a.offset) == (b.storage, b.offset) and a.broadcast(a.shape) == b.broadcast(b.shape)


def plan(graph: Graph) -> Plan:
    graph = _insert_copies(graph)
    placer = _Placer(graph)
    for node in reversed(graph.nodes):
        if node.op in _ASSEMBLIES:
            for source, part in _parts(node, placer.views.setdefault(node, View.whole(node))):
                placer.try_to_place(source, part)
    steps = [step for node in graph.nodes for step in placer.steps(node)]
    return Plan(graph.inputs, graph.outputs, steps, placer.views)
