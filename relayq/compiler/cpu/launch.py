"""Calls a finished kernel. One with dynamic shapes gets a function that starts the threads, if its work repays that."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ...compat import PrimFunc, tir
from ...ir import Dim
from ..codegen import stealing
from ..codegen.control import CallSite
from ..views import View
from .writer import PARALLEL_CYCLES, PARTS, Writer

_MOST_RUNS = 256  # A dynamic kernel's tasks are claimed in at most so many runs.


def _starting_threads(name: str, writer: Writer, arguments: Sequence[View | Dim]) -> PrimFunc:
    """Return a function that calls a kernel on every thread, with a partition for each, if it has enough work."""
    b, position = tir.Builder(), writer.partition_position
    values = [
        tir.address(b.pointer_argument("uint8"), 0) if isinstance(x, View) else b.scalar_argument("size")
        for x in arguments
    ]
    # This is how many times over the work repays starting the threads.
    amounts = [tir.tir.truncdiv(b.scalar_argument("work"), least) for least in writer.parallel_from.values()]
    amount, threads = b.hidden(functools.reduce(tir.tir.Max, amounts)), writer.machine.threads

    def call(start: tir.Expr, end: tir.Expr) -> None:
        b.call_kernel(name, [*values[:position], start, end, *values[position:]])

    steals = math.isfinite(writer.steals_from)
    is_long = amount >= tir.index(math.ceil(writer.steals_from / PARALLEL_CYCLES) if steals else 0)
    with b.when(amount < tir.index(1)):
        call(tir.index(0), tir.index(PARTS))
    is_divided = tir.tir.And(amount > tir.index(0), tir.tir.Not(is_long)) if steals else amount > tir.index(0)
    with b.when(is_divided), b.each_thread(PARTS) as partition:
        call(*partition)
    if steals:
        with b.when(is_long):
            runs = b.hidden(tir.tir.Min(tir.tir.truncdiv(amount, threads) * threads, tir.index(_MOST_RUNS)))
            with stealing.each_thread(b, runs, _MOST_RUNS) as thread, thread.tasks() as run:
                call(*(tir.tir.truncdiv((run + n) * PARTS, runs) for n in (0, 1)))
    return b.kernel()


def call_site_of(writer: Writer) -> CallSite:
    name, arguments = writer.name_of(writer.b.kernel()), writer.all_arguments()
    if writer.parallel_from:
        # Layers share this function too. In the entry, LLVM would compile it anew for each.
        name = writer.name_of(_starting_threads(name, writer, arguments))
    arguments += writer.parallel_from
    return CallSite(arguments, lambda b, values: b.call_kernel(name, list(map(tir.as_index, values))))
