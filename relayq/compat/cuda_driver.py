"""Calls CUDA's driver for what TVM's runtime lacks: the current GPU and stream, copies, and timing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_void_p

from . import HAS_RELAY, Tensor, tvm

_CUDA = 2
_UNIFIED = 4  # the kind of memory whose address tells where it is


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := driver()[name](*arguments):
        driver().cuGetErrorName(status, byref(error := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed with {(error.value or b'').decode() or status}.")


def created(name: str, *arguments: object) -> c_void_p:
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


def current_gpu() -> int | None:
    """Return the GPU that `cudaSetDevice` chose, or None on a thread that has used none yet."""
    return None if driver().cuCtxGetDevice(byref(number := ctypes.c_int())) else number.value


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
    call("cuStreamSynchronize", stream)


def on_default_stream(number: int, launch: Callable[[], object]) -> None:
    """Make launches that copies to the host must wait for, after the current stream's work, and wait for them."""
    wait_for(current_stream())
    with on_stream(number, c_void_p()):
        launch()
    wait_for(c_void_p())


def address_of(tensor: Tensor) -> int:
    return tensor.handle.contents.data if HAS_RELAY else tensor.data_ptr()


class _Copy(ctypes.Structure):
    """CUDA_MEMCPY2D."""

    class End(ctypes.Structure):
        _fields_ = (
            *(("x", c_size_t), ("y", c_size_t), ("kind", ctypes.c_int)),
            *(("host", c_void_p), ("address", c_void_p), ("array", c_void_p), ("pitch", c_size_t)),
        )

    _fields_ = (("source", End), ("target", End), ("length", c_size_t), ("count", c_size_t))


def copy_lines(target: tuple[int, int], source: tuple[int, int], count: int, length: int) -> None:
    """Copy `count` runs of `length` bytes. Each end is an address, on the host or a GPU, and the runs' distance.

    The copy is on the default stream. Only one to the host is sure to have arrived on return.
    """
    if not count * length:
        return
    if count == 1 or target[1] == source[1] == length:
        call("cuMemcpy", c_void_p(target[0]), c_void_p(source[0]), c_size_t(count * length))
    else:
        ends = (_Copy.End(kind=_UNIFIED, address=address, pitch=pitch) for address, pitch in (source, target))
        call("cuMemcpy2DUnaligned_v2", byref(_Copy(*ends, length, count)))


def wait_for_copies() -> None:
    wait_for(c_void_p())


def seconds_of(launch: Callable[[], object]) -> float:
    """Time `launch` by the GPU's clock."""
    stream, (start, end) = current_stream(), (created("cuEventCreate", 0) for _ in range(2))
    try:
        call("cuEventRecord", start, stream)
        launch()
        call("cuEventRecord", end, stream)
        wait_for(stream)
        call("cuEventElapsedTime", byref(ms := ctypes.c_float()), start, end)
    finally:
        for event in (start, end):
            call("cuEventDestroy_v2", event)
    return ms.value / 1e3
