"""The state of one kernel while it is written: its arguments, loops and index spaces."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ...compat import tir
from ...compat.tir import Buffer, Expr
from ...ir import Node
from ..expressions import as_bool, evaluate, from_bool
from ..fusion import Kernel
from ..loops import IndexSpace, KernelWriter, ViewKey, ceil_div, stored_dtype, unravel
from ..steps import AnchorKernels
from ..views import View
from . import access
from .expressions import spell
from .machine import Machine

# Waking the other threads and waiting for them takes about a microsecond.
_PARALLEL_CYCLES = 6000
# Enough to share out fairly evenly among any likely number of threads.
_ELASTIC_TASKS = 48
# The lanes of a vector: for each axis that they run along, how many.
Lanes = Mapping[int, int]


def tile_start(tile: Expr, size: int, extent: int) -> Expr:
    """The last tile moves back to fit. It then repeats some work, with the same results, but needs no code."""
    start = tile * size
    return start if extent % size == 0 else tir.tir.Min(tir.as_index(start), tir.index(extent - size))


class Writer(KernelWriter):
    def __init__(self, machine: Machine, views: Mapping[Node, View]) -> None:
        super().__init__(tir.Builder(), views)
        self.machine = machine
        self.is_parallel = machine.threads > 1 or machine.is_elastic

    @contextlib.contextmanager
    def grid(self, extents: Sequence[int], cycles: float) -> Iterator[list[Expr]]:
        """Nested loops. If `cycles` of work repay it, threads share as many outer ones as balance them."""
        threads, fewest_tasks = self.machine.threads, _ELASTIC_TASKS if self.machine.is_elastic else 1
        fused = 0
        while self.is_parallel and cycles >= _PARALLEL_CYCLES and fused < len(extents):
            fused += 1
            tasks = math.prod(extents[:fused])
            if tasks >= max(fewest_tasks, 0.97 * threads * ceil_div(tasks, threads)):
                break
        with self.b.loop(math.prod(extents[:fused]), "parallel") as task:
            outer = unravel(self.b, task, extents[:fused])
            with self.loops(extents[fused:]) as inner:
                yield [*outer, *inner]

    @contextlib.contextmanager
    def tasks(self, count: int, scratch: Mapping[str, int]) -> Iterator[tuple[Expr, list[Buffer]]]:
        """A loop that threads share, each with an array of its own for every dtype and size in `scratch`."""
        with self.b.loop(count, "parallel" if self.is_parallel else "serial") as task, contextlib.ExitStack() as stack:
            if self.is_parallel:
                yield task, [stack.enter_context(self.b.workspace(dtype, size)) for dtype, size in scratch.items()]
            else:
                yield task, [self.scratch(size, dtype) for dtype, size in scratch.items()]


ANCHORED = AnchorKernels[Writer]()


class Space(IndexSpace):
    """Its loads and stores move vectors."""

    writer: Writer

    def lane_offsets(self, key: ViewKey, lanes: Lanes) -> list[int]:
        steps = [[lane * self.strides[key][axis] for lane in range(count)] for axis, count in lanes.items()]
        return list(map(sum, itertools.product(*steps)))

    def load(self, key: ViewKey, at: Sequence[Expr], lanes: Lanes, shift: Expr = 0) -> Expr:
        value = access.load(self.buffer(key), self.offset(key, at) + shift, self.lane_offsets(key, lanes))
        return as_bool(value) if self.views[key].dtype == "bool" else value

    def store(self, key: ViewKey, at: Sequence[Expr], lanes: Lanes, value: Expr) -> None:
        if self.views[key].dtype == "bool":
            value = from_bool(value, stored_dtype("bool"))
        access.store(self.writer.b, self.buffer(key), self.offset(key, at), self.lane_offsets(key, lanes), value)

    def evaluate(self, kernel: Kernel, root: Node, at: Sequence[Expr], lanes: Lanes, anchor: Expr = None) -> Expr:
        """The elementwise expression of `root`, given the value of the kernel's anchor."""

        def operand(node: Node) -> Expr:
            return anchor if node is kernel.anchor else self.load(node, at, lanes)

        b = self.writer.b
        return evaluate(b, kernel, root, operand, functools.partial(spell, b, self.writer.machine.integer))

    def finish(self, kernel: Kernel, at: Sequence[Expr], lanes: Lanes, anchor: Expr = None) -> None:
        """Run the kernel's epilogue, and store its result."""
        self.store(kernel.result, at, lanes, self.evaluate(kernel, kernel.result, at, lanes, anchor))
