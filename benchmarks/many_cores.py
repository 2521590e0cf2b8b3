"""Estimates saved models' speed-up on more cores than this machine has, and shows which steps limit it.

python -m benchmarks.many_cores model.rq ... [--threads 4 16 64] [--built-on 2] [--steps 10]

Each model is compiled as it would be on a machine with that many cores. Two cores then take turns at the threads'
partitions of each parallel loop. The estimate adds up the serial code, and each loop's longest partition, launch and
barrier. It assumes that every core has the clock, and the bandwidth to the shared cache and to memory, of these.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass

import numpy as np

import relayq
from relayq.ir import Array
from relayq.runtime.cores import usable_cores
from relayq.tables import cell, text_table

from .in_turn import Partitioned, two_cpus

_ROUNDS, _RUNS = 7, 4  # The first run of each round only fills the caches.


@dataclass(frozen=True)
class Estimate:
    """Each part is in seconds."""

    serial: float
    even: float  # The parallel loops would take these if all partitions were equal.
    waiting: float  # The longest partitions take these beyond that.
    launches: float

    @staticmethod
    def of(table: Array, launch_seconds: float) -> Estimate:
        """`table` is what `Partitioned.in_turn` gives."""
        partitions = table[:, 1:]
        even, launches = partitions.mean(1).sum(), (len(table) - 1) * launch_seconds
        return Estimate(table[:, 0].sum(), even, partitions.max(1).sum() - even, launches)

    @property
    def seconds(self) -> float:
        return self.serial + self.even + self.waiting + self.launches


def _worst_steps(build: Partitioned, table: Array, count: int) -> str:
    """List the launches that lose most to serial code before them and to unequal partitions."""
    numbers = range(len(build.steps))
    owners = [n for n in numbers for _ in build.in_turn(steps=range(n, n + 1))[1:]] + [len(build.steps)]
    rows, lost = [], table[:, 0] + table[:, 1:].max(1) - table[:, 1:].mean(1)
    for launch in np.argsort(-lost)[:count]:
        own, (serial, *partitions) = owners[launch], 1e6 * table[launch]
        before = build.steps[owners[launch - 1] + 1 if launch else 0 : own]
        name = f"{own} {build.steps[own].op} {build.steps[own].name}" if own in numbers else "the end"
        times = (f"{x:.1f}" for x in (max(partitions), np.mean(partitions), serial))
        rows.append([name[:60], *times, " ".join(step.op for step in before)[:40]])
    return text_table(["step", "longest, us", "mean", "serial before it", "in"], rows, left=(0, 4))


def report(path: str, counts: list[int], built_on: int | None, steps: int) -> None:
    model = relayq.load(path)
    inputs = model._given_or_made_up(None)
    alone = Partitioned(model._graph, inputs, 1)
    builds = [Partitioned(model._graph, inputs, threads, built_on) for threads in sorted({2, *counts})]
    real = [build for build in builds if build.threads <= usable_cores()]
    measured = {build.threads: list[float]() for build in real}
    tables = {(build.threads, is_cold): list[Array]() for build in builds for is_cold in (False, True)}
    lone = {cpu: list[float]() for cpu in two_cpus()}
    launches = {build.threads: list[float]() for build in builds}
    for _ in range(_ROUNDS):
        for cpu, seconds in lone.items():
            seconds += [alone.seconds_on(cpu) for _ in range(_RUNS)][1:]
        for build in real:
            measured[build.threads] += [build.seconds(build.threads) for _ in range(_RUNS)][1:]
        for build in builds:
            launches[build.threads].append(build.launch_seconds())
            for is_cold in (False, True):
                tables[build.threads, is_cold] += [build.in_turn(is_cold) for _ in range(_RUNS)][1:]
    if any(np.isnan(x).mean() > 0.5 for x in launches.values()):
        raise SystemExit("The second thread never ran beside the first. Try again when two cores are free.")
    each = [np.median(seconds) for seconds in lone.values()]
    one, medians, rows = np.mean(each), {key: np.median(x, 0) for key, x in tables.items()}, []
    for threads in (build.threads for build in builds):
        cost = float(np.nanmedian(launches[threads]))
        warm, cold = (Estimate.of(medians[threads, is_cold], cost) for is_cold in (False, True))
        speed_ups = one / warm.seconds, one / cold.seconds, one / np.median(x) if (x := measured.get(threads)) else None
        parts = (f"{1e3 * x:.3f}" for x in (warm.even, warm.waiting, warm.serial, warm.launches))
        rows.append([str(threads), *(cell(x, ".2f") for x in speed_ups), str(len(medians[threads, False]) - 1), *parts])
    print(f"\n{path}: one thread takes {1e3 * each[0]:.2f} ms on one core, and {1e3 * each[1]:.2f} on the other.")
    header = ["threads", "estimated speed-up", "with cold caches", "measured", "launches"]
    print(text_table([*header, "ms: work", "waiting", "serial", "launching"], rows))
    for build in builds if steps else ():
        if build.threads in counts:
            print(f"\nAt {build.threads} threads:\n{_worst_steps(build, medians[build.threads, False], steps)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="saved models with fixed shapes")
    parser.add_argument("--threads", nargs="+", type=int, default=[4, 16, 64])
    parser.add_argument("--built-on", type=int, help="compile as on a machine with so many cores, for every count")
    parser.add_argument("--steps", type=int, default=0, help="list so many of the steps that lose most")
    args = parser.parse_args()
    if usable_cores() < 2 or min(args.threads) < 2:
        parser.error("this needs two cores, to time a launch, and counts of two threads or more")
    for path in args.models:
        report(path, args.threads, args.built_on, args.steps)


if __name__ == "__main__":
    main()
