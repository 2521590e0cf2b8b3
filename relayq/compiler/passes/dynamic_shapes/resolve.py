"""Gives every tensor a shape in the graph's symbols, and lists what those must meet at run time.

A symbol is a dimension of an input, a length or a condition that a `Measure` finds in the data, or an abbreviation.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ....dialects import dialect
from ....dialects.dynamic_ops import with_shape_ops
from ....ir import Dim, Graph, Mismatch, Node, Shape, Symbol, TupleType, dims, ops, traits
from ....ir.branches import branches_of
from ....ir.graph import topological
from ....ir.loops import While
from ....ir.node import Branch
from ....ir.shapes.definitions import Definitions
from ....ir.shapes.requirements import Requirement
from ....ir.types import symbols_of
from ....runtime.variables import RUN_NUMBER
from .constraints import Constraints
from .loops import LoopBody
from .nodes import Carried, Measure, Merge, Repeat
from .sampling import samples_of
from .values import Values

# Up to this size, computing both branches of an `if` takes less time than finding out which is needed.
_FEW_ELEMENTS = 4096


@dataclass(frozen=True)
class Resolved:
    graph: Graph  # whose first outputs are each `Measure` outside a loop
    requirements: tuple[Requirement, ...] = ()
    definitions: Definitions = field(default_factory=Definitions)


@dataclass
class _Learned:
    """Holds what each pass over a graph hands to the next."""

    sizes: Constraints = field(default_factory=Constraints)
    bodies: dict[Node, LoopBody | Mismatch] = field(default_factory=dict)
    changing: set[tuple[Node, int, int]] = field(default_factory=set)  # a loop, a part of its state, and an axis


def _real_conditions(branches: Mapping[Node, Branch]) -> set[Node | Dim]:
    """Return the conditions of the `if`s that must compute only one of their branches."""
    found: set[Node | Dim] = set()
    for node, branch in branches.items():
        is_cheap = isinstance(node, ops.Op) and node.is_static and node.size <= _FEW_ELEMENTS and not node.is_a_layer
        if not (node.is_leaf or is_cheap):
            found.update(condition for condition, _ in branch)
            found.update(node.inputs[:1] if isinstance(node, ops.If) else ())
    return found


class _Resolver:
    """Makes one pass over the graph. If that solves for a symbol, the next pass starts from the solution."""

    def __init__(self, graph: Graph, learned: _Learned) -> None:
        self.graph, self.learned, self.sizes, self.values = graph, learned, learned.sizes, Values()
        self.changed: set[tuple[Node, int, int]] = set()  # the axes that were wrongly taken to keep their lengths
        self._new: dict[Node, Node] = {}
        self._conditions: dict[Node | Dim, Dim] = {}  # of the real branches
        self._renamed: dict[tuple[Node, Shape], Node] = {}
        self._measures: list[Node] = []  # of the loop that is being read, or else of the graph
        self._after_loops: dict[tuple[Node, int], Dim] = {}  # the parts of a loop's last state that are known
        self._depth = 0

    def _measured(self, key: Hashable, scalar: Node) -> Symbol:
        """Return a symbol for the value of a scalar. One that is negative counts as 0."""
        symbol = self.sizes.from_data(key, 1 if scalar.dtype == "bool" else None)
        value = ops.reshape(ops.cast(scalar, "int64"), ())
        self._measures.append(Measure((value,), symbol=symbol, branch=self.sizes.branch))
        return symbol

    def _flag(self, key: Hashable, old: Node) -> Dim:
        if known := self.values.integers(old):
            return self.sizes.latest(known[0])
        return self._measured(key, ops.cast(self._new[old], "bool"))

    def _matched(self, node: Node, inputs: list[Node]) -> list[Node]:
        axes = range(-max((x.rank for x in inputs), default=0), 0)
        match node:
            case ops.Elementwise() | ops.Opaque():
                self.sizes.broadcast(inputs, axes, node)
            case ops.Normalization():
                self.sizes.broadcast(inputs, axes[-1:], node)
            case ops.Concatenate():
                self.sizes.alike(inputs, [[axis] * len(inputs) for axis in axes if axis != axes[node.axis]], node)
            case ops.BatchMatmul():
                self.sizes.broadcast(inputs, axes[:-2], node)
                self.sizes.alike(inputs, [[-1, -2]], node)
            case ops.Dense():
                self.sizes.alike(inputs, [[-1, -1]], node)
            case ops.Conv():
                (batch, channels, *plane), wanted = inputs[0].shape, node.groups * inputs[1].dims[1]
                inputs[0] = ops.broadcast_to(inputs[0], (batch, self.sizes.equal(channels, wanted, node), *plane))
        return inputs

    def _lengths(self, node: ops.DynamicShapeOp, vector: Node) -> list[Dim]:
        """Return the values of the op's last operand, and measure those that depend on data."""
        entries = np.broadcast_to(self.values[node.inputs[-1]], vector.dims).tolist()
        return [
            self._measured((node, axis), ops.slice_axis(vector, 0, range(axis, axis + 1))) if entry is None else entry
            for axis, entry in enumerate(entries)
        ]

    def _sized(self, node: ops.DynamicShapeOp, inputs: Sequence[Node]) -> Node:
        data, given = inputs[0], self._lengths(node, inputs[-1])
        if isinstance(node, ops.DynamicBroadcast):
            for old, new in zip(data.shape[::-1], given[::-1], strict=False):
                self.sizes.note_broadcast(self.sizes.latest(new), old, node)
        for dim in (shape := tuple(map(self.sizes.as_length, given))):
            self.sizes.require(0, "at most", dim, node)
        if isinstance(node, ops.Arange):
            self.values.progressions[node] = 0, 1
            return ops.count(0, *shape)
        return self._view(node, data, shape)

    def _view(self, node: Node, data: Node, shape: Shape) -> Node:
        if isinstance(node, ops.DynamicReshape | ops.Reshape | ops.Unflatten):
            self.sizes.same_size(data.shape, shape, node)
            return ops.reshape(data, shape)
        return ops.broadcast_to(self.sizes.fitted(data, shape[len(shape) - data.rank :], node), shape)

    def _slice(self, node: Node, data: Node, axis: int, span: ops.Span) -> Node:
        span = ops.Span(self.sizes.latest(span.start), span.length, span.step)
        is_filled, last = dims.combine("min", span.length, 1), span.start + (span.length - 1) * span.step
        low, high = (span.start, last) if span.step >= 0 else (last, span.start)
        self.sizes.require(0, "at most", low * is_filled, node)
        self.sizes.require((high + 1) * is_filled, "at most", data.shape[axis], node)
        if isinstance(span.start, int) and isinstance(span.length, int) and span.step:
            return ops.slice_axis(data, axis, range(span.start, span.start + span.length * span.step, span.step))
        return ops.slice_axis(data, axis, span)

    def _stays_within(self, span: ops.Span, length: Dim) -> bool:
        given = (self.sizes.definitions.expanded(self.sizes.latest(x)) for x in (span.start, span.length, length))
        first, count, whole = samples_of(list(given))
        ends = np.stack([first, first + (count - 1) * span.step])
        return bool(((ends >= 0) & (ends < whole))[:, (count > 0) & (whole > 0)].all())

    def _take(self, node: ops.Take, data: Node, indices: Node) -> Node:
        length, entries = data.shape[node.axis], self.values.integers(node.inputs[1])
        if progression := self.values.progressions.get(node.inputs[1]):
            # Past the end of a table is an error. On a dynamic axis, a model may count on the op's clipping.
            span = ops.Span(progression[0], indices.shape[0], progression[1])
            if isinstance(length, int) or self._stays_within(span, length):
                return self._slice(node, data, node.axis, span)
        if entries and len(entries) == 1 and not (indices.is_const and isinstance(length, int)):
            # The op clips.
            place = dims.combine("max", entries[0], 0) if indices.is_const else entries[0]
            sliced = self._slice(node, data, node.axis, ops.Span(place, 1))
            return ops.reshape(sliced, node.with_inputs([data, indices]).shape)
        if not isinstance(length, int):
            least = int(indices.value.max(initial=-1)) + 1 if indices.is_const else 1
            self.sizes.require(least * dims.combine("min", dims.product(indices.shape), 1), "at most", length, node)
        return node.with_inputs([data, indices])

    def _opaque(self, node: ops.Opaque, inputs: list[Node]) -> Node | Mismatch:
        if node.is_static and all(x.is_static for x in inputs):
            return node.with_inputs(inputs)
        if isinstance(declared := dialect.result_type(node, inputs), Mismatch):
            return declared
        new = replace(node, inputs=tuple(inputs), declared=declared)
        if not symbols_of(new.type) <= symbols_of(ops.Tuple(tuple(inputs)).type):
            return Mismatch(f"{node.op_name}, whose shape TVM can't tell before it has run")
        best = ops.get_item(new, 0) if isinstance(new.type, TupleType) else new
        for length, available in zip(best.shape, inputs[0].shape, strict=True) if node.op_name == "topk" else ():
            self.sizes.require(length, "at most", available, node)
        return new

    def _merged(self, node: ops.If, then: Node, otherwise: Node) -> Node:
        condition, shape = self._conditions[node.inputs[0]], list[Dim]()
        sides = [self.sizes.branch | {(condition, side)} for side in (True, False)]
        for pair in zip(then.shape, otherwise.shape, strict=True):
            a, b = map(self.sizes.latest, pair)
            wanted = list(map(self.sizes.latest, pair, sides))
            alike = (x for x in (a, b) if all(map(dims.are_equal, (self.sizes.latest(x, y) for y in sides), wanted)))
            chosen = dims.Binary("+", *(dims.Binary("*", *x) for x in ((condition, a), (1 - condition, b))))
            shape.append(self.sizes.abbreviated(chosen) if (same := next(alike, None)) is None else same)
        return Merge((then, otherwise), condition=condition, out_shape=tuple(shape), name=node.name)

    def _count(self, node: Node, loop: LoopBody, starts: Dim) -> Dim | Mismatch | None:
        """Return the number of iterations, if that is known before the first."""
        state = loop.graph.inputs[: len(loop.graph.outputs)]
        if loop.limit is None or not set(state).isdisjoint(topological([loop.limit])):
            return None
        if mismatch := self.walk(loop.graph.with_outputs([loop.limit])):
            return mismatch
        match [self.values.integers(x) for x in (loop.limit, node.inputs[1])]:
            case [[count], [0]] if dims.are_equal(starts, dims.one_if_less(0, count := self.sizes.latest(count))):
                return dims.combine("max", count, 0)
        return None

    def _carried(self, node: Node, position: int, first: Node, iteration: Symbol) -> Carried:
        shapes = (
            tuple(
                self.sizes.from_data((*key, when)) if (key := (node, position, axis)) in self.learned.changing else dim
                for axis, dim in enumerate(first.shape)
            )
            for when in ("during", "after")
        )
        return Carried(
            (first,), iteration=iteration, position=position, out_shape=next(shapes), last_shape=next(shapes)
        )

    def _following(self, node: Node, old: Carried, new: Node) -> Node:
        """Return the next value of a part of the state, with that part's names for the axes that keep their lengths."""
        kept = [axis for axis in range(old.rank) if axis not in old.changing_axes]
        changed = {axis for axis in kept if not dims.are_equal(*(self.sizes.latest(x.shape[axis]) for x in (old, new)))}
        self.changed.update((node, old.position, axis) for axis in changed)
        shape = [old.shape[axis] if axis in kept else dim for axis, dim in enumerate(new.shape)]
        return old if changed else ops.broadcast_to(new, shape)

    def _loop(self, node: While, inputs: list[Node]) -> Node | Mismatch:
        if node not in self.learned.bodies:
            self.learned.bodies[node] = LoopBody.of(node)
        if isinstance(loop := self.learned.bodies[node], Mismatch):
            return loop
        body, size, iteration = loop.graph, len(loop.graph.outputs), Symbol()
        for inner, outer, new in zip(body.inputs[size:], node.inputs[size:], inputs[size:], strict=False):
            self._new[inner] = new
            if self.values.integers(outer):
                self.values[inner] = self.values[outer]
        if (starts := self._flag((node, "starts"), node.inputs[0])) == 0:
            return ops.Tuple(tuple(inputs[:size]))
        if isinstance(count := self._count(node, loop, starts), Mismatch):
            return count
        stacked = [n for n in loop.items if count is not None and (node, n, 0) not in self.learned.changing]
        self.learned.changing.update((node, n, 0) for n in loop.items if n not in stacked)
        carried = {n: self._carried(node, n, inputs[n], iteration) for n in range(1, size) if n not in stacked}
        carried.update((n, replace(carried[n], appends=True)) for n in loop.items if n in carried)
        self._new.update({body.inputs[0]: ops.const(True), **{body.inputs[n]: x for n, x in carried.items()}})
        results = [loop.items.get(n, body.outputs[n]) for n in (*carried, *stacked)]

        outside = self.sizes.branch, self._measures, self._depth
        self.sizes.branch, self._measures, self._depth = outside[0] | {(starts, True)} - {(1, True)}, [], outside[2] + 1
        if mismatch := self.walk(body.with_outputs([*results, *body.outputs[: count is None]])):
            return mismatch
        following = [
            self._following(node, old, self._new[x]) for old, x in zip(carried.values(), results, strict=False)
        ]
        if count is None:
            self._measured((node, "goes on"), self._new[body.outputs[0]])
        items, measures = [self._new[loop.items[n]] for n in stacked], self._measures
        self.sizes.branch, self._measures, self._depth = outside
        own = {x.symbol for x in measures if isinstance(x, Measure)}
        own.update(x.shape[axis] for x in carried.values() for axis in x.changing_axes)  # type: ignore[misc]
        self.changed.update(
            (node, n, 0) for n, x in zip(stacked, items, strict=True) if own & self.sizes.definitions.symbols(*x.shape)
        )

        repeat = Repeat(
            (*carried.values(), *measures, *following, *items),
            iteration=iteration,
            starts=starts,
            count=count,
            kept=len(carried),
            measures=len(measures),
            depth=self._depth,
        )
        last = {n: ops.get_item(repeat, index) for index, n in enumerate((*carried, *stacked))}
        for n in stacked:
            last[n] = ops.concatenate([inputs[n], ops.reshape(last[n], [dims.product(last[n].shape)])], 0)
        if own:
            # This keeps the loop in its place among the measures, even if nothing but a shape of it is read.
            self._after_loops[node, 1] = self._measured((node, "count"), last[1])
        if count is not None:
            self._after_loops[node, 1] = count
            for n in (n for n, x in carried.items() if not x.rank and n != 1):
                if (same := self.values.integers(body.outputs[n])) and not own & self.sizes.definitions.symbols(*same):
                    self._after_loops[node, n] = same[0]
        return ops.Tuple((ops.const(False), *(last[n] for n in range(1, size))))

    def _rebuilt(self, node: Node, inputs: list[Node]) -> Node | Mismatch:
        match node:
            case ops.ShapeOf():
                self.values[node] = np.array(inputs[0].shape, object)
                return node.with_inputs(inputs)
            case ops.DynamicShapeOp():
                return self._sized(node, inputs)
            case ops.RunNumber():
                return ops.value_of(RUN_NUMBER)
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
            case While():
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

    def _operand(self, old: Node) -> Node:
        """Return the new node for `old`, with its shape in the symbols of the branch that reads it."""
        new = self._new[old]
        if not new.is_tensor or (shape := tuple(map(self.sizes.latest, new.shape))) == new.shape:
            return new
        rename = ops.broadcast_to if isinstance(new, ops.View) and not isinstance(new, ops.Reshape) else ops.reshape
        return self._renamed.setdefault((new, shape), rename(new, shape))

    def walk(self, graph: Graph) -> Mismatch | None:
        """Resolve the nodes that the graph's outputs need, within the present branch."""
        branches, around = branches_of(graph), self.sizes.branch
        real = _real_conditions(branches)
        for given in (x for x in graph.inputs if x in real and x not in self._conditions):
            self._conditions[given] = self._flag((given, "condition"), given)
        for node in topological(graph.outputs, stop=self._new.__contains__):
            # A condition has no value only if it lies in a branch that is never taken.
            own = {(self._conditions.get(x, int(not side)), side) for x, side in branches[node] if x in real}
            if not node.is_leaf and any(flag == (not side) for flag, side in own):
                continue
            self.sizes.branch = around | {(flag, side) for flag, side in own if not isinstance(flag, int)}
            if isinstance(flag := self._conditions.get(node.inputs[0]) if isinstance(node, ops.If) else None, int):
                self._new[node], self.values[node] = self._new[x := node.inputs[2 - flag]], self.values[x]
            elif isinstance(node, ops.If) and flag is not None:
                self._new[node] = self._merged(node, *(self._new[x] for x in node.inputs[1:]))
            elif node.is_leaf:
                self._new[node] = node
            elif isinstance(new := self._visit(node, list(map(self._operand, node.inputs))), Mismatch):
                return new
            else:
                self._new[node] = new
            if node in real:
                self._conditions[node] = self._flag((node, "condition"), node)
        self.sizes.branch = around
        return None

    def run(self) -> Graph | Mismatch:
        inputs = {x: ops.var(x.name, tuple(map(self.sizes.latest, x.shape)), x.dtype) for x in self.graph.inputs}
        self._new.update(inputs)
        if mismatch := self.walk(self.graph):
            return mismatch
        outputs = (*self._measures, *(self._new[x] for x in self.graph.outputs))
        return replace(self.graph, inputs=tuple(inputs.values()), outputs=outputs)


def resolve(graph: Graph) -> Resolved | Mismatch:
    """Resolve a graph, unless it has an op or an input that only TVM's virtual machine can take."""
    if isinstance(converted := with_shape_ops(graph), Mismatch):
        return converted
    if all(x.is_static and not isinstance(x, ops.If | While | ops.RunNumber) for x in converted.nodes):
        return Resolved(converted)
    learned, stated = _Learned(), {dim for x in graph.inputs for dim in x.shape}
    if not all(symbol in stated for dim in stated for symbol in dims.symbols(dim)):
        return Mismatch("a dimension that no input states by itself")
    while True:
        known, learned.sizes.requirements = len(learned.sizes.equations), []
        if isinstance(resolved := (resolver := _Resolver(converted, learned)).run(), Mismatch):
            return resolved
        if len(learned.sizes.equations) == known:
            if not resolver.changed:
                break
            learned.changing |= resolver.changed
    needed = dict.fromkeys([*learned.sizes.for_equations, *learned.sizes.requirements])
    return Resolved(resolved, tuple(needed), learned.sizes.definitions)
