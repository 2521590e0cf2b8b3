"""What the benchmarks share: the model and data that they default to, and fair timing."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import relayq
from relayq import examples
from relayq.cli import arguments
from relayq.cli.data import Data
from relayq.dialects import dialect
from relayq.ir import Array
from relayq.quantizer.accuracy.sqnr import Noise

Feed = dict[str, Array]
Runner = Callable[[Feed], Sequence[Array]]
# For timing 8 bits alone, and for random weights, whose outputs magnify any error.
NO_FLOOR = {"min_sqnr": -100}
_ROUNDS, _WARM_UP, _LONGEST_TURN_SECONDS = 7, 3, 0.7


@dataclass(frozen=True)
class Job:
    onnx: Any
    mod: Any
    calibration: list[Feed]
    evaluation: list[Feed]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("model", nargs="?", help="an ONNX file with fixed shapes (default: the demo's ResNet-18)")
    result.add_argument("--calibration", type=Path, help="as for `relayq quantize` (default: the demo's photos)")
    result.add_argument("--evaluation", type=Path, help="other data of the same kind")
    result.add_argument("--samples", type=int, default=500, help="the most to evaluate on")
    arguments.add_model_flags(result)
    return result


def job(args: argparse.Namespace) -> Job:
    model = onnx.load(args.model) if args.model else examples.resnet()
    mod, _ = relayq.from_onnx(model)
    inputs = dialect.read(mod).inputs

    def feeds(path: Path | None, photos: Callable[[], Any], most: int) -> list[Feed]:
        return list(Data(path, inputs, args).samples(most)) if path else [{inputs[0].name: x} for x in photos()]

    held_out = feeds(args.evaluation, lambda: examples.held_out_photos().values(), args.samples)
    return Job(model, mod, feeds(args.calibration, examples.calibration_photos, 256), held_out)


def median_ms(runs: Mapping[str, Callable[[], object]], count: int = 20) -> dict[str, float]:
    """Engines take turns, so that a noisy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            time.sleep(0.3)  # the last engine's threads are still spinning
            deadline = time.perf_counter() + _LONGEST_TURN_SECONDS
            for turn in range(_WARM_UP + count):
                start = time.perf_counter()
                run()
                times[name] += [time.perf_counter() - start] * (turn >= _WARM_UP)
                if turn >= 2 * _WARM_UP and time.perf_counter() > deadline:
                    break
    return {name: 1e3 * float(np.median(values)) for name, values in times.items()}


def first_outputs(run: Runner, feeds: Sequence[Feed]) -> Array:
    return np.concatenate([run(feed)[0] for feed in feeds])


def sqnr(expected: Array, actual: Array) -> float:
    (noise := Noise()).add(expected, actual)
    return noise.db
