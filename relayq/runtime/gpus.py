"""Runs a program on this machine's GPUs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ..compat import Tensor, cuda_driver, tvm
from ..compat.cuda_graphs import CudaGraph, Recorder
from ..errors import QuantizationError
from ..ir import Array, ops
from .executables import OffHost, OnDevice
from .gpu_arrays import GpuArray
from .gpu_sessions import Held, SessionRuns, launch_table_of
from .host import missing_gpu
from .program import Program
from .sizing import RunSizes

_MAX_GRAPHS = 16
# Kernel calls that may wait for the GPU, and copy to the host on the default stream.
_WITH_THE_HOST = {"tvm", "loop", "shape", *(name.removeprefix("relayq.") for name in ops.HostOp.names())}


@contextlib.contextmanager
def _explaining_old_drivers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "UNSUPPORTED_PTX_VERSION" not in str(error):
            raise
        raise QuantizationError(
            "NVIDIA's driver is older than the CUDA compiler that made the model's PTX. Update the driver, or "
            "build the model here with nvcc, or with an NVRTC no later than the driver's CUDA version."
        ) from None


class _OnGpu(OnDevice):
    """Runs on one GPU. A run whose shapes and addresses were seen before is one CUDA graph."""

    def __init__(self, program: Program, number: int) -> None:
        super().__init__(program, program.module, tvm.cuda(number))
        self._number, self._recorder = number, Recorder(number)
        # A decoder's first step is among those, but only checks the size of its arena.
        self._involves_host = any(x.op in _WITH_THE_HOST for x in program.steps) and not launch_table_of(program)
        self._graphs: dict[object, CudaGraph | None] = {}  # the last used comes last
        self._sessions = SessionRuns(program, number, self._constants, self._recorder)

    def _launcher(self, tensors: Sequence[Tensor], first: int, last: int) -> Callable[[], object]:
        launch = functools.partial(self._entry, *tensors, first, last)
        if self._involves_host:
            return functools.partial(cuda_driver.on_default_stream, self._number, launch)
        if (key := tuple((cuda_driver.address_of(x), *x.shape) for x in tensors)) in self._graphs:
            graph = self._graphs[key] = self._graphs.pop(key) or self._recorder.record(launch)
            return graph.launch if graph else launch
        self._graphs[key] = None
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return launch

    def _call(self, tensors: Sequence[Tensor], first: int, last: int) -> None:
        with _explaining_old_drivers():
            self._launcher(tensors, first, last)()
        cuda_driver.wait_for(cuda_driver.current_stream())

    @contextlib.contextmanager
    def sessions(self) -> Iterator[SessionRuns]:
        with self._lock, _explaining_old_drivers():
            yield self._sessions

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        with self._lock:
            memory = self._memory
            tensors = [*memory.inputs, *memory.outputs, self._constants, memory.arena]
            return cuda_driver.seconds_of(self._launcher(tensors, 0, len(self.program.steps)))


class OnThisGpu(OffHost):
    """Runs on the GPU that holds the inputs, or else on the current one. Each gets its own copy of the weights."""

    def __init__(self, program: Program, needs: Sequence[str]) -> None:
        super().__init__(program)
        self._needs, self._by_number = needs, dict[int, _OnGpu]()

    @contextlib.contextmanager
    def _gpu_for(self, inputs: Sequence[Tensor]) -> Iterator[_OnGpu]:
        there = (x for x in inputs if not isinstance(x, np.ndarray))
        numbers = sorted({x.block.number if isinstance(x, GpuArray) else x.__dlpack_device__()[1] for x in there})
        if len(numbers) > 1:
            raise QuantizationError(f"The inputs are on GPUs {numbers[0]} and {numbers[1]}. Move them to one.")
        number = numbers[0] if numbers else cuda_driver.current_gpu() or 0
        with cuda_driver.on_gpu(number):
            if number not in self._by_number:
                if missing := missing_gpu(self._needs, number):
                    raise QuantizationError(f"The model needs {missing}, so GPU {number} can't run it. Rebuild it.")
                self._by_number.setdefault(number, _OnGpu(self.program, number))
            yield self._by_number[number]

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        with self._gpu_for(inputs) as gpu:
            return gpu.run(inputs)

    def run_dlpack(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._gpu_for(inputs) as gpu:
            return gpu.run_dlpack(inputs)

    def run_session(
        self, arrays: Sequence[Held], held: Collection[tuple[int, int]], buffers: dict[int, GpuArray], last_token: bool
    ) -> list[Held]:
        """Run as `SessionRuns.run` does, on the GPU that has the cache."""
        with self._gpu_for(arrays) as gpu, gpu.sessions() as sessions:
            return sessions.run(arrays, held, buffers, last_token, next(gpu.run_numbers))

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        with self._gpu_for(inputs) as gpu:
            return gpu.time_run(inputs)

    def last_sizes(self) -> RunSizes:
        with self._gpu_for(()) as gpu:
            return gpu.last_sizes()

    def time_steps(self, first: int, last: int) -> float:
        with self._gpu_for(()) as gpu:
            return gpu.time_steps(first, last)
