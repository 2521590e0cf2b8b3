"""Runs a decoder on one GPU, where its KV cache stays and grows in place."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ..compat import Tensor, TvmObject, cuda_driver
from ..compat.cuda_graphs import AdjustableGraph, Recorder
from ..ir import Array
from .gpu_arrays import Block, GpuArray
from .memory import capacity_for
from .program import ENTRY, LAUNCH_TABLE, CacheInfo, Program
from .sizing import RunSizes, shapes_of
from .whole_runs import Call, run_whole

Held: TypeAlias = Array | GpuArray
_HEADROOM = 1.25  # A mask grows with each token, and allocating waits for the whole GPU.


def launch_table_of(program: Program) -> TvmObject | None:
    try:
        return program.module[LAUNCH_TABLE]
    except AttributeError:
        return None


class SessionRuns:
    """Serves all of a model's sessions on one GPU, one run at a time. They share its scratch memory and its graphs."""

    def __init__(self, program: Program, number: int, constants: Tensor, recorder: Recorder) -> None:
        self._program, self._number, self._constants, self._recorder = program, number, constants, recorder
        self._directly = functools.partial(cuda_driver.on_default_stream, number)
        self._entry, self._list_launches = program.module[ENTRY], launch_table_of(program)
        self._blocks, self._least_arena = dict[int, Block](), 0
        self._table = np.zeros((0, 0), "int64")
        self._graphs: dict[bytes, AdjustableGraph | None] = {}  # by the kernels that they launch

    def _scratch(self, place: int, shape: tuple[int, ...], dtype: str) -> GpuArray:
        """Return memory for the entry function's tensor number `place`, which the next run overwrites."""
        if place not in self._blocks or self._blocks[place].count < math.prod(shape):
            self._blocks.pop(place, None)
            self._blocks[place] = Block(self._number, int(_HEADROOM * math.prod(shape)), dtype)
        return GpuArray(self._blocks[place], shape, 0, math.prod(shape[:1]))

    def _arena(self, sizes: RunSizes) -> GpuArray:
        return self._scratch(-1, (max(sizes.arena, self._least_arena),), "uint8")

    def _grow_arena(self, size: int) -> None:
        self._least_arena = size

    def _contiguous(self, place: int, x: Held) -> GpuArray:
        if isinstance(x, GpuArray) and x.is_contiguous:
            return x
        return self._scratch(place, x.shape, x.dtype.name).fill(x)

    def _launches(self, tensors: Sequence[GpuArray], sizes: RunSizes, settings: Sequence[int]) -> Array:
        assert self._list_launches
        others = cuda_driver.address_of(self._constants), self._arena(sizes).block.address
        values = [*(x.block.address for x in tensors), *others, *settings, *itertools.chain(*sizes.inputs)]
        given = np.array(values, "int64")
        self._list_launches(given.ctypes.data, self._table.ctypes.data, self._table.size)
        if not self._table.size:
            self._table = np.zeros(given[:2], "int64")
            return self._launches(tensors, sizes, settings)
        return self._table

    def _call_entry(
        self,
        tensors: Callable[[RunSizes], list[GpuArray]],
        sizes: RunSizes,
        settings: Sequence[int],
        run_number: int,
        make: Callable[[Callable[[], object]], None],
    ) -> None:
        """`make` gets a function that launches the kernels."""

        def prepared(sizes: RunSizes) -> Call:
            *own, arena = (x.block.tensor(x.shape) for x in (*tensors(sizes), self._arena(sizes)))
            return lambda *steps: make(functools.partial(self._entry, *own, self._constants, arena, *steps)), arena

        run_whole(self._program, sizes, prepared, self._grow_arena, run_number, settings)

    def _launch(
        self, tensors: Callable[[RunSizes], list[GpuArray]], sizes: RunSizes, settings: Sequence[int], run_number: int
    ) -> None:
        """The second run that launches the same kernels records them, whatever its lengths and addresses."""
        call_entry = functools.partial(self._call_entry, tensors, sizes, settings, run_number)
        if not self._list_launches:
            return call_entry(self._directly)
        table = self._launches(tensors(sizes), sizes, settings)
        key, table = (is_made := table[:, 0] > 0).tobytes(), table[is_made]

        def record(launch: Callable[[], object]) -> None:
            if recorded := self._recorder.record(launch):
                self._graphs[key] = AdjustableGraph(recorded, table)
            else:
                self._directly(launch)

        if not (graph := self._graphs.get(key)):
            call_entry(record if key in self._graphs and len(table) else self._directly)
            graph = self._graphs.setdefault(key, None)
        if graph:
            graph.launch(table)
            cuda_driver.wait_for(cuda_driver.current_stream())

    def run(
        self,
        arrays: Sequence[Held],
        held: Collection[tuple[int, int]],
        buffers: dict[int, GpuArray],
        last_token: bool,
        run_number: int,
    ) -> list[Held]:
        """`held` has the output and the input of each cache. Those outputs stay on the GPU, and never change.

        An input with an entry in `buffers` is the front of that, and may be appended to. Others get one if they can.
        """
        program, sizes = self._program, self._program.sizes_for(shapes_of(arrays), last_token)
        own = [x for x in program.caches if (x.output, x.input) in held]
        for x in own:
            past, length = arrays[x.input], sizes.outputs[x.output][x.axis]
            if x.input not in buffers or buffers[x.input].capacity < length:
                room = GpuArray.empty(self._number, past.shape, past.dtype, x.axis, capacity_for(length))
                buffers[x.input] = room.fill(past)
        pasts, outputs = _in_buffers(own, buffers, sizes)
        inputs = [pasts[n] if n in pasts else self._contiguous(n, x) for n, x in enumerate(arrays)]
        settings = last_token, *(outputs[x.output].capacity if x.output in outputs else 0 for x in program.caches)
        kept = {output for output, _ in held}

        def tensors(sizes: RunSizes) -> list[GpuArray]:
            for n, (shape, x) in enumerate(zip(sizes.outputs, program.outputs, strict=True)):
                if n not in kept:
                    outputs[n] = self._scratch(len(inputs) + n, shape, x.dtype)
                elif n not in outputs or outputs[n].shape != shape:
                    outputs[n] = GpuArray.empty(self._number, shape, np.dtype(x.dtype))
            return [*inputs, *(outputs[n] for n in range(len(outputs)))]

        cuda_driver.wait_for_copies()
        self._launch(tensors, sizes, settings, run_number)
        return [outputs[n] if n in kept else outputs[n].to_host() for n in range(len(outputs))]


def _in_buffers(
    caches: Sequence[CacheInfo], buffers: Mapping[int, GpuArray], sizes: RunSizes
) -> tuple[dict[int, GpuArray], dict[int, GpuArray]]:
    """Return the caches' inputs and their outputs, each by its number."""
    pasts = {x.input: buffers[x.input].front(x.axis, sizes.inputs[x.input][x.axis]) for x in caches}
    return pasts, {x.output: buffers[x.input].front(x.axis, sizes.outputs[x.output][x.axis]) for x in caches}
