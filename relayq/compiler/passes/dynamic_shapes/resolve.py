"""Gives every tensor a shape in the inputs' dynamic dimensions, and lists what those must meet at run time.

Where two dynamic dimensions meet in a broadcast, they are taken to be equal, so that no kernel has to ask.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ....dialects import dialect
from ....dialects.dynamic_ops import with_shape_ops
from ....ir import Dim, Graph, Mismatch, Node, Shape, Symbol, TupleType, dims, ops, traits
from ....ir.shapes.requirements import Relation, Requirement
from ....ir.types import symbols_of
from .constraints import Constraints
from .loops import NOT_COUNTED, Carried, CountedLoop, repeated
from .values import Values


def _unknown_shape(node: Node) -> Mismatch:
    return Mismatch(f"{node.op_name.removeprefix('relayq.')}, whose shape is known only at run time")


class _Resolver:
    """Makes one pass over the graph. If that solves for a symbol, the next pass starts from the solution."""

    def __init__(self, graph: Graph, constraints: Constraints) -> None:
        self.graph, self.sizes = graph, constraints
        self._after_loops: dict[tuple[Node, int], Dim] = {}  # the parts of a loop's last state that are known
        self._iterations: Dim = 1  # of the loop that is being read
        self.values = Values(lambda dim, node: self.sizes.require(0, "assumed", dim, node))
        self.symbols = {dim for x in graph.inputs for dim in x.shape if isinstance(dim, Symbol)}

    def _matched(self, node: Node, inputs: list[Node]) -> list[Node]:
        rank, count = max(x.rank for x in inputs), len(inputs)
        axes = [[axis] * count for axis in range(-rank, 0)]
        match node:
            case ops.Elementwise() | ops.Opaque():
                self.sizes.alike(inputs, axes, "broadcast", node)
            case ops.Normalization():
                self.sizes.alike(inputs, axes[-1:], "broadcast", node)
            case ops.Concatenate():
                self.sizes.alike(inputs, axes[: node.axis] + axes[node.axis + 1 :], "equal", node)
            case ops.BatchMatmul():
                self.sizes.alike(inputs, axes[:-2], "broadcast", node)
                self.sizes.alike(inputs, [[-1, -2]], "equal", node)
            case ops.Dense():
                self.sizes.alike(inputs, axes[-1:], "equal", node)
            case ops.Conv():
                (batch, channels, *plane), wanted = inputs[0].shape, node.groups * inputs[1].dims[1]
                inputs[0] = ops.broadcast_to(
                    inputs[0], (batch, self.sizes.common(channels, wanted, "equal", node), *plane)
                )
        return inputs

    def _sized(self, node: ops.DynamicShapeOp, data: Node) -> Node | Mismatch:
        if (shape := self.values.integers(node.inputs[-1])) is None:
            return _unknown_shape(node)
        for dim in shape:
            self.sizes.require(0, "at most", dim, node)
        if isinstance(node, ops.Arange):
            self.values.progressions[node] = 0, 1
        return self._view(node, data, tuple(shape))

    def _view(self, node: Node, data: Node, shape: Shape) -> Node:
        if isinstance(node, ops.DynamicReshape | ops.Reshape | ops.Unflatten):
            self.sizes.same_size(data.shape, shape, node)
            return ops.reshape(data, shape)
        if isinstance(node, ops.Arange):
            return ops.count(0, *shape)
        for old, new in zip(data.shape[::-1], shape[::-1], strict=False):
            # The larger of two symbols is an importer's way to say that they broadcast.
            if old in (both := dims.symbols(new)) and len(both) == 2 and new == dims.combine("max", *both):
                self.sizes.common(both[0], both[1], "broadcast", node)
            elif old != 1:
                self.sizes.common(old, new, "broadcast", node)
        return ops.broadcast_to(data, shape)

    def _slice(self, node: Node, data: Node, axis: int, span: ops.Span, relation: Relation = "at most") -> Node:
        is_filled, last = dims.combine("min", span.length, 1), span.start + (span.length - 1) * span.step
        low, high = (span.start, last) if span.step >= 0 else (last, span.start)
        self.sizes.require(0, relation, low * is_filled, node)
        self.sizes.require((high + 1) * is_filled, relation, data.shape[axis], node)
        if isinstance(span.start, int) and isinstance(span.length, int) and span.step:
            return ops.slice_axis(data, axis, range(span.start, span.start + span.length * span.step, span.step))
        return ops.slice_axis(data, axis, span)

    def _take(self, node: ops.Take, data: Node, indices: Node) -> Node:
        length, entries = data.shape[node.axis], self.values.integers(node.inputs[1])
        if progression := self.values.progressions.get(node.inputs[1]):
            # Past the end of a table is an error. On a dynamic axis, a model may count on the op's clipping.
            span = ops.Span(progression[0], indices.shape[0], progression[1])
            return self._slice(node, data, node.axis, span, "at most" if isinstance(length, int) else "assumed")
        if entries and len(entries) == 1 and not (indices.is_const and isinstance(length, int)):
            # The op clips.
            place = dims.combine("max", entries[0], 0) if indices.is_const else entries[0]
            sliced = self._slice(node, data, node.axis, ops.Span(place, 1))
            return ops.reshape(sliced, node.with_inputs([data, indices]).shape)
        if not isinstance(length, int):
            least = int(indices.value.max(initial=-1)) + 1 if indices.is_const else 1
            lookups = dims.product((self._iterations, *indices.shape))
            self.sizes.require(least * dims.combine("min", lookups, 1), "at most", length, node)
        return node.with_inputs([data, indices])

    def _opaque(self, node: ops.Opaque, inputs: list[Node]) -> Node | Mismatch:
        if node.is_static and all(x.is_static for x in inputs):
            return node.with_inputs(inputs)
        if isinstance(declared := dialect.result_type(node, inputs), Mismatch):
            return declared
        new = replace(node, inputs=tuple(inputs), declared=declared)
        if not symbols_of(new.type) <= self.symbols:
            return _unknown_shape(node)
        best = ops.get_item(new, 0) if isinstance(new.type, TupleType) else new
        for length, available in zip(best.shape, inputs[0].shape, strict=True) if node.op_name == "topk" else ():
            self.sizes.require(length, "at most", available, node)
        return new

    def _count(self, node: Node, loop: CountedLoop, operands: dict[Node, Node]) -> Dim | Mismatch:
        limit = loop.body.with_outputs([loop.limit])
        if isinstance(visited := limit.try_rewrite(self._visit, replacing=operands), Mismatch):
            return visited
        known = [self.values.integers(x) for x in (loop.limit, *node.inputs[:2])]
        match known:
            case [[count], [starts], [0]] if dims.are_equal(starts, dims.one_if_less(0, count)):
                return dims.combine("max", count, 0)
        return NOT_COUNTED

    def _loop(self, node: ops.LoopCall, inputs: list[Node]) -> Node | Mismatch:
        if self._iterations != 1:
            return Mismatch("a loop within a loop")
        if isinstance(loop := CountedLoop.of(node, self.graph), Mismatch):
            return loop
        body, size, iteration = loop.body, len(loop.body.outputs), Symbol()
        carried = {
            n: Carried((inputs[n],), iteration=iteration, position=n) for n in range(1, size) if n not in loop.items
        }
        operands = {x: carried.get(n, inputs[n]) for n, x in enumerate(body.inputs)}
        for inner, outer in zip(body.inputs[size:], node.inputs[size:], strict=False):
            if self.values.integers(outer):
                self.values[inner] = self.values[outer]
        if isinstance(count := self._count(node, loop, operands), Mismatch):
            return count
        self._iterations = count
        wanted = body.with_outputs([*(body.outputs[n] for n in carried), *loop.items.values()])
        if isinstance(resolved := wanted.try_rewrite(self._visit, replacing=operands), Mismatch):
            return resolved
        results, self._iterations = list(resolved.outputs), 1
        for place, (n, old) in enumerate(carried.items()):
            for before, after in zip(old.shape, results[place].shape, strict=True):
                ends = self.sizes.latest(before), self.sizes.latest(after)
                if not (dims.are_equal(*ends) or all(isinstance(dim, Symbol) for dim in ends)):
                    return Mismatch("a loop whose state changes its shape")
                self.sizes.common(before, after, "equal", node)
            results[place] = ops.broadcast_to(results[place], old.shape)
            if not old.rank and (same := self.values.integers(body.outputs[n])):
                self._after_loops[node, n] = same[0]
        self._after_loops[node, 1] = count
        finished = repeated(list(carried.values()), results[: len(carried)], results[len(carried) :], count)
        if isinstance(finished, Mismatch):
            return finished
        last = dict(zip((*carried, *loop.items), finished, strict=True))
        last.update((n, ops.concatenate([inputs[n], last[n]], 0)) for n in loop.items)
        return ops.Tuple((ops.const(False), *(last[n] for n in range(1, size))))

    def _rebuilt(self, node: Node, inputs: list[Node]) -> Node | Mismatch:
        match node:
            case ops.ShapeOf():
                self.values[node] = np.array(inputs[0].shape, object)
                return node.with_inputs(inputs)
            case ops.DynamicShapeOp():
                return self._sized(node, inputs[0])
            case ops.Unflatten():
                return self._view(node, inputs[0], (*inputs[1].shape[:-1], node.shape[-1]))
            case ops.Reshape():
                rest = dims.quotient(dims.product(inputs[0].shape), dims.product(x for x in node.newshape if x != -1))
                return self._view(node, inputs[0], tuple(rest if dim == -1 else dim for dim in node.newshape))
            case ops.BroadcastTo():
                return self._view(node, inputs[0], node.out_shape)
            case ops.StridedSlice():
                for axis, part in enumerate(node.ranges):
                    self.sizes.require(
                        max(part) + 1 if isinstance(part, range) and part else 0, "at most", inputs[0].shape[axis], node
                    )
            case ops.Take():
                return self._take(node, *inputs)
            case ops.If():
                if (chosen := self.values.integers(node.inputs[0])) in ([0], [1]):
                    return inputs[1 if chosen == [1] else 2]
                if not all(map(dims.are_equal, *(map(self.sizes.latest, x.shape) for x in inputs[1:]))):
                    return Mismatch("an if whose branches differ in shape")
                return node.with_inputs([*inputs[:2], ops.broadcast_to(inputs[2], inputs[1].shape)])
            case ops.LoopCall():
                return self._loop(node, inputs)
            case ops.TupleGetItem() if (node.inputs[0], node.index) in self._after_loops:
                self.values[node] = np.array(self._after_loops[node.inputs[0], node.index], object)
            case ops.Opaque():
                return self._opaque(
                    node, self._matched(node, inputs) if node.op_name in traits.BROADCASTING else inputs
                )
        new = node.with_inputs(self._matched(node, inputs) if isinstance(node, ops.Op) else inputs)
        if isinstance(new, ops.Window):
            self._require_window_fits(new)
        return new

    def _require_window_fits(self, window: ops.Window) -> None:
        """Require at least one window on each axis, unless the axis or the input that it comes from is empty."""
        data = window.inputs[0]
        unpadded = data.inputs[0] if isinstance(data, ops.Pad) else data
        for length, count in zip(unpadded.shape[2:], window.shape[2:], strict=True):
            for symbol in dims.symbols(count):
                length = dims.combine("min", length, symbol)
            if not isinstance(count, int):
                self.sizes.require(dims.combine("min", length, 1), "at most", count, window)

    def _visit(self, node: Node, inputs: list[Node]) -> Node | Mismatch:
        try:
            new = self._rebuilt(node, inputs)
        except ValueError as error:
            return Mismatch(f"{node.name or node.op_name!r}, where for some shapes {error}")
        if isinstance(new, Mismatch):
            return new
        if new.is_const:
            self.values[node] = self.values[new]
        if not new.is_tensor or new.is_const:
            return new
        self.values.follow(node, new, inputs)
        if not (new.is_static and (entries := self.values.integers(node))):
            return new
        parts = [ops.count(entry, 1) for entry in entries]
        return ops.cast(ops.reshape(ops.concatenate(parts, 0), new.shape), new.dtype)

    def run(self) -> Graph | Mismatch:
        inputs = {x: ops.var(x.name, tuple(map(self.sizes.latest, x.shape)), x.dtype) for x in self.graph.inputs}
        graph = self.graph.try_rewrite(self._visit, replacing=inputs)
        return graph if isinstance(graph, Mismatch) else replace(graph, inputs=tuple(inputs.values()))


def resolve(graph: Graph) -> tuple[Graph, tuple[Requirement, ...]] | Mismatch:
    """Return the resolved graph and its requirements, unless a shape doesn't follow from the inputs' shapes."""
    if isinstance(converted := with_shape_ops(graph), Mismatch):
        return converted
    if all(x.is_static for x in graph.inputs):
        return converted, ()
    found, stated = Constraints(), {dim for x in graph.inputs for dim in x.shape}
    if not all(symbol in stated for dim in stated for symbol in dims.symbols(dim)):
        return Mismatch("a dimension that no input states by itself")
    while True:
        known, found.requirements = len(found.equations), []
        if isinstance(resolved := _Resolver(converted, found).run(), Mismatch):
            return resolved
        if len(found.equations) == known:
            break
    needed = tuple(dict.fromkeys([*found.for_equations, *found.requirements]))
    # Both branches are computed, and the one that isn't taken may be the one that can't be.
    has_branches = any(isinstance(node, ops.If) for node in resolved.nodes)
    return resolved, tuple(replace(x, is_certain=False) for x in needed) if has_branches else needed
