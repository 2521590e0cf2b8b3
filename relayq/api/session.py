"""Implements `Session`, which keeps a decoder's KV cache from one run to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import QuantizationError, suggestion
from ..ir import Array, Node
from ..runtime.build import Build
from ..runtime.executables import OnThisCpu
from ..runtime.memory import aligned_empty
from ..runtime.sizing import shapes_of

_MIN_CAPACITY = 256  # positions


@dataclass(frozen=True)
class KVCache:
    output: int
    input: int
    axis: int  # along which it grows


def _number(name: object, names: Sequence[str], role: str, others: Mapping[object, int]) -> int:
    if (number := names.index(name) if name in names else others.get(name)) is None:
        raise QuantizationError(
            f"`cache` maps each output to an input, and the model has no {role} {name!r}.{suggestion(str(name), names)}"
        )
    return number


def caches_of(given: object, inputs: Sequence[Node], outputs: Sequence[Node], names: Sequence[str]) -> list[KVCache]:
    if not isinstance(given, Mapping) or not given:
        raise QuantizationError('`cache` must map outputs to inputs, as in {"present.0.key": "past_key_values.0.key"}.')
    caches, numbered = [], dict[object, int]((key, n) for n in range(len(names)) for key in (n, f"output{n}"))
    for present, past in given.items():
        new, old = _number(present, names, "output", numbered), _number(past, [x.name for x in inputs], "input", {})
        x, y = inputs[old], outputs[new]
        # The first axis is the batch's, unless it is the only dynamic one.
        axes = [axis for axis, dim in enumerate(x.shape) if not isinstance(dim, int)]
        if (x.dtype, x.rank) != (y.dtype, y.rank) or not axes:
            raise QuantizationError(
                f"The input {past!r} is {x.type}, and the output {present!r} is {y.type}. "
                "A KV cache needs one dtype and rank, and a dynamic axis to grow along."
            )
        grown = [axis for axis in axes if x.shape[axis] != y.shape[axis]]
        caches.append(KVCache(new, old, (grown or axes)[-1]))
    if len({x.input for x in caches}) < len(caches) or len({x.output for x in caches}) < len(caches):
        raise QuantizationError("`cache` names an input or an output twice.")
    return caches


def _with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _front(buffer: Array, axis: int, length: int) -> Array:
    return buffer[(*[slice(None)] * axis, slice(length))]


class Session:
    """Holds the KV cache of one sequence, or of one batch. Only one thread may use it at a time."""

    def __init__(
        self,
        inputs: Sequence[Node],
        caches: Sequence[KVCache],
        read: Callable[[object, Sequence[Node]], list[Array]],
        run: Callable[[list[Array]], list[Array]],
        in_place: Build | None,
    ) -> None:
        """`read` gives a feed's arrays for some inputs, and `run` serves where `in_place` can't."""
        self._inputs, self._caches, self._read, self._run, self._in_place = inputs, caches, read, run, in_place
        self._fed = sorted(set(range(len(inputs))) - {x.input for x in caches})
        self.reset()

    def reset(self) -> None:
        """Empty the KV cache, for a new sequence. Earlier results keep their values."""
        self._pasts: list[Array] = []
        self._buffers: list[Array] = []  # of which those are the front, if they lie in place
        self._capacity = np.empty(0, "uint8")

    def _empty(self, cache: KVCache, fed: Mapping[int, Array]) -> Array:
        """Return an empty KV cache. Its other dynamic dimensions follow the inputs that have them, or the batch."""
        x = self._inputs[cache.input]
        known = {
            dim: size for n, array in fed.items() for dim, size in zip(self._inputs[n].shape, array.shape, strict=True)
        }
        batch = next((len(array) for array in fed.values() if array.ndim), 1)
        shape = [dim if isinstance(dim, int) else known.get(dim, batch) for dim in x.shape]
        return np.empty(_with_length(shape, cache.axis, 0), x.dtype)

    def _reserve(self, pasts: Sequence[Array], length: int) -> None:
        """Move the KV caches to buffers of twice `length`, so that each position is copied about once."""
        capacity, buffers = max(2 * length, _MIN_CAPACITY), []
        for cache, past in zip(self._caches, pasts, strict=True):
            buffers.append(aligned_empty(_with_length(past.shape, cache.axis, capacity), past.dtype))
            _front(buffers[-1], cache.axis, past.shape[cache.axis])[...] = past
        self._buffers, self._capacity = buffers, aligned_empty((capacity,), np.dtype("uint8"))

    def _run_in_place(self, build: Build, arrays: list[Array]) -> list[Array]:
        executable = build.local
        assert build.program and isinstance(executable, OnThisCpu)
        shapes = build.program.sizes_for(shapes_of([*arrays, self._capacity])).outputs
        length = max(shapes[x.output][x.axis] for x in self._caches)
        # A first run that was refused may have left buffers for another batch.
        if length > len(self._capacity) or not (self._buffers and self._pasts):
            self._reserve([arrays[x.input] for x in self._caches], length)
        # The code takes their addresses and their shapes, and knows their strides from the capacity.
        arrays, places = [*arrays, self._capacity], {}
        for cache, buffer in zip(self._caches, self._buffers, strict=True):
            arrays[cache.input] = np.ndarray(arrays[cache.input].shape, buffer.dtype, buffer)
            places[cache.output] = np.ndarray(shapes[cache.output], buffer.dtype, buffer)
        results = build.results(executable.run_on(arrays, places))
        for cache, buffer in zip(self._caches, self._buffers, strict=True):
            results[cache.output] = _front(buffer, cache.axis, shapes[cache.output][cache.axis])
        return results

    def run(self, feed: object) -> list[Array]:
        """Run as `Model.run` does, on a feed without the KV cache. The cache's outputs are read-only."""
        held = (self._inputs[x.input].name for x in self._caches)
        if isinstance(feed, Mapping) and (given := [name for name in held if name in feed]):
            raise QuantizationError(f"The session holds {given[0]!r}, so leave it out of the feed.")
        fed = dict(zip(self._fed, self._read(feed, [self._inputs[n] for n in self._fed]), strict=True))
        pasts = self._pasts or [self._empty(cache, fed) for cache in self._caches]
        every = fed | {cache.input: past for cache, past in zip(self._caches, pasts, strict=True)}
        arrays = [every[n] for n in range(len(self._inputs))]
        if self._in_place:
            results = self._run_in_place(self._in_place, arrays)
        else:
            results, self._buffers = self._run(arrays), []
        self._pasts = [results[cache.output] for cache in self._caches]
        for past in self._pasts:
            past.flags.writeable = False
        return results
