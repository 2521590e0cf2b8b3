"""Sizes TVM's thread pool. TVM keeps one pool for each calling thread, and can't grow one that has started."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..compat import TvmObject, environment, tvm
from .cores import default_threads, usable_cpus

T = TypeVar("T")
# TVM's ways to place a pool's threads.
_AS_THEY_ARE, _ON_ANY_OF_THESE = 0, -3
_ALL_THREADS = 1 << 16
# An idle thread spins for this many yields, a few milliseconds, before it sleeps. That spans the gaps between layers.
# TVM's own 300,000 would take a core from other threads and processes long after each run.
_SPIN_COUNT, _SPINS = "TVM_THREAD_POOL_SPIN_COUNT", 10000


class _Pool(threading.local):
    size = 0  # until `start_pool`
    cpus: TvmObject = None  # the ones that this thread may use, as TVM takes them
    cpu_count = 0
    helper: ThreadPoolExecutor | None = None


_pool = _Pool()


@functools.cache
def _function(name: str) -> TvmObject:
    return tvm.get_global_func(f"runtime.{name}")


def _listed(cpus: Sequence[int]) -> TvmObject:
    return tvm.runtime.convert([str(cpu) for cpu in cpus])


def _use(threads: int) -> None:
    _function("config_threadpool")(_AS_THEY_ARE, threads, _pool.cpus)


def spin_count() -> int:
    return int(text) if (text := os.environ.get(_SPIN_COUNT, "")).isdecimal() else _SPINS


@functools.cache
def _set_spin_count() -> None:
    """Set the spin count, which TVM's first worker reads from the environment, by giving one an empty task."""
    configure, two_cpus = _function("config_threadpool"), _listed(usable_cpus()[:1] * 2)
    task = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 0)

    def launch() -> None:
        with environment.briefly(_SPIN_COUNT, str(_SPINS)):
            configure(_ON_ANY_OF_THESE, 2, two_cpus)
            ctypes.CDLL(None).TVMBackendParallelLaunch(task, None, 0)

    # The pool ends with its thread.
    (thread := threading.Thread(target=launch)).start()
    thread.join()


def start_pool(threads: int = 1) -> None:
    """Call this before TVM runs code. A pool that TVM starts by itself confines its thread to some of the CPUs."""
    if not _pool.size:
        _start_pool(threads, default_threads())


def start_lone_pool() -> None:
    """Start a pool of one, for a new thread that is one of many, and so runs code by itself."""
    _start_pool(1, 1)


def _start_pool(threads: int, default: int) -> None:
    if _SPIN_COUNT not in os.environ:
        _set_spin_count()
    cpus, configure = usable_cpus(), _function("config_threadpool")
    # A new pool gets a thread for each CPU listed. Each spins at first, so none is started for nothing.
    configure(_ON_ANY_OF_THESE, _ALL_THREADS, _listed(cpus[: max(threads, default)]))
    size = _function("NumThreads")()
    # An older pool may have more threads than there are CPUs, and TVM would warn of that in every call.
    _pool.cpus = _listed(cpus * -(-size // len(cpus)))
    configure(_ON_ANY_OF_THESE, default, _pool.cpus)
    _pool.size, _pool.cpu_count = size, len(cpus)


def call_with_threads(threads: int, function: Callable[[], T]) -> T:
    """Call `function` on that many threads, or one per CPU. Other users of TVM find the pool as it was."""
    start_pool(threads)
    threads = min(threads, _pool.cpu_count)
    if threads > _pool.size:
        # A new thread gets a new pool.
        _pool.helper = _pool.helper or ThreadPoolExecutor(1, "relayq")
        return _pool.helper.submit(lambda: call_with_threads(threads, function)).result()
    before = _function("NumThreads")()
    if before == threads:
        return function()
    _use(threads)
    try:
        return function()
    finally:
        _use(before)


def _forget_workers() -> None:
    """A forked child inherits the pool but not its threads, and would wait for them forever."""
    if _pool.size:
        # Told of a single CPU, TVM runs its loops without the pool.
        _pool.size, _pool.helper, _pool.cpus = 1, None, _listed(usable_cpus()[:1])
        _use(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
