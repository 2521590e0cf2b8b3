"""Times each thread's partition of a program for any number of threads, on two cores, and times the pool's launches."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from relayq.compat import HAS_RELAY, libraries
from relayq.compiler.backend import Cpu
from relayq.ir import Array, Graph, Mismatch
from relayq.runtime.cores import usable_cpus
from relayq.runtime.memory import address_of
from relayq.runtime.standalone import POOL_OPTIONS, POOL_SOURCE, OnOwnThreads, Standalone

_MOST_LAUNCHES, _TRIALS = 1 << 12, 200
_SPINNING_SECONDS = 0.02  # The threads of the last run are asleep after these.
_PARTITION_SECONDS = 1e-5  # Each partition of a timed launch lasts so long, as those of a layer do on many cores.


@functools.cache
def _launcher(linker: libraries.Linker) -> bytes:
    return libraries.compile_c([Path(__file__).with_suffix(".c")], linker, [*POOL_OPTIONS, f"-I{POOL_SOURCE.parent}"])


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(address_of(array))


def two_cpus() -> tuple[int, int]:
    """However the system numbers them, the first and the last are not two hardware threads of one core."""
    return usable_cpus()[0], usable_cpus()[-1]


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
        code.pools.library.use_cpus(*two_cpus())
        self._executable = OnOwnThreads(replace(program, module=code), 1)
        self._executable.run_in_place(inputs)
        self._table = np.zeros((_MOST_LAUNCHES, 1 + threads))
        self._ballast = np.ones(2 * backend.machine.cache_bytes, "uint8")

    def seconds(self, threads: int = 1, steps: range | None = None) -> float:
        """Run on that many real threads. The time leaves out the call from Python."""
        steps, self._pools.own.threads = steps or range(len(self.steps)), threads
        self._executable._call(self._executable._workspace.arguments, steps.start, steps.stop)
        return self._pools.library.seconds_of_run()

    def seconds_on(self, cpu: int) -> float:
        """Run on one thread, on that CPU."""
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {cpu})
        try:
            return self.seconds()
        finally:
            os.sched_setaffinity(0, before)

    def in_turn(self, is_cold: bool = False, steps: range | None = None) -> Array:
        """Return a row for each launch: the serial seconds before it, and those of each partition.

        A last row has the serial seconds that remain. If `is_cold`, each partition starts with empty caches.
        """
        library, evicted = self._pools.library, ctypes.c_size_t(self._ballast.size * is_cold)
        library.start_in_turn(self.threads, _pointer(self._table), _MOST_LAUNCHES, _pointer(self._ballast), evicted)
        self.seconds(1, steps)
        return self._table[: library.rows_filled()].copy()

    def _trials(self, threads: int, *seconds: float) -> Array:
        """Return the times from a launch to the caller's partition, to its end, and to the barrier's end."""
        table = np.zeros((_TRIALS, 6))
        table[:, :2] = seconds
        self._pools.library.time_launches(threads, _pointer(table), _TRIALS)
        return np.median(table[:, 3:] - table[:, 2:3], 0)

    def _callers_seconds(self, threads: int) -> float:
        """Time how long the caller takes to offer each thread its partition, and to see that each has finished."""
        began, ended, end = self._trials(threads, threads * _PARTITION_SECONDS, 0)
        return began + end - ended

    def launch_seconds(self) -> float:
        """Return what a launch and its barrier add: their time on two threads, and the caller's for any others.

        It is NaN if the second core was busy.
        """
        time.sleep(_SPINNING_SECONDS)
        together, alone = (self._trials(threads, _PARTITION_SECONDS, _PARTITION_SECONDS)[-1] for threads in (2, 1))
        others = max(self._callers_seconds(self.threads) - self._callers_seconds(2), 0) if self.threads > 2 else 0
        return together - alone + others if together - alone < _PARTITION_SECONDS else math.nan
