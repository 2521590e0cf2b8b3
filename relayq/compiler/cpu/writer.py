"""A `Writer` holds the state of one kernel while it is written: its arguments, and its loops and their threads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from ...compat import PrimFunc, tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, Node, Symbol, dims
from ...ir.dims import Binary, is_multiple
from ...ir.shapes.definitions import Definitions
from ..codegen import stealing
from ..codegen.loops import KernelWriter
from ..schedule.dispatch import AnchorKernels
from ..views import View
from . import access
from .machine import Machine

# Waking the other threads and waiting for them takes about a microsecond.
PARALLEL_CYCLES = 6000
# So many tasks divide fairly evenly among any likely number of threads.
_TASKS, _TASKS_OF_A_THREAD = 48, 8
# Stealing repays its claims if each thread has so much work, and each claim is for so much.
_STEALING_CYCLES, _CYCLES_OF_A_CLAIM = 15000, 3000
# A shorter kernel gains nothing from it on a few threads, and LLVM takes a sixth longer over it.
_SHORTEST_STEALING = 128_000
# A kernel is told its partition of the work in so many parts.
PARTS = 840
_SHORT_LOOP = 32
Tasks = contextlib.AbstractContextManager[Expr]  # This is a loop, whose variable is the number of a task.


def at_most(a: Expr | int, b: Expr | int) -> Expr:
    return tir.tir.Min(tir.as_index(a), tir.as_index(b))


class FirstWeights(NamedTuple):
    """Each thread of a layer starts with `size` bytes of `view`. Those of neighbouring threads are `stride` apart."""

    view: View
    stride: int
    size: int


class Writer(KernelWriter):
    """A kernel of fixed shape has parallel loops of its own.

    Any other is called on each thread with a partition of its work, or once for all of it if there is little.
    """

    def __init__(
        self,
        machine: Machine,
        views: Mapping[Node, View],
        name_of: Callable[[PrimFunc], str],
        takes_sizes: bool = False,
    ) -> None:
        """`name_of` adds a function that the kernel calls to its module.

        If it `takes_sizes`, it reads the fixed ones from a table, and so serves tensors of many shapes.
        """
        super().__init__(tir.Builder(), views)
        self.takes_sizes, self._table = takes_sizes, list[int]()
        self._abbreviations = Definitions()
        if takes_sizes:
            self._table_argument = self.b.pointer_argument("int64")
            self.arguments.append(0)  # `all_arguments` puts the table here.
        self.machine, self.name_of = machine, name_of
        self.is_parallel = machine.threads > 1 or machine.is_elastic
        self.fewest_tasks = _TASKS if machine.is_elastic else machine.threads
        # These arguments are the start and the end of a thread's partition.
        self._partition: tuple[Expr, Expr] | None = None
        self.partition_position = -1
        self.parallel_from: dict[Dim, int] = {}  # Threads pay once one of these sizes reaches its value.
        self.sets_threads_up = False  # If so, it should be called only once on each.
        self.first_weights: FirstWeights | None = None  # A layer sets these, for the layer before it.
        self.next_weights: FirstWeights | None = None

    def size(self, dim: Dim) -> Expr | int:
        """Each use has its own place in the table, so that the code is the same whichever sizes are equal."""
        if not (self.takes_sizes and isinstance(dim, int)):
            return super().size(dim)
        self._table.append(dim)
        return tir.load(self._table_argument, len(self._table) - 1)

    def abbreviated(self, dim: Dim) -> Dim:
        """Return a symbol that stands for `dim` in this kernel. Arithmetic on a long expression is slow to simplify."""
        if not isinstance(dim, Binary):
            return dim
        self._abbreviations[symbol := Symbol(f"relayq.abbreviation{len(self._abbreviations)}")] = dim
        return symbol

    def all_arguments(self) -> list[View | Dim]:
        """Return those of the finished kernel."""
        table = [View.of_constant(np.array([*self._table, 0], "int64"))] if self.takes_sizes else []
        return [
            *table,
            *(x if isinstance(x, View) else self._abbreviations.expanded(x) for x in self.arguments[len(table) :]),
        ]

    def relies_on_multiple(self, extent: Dim, size: int) -> bool:
        """Tell whether the code may take `extent` for a multiple of `size`."""
        return size == 1 or (is_multiple(extent, size) and not self.takes_sizes)

    def own_argument(self, value: View | int) -> Expr:
        """Return a new argument for a number, or for the bytes of a constant."""
        self.arguments.append(value)
        return self.b.scalar_argument("number") if isinstance(value, int) else self.b.pointer_argument("uint8")

    def tile_start(self, tile: Expr, size: int, extent: Dim) -> Expr:
        """The last tile moves back to fit. It then repeats some work, with the same results, but needs no code."""
        start = tile * size
        return start if self.relies_on_multiple(extent, size) else at_most(start, self.size(extent) - size)

    def widths(self, extent: Dim, widest: int, *narrower: int) -> Iterator[int]:
        """Yield the largest power of two up to `widest` that fits in `extent`.

        If that is dynamic, the code is written for `widest`, for each of `narrower` and for 1, and chooses as it runs.
        """
        if isinstance(extent, int):
            yield access.floor_power_of_two(min(extent, widest))
            return
        sure, size = math.gcd(dims.known_factor(extent), widest), self.size(extent)
        choices = [sure] if sure >= self.machine.lanes else [x for x in (widest, *narrower) if sure < x <= widest]
        ordered = sorted({*choices, sure}, reverse=True)
        for wider, width in zip([0, *ordered], ordered, strict=False):
            with self.b.when(tir.tir.And(size >= width, size < wider) if wider else size >= width):
                yield width

    def _own_part(self, total: Expr, count: Dim, cycles: float) -> tuple[Expr, Expr]:
        if not self.is_parallel or self.rows:
            return 0, total
        if self._partition is None:
            self.partition_position = len(self.arguments)
            self._partition = self.b.scalar_argument("start"), self.b.scalar_argument("end")
        self.parallel_from[count] = min(math.ceil(PARALLEL_CYCLES / cycles), self.parallel_from.get(count, 2**62))
        start, end = (self.b.hidden(tir.tir.truncdiv(total * part, PARTS)) for part in self._partition)
        return start, end

    @contextlib.contextmanager
    def _partition_of(
        self, extents: Sequence[Dim], count: Dim, cycles: float
    ) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """Loop over the running thread's part of a grid. A place on the outer axes has a start and an end on the last.

        The whole takes `cycles` for each of `count` things.
        """
        b, (*outer, last) = self.b, extents
        length = tir.as_index(self.size(last))
        start, end = map(
            tir.as_index, self._own_part(b.hidden(tir.as_index(self.size(dims.product(extents)))), count, cycles)
        )
        with b.when(start < end):
            if all(extent == 1 for extent in outer):
                yield [0] * len(outer), start, end
                return
            first = b.hidden(tir.tir.truncdiv(start, length))
            with b.loop(tir.tir.truncdiv(end - 1, length) + 1 - first) as turn:
                before = b.hidden((row := b.hidden(first + turn)) * length)
                own = b.hidden(tir.tir.Max(start - before, tir.index(0))), b.hidden(at_most(end - before, length))
                yield self.unravel(row, outer), *own

    @contextlib.contextmanager
    def grid(self, extents: Sequence[Dim], count: Dim, cycles: float) -> Iterator[list[Expr]]:
        """Open nested loops, which take `cycles` for each of `count` things. If that repays it, they are parallel."""
        if self.rows:
            with self.loops(extents) as at:
                yield at
        elif isinstance(count, int) and all(isinstance(extent, int) for extent in extents):
            with self._fixed_grid(cast(Sequence[int], extents), count * cycles) as at:
                yield at
        else:
            # Short inner loops stay whole, which spares each turn its divisions.
            cut = len(extents)
            while cut > 1 and isinstance(size := dims.product(extents[cut - 1 :]), int) and size <= _SHORT_LOOP:
                cut -= 1
            with (
                self._partition_of(extents[:cut], count, cycles) as (outer, start, end),
                self.b.loop(end - start) as turn,
                self.loops(extents[cut:]) as inner,
            ):
                yield [*outer, start + turn, *inner]

    @contextlib.contextmanager
    def _fixed_grid(self, extents: Sequence[int], cycles: float) -> Iterator[list[Expr]]:
        """As many outer loops are parallel as it takes to balance the threads."""
        threads, fused = self.machine.threads, 0
        while self.is_parallel and cycles >= PARALLEL_CYCLES and fused < len(extents):
            fused += 1
            tasks = math.prod(extents[:fused])
            if tasks >= max(_TASKS, _TASKS_OF_A_THREAD * threads):
                break
        with contextlib.ExitStack() as stack:
            if self._steals(tasks := math.prod(extents[:fused]), cycles):
                task = stack.enter_context(stack.enter_context(self._stealing_threads(tasks, cycles)))
            else:
                task = stack.enter_context(self.b.loop(self.size(tasks) if fused else 1, "parallel"))
            outer = self.unravel(task, extents[:fused])
            with self.loops(extents[fused:]) as inner:
                yield [*outer, *inner]

    @property
    def steals_from(self) -> float:
        """Its threads steal tasks if the whole takes so many cycles, at fixed shapes and at dynamic ones alike."""
        may_steal = self.is_parallel and not (self.sets_threads_up or self.machine.compiles_quickly)
        return max(_STEALING_CYCLES * self.machine.threads, _SHORTEST_STEALING) if may_steal else math.inf

    def _steals(self, tasks: int, cycles: float) -> bool:
        return not self.rows and tasks > 2 and cycles >= self.steals_from

    @contextlib.contextmanager
    def _stealing_threads(self, tasks: int, cycles: float) -> Iterator[Tasks]:
        """Short tasks are claimed in runs, of which every thread gets the same number."""
        b, threads, wanted = self.b, self.machine.threads, min(PARTS, max(_TASKS, int(cycles / _CYCLES_OF_A_CLAIM)))
        runs = min(tasks, dims.ceil_div(wanted, threads) * threads)

        @contextlib.contextmanager
        def loop(thread: stealing.Thread) -> Iterator[Expr]:
            with thread.tasks() as run:
                start, end = (b.hidden(tir.tir.truncdiv((run + n) * tasks, runs)) for n in (0, 1))
                with b.loop(1 if runs == tasks else end - start) as turn:
                    yield b.hidden(start + turn)

        with stealing.each_thread(b, runs, runs) as thread:
            yield loop(thread)

    @contextlib.contextmanager
    def each_thread(self, tasks: Dim, count: Dim, cycles: float) -> Iterator[Tasks]:
        """Open a block that each thread runs once, to set itself up, and yield the loop over the tasks that it gets.

        The whole takes `cycles` for each of `count` things.
        """
        if isinstance(tasks, int) and isinstance(count, int) and self._steals(tasks, count * cycles):
            with self._stealing_threads(tasks, count * cycles) as own:
                yield own
            return

        @contextlib.contextmanager
        def loop(start: Expr, end: Expr) -> Iterator[Expr]:
            with self.b.loop(end - start) as turn:
                yield self.b.hidden(start + turn)

        self.sets_threads_up = True
        with self._partition_of([tasks], count, cycles) as (_, start, end):
            yield loop(start, end)

    @contextlib.contextmanager
    def workspaces(self, sizes: Sequence[tuple[str, Dim]]) -> Iterator[list[Buffer]]:
        """Give the running thread an array of its own for each dtype and size."""
        with contextlib.ExitStack() as stack:
            if self.is_parallel:
                yield [stack.enter_context(self.b.workspace(dtype, self.size(size))) for dtype, size in sizes]
            else:
                yield [self.scratch(size, dtype) for dtype, size in sizes]


ANCHORED = AnchorKernels[Writer]()
