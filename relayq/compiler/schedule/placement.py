"""Gives every stored tensor a view, and lists the kernel calls that compute them.

A kernel writes its result straight into the padded tensor, concatenation or output that it is part of,
whenever its other readers can follow those strides. Only what can't be placed that way is copied.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ...compat import tir
from ...ir import Dim, Graph, Node, Symbol, TupleType, ops
from ...ir.checks.codes import Check
from ...ir.dims import is_multiple
from ...ir.ops import is_depthwise
from ...ir.passes.groups import GroupedDense
from ...ir.shapes.requirements import Requirement
from ...ir.types import Type
from ..fusion import Kernel, fuse
from ..passes.borrowed import Borrowed
from ..passes.depth_first.nodes import StoreTile, Tile, TileLoop
from ..passes.dynamic_shapes.loops import Carried, Repeat
from ..passes.empty import is_always_empty
from ..passes.padding import SpareChannels
from ..views import Storage, View, coalesce
from .kv_cache import InPlaceKVCache


class _Copied(Node, op="copy"):
    """Copies its operand into memory of its own."""

    def infer_type(self) -> Type:
        return self.inputs[0].type


_ASSEMBLIES = (ops.Pad, ops.Concatenate, _Copied, StoreTile, InPlaceKVCache)
_SHARED = 1 << 12  # a constant of more elements may be a layer's weights too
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
    node: ops.PrimFuncCall
    tensors: tuple[View, ...]

    @property
    def arguments(self) -> list[View | Dim]:
        """Return each tensor, followed by its shape."""
        return [part for view in self.tensors for part in (view, *view.shape)]

    def tensors_at(self, values: Sequence[tir.Expr]) -> list[tuple[tir.Expr, Sequence[tir.Expr], str]]:
        """Group the values of its `arguments` into a pointer, a shape and a dtype for each tensor."""
        left = iter(values)
        return [(next(left), [next(left) for _ in view.shape], view.dtype) for view in self.tensors]

    def has_work(self, values: Sequence[tir.Expr]) -> tir.Expr | bool:
        """Return whether any result has an element. TVM's kernels may divide by an empty axis, or write to it."""
        if self.node.is_static:
            return True
        shapes = (shape for _, shape, _ in self.tensors_at(values)[len(self.node.inputs) :])
        sizes = (functools.reduce(tir.tir.Min, map(tir.as_index, shape), tir.index(1)) for shape in shapes)
        return functools.reduce(tir.tir.Max, sizes) > tir.index(0)


@dataclass(frozen=True)
class RowGroup:
    """Runs its kernels together on a few rows at a time, which stay in the cache. No row depends on another."""

    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Loop:
    """Makes its calls `count` times. Their offsets may depend on the symbol `iteration`."""

    calls: tuple[KernelCall, ...]
    iteration: Symbol
    count: Dim
    is_tiled: bool = False


KernelCall = Compute | Loop | RowGroup | Copy | Fill | CallPrimFunc


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    calls: list[KernelCall]
    views: dict[Node, View]
    declared: tuple[Node, ...]  # the inputs, before any dynamic dimensions were taken to be equal
    requirements: tuple[Requirement, ...] = ()
    checks: tuple[Check, ...] = ()  # if there are any, the last output is their status


def _reads_past_the_end(user: Node) -> bool:
    is_packed = (
        isinstance(user, ops.Layer) and (user.multiplies_bytes or user.multiplies_int16) and not is_depthwise(user)
    )
    return is_packed and user.inputs[1].dims[1] % _LONGEST_STEP != 0


def _can_read(user: Node, view: View) -> bool:
    if view.storage.argument is not None and _reads_past_the_end(user):
        # Only the arena has slack after its last tensor.
        return False
    if isinstance(user, ops.View):
        return view.through(user) is not None
    if isinstance(user, ops.PrimFuncCall):
        return view.is_plain
    if isinstance(user, GroupedDense):
        return coalesce(view.shape, [view.strides])[1] in ([[]], [[1]]) and is_multiple(view.byte_offset, _LONGEST_STEP)
    return view.has_contiguous_rows or not isinstance(user, ops.Layer | ops.Pool)


def _view_if_contiguous(node: Node) -> View:
    """Return the view of `node` if the tensor that it is a view of were contiguous."""
    if isinstance(node, ops.View):
        return cast(View, _view_if_contiguous(node.inputs[0]).through(node))
    return View.whole(node, argument=0 if isinstance(node, ops.Var) else None)


def _insert_copies(graph: Graph) -> Graph:
    """Copy the views that their readers can't follow, assuming that all computed tensors are contiguous."""
    copies: dict[Node, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        for position, source in enumerate(inputs):
            # A view of a loop's state would change while the next state is copied into that.
            if isinstance(source, ops.View | ops.Var) and (
                isinstance(node, Repeat) or not _can_read(node, _view_if_contiguous(source))
            ):
                inputs[position] = copies.setdefault(source, _Copied((source,)))
        return node.with_inputs(inputs)

    graph = graph.rewrite(visit)
    return graph.with_outputs(x if isinstance(x, InPlaceKVCache) else _Copied((x,)) for x in graph.outputs)


def _parts(node: Node, view: View) -> Iterator[tuple[Node, View]]:
    """Yield each input of a pad, concatenation or copy, with the part of `view` that it fills."""
    start: Dim = 0
    for source in node.inputs[:1] if isinstance(node, InPlaceKVCache) else node.inputs:
        ranges = [ops.Span(0, dim) for dim in source.shape]
        if isinstance(node, ops.Pad):
            ranges = [ops.Span(pad[0], dim) for pad, dim in zip(node.pad_width, source.shape, strict=True)]
        elif isinstance(node, ops.Concatenate):
            ranges[node.axis] = ops.Span(start, source.shape[node.axis])
            start += source.shape[node.axis]
        elif isinstance(node, StoreTile):
            ranges[node.axis] = ops.Span(node.start, source.shape[node.axis])
        yield source, view.sliced(ranges)


def _borders(node: ops.Pad, view: View) -> Iterator[View]:
    for axis, (before, after) in enumerate(node.pad_width):
        size, whole = view.shape[axis], [None] * node.rank
        for part in (ops.Span(0, before), ops.Span(size - after, after)):
            if part.length:
                yield view.sliced([*whole[:axis], part, *whole[axis + 1 :]])
        view = view.sliced([*whole[:axis], ops.Span(before, size - (before + after)), *whole[axis + 1 :]])


class _Placer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels = fuse(graph)
        tensors = (*graph.inputs, *graph.outputs)
        self.views = {node: View.whole(node, argument) for argument, node in enumerate(tensors)}
        for node in graph.outputs:
            self.views |= node.views(graph) if isinstance(node, InPlaceKVCache) else {}

    def readers_accept(self, node: Node, view: View) -> bool:
        return all(
            _can_read(user, view)
            and (not isinstance(user, ops.View) or self.readers_accept(user, cast(View, view.through(user))))
            for user in self.graph.users[node]
        )

    def try_to_place(self, node: Node, view: View | None) -> None:
        while view and isinstance(node, ops.Transpose | ops.Reshape):
            undo = np.argsort(node.axes).tolist() if isinstance(node, ops.Transpose) else None
            node, view = node.inputs[0], view.transposed(undo) if undo else view.reshaped(node.inputs[0].shape)
        if view and isinstance(node, ops.TupleGetItem) and isinstance(tiles := node.inputs[0], TileLoop):
            node, view = tiles.inputs[node.index], view if self.readers_accept(node, view) else None
        if view is None or node in self.views or not (node in self.kernels or isinstance(node, _ASSEMBLIES)):
            return
        stores_rows = node in self.kernels and self.kernels[node].anchor is not None
        if (view.has_contiguous_rows or not stores_rows) and self.readers_accept(node, view):
            self.views[node] = view

    def calls_for(self, node: Node) -> Iterator[KernelCall]:
        """Yield the kernel calls that compute `node`. Its inputs have their views by now."""
        views = self.views
        if isinstance(node, ops.View):
            views[node] = cast(View, views[node.inputs[0]].through(node))
        elif node.is_const or node in self.kernels:
            views.setdefault(
                node, View.of_constant(node.value) if node.is_const and node.size > _SHARED else View.whole(node)
            )
            if not node.is_const:
                yield Compute(self.kernels[node])
        elif isinstance(node, ops.PrimFuncCall):
            results: list[Node] = [node]
            if isinstance(node.type, TupleType):
                read = {user.index: user for user in self.graph.users[node] if isinstance(user, ops.TupleGetItem)}
                results = [read.get(i) or ops.get_item(node, i) for i in range(len(node.type.fields))]
            views.update({result: View.whole(result) for result in results})
            yield CallPrimFunc(node, tuple(views[x] for x in (*node.inputs, *results)))
        elif isinstance(node, ops.TupleGetItem) and isinstance(node.inputs[0], TileLoop):
            views[node] = views[node.inputs[0].inputs[node.index]]
        elif isinstance(node, Borrowed):
            views[node] = replace(View.whole(node), storage=Storage(node.array.nbytes, node.array, is_borrowed=True))
        elif isinstance(node, Carried):
            views[node] = View.whole(node)
            yield Copy(views[node.inputs[0]], views[node])
        elif isinstance(node, _ASSEMBLIES):
            for source, part in _parts(node, views[node]):
                if not is_always_empty(source) and not _same_elements(views[source], part):
                    yield Copy(views[source], part)
            if isinstance(node, ops.Pad) and not isinstance(node, SpareChannels):
                yield Fill(node.pad_value, tuple(_borders(node, views[node])))

    def end_of_iteration(self, node: Repeat) -> Iterator[KernelCall]:
        """Yield the copies that end an iteration. Items are stored before the state changes, as one may be that."""
        views, carried, following = self.views, node.inputs[: node.kept], node.inputs[node.kept : 2 * node.kept]
        for result in (user for user in self.graph.users[node] if isinstance(user, ops.TupleGetItem)):
            if result.index < node.kept:
                views[result] = views[carried[result.index]]
                continue
            item, views[result] = node.inputs[node.kept + result.index], View.whole(result)
            place = views[result].sliced([ops.Span(node.iteration, 1), *[None] * item.rank])
            yield Copy(views[item].broadcast(place.shape), place)
        yield from (Copy(views[new], views[old]) for old, new in zip(carried, following, strict=True) if new is not old)

    def all_calls(self) -> list[KernelCall]:
        """List all kernel calls. Those that depend on a loop's state become that loop's body."""
        calls: dict[Symbol | None, list[KernelCall]] = collections.defaultdict(list)
        loops: dict[Node, Symbol | None] = {}
        for node in self.graph.nodes:
            loops[node] = next(filter(None, map(loops.get, node.inputs)), None)
            calls[loops[node]] += self.calls_for(node)
            if isinstance(node, Carried | Tile):
                loops[node] = node.iteration
            elif isinstance(node, TileLoop):
                loops[node] = None
                calls[None].append(Loop(tuple(calls.pop(node.iteration)), node.iteration, node.count, is_tiled=True))
            elif isinstance(node, Repeat):
                loops[node] = None
                calls[None].append(
                    Loop((*calls.pop(node.iteration), *self.end_of_iteration(node)), node.iteration, node.count)
                )
        return calls[None]


def _same_elements(a: View, b: View) -> bool:
    return (a.storage, a.offset) == (b.storage, b.offset) and a.broadcast(a.shape) == b.broadcast(b.shape)


def plan(graph: Graph) -> Plan:
    graph = _insert_copies(graph)
    placer = _Placer(graph)
    for node in reversed(graph.nodes):
        if isinstance(node, _ASSEMBLIES):
            for source, part in _parts(node, placer.views.setdefault(node, View.whole(node))):
                placer.try_to_place(source, part)
    return Plan(graph.inputs, graph.outputs, placer.all_calls(), placer.views, graph.inputs)
