"""Lists the calls that start a loop's state, and that hand it from each iteration to the next.

A part of the state that changes its shape moves to twice the room whenever it outgrows its place in the arena.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir import Dim, Node, Shape, Symbol, dims, ops
from ...runtime.variables import USED
from ..passes.dynamic_shapes.nodes import Carried, Repeat
from ..passes.empty import is_always_empty
from ..views import View, contiguous_strides
from .calls import Assign, Call, Copy, Define, Guarded, Loop, nested
from .memory import aligned_dim


def symbols_of(part: Node, shape: Shape) -> list[Symbol]:
    """Return the symbols that `shape` has on the axes that iterations change."""
    axes = part.changing_axes if isinstance(part, Carried) else ()
    return [dim for axis in axes if isinstance(dim := shape[axis], Symbol)]


def view_of(part: Carried) -> View:
    view = View.whole(part)
    view.storage.place = Symbol() if part.changing_axes else None
    return view


def _with_shape(view: View, shape: Shape) -> View:
    return replace(view, shape=shape, strides=contiguous_strides(shape))


class _State:
    def __init__(self, loop: Repeat, views: dict[Node, View]) -> None:
        self.parts, self.views = loop.carried, views
        self.capacities = {part: Symbol() for part in self.parts if part.changing_axes}
        self.kept = Symbol()  # the bytes of the arena that outlast an iteration

    def _make_room(self, part: Carried, shape: Shape, keeps_values: bool) -> Guarded:
        view, capacity, old_place = self.views[part], self.capacities[part], Symbol()
        assert view.storage.place
        size = View.whole(ops.var("", shape, part.dtype)).storage.size
        end = dims.Binary("+", USED, room := aligned_dim(dims.Binary("*", size, 2)))
        move = Assign(
            {old_place: view.storage.place, view.storage.place: USED, capacity: room, USED: end, self.kept: end}
        )
        old = replace(view, storage=replace(view.storage, place=old_place))
        return Guarded((move, *[Copy(old, view)] * keeps_values), dims.one_if_less(capacity, size))

    def set_to(self, values: Sequence[Node], is_first: bool) -> Iterator[Call]:
        lengths: dict[Symbol, Dim] = {}
        for part, value in zip(self.parts, values, strict=True):
            if value is part:
                continue
            appends = part.appends and not is_first
            shape = (part.shape[0] + value.shape[0],) if appends else value.shape
            lengths.update(zip(symbols_of(part, part.shape), (shape[x] for x in part.changing_axes), strict=True))
            if part.changing_axes:
                yield self._make_room(part, shape, appends)
            target = _with_shape(self.views[part], shape)
            if not is_always_empty(value):
                yield Copy(
                    self.views[value], target.sliced([ops.Span(part.shape[0], value.shape[0])]) if appends else target
                )
        yield from [Assign(lengths)] * bool(lengths)


def calls_of(
    loop: Repeat, body: Sequence[Call], results: Sequence[ops.TupleGetItem], views: dict[Node, View]
) -> tuple[Call, ...]:
    """Return the calls of a whole loop, and give its `results` their views."""
    state, calls = _State(loop, views), list(body)
    for result in results:
        if result.index < loop.kept:
            views[result] = _with_shape(views[state.parts[result.index]], result.shape)
            continue
        # Items are stored before the state changes, as one may be that.
        item, views[result] = loop.items[result.index - loop.kept], View.whole(result)
        place = views[result].sliced([ops.Span(loop.iteration, 1), *[None] * item.rank])
        calls.append(Copy(views[item].broadcast(place.shape), place))
    calls += state.set_to(loop.following, is_first=False)
    start = list(state.set_to([x.inputs[0] for x in state.parts], is_first=True))
    if lengths := {x: x for part in state.parts for x in symbols_of(part, part.shape)}:
        start, calls = [Assign(dict.fromkeys(state.capacities.values(), 0)), *start], [Define(dict(lengths)), *calls]
    if any(isinstance(x, Define) for x in nested(calls)):
        start, calls = [*start, Assign({state.kept: USED})], [Assign({USED: state.kept}), *calls]
    if loop.count is None:
        return *start, Loop(tuple(calls), loop.iteration, loop.starts, goes_on=loop.measured[-1].symbol)
    return *start, Loop(tuple(calls), loop.iteration, loop.count)


def last_shapes(loop: Repeat, when: Dim) -> list[Define]:
    """Return what defines the lengths that the loop's state ends with, if they change."""
    pairs = (zip(symbols_of(x, x.last_shape), symbols_of(x, x.shape), strict=True) for x in loop.carried)
    values: dict[Symbol, Dim | View] = {last: now for pair in pairs for last, now in pair}
    return [Define(values, when)] if values else []
