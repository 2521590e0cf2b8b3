"""Calls CUDA's driver for what TVM's runtime lacks: the current GPU and stream, CUDA graphs, and timing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p

from . import HAS_RELAY, Tensor, tvm

_CUDA, _NON_BLOCKING = 2, 1
# Python may collect a tensor during a capture, and the other modes forbid freeing it.
_RELAXED_CAPTURE = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := _driver()[name](*arguments):
        _driver().cuGetErrorName(status, byref(error := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed with {(error.value or b'').decode() or status}.")


def _created(name: str, *arguments: object) -> c_void_p:
    _call(name, byref(handle := c_void_p()), *arguments)
    return handle


def current_gpu() -> int | None:
    """Return the GPU that `cudaSetDevice` chose, or None on a thread that has used none yet."""
    return None if _driver().cuCtxGetDevice(byref(number := ctypes.c_int())) else number.value


@contextlib.contextmanager
def on_gpu(number: int) -> Iterator[None]:
    """Make a GPU current for the block. TVM alone would leave it so, and move the caller's own work there."""
    if (before := current_gpu()) == number:
        yield
        return
    (choose := tvm.get_global_func("__tvm_set_device"))(_CUDA, number)
    try:
        yield
    finally:
        if before is not None:
            choose(_CUDA, before)


def current_stream() -> c_void_p:
    """Return the stream on which TVM launches on the current GPU."""
    return tvm.get_global_func("runtime.get_cuda_stream")() or c_void_p()


@contextlib.contextmanager
def on_stream(number: int, stream: c_void_p) -> Iterator[None]:
    """Have TVM launch on `stream` for the block. `number` must be the current GPU."""
    before, choose = current_stream(), tvm.get_global_func("runtime.TVMSetStream")
    choose(_CUDA, number, stream)
    try:
        yield
    finally:
        choose(_CUDA, number, before)


def wait_for(stream: c_void_p) -> None:
    _call("cuStreamSynchronize", stream)


def address_of(tensor: Tensor) -> int:
    return tensor.handle.contents.data if HAS_RELAY else tensor.data_ptr()


class CudaGraph:
    """Records the launches that `launch` makes on the current GPU, without running them."""

    def __init__(self, number: int, launch: Callable[[], object]) -> None:
        with contextlib.ExitStack() as stack:
            stream, graph = _created("cuStreamCreate", _NON_BLOCKING), c_void_p()
            stack.callback(_call, "cuStreamDestroy_v2", stream)
            stack.enter_context(on_stream(number, stream))
            _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                launch()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
                stack.callback(_call, "cuGraphDestroy", graph)
            self._handle = _created("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._handle).atexit = False

    def launch(self) -> None:
        _call("cuGraphLaunch", self._handle, current_stream())


def seconds_of(launch: Callable[[], object]) -> float:
    """Time `launch` by the GPU's clock."""
    stream, (start, end) = current_stream(), (_created("cuEventCreate", 0) for _ in range(2))
    try:
        _call("cuEventRecord", start, stream)
        launch()
        _call("cuEventRecord", end, stream)
        wait_for(stream)
        _call("cuEventElapsedTime", byref(ms := ctypes.c_float()), start, end)
    finally:
        for event in (start, end):
            _call("cuEventDestroy_v2", event)
    return ms.value / 1e3
