"""Writes a plan's calls into an entry function, with their branches, loops, checks and allocations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...compat import tir
from ...ir import Dim, Symbol
from ...ir.shapes.requirements import Requirement
from ...runtime.memory import SLACK
from ...runtime.variables import CAPACITY, LEFT, NEEDS_MEMORY, OUTCOME, RIGHT, TOO_LARGE, USED
from ..schedule.calls import Assign, Call, CallPrimFunc, Define, Guarded, Loop, kernel_calls
from ..views import View
from . import stealing
from .layout import Layout
from .sizes import Sizes

_LONGEST_AXIS = 2**31 - 1


@dataclass(frozen=True)
class CallSite:
    """Holds the views and sizes that a kernel call takes, and a function that writes the call, given their values."""

    arguments: Sequence[View | Dim]
    write: Callable[[tir.Builder, list[tir.Expr]], None]


def tvm_call_site(call: CallPrimFunc, invoke: Callable[[tir.Builder, list[tir.Expr]], None]) -> CallSite:
    """Return the call site of a kernel of TVM's. `invoke` writes the call, given its tensors."""

    def write(b: tir.Builder, values: list[tir.Expr]) -> None:
        with b.when(call.has_work(values)):
            invoke(b, call.tensors_at(values))

    return CallSite(call.arguments, write)


def holds(wanted: Requirement, left: tir.Expr, right: tir.Expr) -> tir.Expr:
    if wanted.relation == "at most":
        return left <= right
    is_equal = tir.tir.EQ(left, right)
    return is_equal if wanted.relation == "equal" else tir.tir.Or(is_equal, tir.tir.EQ(left, tir.index(1)))


@dataclass
class CallWriter:
    sizes: Sizes
    layout: Layout
    sites: Mapping[int, CallSite]  # by the `id` of each kernel call
    address: Callable[[View, tir.Expr], tir.Expr]  # given the iteration at which this thread's tiles start
    later_requirements: Sequence[Requirement]
    on_gpu: bool
    parallel_tiles: bool

    def __post_init__(self) -> None:
        self.b = self.sizes.b

    def prepare(self, call: Call) -> None:
        """Evaluate what the call needs of the inputs' shapes, where later calls can use that too."""
        for x in (x for own in kernel_calls([call]) for x in self.sites[id(own)].arguments):
            needed = (x.byte_offset, self.layout.offsets.get(x.storage, 0)) if isinstance(x, View) else (x,)
            for dim in needed:
                self.sizes.prepare(dim)

    @contextlib.contextmanager
    def _when(self, flag: Dim = 1, may_overflow: bool = False) -> Iterator[None]:
        """Open a block that runs if `flag` is 1, and nothing has failed."""
        b, sizes = self.b, self.sizes
        with b.when(sizes.is_running), sizes.scope(may_overflow), b.when(flag == 1 or sizes(flag) > tir.index(0)):
            yield

    def _stop_unless(self, condition: tir.Expr, values: Mapping[Symbol, tir.Expr | int]) -> None:
        with self.b.when(tir.tir.And(self.sizes.is_running, tir.tir.Not(condition))):
            for variable, value in values.items():
                self.sizes.set(variable, value)

    def _stop_unless_it_fits(self, used: tir.Expr) -> None:
        self._stop_unless(tir.as_index(used + SLACK) <= self.sizes(CAPACITY), {OUTCOME: NEEDS_MEMORY})

    def _assign(self, call: Assign) -> None:
        with self._when(may_overflow=True):
            values = {variable: self.sizes(dim) for variable, dim in call.values.items()}
            for variable, value in values.items():
                self.sizes.set(variable, value)
            if USED in values:
                self._stop_unless_it_fits(values[USED])

    def _define(self, call: Define) -> None:
        with self._when(call.when):
            for variable, value in call.values.items():
                if isinstance(value, View):
                    self.sizes.read(self.address(value, 0), [variable], self.on_gpu)
                    self._stop_unless(
                        (length := self.sizes(variable)) <= tir.index(_LONGEST_AXIS), {OUTCOME: TOO_LARGE}
                    )
                    self.sizes.set(variable, tir.tir.Max(length, tir.index(0)))
                else:
                    self.sizes.set(variable, self.sizes(value))
        with self._when(may_overflow=True):
            for wanted in self.layout.checks.get(call, ()):
                left, right = (tir.as_index(self.sizes(x)) for x in (wanted.left, wanted.right))
                number = self.later_requirements.index(wanted) + 1
                self._stop_unless(holds(wanted, left, right), {LEFT: left, RIGHT: right, OUTCOME: number})
            if slots := self.layout.allocations.get(call):
                used = self.sizes(USED)
                for offset, size in slots.items():
                    self.sizes.set(offset, used)
                    used = self.b.hidden(used + self.sizes(size))
                self.sizes.set(USED, used)
                self._stop_unless_it_fits(used)

    def _loop(self, loop: Loop) -> None:
        b, count = self.b, self.sizes(loop.count)
        if loop.goes_on:
            b.store(goes_on := b.local("int64", 1), 0, tir.as_index(count))
            with b.while_loop(tir.tir.And(tir.load(goes_on, 0) > tir.index(0), self.sizes.is_running)):
                for call in loop.calls:
                    self.write(call)
                with self.sizes.scope():
                    b.store(goes_on, 0, self.sizes(loop.goes_on))
            return
        is_parallel = loop.is_tiled and self.parallel_tiles
        with contextlib.ExitStack() as stack:
            if is_parallel and isinstance(loop.count, int):
                thread = stack.enter_context(stealing.each_thread(b, loop.count, loop.count))
                start, iteration = thread.start, stack.enter_context(thread.tasks())
            else:
                start, iteration = 0, stack.enter_context(b.loop(count))
            self.sizes.bind(loop.iteration, b.hidden(iteration))
            for call in loop.calls:
                self.write(call, start)

    def write(self, call: Call, first_tile: tir.Expr = 0) -> None:
        match call:
            case Assign():
                self._assign(call)
            case Define():
                self._define(call)
            case Guarded():
                with self._when(call.when):
                    for inner in call.calls:
                        self.write(inner)
            case Loop():
                with self._when():
                    self._loop(call)
            case _:
                site = self.sites[id(call)]
                with self._when():
                    values = (
                        self.address(x, first_tile) if isinstance(x, View) else self.sizes(x) for x in site.arguments
                    )
                    site.write(self.b, list(values))
