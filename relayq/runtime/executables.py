"""The ways to run a model whose input shapes are fixed."""

from __future__ import annotations

import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from .. import compat
from ..compat import Library, Tensor, TvmObject
from ..ir import Array, Node
from .memory import aligned_zeros
from .pacing import Pacer
from .program import ENTRY, Program


def _seconds_of(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


class Executable(ABC):
    @abstractmethod
    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        """Inputs are in the model's order, with its shapes and dtypes."""

    def run_dlpack(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Like `run`, with results that stay on the device."""
        return self.run(inputs)

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        return _seconds_of(self.run, inputs)


class Compiled(Executable):
    """A program of relayq's kernels."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @abstractmethod
    def time_steps(self, first: int, last: int) -> float:
        """Run some steps on what the last `run` on this thread left in memory."""


def _aligned(variable: Node) -> Array:
    dtype = np.dtype(variable.dtype)
    return aligned_zeros(variable.size * dtype.itemsize).view(dtype).reshape(variable.dims)


class _Workspace(threading.local):
    """Each Python thread has its own, so that one model can serve several at once."""

    def __init__(self, program: Program) -> None:
        self.inputs, self.outputs = list(map(_aligned, program.inputs)), list(map(_aligned, program.outputs))
        blocks = [*self.inputs, *self.outputs, program.constants, aligned_zeros(program.arena_size)]
        self.arguments = list(map(compat.tensor_view, blocks))


class OnThisCpu(Compiled):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self.threads, self._pacer = threads, Pacer(threads)
        self._entry = program.module[ENTRY]
        self._workspace = _Workspace(program)

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        for buffer, array in zip(self._workspace.inputs, inputs, strict=True):
            np.copyto(buffer, array)
        self._pacer.run(self._steps(0, len(self.program.steps)))
        return [buffer.copy() for buffer in self._workspace.outputs]

    def time_steps(self, first: int, last: int) -> float:
        return self._pacer.run_part(functools.partial(_seconds_of, self._steps(first, last)))

    def _steps(self, first: int, last: int) -> Callable[[], None]:
        return functools.partial(self._entry, *self._workspace.arguments, first, last)


class OffHost(Compiled):
    """On a GPU or over RPC. Times are taken on the device, and leave out the copies to and from it."""

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        return self.time_steps(0, len(self.program.steps))


class OnDevice(OffHost):
    def __init__(self, program: Program, module: Library, device: TvmObject) -> None:
        super().__init__(program)
        self._device, self._entry = device, module[ENTRY]
        self._timed = module.time_evaluator(ENTRY, device, number=1, repeat=1)
        self._inputs, self._outputs = self._empty(program.inputs), self._empty(program.outputs)
        self._memory = [
            compat.empty_tensor((n,), "uint8", device) for n in (program.constants.size, program.arena_size)
        ]
        self._memory[0].copyfrom(program.constants)
        self._lock = threading.Lock()

    def _empty(self, variables: Sequence[Node]) -> list[Tensor]:
        return [compat.empty_tensor(x.dims, x.dtype, self._device) for x in variables]

    def _launch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        pairs = zip(self._inputs, inputs, strict=True)
        tensors = [own.copyfrom(np.asarray(x, order="C")) if isinstance(x, np.ndarray) else x for own, x in pairs]
        self._entry(*tensors, *outputs, *self._memory, 0, len(self.program.steps))
        self._device.sync()

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        with self._lock:
            self._launch(inputs, self._outputs)
            return [tensor.numpy() for tensor in self._outputs]

    def run_dlpack(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._lock:
            self._launch(inputs, outputs := self._empty(self.program.outputs))
            return outputs

    def time_steps(self, first: int, last: int) -> float:
        with self._lock:
            return self._timed(*self._inputs, *self._outputs, *self._memory, first, last).mean


class Interpreted(Executable):
    """TVM's virtual machine, for what needs it: recursion, side effects, and shapes that depend on data."""

    def __init__(self, run: Callable[[Sequence[Array]], list[Array]], threads: int) -> None:
        self._run, self._pacer = run, Pacer(threads)
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        with self._lock:
            return self._pacer.run(lambda: self._run(inputs))
