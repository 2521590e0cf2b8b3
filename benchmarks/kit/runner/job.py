"""One job of kit.json, in the GPU's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_int, c_void_p
from typing import Any

import numpy as np

from .driver import Gpu

Json = Any
_JUNK, _SLACK = 0xA5, 64
_CACHES_APART = 3


def mismatch(expected: np.ndarray, actual: np.ndarray, tolerance: Mapping[str, float]) -> str:
    """In words; empty if they match."""
    if "db" in tolerance:
        with np.errstate(all="ignore"):
            signal, noise = (np.square(x, dtype="float64").sum() for x in (expected, expected - actual))
            db = 10 * np.log10(signal / noise)
        return "" if db >= tolerance["db"] else f"its SQNR is {db:.1f} dB"
    matches = expected == actual
    if expected.dtype.kind == "f":
        matches |= np.isclose(actual, expected, tolerance.get("rtol", 0), tolerance.get("atol", 0), equal_nan=True)
    return "" if matches.all() else f"{(~matches).sum()} of {matches.size} values differ"


def _with_room(past: np.ndarray, axis: int, shape: Sequence[int]) -> np.ndarray:
    """As a session holds it, with junk where the run appends."""
    room = np.full([*shape[:-1], shape[-1] * past.itemsize], _JUNK, "uint8").view(past.dtype)
    room[(*[slice(None)] * axis, slice(past.shape[axis]))] = past
    return room


class Job(contextlib.ExitStack):
    """`modules` has that of each kernel."""

    def __init__(
        self, gpu: Gpu, described: Json, arrays: Mapping[str, np.ndarray], modules: Mapping[str, c_void_p]
    ) -> None:
        super().__init__()
        self.gpu, self.described, self._modules = gpu, described, modules
        names = [*described["constants"], *(x["array"] for x in (*described["inputs"], *described["outputs"]))]
        self._arrays = arrays = {name: arrays[name] for name in names}  # each is decompressed once
        inputs, self._expected = (
            [np.resize(arrays[x["array"]], x["shape"]) for x in described[side]] for side in ("inputs", "outputs")
        )
        given = {name: arrays[name] for name in described["constants"]}
        given |= {f"tensor {number}": x for number, x in enumerate(inputs)}
        self._outputs = {f"tensor {number}": x.nbytes for number, x in enumerate(self._expected, len(inputs))}
        self._sizes = {**described["memory"], **self._outputs, **{name: x.nbytes for name, x in given.items()}}
        self._addresses = {name: self.enter_context(gpu.memory(size + _SLACK)) for name, size in self._sizes.items()}
        for name, array in given.items():
            gpu.write(self._addresses[name], array)
        gpu.fill(self._addresses["counters"], self._sizes["counters"], 0)
        self._pasts = {
            name: _with_room(inputs[past["input"]], past["axis"], output["shape"])
            for name, output in zip(self._outputs, described["outputs"], strict=True)
            if (past := output.get("past"))
        }
        self._steps = [list(map(self._launcher, step["launches"])) for step in described["steps"]]

    def _launcher(self, launch: Json) -> Callable[[], None]:
        values = [
            c_int(x) if isinstance(x, int) else c_void_p(self._addresses[x[0]] + x[1]) for x in launch["arguments"]
        ]
        kernel = launch["kernel"]
        return self.gpu.launcher(
            self._modules[kernel], kernel, launch["blocks"], launch["threads"], launch["shared_bytes"], values
        )

    def _run(self, steps: Iterable[Iterable[Callable[[], None]]]) -> None:
        """From junk, so that nothing passes on what an earlier run left."""
        for name in ("arena", "partial sums", *self._outputs):
            self.gpu.fill(self._addresses[name], self._sizes[name], _JUNK)
        for name, past in self._pasts.items():
            self.gpu.write(self._addresses[name], past)
        for step in steps:
            for launch in step:
                launch()

    def mismatches(self) -> list[str]:
        """Of the outputs as they are."""
        found = []
        for number, (name, expected) in enumerate(zip(self._outputs, self._expected, strict=True)):
            actual = self.gpu.read(self._addresses[name], expected.shape, expected.dtype)
            if words := mismatch(expected, actual, self.described["outputs"][number].get("tolerance", {})):
                found.append(f"output {number}: {words}")
        return found

    def check(self) -> list[str]:
        self._run(self._steps)
        return self.mismatches()

    def microseconds(self, repeats: int) -> float:
        """Where it is bound by its weights, so many copies take turns that each finds none of its own in the cache."""
        size = self.described.get("weight_bytes")
        others = -(-_CACHES_APART * self.gpu.cache_bytes // size) if size else 0
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(Job(self.gpu, self.described, self._arrays, self._modules)) for _ in range(others)
            ]
            for job in jobs:
                job._run(())
            launches = [launch for job in (self, *jobs) for step in job._steps for launch in step]
            return self.gpu.microseconds(launches, repeats) / (1 + others)

    def time_step(self, number: int, repeats: int) -> Json:
        """And each tiling that it could have, which must give the very same result."""
        step = self.described["steps"][number]
        self._run(self._steps[:number])
        timed = {key: step[key] for key in ("name", "op")} | {"us": self.gpu.microseconds(self._steps[number], repeats)}
        if not (layer := step.get("layer")):
            return timed
        if not layer["tilings"]:
            return timed | {"product": layer["product"], "tilings": []}
        name, offset, size = layer["result"]

        def result_of(launches: Iterable[Callable[[], None]]) -> np.ndarray:
            self._run([*self._steps[:number], launches])
            return self.gpu.read(self._addresses[name] + offset, [size], "uint8")

        expected, tilings = result_of(self._steps[number]), []
        for tiling in layer["tilings"]:
            words = mismatch(expected, result_of(launches := [self._launcher(tiling["launch"])]), {})
            us = self.gpu.microseconds(launches, repeats)
            tilings.append({key: tiling[key] for key in tiling if key != "launch"} | {"us": us, "mismatch": words})
        return timed | {"product": layer["product"], "tilings": tilings}
