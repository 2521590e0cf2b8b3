"""Runs a program on this machine's GPUs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p

import numpy as np

from ..compat import Tensor, cuda_driver, tvm
from ..errors import QuantizationError
from ..ir import Array, ops
from .executables import OffHost, OnDevice
from .host import missing_gpu
from .program import Program
from .sizing import RunSizes

_MAX_GRAPHS = 16
# Kernel calls that may wait for the GPU, and copy to the host on the default stream.
_WITH_THE_HOST = {"tvm", "loop", "shape", *(name.removeprefix("relayq.") for name in ops.HostOp.names())}


class _OnGpu(OnDevice):
    """Runs on one GPU. A run whose shapes and addresses were seen before is one CUDA graph."""

    def __init__(self, program: Program, number: int) -> None:
        super().__init__(program, program.module, tvm.cuda(number))
        self._number, self._involves_host = number, any(step.op in _WITH_THE_HOST for step in program.steps)
        self._graphs: dict[object, cuda_driver.CudaGraph | None] = {}  # the last used comes last

    def _on_default_stream(self, launch: Callable[[], object]) -> None:
        cuda_driver.wait_for(cuda_driver.current_stream())
        with cuda_driver.on_stream(self._number, c_void_p()):
            launch()
        cuda_driver.wait_for(c_void_p())

    def _launcher(self, tensors: Sequence[Tensor], first: int, last: int) -> Callable[[], object]:
        launch = functools.partial(self._entry, *tensors, first, last)
        if self._involves_host:
            return functools.partial(self._on_default_stream, launch)
        if (key := tuple((cuda_driver.address_of(x), *x.shape) for x in tensors)) in self._graphs:
            graph = self._graphs[key] = self._graphs.pop(key) or cuda_driver.CudaGraph(self._number, launch)
            return graph.launch
        self._graphs[key] = None
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return launch

    def _call(self, tensors: Sequence[Tensor], first: int, last: int) -> None:
        try:
            self._launcher(tensors, first, last)()
        except RuntimeError as error:
            if "UNSUPPORTED_PTX_VERSION" not in str(error):
                raise
            raise QuantizationError(
                "NVIDIA's driver is older than the CUDA compiler that made the model's PTX. Update the driver, or "
                "build the model here with nvcc, or with an NVRTC no later than the driver's CUDA version."
            ) from None
        cuda_driver.wait_for(cuda_driver.current_stream())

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
        numbers = sorted({x.__dlpack_device__()[1] for x in inputs if not isinstance(x, np.ndarray)})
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

    def time_run(self, inputs: Sequence[Tensor]) -> float:
        with self._gpu_for(inputs) as gpu:
            return gpu.time_run(inputs)

    def last_sizes(self) -> RunSizes:
        with self._gpu_for(()) as gpu:
            return gpu.last_sizes()

    def time_steps(self, first: int, last: int) -> float:
        with self._gpu_for(()) as gpu:
            return gpu.time_steps(first, last)
