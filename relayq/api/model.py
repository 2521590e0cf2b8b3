"""Implements `Model` and `load`. Neither imports TVM or the compiler until there is something to compile."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..compat import Target, Tensor
from ..data.arrays import ExactFeeds, by_input, fits, is_on_gpu, shared_from_gpu, to_input_dtype, to_numpy, wrong_shape
from ..errors import QuantizationError, RelayqWarning
from ..files import PathLike
from ..formats import graph_json, model_file, output_names
from ..ir import Array, Graph, Mismatch, Node
from ..ir.checks.status import with_status, without_status
from ..runtime import timing
from ..runtime.build import Build
from ..runtime.executables import Compiled
from ..runtime.sizing import shapes_of
from .caches import caches_of
from .session import Session

if TYPE_CHECKING:
    from ..compiler.backend import Backend


class Model:
    """A compiled model, from `build` or `load`. Several Python threads may run it at once, and it can be pickled."""

    def __init__(self, saved: model_file.Saved, backend: Backend | None = None) -> None:
        self._source, self._device, self._notes = saved, saved.device, saved.notes
        self._inputs, self._warnings = (saved.program or self._graph).inputs, set[str]()
        self._exact = ExactFeeds(self._inputs)
        if backend:
            self._backend = backend
        graph = functools.partial(_with_shape_ops, saved)
        self._whole = Build(graph, saved.device, saved.program) if saved.program else self._compile()

    @property
    def _graph(self) -> Graph:
        return self._source.read_graph()

    def _compile(self) -> Build:
        from ..compiler.jit import compile_build

        if (build := compile_build(with_status(self._graph), self._backend)).is_slow:
            self._warn(
                f"The model has {build.cause}, so it runs on TVM's virtual machine, and some layers on TVM's kernels.",
                5,
            )
        return build

    @functools.cached_property
    def _recompiled(self) -> Build:
        return self._compile()

    @functools.cached_property
    def _backend(self) -> Backend:
        return _backend_for(self._device.options, self._device.fixed_threads)

    @property
    def inputs(self) -> dict[str, tuple[tuple[int | None, ...], str]]:
        """Return the shape and dtype of each input, by name. A dynamic dimension is None."""
        return {
            x.name: (tuple(dim if isinstance(dim, int) else None for dim in x.shape), x.dtype) for x in self._inputs
        }

    @property
    def output_names(self) -> list[str]:
        """Return the names of `run`'s results, in order. Unnamed outputs are `output0` and so on."""
        return output_names.from_notes(self._notes, len(self._outputs))

    @property
    def _outputs(self) -> tuple[Node, ...]:
        return program.results if (program := self._source.program) else self._graph.outputs

    def __repr__(self) -> str:
        return f"<Model of {self.inputs} for {self._device.options}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (model_file.to_bytes(self._saved()),)

    def _saved(self) -> model_file.Saved:
        if self._source.content:
            return self._source
        if not graph_json.can_describe(graph := without_status(self._whole.graph)):
            graph = self._graph
        return model_file.Saved(graph, self._device, self._whole.program, self._notes)

    def _warn(self, message: str, depth: int) -> None:
        """Warn once for each consequence, which is the part of a message after ", so"."""
        if (kind := message.rpartition(", so ")[2]) not in self._warnings:
            self._warnings.add(kind)
            warnings.warn(message, RelayqWarning, stacklevel=depth)

    def _given_or_made_up(self, feed: object) -> list[Tensor]:
        if feed is not None:
            return self._arrays(feed)
        if not all(x.is_static for x in self._inputs):
            raise QuantizationError("The model has symbolic dimensions, so it needs an example input to fix them.")
        rng = np.random.default_rng(0)
        return [
            rng.standard_normal(x.dims).astype(x.dtype) if x.is_float else np.ones(x.dims, x.dtype)
            for x in self._inputs
        ]

    def _arrays(self, feed: object, inputs: Sequence[Node] | None = None, may_share: bool = False) -> list[Tensor]:
        inputs = self._inputs if inputs is None else inputs
        if feed is None and inputs:
            names = ", ".join(repr(x.name) for x in inputs)
            raise QuantizationError(f"The feed is None. Give a dict with the model's inputs: {names}.")
        arrays = []
        values = by_input({} if feed is None else feed, inputs, "The feed", self._notes.get("defaults", ()))
        for value, variable in zip(values, inputs, strict=True):
            description = f"Input {variable.name!r}"
            if may_share and self._device.kind == "cuda" and is_on_gpu(value):
                array = shared_from_gpu(value, variable, description)
            else:
                array = to_input_dtype(to_numpy(value, description), variable, description)
            if not fits(tuple(array.shape), variable):
                raise wrong_shape(array, variable, description)
            arrays.append(array)
        return arrays

    def _build(self, arrays: list[Tensor]) -> Build:
        """Return the build that serves these inputs. The code in an earlier version's file may take too few shapes."""
        program = self._source.program
        is_outgrown = self._source.has_assumptions and program and program.sizes_for.refusal(shapes_of(arrays))
        return self._recompiled if is_outgrown else self._whole

    def _results(self, build: Build, arrays: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        if build is self._whole and self._source.check_inputs:
            self._source.check_inputs(arrays)
        return build.results(outputs)

    def _run(self, arrays: list[Tensor], remote: object = None) -> list[Array]:
        build = self._build(arrays)
        return self._results(build, arrays, build.executable(remote).run(arrays))

    def run(self, feed: object, remote: object = None) -> list[Array]:
        """Return the outputs, in order and with tuples flattened, for a dict of inputs by name.

        `remote` is a session from `tvm.rpc`, or "host:port" for one that lasts for this call.
        """
        return self._run(self._exact.arrays(feed) or self._arrays(feed, may_share=remote is None), remote)

    def run_dlpack(self, feed: object) -> list[Tensor]:
        """Run as `run` does, but leave the outputs on the model's device, for any `from_dlpack` to take."""
        arrays = self._arrays(feed, may_share=True)
        build = self._build(arrays)
        return self._results(build, arrays, build.local.run_dlpack(arrays))

    def session(self, cache: Mapping[str, str], last_token: bool = False) -> Session:
        """Start a session with a KV cache or a state. `cache` maps each output to the input that it becomes next.

        With `last_token`, the first output has only the last position along its second axis.
        """
        # A program knows how its outputs' dimensions follow from the inputs', where Relay's types don't say.
        program = self._whole.program
        inputs, outputs = (program.inputs, program.results) if program else (self._inputs, self._outputs)
        caches = caches_of(cache, inputs, outputs, self.output_names)
        if last_token and (self._outputs[0].rank != 3 or any(x.output == 0 for x in caches)):
            raise QuantizationError("`last_token` needs a first output of (batch, token, class), which is no cache.")
        # What a branch appends to, as in a merged decoder, is copied in any case.
        exempt = {*(x.output for x in program.caches), *program.delivered} if program else set()
        if copied := [x for x in caches if x.grows and x.output not in exempt]:
            self._warn(
                f"This model's code can't append to {self._inputs[copied[0].input].name!r} in place, so each run of a "
                "session copies the KV cache. That takes a plain concatenation, and this version's `build`.",
                3,
            )
        # A state alone is small, and the code in an earlier version's file may need the checks of `_run`.
        on_gpu = any(x.grows for x in caches) and not (self._source.check_inputs or self._source.has_assumptions)
        return Session(self._inputs, caches, self._arrays, self._run, self._whole, last_token, on_gpu)

    def benchmark(self, feed: object = None, runs: int = 50, remote: object = None) -> timing.Timing:
        """Time a run, on `feed` or on made-up inputs. Copies to and from a GPU or a remote device are left out."""
        _check_runs(runs)
        arrays = self._given_or_made_up(feed)
        executable = (build := self._build(arrays)).executable(remote)
        outputs = executable.run(arrays)
        if feed is not None:
            self._results(build, arrays, outputs)
        return timing.summarize(lambda: executable.time_run(arrays), runs)

    def profile(self, feed: object = None, runs: int = 20, remote: object = None) -> timing.Profile:
        """Measure the time and rate of each kernel, and on this machine's CPU its fraction of the peak rate."""
        _check_runs(runs)
        arrays = self._given_or_made_up(feed)
        build = self._build(arrays)
        build.compiled("be profiled")
        executable = build.executable(remote)
        assert isinstance(executable, Compiled)
        outputs = executable.run_in_place(arrays)
        if feed is not None:
            self._results(build, arrays, outputs)
        macs = executable.last_sizes().macs
        return timing.profile(executable, macs, self._backend.peak_macs_per_second if remote is None else None, runs)

    def source(self, feed: object = None) -> str:
        """Return the generated assembly or CUDA C, of the code that serves `feed` if that is given."""
        build = self._whole if feed is None else self._build(self._arrays(feed))
        return self._backend.source(with_status(build.graph), build.compiled("show its source"))

    def save(self, path: PathLike) -> None:
        """Write one file, whole or not at all. It holds native code, and the graph to rebuild that from."""
        if os.fspath(path).lower().endswith(".onnx"):
            raise QuantizationError(
                f"{path} would not be an ONNX file. For that, use `onnx.save(relayq.to_onnx(qmod), path)`. "
                "To save this model, give another name, such as model.rq."
            )
        model_file.save(path, self._saved())


def _with_shape_ops(saved: model_file.Saved) -> Graph:
    if graph_json.can_describe(graph := saved.read_graph()):
        return graph
    from ..dialects.dynamic_ops import with_shape_ops

    return graph if isinstance(converted := with_shape_ops(graph), Mismatch) else converted


def _backend_for(target: Target, threads: int | None) -> Backend:
    from ..compiler.backend import backend_for

    return backend_for(target, threads)


def _unpickle(content: bytes) -> Model:
    """Stored pickles name this function, so it must keep its name and its module."""
    return Model(model_file.from_bytes(content))


def _check_runs(runs: int) -> None:
    if not isinstance(runs, int) or runs < 1:
        raise QuantizationError(f"`runs` must be a whole number of 1 or more, but it is {runs!r}.")


def load(path: PathLike, rebuild_for: Target = None, threads: int | None = None, mmap: bool = False) -> Model:
    """Open a file from `Model.save`. It holds native code, so load only files that you trust.

    With `rebuild_for`, a target as for `build`, that code is ignored and the model is compiled again.
    With `mmap`, processes share the weights in the file, which must then never be overwritten in place.
    """
    backend = None if rebuild_for is None else _backend_for(rebuild_for, threads)
    return Model(model_file.load(path, backend.device if backend else None, threads, mmap), backend)
