"""`build` and `load`, and the Model that they give."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ..accuracy.report import Report
from ..arrays import fits, is_on_gpu, shared_from_gpu, to_input_dtype, to_numpy
from ..backends.program import Program
from ..calibration.dataset import by_input, wrong_shape
from ..dialects import dialect
from ..errors import QuantizationError, RelayqWarning
from ..files import PathLike
from ..graph import Array, Graph
from ..quantizer import metadata
from . import saving, timing
from .devices import Device, device_for
from .executables import Compiled
from .shapes import Build, PerShape


class Model:
    """A compiled model, from `build` or `load`. Several Python threads may run it at once, and it can be pickled."""

    def __init__(self, graph: Graph, device: Device, program: Program | None = None, notes: Any = None) -> None:
        self._builds = PerShape(graph, device, program)
        self._notes: dict[str, Any] = notes or {}
        self._inputs = graph.inputs
        self._has_warned = False
        if self._builds.fixed:
            self._warn_if_slow(self._builds.fixed)

    @property
    def inputs(self) -> dict[str, tuple[tuple[int | None, ...], str]]:
        """The shape and dtype of each input, by name. A symbolic dimension is None."""
        return {
            x.name: (tuple(dim if isinstance(dim, int) else None for dim in x.shape), x.dtype) for x in self._inputs
        }

    def __repr__(self) -> str:
        return f"<Model of {self.inputs} for {self._builds.device.options}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (saving.to_bytes(self._saved()),)

    def _saved(self) -> saving.Saved:
        builds = self._builds
        return saving.Saved(builds.graph, builds.device, builds.fixed.program if builds.fixed else None, self._notes)

    def _warn_if_slow(self, build: Build) -> None:
        if build.cause and not self._has_warned:
            self._has_warned = True
            message = f"The model has {build.cause}, so it runs on TVM's virtual machine, without relayq's kernels."
            warnings.warn(message, RelayqWarning, stacklevel=4)

    def _given_or_made_up(self, feed: Any) -> list[Any]:
        if feed is not None:
            return self._arrays(feed)
        if not all(x.is_static for x in self._inputs):
            raise QuantizationError("The model has symbolic dimensions, so it needs an example input to fix them.")
        rng = np.random.default_rng(0)
        return [
            rng.standard_normal(x.dims).astype(x.dtype) if x.is_float else np.ones(x.dims, x.dtype)
            for x in self._inputs
        ]

    def _arrays(self, feed: Any, may_share: bool = False) -> list[Any]:
        if feed is None and self._inputs:
            names = ", ".join(repr(x.name) for x in self._inputs)
            raise QuantizationError(f"The feed is None. Give a dict with the model's inputs: {names}.")
        arrays = []
        values = by_input({} if feed is None else feed, self._inputs, "The feed")
        for value, variable in zip(values, self._inputs, strict=True):
            description = f"Input {variable.name!r}"
            if may_share and self._builds.device.kind == "cuda" and is_on_gpu(value):
                array = shared_from_gpu(value, variable, description)
            else:
                array = to_input_dtype(to_numpy(value, description), variable, description)
            if not fits(tuple(array.shape), variable):
                raise wrong_shape(array, variable, description)
            arrays.append(array)
        return arrays

    def _build(self, arrays: list[Any], are_made_up: bool = False) -> Build:
        build = self._builds.build_for(arrays)
        self._warn_if_slow(build)
        if not are_made_up:
            build.lookups.check(arrays)
        return build

    def run(self, feed: Any, remote: Any = None) -> list[Array]:
        """The outputs, in order and with tuples flattened, for a dict of inputs by name.

        `remote` is a session from `tvm.rpc`, or "host:port" for one that lasts for this call.
        """
        arrays = self._arrays(feed, may_share=remote is None)
        return self._build(arrays).executable(remote).run(arrays)

    def run_dlpack(self, feed: Any) -> list[Any]:
        """Like `run`, but the outputs stay on the model's device, for any `from_dlpack` to take without a copy."""
        arrays = self._arrays(feed, may_share=True)
        return self._build(arrays).local.run_dlpack(arrays)

    def benchmark(self, feed: Any = None, runs: int = 50, remote: Any = None) -> timing.Timing:
        """Time a run, on `feed` or on made-up inputs. Copies to and from a GPU or a remote device are left out."""
        _check_runs(runs)
        arrays = self._given_or_made_up(feed)
        executable = self._build(arrays, are_made_up=feed is None).executable(remote)
        executable.run(arrays)
        return timing.summarize(lambda: executable.time_run(arrays), runs)

    def profile(self, feed: Any = None, runs: int = 20, remote: Any = None) -> timing.Profile:
        """The time and rate of each kernel, and on this machine's CPU its share of the measured peak."""
        _check_runs(runs)
        arrays = self._given_or_made_up(feed)
        build = self._build(arrays, are_made_up=feed is None)
        build.compiled("be profiled")
        executable = build.executable(remote)
        assert isinstance(executable, Compiled)
        executable.run(arrays)
        return timing.profile(executable, build.device if remote is None else None, runs)

    def source(self, feed: Any = None) -> str:
        """The generated assembly or CUDA C. A model with symbolic dimensions needs a `feed` to fix them."""
        build = self._build(self._given_or_made_up(feed), are_made_up=feed is None)
        program = build.compiled("show its source")
        return build.device.source(build.device.compile(build.graph) if program.library else program)

    def save(self, path: PathLike) -> None:
        """Write one file, whole or not at all. It holds native code, and the graph to rebuild that from."""
        saving.save(path, self._saved())


def _unpickle(content: bytes) -> Model:
    """Stored pickles name this function, so it must keep its name and its module."""
    saved = saving.from_bytes(content)
    return Model(saved.graph, saved.device, saved.program, saved.notes)


def _check_runs(runs: int) -> None:
    if not isinstance(runs, int) or runs < 1:
        raise QuantizationError(f"`runs` must be a whole number of 1 or more, but it is {runs!r}.")


def build(mod: Any, target: Any = "llvm", params: Any = None, threads: int | None = None) -> Model:
    """Compile a quantized or float module with relayq's kernels.

    `target` is a TVM target or a string; plain "llvm" means this CPU. `threads` is the most that a run uses; by
    default, one for each core of the machine that runs the model.
    A model with symbolic dimensions is compiled when it first meets each shape.
    """
    device, mod = device_for(target, threads), dialect.as_module(mod)
    notes = {"report": Report._of(metadata.read(mod))._as_dict()} if metadata.is_quantized(mod) else {}
    return Model(dialect.read(mod, params), device, notes=notes)


def load(path: PathLike, rebuild_for: Any = None, threads: int | None = None) -> Model:
    """Open a file from `Model.save`. It holds native code, so load only files that you trust.

    With `rebuild_for`, a target as for `build`, that code is ignored and the model is compiled again.
    """
    saved = saving.load(path, rebuild_for, threads)
    return Model(saved.graph, saved.device, saved.program, saved.notes)
