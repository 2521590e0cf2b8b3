"""Defines the ways to run a compiled model."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

import numpy as np

from .. import compat
from ..compat import Library, Tensor, TvmObject
from ..ir import Array
from .adaptive_threads import AdaptiveThreads
from .memory import aligned_empty, aligned_zeros, as_kernels_read
from .program import ENTRY, Program
from .sizing import RunSizes, shapes_of
from .whole_runs import Call, run_whole

_MAX_COPIED = 1 << 15  # elements of outputs. More repay describing new tensors to the code.


def _seconds_of(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


class Executable(ABC):
    @abstractmethod
    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        """Run on inputs that are in the model's order, and have its shapes and dtypes."""

    def run_in_place(self, inputs: Sequence[Tensor]) -> list[Array]:
        """Run, and return results that this thread's next run may overwrite."""
        return self.run(inputs)

    def run_dlpack(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run, and return results that stay on the device."""
        return self.run(inputs)

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        return _seconds_of(self.run, inputs)


class Memory:
    """Holds a program's inputs, outputs and arena. Each block grows to the largest request, and no further."""

    def __init__(self, program: Program, allocate: Callable[[int, str], Tensor], view: Callable[..., Tensor]) -> None:
        self._allocate, self._view, self._count = allocate, view, len(program.inputs)
        self._dtypes = [*(x.dtype for x in (*program.inputs, *program.outputs)), "uint8"]
        self._blocks: list[Tensor] = [None] * len(self._dtypes)
        self._sizes: RunSizes | None = None
        self.arena: Tensor = None
        self._least_arena = 0
        self._last_arena: Tensor = None

    def _tensor(self, number: int, shape: Sequence[int]) -> Tensor:
        if self._blocks[number] is None or self._blocks[number].shape[0] < math.prod(shape):
            self._blocks[number] = self._sizes = self._last_arena = None  # freed first
            self._blocks[number] = self._allocate(max(math.prod(shape), 1), self._dtypes[number])
        return self._view(self._blocks[number], shape)

    def arena_of(self, size: int) -> Tensor:
        """Return an arena for a run that has its inputs and outputs elsewhere."""
        size = max(size, self._least_arena)
        if self._last_arena is None or self._last_arena.shape[0] != size:
            self._last_arena = self._tensor(-1, (size,))
        return self._last_arena

    def grow_arena(self, size: int) -> None:
        """Give this run and all later ones at least so many bytes."""
        self.arena = self._sizes = None
        self._tensor(-1, (size,))
        self._least_arena = size

    def fit(self, sizes: RunSizes) -> bool:
        """Resize the tensors for a request, and return whether they changed."""
        if sizes is self._sizes:
            return False
        self.arena, self._sizes, self.inputs, self.outputs = None, None, [], []
        tensors = [self._tensor(number, shape) for number, shape in enumerate((*sizes.inputs, *sizes.outputs))]
        self.arena = self.arena_of(sizes.arena)
        self._sizes, self.inputs, self.outputs = sizes, tensors[: self._count], tensors[self._count :]
        return True


class Compiled(Executable):
    """Runs a program of relayq's kernels."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.run_numbers: Iterator[int] = itertools.count()  # which seed its random ops

    @abstractmethod
    def time_steps(self, first: int, last: int) -> float:
        """Time some kernel calls, on what the last `run_in_place` on this thread left in memory."""

    @abstractmethod
    def last_sizes(self) -> RunSizes:
        """Return the sizes of the last `run` on this thread."""


def _aligned(count: int, dtype: str) -> Array:
    return aligned_zeros(count * np.dtype(dtype).itemsize).view(dtype)


class Workspace:
    """Holds one calling thread's memory, so that one model can serve several at once."""

    def __init__(self, program: Program) -> None:
        self.memory = Memory(program, _aligned, lambda block, shape: block[: math.prod(shape)].reshape(shape))
        self.arguments = list[Tensor]()
        self.sizes: RunSizes


class OnThisCpu(Compiled):
    _takes_read_only = False  # DLPack can't describe such an array to TVM.

    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self.threads, self._adaptive = threads, AdaptiveThreads(threads)
        self._callers, self._dtypes = threading.local(), [np.dtype(x.dtype) for x in program.outputs]

    @functools.cached_property
    def _small_fixed_sizes(self) -> RunSizes | None:
        """Return the sizes of every run, if they are all alike, and have few outputs to copy."""
        if self.program.variables or not all(x.is_static for x in self.program.inputs):
            return None
        sizes = self.program.sizes_for(shapes_of(self.program.inputs))
        return sizes if sizes.output_elements <= _MAX_COPIED else None

    @property
    def _workspace(self) -> Workspace:
        """Take it before a run starts, since the run may move to a thread that has a larger pool."""
        if not hasattr(self._callers, "workspace"):
            self._callers.workspace = Workspace(self.program)
        return self._callers.workspace

    @functools.cached_property
    def _entry(self) -> TvmObject:
        return self.program.module[ENTRY]

    @functools.cached_property
    def _constants(self) -> Tensor:
        return compat.host_view(self.program.constants)

    def _arguments(self, inputs: Sequence[Array], outputs: Sequence[Array], arena: Array) -> list[Tensor]:
        *views, base = map(compat.host_view, (*inputs, *outputs, arena))
        return [*views, self._constants, base]

    def _with_inputs(self, arguments: list[Tensor], inputs: Sequence[Array]) -> list[Tensor]:
        """Return `arguments` with other inputs of the same shapes."""
        return [*map(compat.host_view, inputs), *arguments[len(inputs) :]]

    def _readable(self, number: int, array: Array) -> Array:
        """relayq's kernels read at any address, so that a request is not copied first."""
        flags = array.flags
        is_plain = flags.c_contiguous and flags.aligned and (flags.writeable or self._takes_read_only)
        return array if is_plain and number in self.program.unaligned_inputs else as_kernels_read(array)

    def _fitted(self, workspace: Workspace, sizes: RunSizes) -> Call:
        if (memory := workspace.memory).fit(sizes):
            workspace.arguments = self._arguments(memory.inputs, memory.outputs, memory.arena)
        return functools.partial(self._call, workspace.arguments), memory.arena

    def _filled(self, workspace: Workspace, inputs: Sequence[Tensor]) -> RunSizes:
        self._fitted(workspace, sizes := self.program.sizes_for(shapes_of(inputs)))
        for buffer, array in zip(workspace.memory.inputs, inputs, strict=True):
            np.copyto(buffer, array)
        return sizes

    def _run_whole(self, sizes: RunSizes, prepared: Callable[[RunSizes], Call], settings: Sequence[int] = ()) -> None:
        options = self._workspace.memory.grow_arena, next(self.run_numbers), settings
        run = functools.partial(run_whole, self.program, sizes, prepared, *options)
        self._workspace.sizes = self._adaptive.run(run, attrgetter("work"))

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        if not (sizes := self._small_fixed_sizes):
            return self.run_on(inputs, {})
        # The tensors of the last run serve again, but for the inputs'.
        if not (workspace := self._workspace).arguments:
            self._fitted(workspace, sizes)
            workspace.sizes = sizes
        inputs = list(map(self._readable, range(len(inputs)), inputs))
        call = functools.partial(self._call, self._with_inputs(workspace.arguments, inputs), 0, len(sizes.macs))
        self._adaptive.run(call)
        return list(map(np.ndarray.copy, workspace.memory.outputs))

    def run_on(
        self, inputs: Sequence[Array], places: Mapping[int, Array], settings: Sequence[int] = (0,)
    ) -> list[Array]:
        """Read inputs where they lie, and write each output to its place, or else to a new array."""
        inputs = [self._readable(number, x) for number, x in enumerate(inputs)]
        outputs, memory = dict(places), self._workspace.memory

        def prepared(sizes: RunSizes) -> Call:
            for number, kind in enumerate(zip(sizes.outputs, self._dtypes, strict=True)):
                if number not in outputs or outputs[number].shape != kind[0]:
                    outputs[number] = aligned_empty(*kind)
            arena = memory.arena_of(sizes.arena)
            arguments = self._arguments(inputs, [outputs[number] for number in sorted(outputs)], arena)
            return functools.partial(self._call, arguments), arena

        self._run_whole(self.program.sizes_for(shapes_of(inputs), settings[0]), prepared, settings)
        return [outputs[number] for number in sorted(outputs)]

    def run_in_place(self, inputs: Sequence[Tensor]) -> list[Array]:
        workspace = self._workspace
        self._run_whole(self._filled(workspace, inputs), functools.partial(self._fitted, workspace))
        return workspace.memory.outputs

    def last_sizes(self) -> RunSizes:
        return self._workspace.sizes

    def time_steps(self, first: int, last: int) -> float:
        call = functools.partial(_seconds_of, self._call, self._workspace.arguments, first, last)
        return self._adaptive.run_part(call)

    def _call(self, arguments: Sequence[Tensor], first: int, last: int) -> None:
        self._entry(*arguments, first, last)


class OffHost(Compiled):
    """Runs on a GPU or over RPC. Times are taken on the device, and leave out the copies to and from it."""

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        return self.time_steps(0, len(self.program.steps))


class OnDevice(OffHost):
    def __init__(self, program: Program, module: Library, device: TvmObject) -> None:
        super().__init__(program)
        self._device, self._entry = device, module[ENTRY]
        self._timed = module.time_evaluator(ENTRY, device, number=1, repeat=1)
        self._memory = Memory(
            program, lambda count, dtype: compat.empty_tensor((count,), dtype, device), compat.front_of
        )
        self._constants = self._empty(program.constants.shape, "uint8").copyfrom(program.constants)
        self._lock = threading.Lock()

    def _empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return compat.empty_tensor(shape, dtype, self._device)

    def _launch(self, inputs: Sequence[Tensor], to_new_tensors: bool) -> list[Tensor]:
        (memory := self._memory).fit(sizes := self.program.sizes_for(shapes_of(inputs)))
        pairs = zip(memory.inputs, inputs, strict=True)
        tensors = [own.copyfrom(np.asarray(x, order="C")) if isinstance(x, np.ndarray) else x for own, x in pairs]
        outputs: dict[int, Tensor] = {}

        def prepared(sizes: RunSizes) -> Call:
            memory.fit(sizes)
            for number, x in enumerate(memory.outputs):
                if number not in outputs or number in self.program.delivered:
                    outputs[number] = self._empty(x.shape, x.dtype) if to_new_tensors else x
            arguments = [*tensors, *outputs.values(), self._constants, memory.arena]
            return functools.partial(self._call, arguments), memory.arena

        self._sizes = run_whole(self.program, sizes, prepared, memory.grow_arena, next(self.run_numbers))
        return list(outputs.values())

    def _call(self, tensors: Sequence[Tensor], first: int, last: int) -> None:
        self._entry(*tensors, first, last)
        self._device.sync()

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        with self._lock:
            return [tensor.numpy() for tensor in self._launch(inputs, to_new_tensors=False)]

    def run_dlpack(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._lock:
            return self._launch(inputs, to_new_tensors=True)

    def last_sizes(self) -> RunSizes:
        return self._sizes

    def time_steps(self, first: int, last: int) -> float:
        with self._lock:
            memory = self._memory
            return self._timed(*memory.inputs, *memory.outputs, self._constants, memory.arena, first, last).mean


class Interpreted(Executable):
    """Runs TVM's virtual machine, for recursion, side effects, and ops whose shapes only TVM can find."""

    def __init__(self, run: Callable[[Sequence[Array]], list[Array]], threads: int) -> None:
        self._run, self._adaptive = run, AdaptiveThreads(threads)
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        with self._lock:
            return self._adaptive.run(lambda: self._run(inputs))
