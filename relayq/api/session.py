"""Implements `Session`, which keeps a decoder's KV cache, or a recurrent state, from one run to the next."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..compat import Tensor
from ..errors import QuantizationError
from ..ir import Array, Node
from ..runtime.build import Build
from ..runtime.executables import OnThisCpu
from ..runtime.gpu_arrays import GpuArray
from ..runtime.gpus import OnThisGpu
from ..runtime.memory import aligned_empty, capacity_for
from ..runtime.sizing import shapes_of
from .caches import Cache


def _front(array: Tensor, axis: int, length: int) -> Tensor:
    return array.front(axis, length) if isinstance(array, GpuArray) else array[(*[slice(None)] * axis, slice(length))]


def _rows(array: Tensor, indices: Array, axis: int) -> Tensor:
    return array.with_rows(indices.tolist(), axis) if isinstance(array, GpuArray) else array.take(indices, axis)


def _with_room(past: Array, axis: int, length: int) -> Array:
    """Copy a KV cache to a buffer that has room for `length` positions, and more."""
    shape = (*past.shape[:axis], capacity_for(length), *past.shape[axis + 1 :])
    _front(buffer := aligned_empty(shape, past.dtype), axis, past.shape[axis])[...] = past
    return buffer


class Session:
    """Holds the KV cache of one sequence, or of one batch. Only one thread may use it at a time."""

    def __init__(
        self,
        inputs: Sequence[Node],
        caches: Sequence[Cache],
        read: Callable[[object, Sequence[Node]], list[Array]],
        run: Callable[[list[Array]], list[Array]],
        build: Build,
        last_token: bool,
        on_gpu: bool,
    ) -> None:
        """`read` gives a feed's arrays for some inputs, and `run` serves where `build` has nothing for sessions.

        With `on_gpu`, a GPU that runs the model also holds the cache.
        """
        self._inputs, self._caches, self._read, self._run = inputs, caches, read, run
        self._build, self._last_token, self._on_gpu = build, last_token, on_gpu
        self.reset()

    def reset(self) -> None:
        """Empty the KV cache, for a new sequence. Earlier results keep their values."""
        self._hold({})

    def _hold(self, pasts: Mapping[int, Array]) -> None:
        # Each is by its input's number. A past is the front of its buffer, if it has one, and no run changes that part.
        self._pasts, self._buffers = dict(pasts), dict[int, Tensor]()

    def __copy__(self) -> Session:
        """Return a session that goes on from the same cache, in memory of its own."""
        twin = Session(self._inputs, self._caches, self._read, self._run, self._build, self._last_token, self._on_gpu)
        twin._hold(self._pasts)
        return twin

    def __deepcopy__(self, memo: object) -> Session:
        return self.__copy__()

    def trim(self, length: int) -> None:
        """Keep only the first `length` positions of the KV cache."""
        if not (axes := {x.input: x.axis or 0 for x in self._caches if x.grows}):
            raise QuantizationError("The session holds a state, which has no positions to trim. Use `copy.copy`.")
        held = min((self._pasts[n].shape[axis] for n, axis in axes.items() if n in self._pasts), default=0)
        if not (isinstance(length, numbers.Integral) and 0 <= length <= held):
            raise QuantizationError(f"The KV cache has {held} positions, so it can't be trimmed to {length!r}.")
        if length < held:
            self._hold({n: _front(past, axes[n], length) if n in axes else past for n, past in self._pasts.items()})

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows of the batch, in this order. One may be repeated, as in a beam search."""
        axes, indices = {x.input: x.batch_axis(self._inputs) for x in self._caches}, np.asarray(rows)
        batch = min((past.shape[axes[n]] for n, past in self._pasts.items()), default=0)
        if indices.ndim != 1 or indices.dtype.kind not in "iu" or not ((indices >= 0) & (indices < batch)).all():
            raise QuantizationError(
                f"The session holds {batch} rows, so `rows` must list numbers below that: {rows!r}."
            )
        self._hold({n: _rows(past, indices, axes[n]) for n, past in self._pasts.items()})

    def _run_in_place(self, executable: OnThisCpu, arrays: list[Array], buffers: dict[int, Array]) -> list[Array]:
        """Append to the `buffers`, which are made or replaced as needed."""
        program, held = executable.program, {(x.output, x.input) for x in self._caches}
        shapes = program.sizes_for(shapes_of(arrays), self._last_token).outputs
        own, arrays, places = [x for x in program.caches if (x.output, x.input) in held], list(arrays), {}
        for x in own:
            length = shapes[x.output][x.axis]
            if x.input not in buffers or buffers[x.input].shape[x.axis] < length:
                buffers[x.input] = _with_room(arrays[x.input], x.axis, length)
            # The code takes their addresses and their shapes, and knows their strides from the capacity.
            buffer = buffers[x.input]
            arrays[x.input] = np.ndarray(arrays[x.input].shape, buffer.dtype, buffer)
            places[x.output] = np.ndarray(shapes[x.output], buffer.dtype, buffer)
        capacities = (buffers[x.input].shape[x.axis] if x.output in places else 0 for x in program.caches)
        results = self._build.results(executable.run_on(arrays, places, (self._last_token, *capacities)))
        for x in own:
            results[x.output] = _front(buffers[x.input], x.axis, shapes[x.output][x.axis])
        return results

    def run(self, feed: object) -> list[Array]:
        """Run as `Model.run` does. A part of the cache that `feed` has replaces the one that is held.

        The cache's outputs are read-only. From a GPU, each is copied only if its values are used.
        """
        named = feed if isinstance(feed, Mapping) else ()
        held = [x for x in self._caches if self._inputs[x.input].name not in named]
        numbers = sorted(set(range(len(self._inputs))) - {x.input for x in held})
        fed = dict(zip(numbers, self._read(feed, [self._inputs[n] for n in numbers]), strict=True))
        pasts = {x.input: self._pasts[x.input] if x.input in self._pasts else x.first(self._inputs, fed) for x in held}
        arrays = [fed[n] if n in fed else pasts[n] for n in range(len(self._inputs))]
        buffers = {n: buffer for n, buffer in self._buffers.items() if n not in fed}
        program, executable = self._build.program, self._build.local if self._build.program else None
        if program and program.variables and isinstance(executable, OnThisCpu):
            results = self._run_in_place(executable, arrays, buffers)
        elif self._on_gpu and isinstance(executable, OnThisGpu):
            pairs = {(x.output, x.input) for x in self._caches}
            results = self._build.results(executable.run_session(arrays, pairs, buffers, self._last_token))
        else:
            results = self._run(arrays)
        for x in self._caches:
            # A merged decoder gives an empty tensor for what it leaves as it was: the keys of its encoder.
            if not (x.grows or results[x.output].size) and arrays[x.input].size:
                results[x.output] = arrays[x.input].copy() if x.input in fed else arrays[x.input]
            if isinstance(results[x.output], np.ndarray):
                results[x.output].flags.writeable = False
        self._pasts, self._buffers = {x.input: results[x.output] for x in self._caches}, buffers
        return [results[0][:, -1:], *results[1:]] if self._last_token else results
