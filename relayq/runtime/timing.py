"""Times a model as a whole, and kernel by kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..tables import cell, text_table
from .executables import Compiled

_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Timing:
    """Holds the time of one run, in milliseconds."""

    median_ms: float
    min_ms: float
    p90_ms: float
    runs: int

    def __str__(self) -> str:
        return f"{self.median_ms:.3f} ms (median of {self.runs}; least {self.min_ms:.3f}, 90% below {self.p90_ms:.3f})"


@dataclass(frozen=True)
class Step:
    """Holds the time of one kernel call: a layer with what is fused into it, or another op."""

    name: str
    op: str
    dtype: str
    ms: float
    macs: int
    gmacs_per_second: float | None
    share_of_peak: float | None


@dataclass(frozen=True)
class Profile:
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        total = sum(step.ms for step in self.steps) or 1
        rows = [
            (step.name, step.op, step.dtype, f"{step.ms:.4f}", f"{step.ms / total:.1%}",
             cell(step.gmacs_per_second, ".0f"), cell(step.share_of_peak, ".0%"))
            for step in self.steps
        ]  # fmt: skip
        header = ("layer", "op", "type", "ms", "time", "GMAC/s", "of peak")
        return text_table(header, [*rows, ("total", "", "", f"{total:.4f}", "", "", "")], left=(0, 1, 2))


def summarize(measure_once: Callable[[], float], runs: int) -> Timing:
    times = 1e3 * np.array([measure_once() for _ in range(_WARM_UP_RUNS + runs)][_WARM_UP_RUNS:])
    return Timing(float(np.median(times)), float(times.min()), float(np.percentile(times, 90)), runs)


def profile(
    executable: Compiled, macs: Sequence[int], peak_of: Callable[[bool], float | None] | None, runs: int
) -> Profile:
    """Time each kernel call, in their order, so that each finds the caches as it does in a whole run.

    `peak_of(is_integer)` measures the most multiply-adds that the device does in a second.
    """
    infos = executable.program.steps
    ranges: Sequence[tuple[int, int]] = [(0, 0), (0, 0), *((number, number + 1) for number in range(len(infos)))]
    # The first empty call brings the entry function back into the cache, as each kernel call does for the next.
    _, call, *seconds = np.median([[executable.time_steps(*part) for part in ranges] for _ in range(runs)], 0)
    kinds = {"float" not in info.dtype for info, count in zip(infos, macs, strict=True) if count}
    peaks = {is_integer: peak_of(is_integer) if peak_of else None for is_integer in kinds}
    steps = []
    for info, count, measured in zip(infos, macs, seconds, strict=True):
        own = float(max(measured - call, 1e-8))
        rate, peak = count / own, peaks.get("float" not in info.dtype)
        figures = (rate / 1e9, rate / peak if peak else None) if count else (None, None)
        steps.append(Step(info.name, info.op, info.dtype, 1e3 * own, count, *figures))
    return Profile(tuple(steps))
