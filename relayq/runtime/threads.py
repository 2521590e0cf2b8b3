"""Sizes TVM's thread pool. TVM keeps one pool for each calling thread, by default on half of the CPUs."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..compat import tvm
from .cores import usable_cpus

T = TypeVar("T")
_SHARE_ALL_CORES = -3


class _Pool(threading.local):
    wanted = 0
    is_too_small = False
    helper: ThreadPoolExecutor | None = None


_pool = _Pool()


@functools.cache
def _function(name: str) -> Any:
    return tvm.get_global_func(f"runtime.{name}")


def _resize(threads: int) -> None:
    cpus = usable_cpus()
    _function("config_threadpool")(_SHARE_ALL_CORES, min(threads, len(cpus)), [str(cpu) for cpu in cpus])
    _pool.wanted, _pool.is_too_small = threads, _function("NumThreads")() < min(threads, len(cpus))


def call_with_threads(threads: int, function: Callable[[], T]) -> T:
    if _pool.wanted != threads:
        _resize(threads)
    if not _pool.is_too_small:
        return function()
    # TVM has already started this thread's pool, and can't grow one. A new thread gets a new pool.
    _pool.helper = _pool.helper or ThreadPoolExecutor(1, "relayq")
    return _pool.helper.submit(_call_on_helper, threads, function).result()


def _call_on_helper(threads: int, function: Callable[[], T]) -> T:
    if _pool.wanted != threads:
        _resize(threads)
    return function()


def _forget_workers() -> None:
    """A forked child inherits the pool but not its threads, and would wait for them forever."""
    _pool.is_too_small, _pool.helper = bool(_pool.wanted), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
