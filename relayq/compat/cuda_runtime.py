"""Loads apache-tvm's CUDA runtime where the system's loader can't find NVIDIA's library for it."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
from pathlib import Path
from types import ModuleType

from . import HAS_RELAY

LIBRARY, PACKAGE = "libcudart.so.13", "nvidia-cuda-runtime==13.*"


def _from_pip() -> Path | None:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations if spec else None) or ()
    return next(filter(Path.exists, (Path(folder, "cu13", "lib", LIBRARY) for folder in folders)), None)


def load_into(tvm: ModuleType) -> None:
    """TVM tries once, as it is imported. Its library only registers functions, so it can as well come later."""
    if HAS_RELAY or tvm.get_global_func("device_api.cuda", allow_missing=True) or not (path := _from_pip()):
        return
    # With no driver the second fails, and `missing_for_cuda` says so to whoever needs a GPU.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(path))
        ctypes.CDLL(str(Path(str(tvm.__file__)).parent / "lib" / "libtvm_runtime_cuda.so"))
