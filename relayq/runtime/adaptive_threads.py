"""Chooses how many threads each run uses.

Threads wait for each other after every layer. If one has no core, each wait lasts a time slice of the system's
scheduler, and the run takes many times longer than with one thread.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Protocol, TypeVar

from .cores import usable_cores, usable_cpus
from .threads import call_with_threads, start_pool

T = TypeVar("T")

# What a count may lose to a lower one before it is given up, beside half a run: enough to wake its threads.
_ALLOWANCE_SECONDS = 0.002
# How many allowances it may save from its gains, so that a hiccup doesn't end a good period.
_MAX_SAVED = 10
# It is tried again after this many times what it lost: sooner if that ended a good period.
_SHORT_PATIENCE, _LONG_PATIENCE, _LONGEST_WAIT_SECONDS = 4, 24, 30.0
_RUNS_TO_CLIMB = 8  # after a retry that holds, before the next count up
# Lower counts are sampled after 1, 16, 256, ... runs, from the next one down to the first that is clearly slower.
_SAMPLE_SPACING, _CLEARLY_SLOWER = 16, 1.3
_SMOOTHING = 0.25
# Callers that overlapped this recently are probably just between two runs.
_CROWD_SECONDS = 0.1


class ThreadTuner:
    """Adapts the thread count among `most`, half of that, and so on to 1. A count stays while it beats lower ones.

    Threads share it without a lock, since a lost update only delays a move.
    """

    def __init__(self, most: int) -> None:
        counts = [most]
        while counts[-1] > 1:
            counts.append((counts[-1] + 1) // 2)
        self._most, self._lower = most, dict(pairwise(counts))
        self._higher = {lower: count for count, lower in self._lower.items()}
        self._seconds = dict.fromkeys(counts, math.inf)  # of a run, lately
        self._work = dict.fromkeys(counts, 1)  # of that run
        self._retry_at = math.inf
        self._move_to(most)
        if most == 1:
            self.unrecorded, self.quick_seconds = sys.maxsize, math.inf

    def _move_to(self, count: int) -> None:
        self.count, self._runs, self._balance, self._did_well = count, 0, 0.0, False
        self._sampled, self._next_sample, self._has_saved_most = 0, 1, False
        # While all is well, this many runs need no record, if each is quicker than any on fewer threads.
        self.unrecorded, self.quick_seconds = 0, 0.0

    def choose(self, now: float) -> int:
        if now >= self._retry_at:
            self._retry_at = math.inf
            self._move_to(self._higher.get(self.count, self._most))
        return self._sampled or self.count

    def needs_cpu_time(self, count: int) -> bool:
        """Tell whether `record` will use it. It takes a system call, and serves until fewer threads are timed."""
        return count in self._lower and self._seconds[self._lower[count]] == math.inf

    def _at_most(self, count: int, work: int) -> float:
        """Return the longest that `work` should take. A smaller request may take as long as the last one did."""
        return self._seconds[count] * max(1, work / self._work[count])

    def record(self, count: int, seconds: float, cpu_seconds: float, now: float, work: int = 1) -> None:
        """Record a run on `count` threads, and the time for which the calling thread had a CPU."""
        self._runs, self.unrecorded = self._runs - self.unrecorded, 0
        if count != self.count:
            # A time that is too low is corrected by the move that it causes. One that is too high would stay.
            self._seconds[count], self._work[count] = min(seconds, self._at_most(count, work)), work
            is_slower = seconds > _CLEARLY_SLOWER * self._at_most(self.count, work)
            self._sampled = 0 if is_slower else self._lower.get(count, 0)
            return
        lately = self._at_most(count, work) if self._runs and self._seconds[count] < math.inf else seconds
        self._seconds[count], self._runs = lately + _SMOOTHING * (seconds - lately), self._runs + 1
        self._work[count] = work
        if self._runs >= self._next_sample:
            self._sampled, self._next_sample = self._lower.get(count, 0), _SAMPLE_SPACING * self._runs
        if self._runs == _RUNS_TO_CLIMB and count < self._most and self._retry_at == math.inf:
            self._retry_at = now
        if count > 1:
            best = min(self._at_most(fewer, work) for fewer in self._seconds if fewer < count)
            # The caller does its share of every layer, so one thread would need at most `count` times as long.
            self._compare(count, seconds, best if best < math.inf else count * cpu_seconds, now)
        if self.count == self._most and self._has_saved_most and not self._sampled:
            self.quick_seconds = min(seconds for fewer, seconds in self._seconds.items() if fewer < count)
            self.unrecorded = self._next_sample - self._runs - 1 if self.quick_seconds < math.inf else 0
            self._runs += self.unrecorded

    def _compare(self, count: int, seconds: float, with_fewer: float, now: float) -> None:
        allowance = _ALLOWANCE_SECONDS + with_fewer / 2
        self._balance = min(self._balance + with_fewer - seconds, _MAX_SAVED * allowance)
        self._has_saved_most = self._balance == _MAX_SAVED * allowance
        self._did_well |= self._has_saved_most
        if self._balance < -allowance:
            patience = _SHORT_PATIENCE if self._did_well else _LONG_PATIENCE
            self._retry_at = now + min(-self._balance * patience, _LONGEST_WAIT_SECONDS)
            self._move_to(self._lower[count])


class Callers:
    """Counts the Python threads that are running models, so that they can share the cores."""

    def __init__(self) -> None:
        self.running: set[object] = set()
        self._peak, self._peak_until = 1, 0.0

    def count(self, now: float) -> int:
        present = len(self.running) or 1
        if present >= self._peak or now > self._peak_until:
            self._peak, self._peak_until = present, now + _CROWD_SECONDS
        return self._peak


_callers = Callers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callers.running.clear)


class WithThreads(Protocol):
    def __call__(self, count: int, function: Callable[[], T], /) -> T: ...


def _on_tvms_pool(most: int, count: int, function: Callable[[], T]) -> T:
    start_pool(most)
    return call_with_threads(count, function)


def _recorded(tuner: ThreadTuner, count: int, function: Callable[[], T], work: Callable[[T], int]) -> T:
    cpu_time = time.thread_time if tuner.needs_cpu_time(count) else time.perf_counter
    start, cpu_start = time.perf_counter(), cpu_time()
    result = function()
    end = time.perf_counter()
    tuner.record(count, end - start, cpu_time() - cpu_start, end, work(result))
    return result


class AdaptiveThreads:
    """Runs one executable with an adaptive thread count of at most `threads`."""

    def __init__(self, threads: int, with_threads: WithThreads | None = None) -> None:
        """Without `with_threads`, use TVM's thread pool."""
        self._threads = min(threads, len(usable_cpus()))
        self._with_threads = with_threads or functools.partial(_on_tvms_pool, self._threads)
        self._cores = max(self._threads, usable_cores())
        self._tuners: dict[int, ThreadTuner] = {}

    def _tuner(self, now: float) -> ThreadTuner:
        available = max(1, min(self._threads, self._cores // _callers.count(now)))
        return self._tuners.get(available) or self._tuners.setdefault(available, ThreadTuner(available))

    def run(self, function: Callable[[], T], work: Callable[[T], int] = lambda result: 1) -> T:
        """`function` is a whole run, which takes about as long each time that `work` gives the same for its result."""
        _callers.running.add(function)
        try:
            tuner = self._tuner(start := time.perf_counter())
            if tuner.unrecorded <= 0:
                count = tuner.choose(start)
                return self._with_threads(count, functools.partial(_recorded, tuner, count, function, work))
            # A model empties the caches, so that even a record takes a hundredth of a small one's time.
            result = self._with_threads(count := tuner.count, function)
            if (seconds := time.perf_counter() - start) < tuner.quick_seconds:
                tuner.unrecorded -= 1
            else:
                tuner.record(count, seconds, seconds, start + seconds, work(result))
            return result
        finally:
            _callers.running.discard(function)

    def run_part(self, function: Callable[[], T]) -> T:
        """Run part of a model, on as many threads as a whole run has now."""
        return self._with_threads(self._tuner(time.perf_counter()).count, function)
