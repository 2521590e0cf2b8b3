"""The choice of threads, on simulated machines with a simulated clock."""

import random
from types import SimpleNamespace

import pytest

from relayq.runtime import adaptive_threads
from relayq.runtime.adaptive_threads import AdaptiveThreads, Callers, ThreadTuner

pytestmark = pytest.mark.relax_is_enough

WORK = 0.008  # seconds, on one thread


class Machine:
    def __init__(self, threads):
        self.tuner, self.now, self.rng = ThreadTuner(threads), 0.0, random.Random(0)

    def run(self, seconds, free_cores, stall=0.2, spins=False):
        """The mean time of a run. With more threads than free cores it stalls, and the caller may spin meanwhile."""
        start, runs = self.now, 0
        while self.now < start + seconds:
            count = self.tuner.choose(self.now)
            own = WORK / count * self.rng.uniform(0.95, 1.05)
            taken = own + stall * (count > free_cores)
            self.now, runs = self.now + taken, runs + 1
            self.tuner.record(count, taken, taken if spins else own, self.now)
        return (self.now - start) / runs


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_an_idle_machine_keeps_its_speed(threads):
    assert Machine(threads).run(1, free_cores=threads) < 1.02 * WORK / threads


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize(("stall", "spins"), [(0.2, False), (0.012, True)])
@pytest.mark.parametrize("was_idle", [False, True])
def test_a_busy_machine_costs_little_more_than_one_thread_and_speed_returns(threads, stall, spins, was_idle):
    machine = Machine(threads)
    if was_idle:
        machine.run(2, free_cores=threads)
    assert machine.run(30, 1, stall, spins) < 1.15 * WORK
    machine.run(6, free_cores=threads)
    assert machine.run(1, free_cores=threads) < 1.02 * WORK / threads


def test_the_free_cores_are_still_used():
    assert Machine(16).run(30, free_cores=5) < 1.1 * WORK / 4


def test_hiccups_are_ridden_out_and_a_long_pause_is_forgotten():
    machine = Machine(2)
    for _ in range(5):
        machine.run(0.5, free_cores=2)
        machine.run(0.001, free_cores=0, stall=0.02)
        assert machine.tuner.count == 2
    machine.run(0.001, free_cores=0, stall=3600)
    machine.run(31, free_cores=2)
    assert machine.tuner.count == 2


def test_callers_count_for_a_moment_after_they_overlap():
    callers = Callers()
    callers.running.update("abc")
    assert callers.count(10.0) == 3
    callers.running -= {"a", "b"}
    assert [callers.count(now) for now in (10.05, 10.2)] == [3, 1]


@pytest.mark.parametrize(("threads", "others", "expected"), [(8, 0, 8), (8, 1, 4), (2, 3, 2), (8, 11, 1), (99, 0, 16)])
def test_callers_share_the_cores(threads, others, expected, monkeypatch):
    monkeypatch.setattr(adaptive_threads, "usable_cpus", lambda: range(16))
    monkeypatch.setattr(adaptive_threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(adaptive_threads, "call_with_threads", lambda count, function: count)
    monkeypatch.setattr(adaptive_threads, "_callers", callers := Callers())
    callers.running.update(range(others))
    assert AdaptiveThreads(threads).run(lambda: None) == expected
    assert len(callers.running) == others


def test_quick_runs_go_unrecorded_but_samples_and_stalls_still_count(monkeypatch):
    now, stall, counts, records, record = [0.0], [0.0], [], [], ThreadTuner.record

    def with_threads(count, function):
        counts.append(count)
        return function()

    def run():
        now[0] += WORK / counts[-1] + stall[0] * (counts[-1] > 1)

    monkeypatch.setattr(adaptive_threads, "usable_cpus", lambda: range(2))
    monkeypatch.setattr(adaptive_threads, "_callers", Callers())
    monkeypatch.setattr(
        adaptive_threads, "time", SimpleNamespace(perf_counter=lambda: now[0], thread_time=lambda: now[0])
    )
    monkeypatch.setattr(ThreadTuner, "record", lambda *args: records.append(args) or record(*args))
    threads = AdaptiveThreads(2, with_threads)
    for _ in range(300):
        threads.run(run)
    assert [number for number, count in enumerate(counts) if count == 1] == [1, 17, 258]
    assert len(records) < 30
    stall[0] = 0.2
    for _ in range(3):
        threads.run(run)
    assert counts[-3:] == [2, 1, 1]
