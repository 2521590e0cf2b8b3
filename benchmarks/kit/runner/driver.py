"""The first GPU, through NVIDIA's driver alone."""

from __future__ import annotations

import contextlib
import ctypes
import statistics
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

_PROCESSORS, _CACHE, _MAJOR, _MINOR = 16, 38, 75, 76
_MOST_DYNAMIC_SHARED = 8
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2


class Gpu:
    """Launches go to a stream of its own. Whatever else touches memory waits for that, and is waited for."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device := c_int()), 0)
        self._call("cuCtxSetCurrent", self._created("cuDevicePrimaryCtxRetain", device))
        self._call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        self.name, self._stream = name.value.decode(), self._created("cuStreamCreate", _NON_BLOCKING)
        values = {key: c_int() for key in (_PROCESSORS, _CACHE, _MAJOR, _MINOR)}
        for key, value in values.items():
            self._call("cuDeviceGetAttribute", byref(value), key, device)
        self.processors, self.capability = values[_PROCESSORS].value, 10 * values[_MAJOR].value + values[_MINOR].value
        self.cache_bytes = values[_CACHE].value  # of the second level
        self._start, self._end = (self._created("cuEventCreate", 0) for _ in range(2))

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[name](*arguments):
            self._library.cuGetErrorName(status, byref(error := ctypes.c_char_p()))
            raise OSError(f"{name} failed with {(error.value or b'').decode() or status}")

    def _created(self, name: str, *arguments: object) -> c_void_p:
        self._call(name, byref(handle := c_void_p()), *arguments)
        return handle

    def _in_order(self, name: str, *arguments: object) -> None:
        self._call("cuStreamSynchronize", self._stream)
        self._call(name, *arguments)
        self._call("cuCtxSynchronize")

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[int]:
        address = self._created("cuMemAlloc_v2", c_size_t(max(size, 1)))
        try:
            yield address.value or 0
        finally:
            # After a kernel's fault this fails too, and would hide that.
            self._library.cuMemFree_v2(address)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._in_order("cuMemsetD8_v2", c_void_p(address), byte, c_size_t(size))

    def write(self, address: int, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        self._in_order("cuMemcpy", c_void_p(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))

    def read(self, address: int, shape: Sequence[int], dtype: np.dtype | str) -> np.ndarray:
        array = np.empty(shape, dtype)
        self._in_order("cuMemcpy", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(array.nbytes))
        return array

    def load(self, image: bytes) -> c_void_p:
        return self._created("cuModuleLoadData", image)

    def launcher(
        self, module: c_void_p, kernel: str, blocks: int, threads: int, shared: int, values: Sequence[c_int | c_void_p]
    ) -> Callable[[], None]:
        function = self._created("cuModuleGetFunction", module, kernel.encode())
        if shared:
            self._call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, shared)

        def launch() -> None:
            pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
            self._call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, self._stream, pointers, None)

        return launch

    def microseconds(self, launches: Sequence[Callable[[], None]], repeats: int) -> float:
        """Of one pass, in a CUDA graph of `repeats` passes. It is the median of as many runs."""
        self._call("cuStreamBeginCapture_v2", self._stream, _RELAXED_CAPTURE)
        for launch in list(launches) * repeats:
            launch()
        self._call("cuStreamEndCapture", self._stream, byref(graph := c_void_p()))
        executable, times = self._created("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0)), []
        for _ in range(repeats):
            self._call("cuEventRecord", self._start, self._stream)
            self._call("cuGraphLaunch", executable, self._stream)
            self._call("cuEventRecord", self._end, self._stream)
            self._call("cuStreamSynchronize", self._stream)
            self._call("cuEventElapsedTime", byref(ms := ctypes.c_float()), self._start, self._end)
            times.append(1e3 * ms.value / repeats)
        self._call("cuGraphExecDestroy", executable)
        self._call("cuGraphDestroy", graph)
        return statistics.median(times)

    def bandwidth(self, repeats: int) -> float:
        """In bytes per microsecond, read and written, of a copy that is far larger than the cache."""
        with self.memory(size := 8 * self.cache_bytes) as source, self.memory(size) as target:
            arguments = c_void_p(target), c_void_p(source), c_size_t(size), self._stream
            return 2 * size / self.microseconds([lambda: self._call("cuMemcpyAsync", *arguments)], repeats)
