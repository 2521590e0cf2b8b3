"""Smooths over the differences between the two TVMs' runtimes, targets and TIR."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import math
import os
import re
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .install import Deferred, has_relay, import_tvm

# TVM's classes differ between its releases, so no type checker sees them.
Module: TypeAlias = Any  # an IRModule
Function: TypeAlias = Any  # of Relay or Relax
Expr: TypeAlias = Any  # likewise
PrimFunc: TypeAlias = Any
Target: TypeAlias = Any  # where a caller gives it, a string or a dict too
TargetOptions: TypeAlias = dict[str, Any]
Tensor: TypeAlias = Any  # where a model takes or gives it, a NumPy array too
Library: TypeAlias = Any  # a runtime module
TvmObject: TypeAlias = Any  # any other

HAS_RELAY = has_relay()
tvm: Any = Deferred(import_tvm)
_structure: Any = Deferred(lambda: tvm.ir if HAS_RELAY else importlib.import_module("tvm_ffi"))

# Held while TVM's Python code uses its process-wide state: Relax's stack of open functions.
TVM_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    # Otherwise a child could inherit it from a thread that is not there to release it.
    os.register_at_fork(before=TVM_LOCK.acquire, after_in_parent=TVM_LOCK.release, after_in_child=TVM_LOCK.release)


def structural_hash(value: Any) -> int:
    return _structure.structural_hash(value)


def structural_equal(a: Any, b: Any, **options: bool) -> bool:
    return _structure.structural_equal(a, b, **options)


def tensor(array: np.ndarray) -> Any:
    """Return a TVM tensor that holds a copy of `array`."""
    contiguous = np.asarray(array, order="C")
    return tvm.nd.array(contiguous) if HAS_RELAY else tvm.runtime.tensor(contiguous)


def empty_tensor(shape: tuple[int, ...], dtype: str, device: Any) -> Any:
    return (tvm.nd if HAS_RELAY else tvm.runtime).empty(shape, dtype, device)


def dtype_of(typed: Any) -> str:
    """Return the dtype of a TVM scalar expression or tensor type, by name."""
    if HAS_RELAY:
        return str(typed.dtype)
    dtype = typed.dtype if hasattr(typed, "ndim") else typed.ty
    return "" if dtype is None else str(dtype.dtype)


@contextlib.contextmanager
def own_pass_context(opt_level: int = 2) -> Iterator[None]:
    """Keeps the caller's PassContext, with its disabled passes and instruments, away from our passes."""
    # TVM 0.19 gives common float subexpressions debug information that LLVM 22 rejects.
    with tvm.transform.PassContext(opt_level, config={"tir.disable_cse_tir": True} if HAS_RELAY else None):
        yield


def tensor_view(array: Any, capsule: Any = None) -> Any:
    """Return a TVM tensor that shares a DLPack tensor's memory, which must be contiguous and aligned to 64 bytes."""
    if not math.prod(array.shape):
        # NumPy gives it strides that TVM refuses.
        return empty_tensor(tuple(array.shape), str(array.dtype).rpartition(".")[2], tvm.cpu())
    view = (tvm.nd if HAS_RELAY else tvm.runtime).from_dlpack(capsule or array)
    # TVM 0.19 doesn't know DLPack's bool. Its own is a 1-bit integer, also stored as a byte.
    return view._create_view(view.shape, "bool") if HAS_RELAY and str(array.dtype).endswith("bool") else view


def host_view(array: Any) -> Any:
    """Return a TVM tensor on a writable, contiguous NumPy array. Unlike `tensor_view`, it takes any address."""
    if not array.size:
        return tensor_view(array)
    if not HAS_RELAY:
        return _structure.from_dlpack(array)
    # TVM 0.19 refuses such a DLPack tensor, but takes a DLTensor as it is.
    tensor, shape = tvm.runtime.ndarray.numpyasarray(array)
    view = tvm.runtime.ndarray._make_array(ctypes.pointer(tensor), True, False)
    view.owners = array, tensor, shape
    return view


def front_of(vector: Any, shape: tuple[int, ...]) -> Any:
    """Return the first elements of a TVM tensor on any device, in that shape."""
    if HAS_RELAY:
        return vector._create_view(shape)
    return tvm.get_global_func("runtime.TVMTensorCreateView")(vector, _structure.Shape(shape), vector.dtype, 0)


def _check_json_works() -> None:
    if not HAS_RELAY and tuple(map(int, re.findall(r"\d+", _structure.__version__)[:3])) >= (0, 1, 15):
        raise ImportError(
            f"With apache-tvm-ffi {_structure.__version__}, TVM crashes when it stores a module. "
            "Run `pip install 'apache-tvm-ffi<0.1.15'`."
        )


def save_json(mod: Any) -> str:
    _check_json_works()
    return tvm.ir.save_json(mod)


def load_json(text: str) -> Any:
    _check_json_works()
    return tvm.ir.load_json(text)


def remote_device(session: Any, kind: str) -> Any:
    """Return a remote device that doesn't keep its RPC session open."""
    device = getattr(session, kind)()
    del device._rpc_sess
    return device


def load_params(path: os.PathLike[str]) -> dict[str, Any]:
    """Load parameters from a file of `tvm.runtime.save_param_dict`, or from a .npz file."""
    try:
        return dict(
            np.load(path) if str(path).endswith(".npz") else tvm.runtime.load_param_dict(Path(path).read_bytes())
        )
    except (RuntimeError, ValueError, EOFError, AttributeError, zipfile.BadZipFile):
        raise ValueError(f"{path} is not a file of TVM parameters or a .npz file, or is cut short.") from None


def assembly(module: Any) -> str:
    return module.get_source("asm") if HAS_RELAY else module.inspect_source("asm")


def target_options(target: Any) -> dict[str, Any]:
    """Convert a TVM target, a dict, or a string such as "llvm -mcpu=znver3" to a dict that either TVM accepts."""
    if isinstance(target, tvm.target.Target):
        known = ("mtriple", "mcpu", "mattr", "mabi", "mfloat-abi", "arch")
        given = {key: target.attrs[key] for key in known if key in target.attrs}
        plain = {key: list(map(str, value)) if key == "mattr" else str(value) for key, value in given.items()}
        host = {"host": target_options(target.host)} if target.host is not None and target.kind.name != "llvm" else {}
        return {"kind": str(target.kind.name), **plain, **host}
    if isinstance(target, dict):
        return dict(target)
    if not isinstance(target, str) or not target.strip():
        raise TypeError(f'`target` must be a TVM target or a string such as "llvm", but it is {target!r}.')
    if target.lstrip().startswith("{"):
        return json.loads(target)
    kind, *flags = target.split()
    options: dict[str, Any] = {"kind": kind}
    for flag in flags:
        key, _, value = flag.lstrip("-").partition("=")
        options[key] = (
            value.split(",") if key in ("mattr", "keys", "libs") else int(value) if value.isdigit() else value
        )
    return options
