"""Compiles CUDA source in TVM's place, which would use fast math, and keep no PTX for later GPUs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from . import HAS_RELAY, cuda_runtime, tvm

_HOOK, _MODE = "tvm_callback_cuda_compile", "TVM_CUDA_COMPILE_MODE"
_HOOK_LOCK = threading.Lock()
# All that the kernels take from the toolkit's headers, which NVRTC comes without.
_HEADER_LINE = re.compile(r"^\s*(#include <|using cuda::std::).*$", re.MULTILINE)
_IN_PLACE_OF_HEADERS = """
using int8_t = signed char; using int16_t = short; using int32_t = int; using int64_t = long long;
using uint8_t = unsigned char; using uint16_t = unsigned short; using uint32_t = unsigned;
using uint64_t = unsigned long long;
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF ((double)CUDART_INF_F)
#define CUDART_NAN ((double)CUDART_NAN_F)
"""
_INSTALL = (
    "Put the CUDA toolkit's `bin` on PATH, or run "
    f"`pip install cuda-bindings nvidia-cuda-nvrtc '{cuda_runtime.PACKAGE}'`."
)


def _has_bindings() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))


def _nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return shutil.which("nvcc") or shutil.which("nvcc", path=Path(toolkit, "bin").absolute())


def require_one() -> None:
    if not (_has_bindings() or _nvcc()):
        raise QuantizationError(f"Compiling for CUDA needs nvcc or NVRTC. {_INSTALL}")


@functools.cache
def default_to_nvcc() -> None:
    """Make TVM compile its own kernels with nvcc if NVRTC, its default, has no bindings here."""

    def hook(source: str) -> Any:
        if _MODE in os.environ or _has_bindings():
            return tvms(source)
        return importlib.import_module("tvm.support.nvcc").compile_cuda(source, "fatbin", compiler="nvcc")

    if not HAS_RELAY:
        with _HOOK_LOCK:
            tvms = tvm.get_global_func(_HOOK)
            tvm.register_global_func(_HOOK, hook, override=True)


def _failure(compiler: str, capability: int, log: str) -> QuantizationError:
    cause = next((line for line in log.splitlines() if "error" in line or "fatal" in line), log)
    return QuantizationError(
        f"{compiler} couldn't compile for sm_{capability} ({' '.join(cause.split())[:300]}). "
        "Use a complete CUDA toolkit of a release that knows that GPU."
    )


def with_nvcc(source: str, capability: int) -> bytes:
    """Compile to machine code, and to PTX for later GPUs."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.cu").write_text(source)
        command = [str(_nvcc()), "--fatbin", f"-arch=sm_{capability}", "-w", "-o", "model.fatbin", "model.cu"]
        if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            raise _failure("nvcc", capability, done.stderr)
        return Path(folder, "model.fatbin").read_bytes()


def with_nvrtc(source: str, capability: int) -> bytes:
    """Compile to PTX alone, since NVRTC can't put machine code beside it."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    text = _IN_PLACE_OF_HEADERS + _HEADER_LINE.sub("", source)
    try:
        _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"model.cu", 0, [], [])
    except RuntimeError:
        raise QuantizationError(f"cuda-bindings is installed, but NVRTC itself is not. {_INSTALL}") from None
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_%d" % capability, b"-w"])
        size, read = (getattr(nvrtc, f"nvrtcGet{'ProgramLog' if status else 'PTX'}{end}") for end in ("Size", ""))
        read(program, result := bytearray(size(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if status:
        raise _failure("NVRTC", capability, result.decode())
    return bytes(result)


def compiled(source: str, capability: int) -> bytes:
    require_one()
    uses_nvrtc = _has_bindings() and (os.environ.get(_MODE, "").lower() == "nvrtc" or not _nvcc())
    return (with_nvrtc if uses_nvrtc else with_nvcc)(source, capability)


def for_gpu(capability: int) -> Callable[[str], bytes]:
    return lambda source: compiled(source, capability)


@contextlib.contextmanager
def in_place_of_tvms(compiler: Callable[[str], bytes]) -> Iterator[None]:
    """Use `compiler` for the source that TVM generates or loads on this thread. Other threads keep TVM's."""
    register, thread = tvm.register_func if HAS_RELAY else tvm.register_global_func, threading.get_ident()

    def hook(source: str, *target: Any) -> Any:
        is_own = threading.get_ident() == thread
        return bytearray(compiler(str(source))) if is_own else tvms(source, *target)

    with _HOOK_LOCK:
        tvms = tvm.get_global_func(_HOOK)
        register(_HOOK, hook, override=True)
        try:
            yield
        finally:
            register(_HOOK, tvms, override=True)
