"""Gives every stored tensor a view, and lists the kernel calls that compute them.

A kernel writes its result straight into the padded tensor, concatenation or output that it is part of,
whenever its other readers can follow those strides. Only what can't be placed that way is copied.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from ...ir import Dim, Graph, Node, Symbol, TupleType, dims, ops
from ...ir.branches import branches_of
from ...ir.dims import is_multiple
from ...ir.node import Branch
from ...ir.ops import is_depthwise
from ...ir.passes.groups import GroupedDense
from ...ir.shapes.definitions import Definitions
from ...ir.types import Type
from ...runtime.program import CacheInfo
from ..fusion import fuse
from ..passes.borrowed import Borrowed
from ..passes.depth_first.nodes import StoreTile, Tile, TileLoop
from ..passes.dynamic_shapes.nodes import Carried, Measure, Merge, Repeat, Stretch, is_taken
from ..passes.empty import is_always_empty
from ..passes.padding import SpareChannels
from ..views import Storage, View, coalesce
from . import loop_state
from .calls import Call, CallPrimFunc, Compute, Copy, Define, Fill, Guarded, KernelCall, Loop, Plan
from .kv_cache import KVCache


class _Copied(Node, op="copy"):
    """Copies its operand into memory of its own."""

    def infer_type(self) -> Type:
        return self.inputs[0].type


_ASSEMBLIES = (ops.Pad, ops.Concatenate, _Copied, StoreTile, KVCache, Merge)
_SHARED = 1 << 12  # a constant of more elements may be a layer's weights too
_LONGEST_STEP = 8  # the most bytes of data that a micro-kernel takes at once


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


def _changes_with_the_state(node: Node, inputs: list[Node], position: int) -> bool:
    """Return whether a loop's next state may be part of its old one, which changes while the next is copied in."""
    if not isinstance(node, Repeat) or (number := position - node.kept - node.measures) < 0:
        return False
    source = inputs[position]
    return isinstance(source, ops.View) or (isinstance(source, Carried) and source is not inputs[number])


def _insert_copies(graph: Graph) -> Graph:
    """Copy the views that their readers can't follow, assuming that all computed tensors are contiguous."""
    copies: dict[Node, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        for position, source in enumerate(inputs):
            is_view = isinstance(source, ops.View | ops.Var)
            if _changes_with_the_state(node, inputs, position) or (
                is_view and not _can_read(node, _view_if_contiguous(source))
            ):
                inputs[position] = copies.setdefault(source, _Copied((source,)))
        new = node.with_inputs(inputs)
        # Kernels would load its elements one by one.
        is_scattered = isinstance(new, Stretch) and new.shape[-1] != new.inputs[0].shape[-1]
        return _Copied((new,)) if is_scattered else new

    graph = graph.rewrite(visit)
    return graph.with_outputs(x if isinstance(x, KVCache | Measure) else _Copied((x,)) for x in graph.outputs)


def _parts(node: Node, view: View) -> Iterator[tuple[Node, View]]:
    """Yield each input of a pad, concatenation or copy, with the part of `view` that it fills."""
    start: Dim = 0
    for source in node.inputs:
        ranges = [ops.Span(0, dim) for dim in source.shape]
        if isinstance(node, ops.Pad):
            ranges = [ops.Span(pad[0], dim) for pad, dim in zip(node.pad_width, source.shape, strict=True)]
        elif isinstance(node, ops.Concatenate):
            ranges[node.axis] = ops.Span(start, source.shape[node.axis])
            start += source.shape[node.axis]
        elif isinstance(node, StoreTile):
            ranges[node.axis] = ops.Span(node.start, source.shape[node.axis])
        # A branch's result fills all of a merge, whose shape is that result's whenever the branch is taken.
        yield source, replace(view, shape=source.shape) if isinstance(node, Merge) else view.sliced(ranges)


def _borders(node: ops.Pad, view: View) -> Iterator[View]:
    for axis, (before, after) in enumerate(node.pad_width):
        size, whole = view.shape[axis], [None] * node.rank
        for part in (ops.Span(0, before), ops.Span(size - after, after)):
            if part.length:
                yield view.sliced([*whole[:axis], part, *whole[axis + 1 :]])
        view = view.sliced([*whole[:axis], ops.Span(before, size - (before + after)), *whole[axis + 1 :]])


def _dimensions(node: Node) -> list[Dim]:
    """Return the dimensions that a node needs, beside those of its operands."""
    own = list(node.shape if node.is_tensor else ())
    match node:
        case ops.Count():
            own.append(node.start)
        case ops.StridedSlice():
            own += (part.start for part in node.ranges if isinstance(part, ops.Span))
        case Merge():
            own.append(node.condition)
        case Repeat():
            own += node.starts, node.count or 0
    return own


class _Placer:
    def __init__(self, graph: Graph, definitions: Definitions) -> None:
        self.graph, self.definitions = graph, definitions
        self.kernels, self.branches = fuse(graph), branches_of(graph)
        self.from_data = {x.symbol for x in graph.nodes if isinstance(x, Measure)}
        for x in (x for x in graph.nodes if isinstance(x, Carried)):
            self.from_data.update(*(loop_state.symbols_of(x, shape) for shape in (x.shape, x.last_shape)))
        self.results = graph.with_outputs(x for x in graph.outputs if not isinstance(x, Measure))
        self.arguments = {x: View.whole(x, number) for number, x in enumerate((*graph.inputs, *self.results.outputs))}
        self.views = {node: view for node, view in self.arguments.items() if not self.measured_in(*node.shape)}
        self.caches = [x for x in self.results.outputs if isinstance(x, KVCache) and x in self.views]
        self.views.update((x, x.spread(self.views[x])) for x in self.caches)

    @functools.cached_property
    def in_place(self) -> dict[Node, KVCache]:
        """Return the concatenations that lie in their caches. Any other is copied there whole."""
        return {x.inputs[0]: x for x in self.caches if self.views[x.inputs[0]].storage is self.views[x].storage}

    def measured_in(self, *given: Dim) -> set[Symbol]:
        """Return their symbols that depend on data."""
        return self.definitions.symbols(*given) & self.from_data if self.from_data else set()

    def readers_accept(self, node: Node, view: View) -> bool:
        return all(
            _can_read(user, view)
            and (not isinstance(user, ops.View) or self.readers_accept(user, cast(View, view.through(user))))
            for user in self.graph.users[node]
        )

    def try_to_place(self, node: Node, view: View | None, branch: Branch) -> None:
        """`view` exists only in `branch`, and only once its symbols are known."""
        while view and isinstance(node, ops.Transpose | ops.Reshape):
            undo = np.argsort(node.axes).tolist() if isinstance(node, ops.Transpose) else None
            node, view = node.inputs[0], view.transposed(undo) if undo else view.reshaped(node.inputs[0].shape)
        if view and isinstance(node, ops.TupleGetItem) and isinstance(tiles := node.inputs[0], TileLoop):
            node, view = tiles.inputs[node.index], view if self.readers_accept(node, view) else None
        if view is None or node in self.views or not (node in self.kernels or isinstance(node, _ASSEMBLIES)):
            return
        needed = self.measured_in(view.storage.size, view.offset, *view.strides)
        if not (branch <= self.branches[node] and needed <= self.measured_in(*node.shape)):
            return
        stores_rows = node in self.kernels and self.kernels[node].anchor is not None
        if (view.has_contiguous_rows or not stores_rows) and self.readers_accept(node, view):
            self.views[node] = view

    def calls_for(self, node: Node) -> Iterator[KernelCall | Guarded]:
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
            views[node] = loop_state.view_of(node)
        elif isinstance(node, _ASSEMBLIES):
            for position, (source, part) in enumerate(_parts(node, views[node])):
                if not is_always_empty(source) and not _same_elements(views[source], part):
                    copy, branch = Copy(views[source], part), node.branch_of_operand(position)
                    if not position and (cache := self.in_place.get(node)):
                        yield Guarded((copy,), dims.one_if_less(cache.capacity, 1))
                    else:
                        yield Guarded((copy,), is_taken(branch)) if branch else copy
            if isinstance(node, ops.Pad) and not isinstance(node, SpareChannels):
                yield Fill(node.pad_value, tuple(_borders(node, views[node])))

    def all_calls(self) -> list[Call]:
        """List all calls. Those that depend on a loop's state, or on what an iteration measures, are its body."""
        repeats = {x.iteration: x for x in self.graph.nodes if isinstance(x, Repeat)}
        bodies: dict[Symbol | None, list[Call]] = collections.defaultdict(list)
        loops: dict[Node | Symbol, set[Symbol]] = collections.defaultdict(set)  # those that each changes with

        def depth(loop: Symbol) -> int:
            return repeats[loop].depth if loop in repeats else len(repeats)

        for node in self.graph.nodes:
            branch = node.branch if isinstance(node, Measure) else self.branches[node]
            named = self.measured_in(*_dimensions(node), is_taken(branch)) if repeats else set()
            own = loops[node] = set[Symbol]().union(*(loops[x] for x in node.inputs), *(loops[x] for x in named))
            calls: list[Call] = list(self.calls_for(node))
            if isinstance(node, Carried | Tile):
                own.add(node.iteration)
                loops.update(dict.fromkeys(loop_state.symbols_of(node, node.shape), own))
            elif isinstance(node, TileLoop):
                own.discard(node.iteration)
                calls = [Loop(tuple(bodies.pop(node.iteration)), node.iteration, node.count, is_tiled=True)]
            elif isinstance(node, Repeat):
                own.discard(node.iteration)
                loops.update({y: own for x in node.carried for y in loop_state.symbols_of(x, x.last_shape)})
                results = [x for x in self.graph.users[node] if isinstance(x, ops.TupleGetItem)]
                calls = [Guarded(loop_state.calls_of(node, bodies.pop(node.iteration), results, self.views), 1)]
            loop = max(own, key=depth, default=None)
            if loop in repeats:
                branch -= self.branches[repeats[loop]] | {(repeats[loop].starts, True)}
            if isinstance(node, Measure):
                loops[node.symbol] = own
                bodies[loop].append(Define({node.symbol: self.views[node.inputs[0]]}, is_taken(branch)))
            else:
                is_guarded = branch and (loop is None or loop in repeats)
                bodies[loop] += (Guarded((call,), is_taken(branch)) if is_guarded else call for call in calls)
            if isinstance(node, Repeat):
                bodies[loop] += loop_state.last_shapes(node, is_taken(branch))
        return bodies[None]


def _same_elements(a: View, b: View) -> bool:
    return (a.storage, a.offset) == (b.storage, b.offset) and a.broadcast(a.shape) == b.broadcast(b.shape)


def plan(graph: Graph, definitions: Definitions | None = None) -> Plan:
    placer = _Placer(graph := _insert_copies(graph), Definitions(definitions or {}))
    for node in reversed(graph.nodes):
        if isinstance(node, _ASSEMBLIES):
            parts = _parts(node, placer.views.setdefault(node, View.whole(node)))
            for position, (source, part) in enumerate(parts):
                if source.shape == node.shape or not isinstance(node, Merge):
                    placer.try_to_place(source, part, placer.branches[node] | node.branch_of_operand(position))
    calls, views, outputs = placer.all_calls(), placer.views, placer.results.outputs
    deliveries = tuple(Copy(views[x], placer.arguments[x]) for x in outputs if placer.measured_in(*x.shape))
    caches = {x.capacity: CacheInfo(outputs.index(x), x.past, x.axis) for x in placer.in_place.values()}
    placer.definitions.update((x.capacity, 0) for x in outputs if isinstance(x, KVCache) and x.capacity not in caches)
    return Plan(graph.inputs, outputs, calls, views, graph.inputs, placer.definitions, deliveries, caches)
