"""Times each thread's partition of a program for any number of threads, on one core, and times the pool's launches."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from relayq.compat import HAS_RELAY, libraries
from relayq.compiler.backend import Cpu
from relayq.ir import Array, Graph, Mismatch
from relayq.runtime.memory import address_of
from relayq.runtime.standalone import POOL_OPTIONS, POOL_SOURCE, OnOwnThreads, Standalone

_MOST_LAUNCHES, _TRIALS = 1 << 12, 2000
PARTITION_SECONDS = 1e-5  # Each partition of a timed launch lasts so long, as those of a layer do on many cores.


@functools.cache
def _launcher(linker: libraries.Linker) -> bytes:
    return libraries.compile_c([Path(__file__).with_suffix(".c")], linker, [*POOL_OPTIONS, f"-I{POOL_SOURCE.parent}"])


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(address_of(array))


@dataclass(frozen=True)
class LaunchCost:
    """The pool's caller offers each thread its partition, and checks that each has finished, one after another."""

    with_two_threads: float  # These are the seconds that a launch and its barrier add to the longest partition.
    for_each_thread: float  # The caller spends these on one other thread.

    def seconds(self, threads: int) -> float:
        return self.with_two_threads + (threads - 2) * self.for_each_thread if threads > 1 else 0.0


class Partitioned:
    """Holds the code that `relayq.build` writes by default on a machine with `built_on` cores, or else `threads`."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], threads: int, built_on: int | None = None) -> None:
        backend = Cpu("llvm", None, tuned_for=built_on or threads)
        program, linker = backend.compile(graph), backend.device.linker()
        if isinstance(program, Mismatch) or not linker:
            raise SystemExit("This needs a C compiler, and a model that runs without TVM's virtual machine.")
        code = Standalone(program.library or libraries.export(program.module, linker), _launcher(linker), HAS_RELAY)
        self.threads, self.steps, self._pools = threads, program.steps, code.pools
        code.pools.library.seconds_of_run.restype = ctypes.c_double
        self._executable = OnOwnThreads(replace(program, module=code), 1)
        self._executable.run_in_place(inputs)
        self._table = np.zeros((_MOST_LAUNCHES, 1 + threads))
        self._ballast = np.ones(2 * backend.machine.cache_bytes, "uint8")

    def seconds(self, threads: int = 1, steps: range | None = None) -> float:
        """Run on that many real threads. The time leaves out the call from Python."""
        steps, self._pools.own.threads = steps or range(len(self.steps)), threads
        self._executable._call(self._executable._workspace.arguments, steps.start, steps.stop)
        return self._pools.library.seconds_of_run()

    def in_turn(self, is_cold: bool = False, steps: range | None = None) -> Array:
        """Return a row for each launch: the serial seconds before it, and those of each partition.

        A last row has the serial seconds that remain. If `is_cold`, each partition starts with empty caches.
        """
        library, evicted = self._pools.library, ctypes.c_size_t(self._ballast.size * is_cold)
        library.start_in_turn(self.threads, _pointer(self._table), _MOST_LAUNCHES, _pointer(self._ballast), evicted)
        self.seconds(1, steps)
        return self._table[: library.rows_filled()].copy()

    def launch_cost(self) -> LaunchCost:
        def trials(threads: int, *seconds: float) -> Array:
            """Return the times from the launch to the caller's partition, to its end, and to the barrier's end."""
            table = np.zeros((_TRIALS, 6))
            table[:, :2] = seconds
            self._pools.library.time_launches(threads, _pointer(table), _TRIALS)
            return np.median(table[:, 3:] - table[:, 2:3], 0)

        def callers_own(threads: int) -> float:
            began, ended, end = trials(threads, PARTITION_SECONDS, 0)
            return began + end - ended

        together, alone = (trials(threads, PARTITION_SECONDS, PARTITION_SECONDS)[-1] for threads in (2, 1))
        return LaunchCost(together - alone, callers_own(2) - callers_own(1))
