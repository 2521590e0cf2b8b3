"""Shares independent jobs among the cores. NumPy, LLVM and compiled programs all release Python's lock."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..compat import environment
from .cores import default_threads
from .threads import start_lone_pool

T = TypeVar("T")
R = TypeVar("R")
# Python's share of each job leaves any more waiting for its lock.
_MAX_FOR_NUMPY = 8


class Workers:
    """Runs jobs on `count` threads. With a `count` of one, the caller does each job itself."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, "relayq", start_lone_pool) if count > 1 else None

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def start(self, job: Callable[[], R]) -> Future[R]:
        if self._pool:
            return self._pool.submit(job)
        (done := Future[R]()).set_result(job())
        return done

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [job.result() for job in [self.start(functools.partial(function, item)) for item in items]]

    def stream(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield the results in order, reading just far enough ahead in `items` to keep every worker busy."""
        started = collections.deque[Future[R]]()
        for item in items:
            started.append(self.start(functools.partial(function, item)))
            if len(started) > (self.count if self._pool else 0):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


class _SerialBlas:
    """Limits BLAS to one thread. That is process-wide, so the first caller sets it, and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._callers, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        # Importing it would set this for good.
        with self._lock, environment.briefly("KMP_DUPLICATE_LIB_OK", "True"):
            import threadpoolctl

            if not self._callers:
                self._limit.enter_context(threadpoolctl.threadpool_limits(1, "blas"))
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limit.close()


_serial_blas = _SerialBlas()


@contextlib.contextmanager
def numpy_workers(most: int = _MAX_FOR_NUMPY) -> Iterator[Workers]:
    """Yield workers for NumPy, with BLAS on one thread. If BLAS can't be limited, its own threads do the work."""
    count = min(default_threads(), most, _MAX_FOR_NUMPY) if importlib.util.find_spec("threadpoolctl") else 1
    with _serial_blas if count > 1 else contextlib.nullcontext(), Workers(count) as workers:
        yield workers
