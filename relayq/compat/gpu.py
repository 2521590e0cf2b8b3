"""Writes CUDA kernels, and the host code that launches them, through one interface for both TVMs."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import HAS_RELAY, cuda_compilers, dtype_of, own_pass_context, tvm
from .tir import (
    _CPU,
    _PREFIX,
    Buffer,
    Builder,
    Expr,
    _int32,
    _module,
    _pointer,
    _sequence,
    _text,
    address,
    bytes_of,
    tensor_at,
    tir,
)

_LAUNCH_AXES = ["blockIdx.x", "threadIdx.x"]
STATIC_SHARED_BYTES = 48 << 10  # the most that a kernel may declare. A launch can give it more.
_DEVICE_KERNEL_LAUNCH, _THREAD_INDEX, _MEMCPY_DEFAULT = 2, 1, 4


def can_generate_cuda() -> bool:
    return tvm.get_global_func("target.build.cuda", allow_missing=True) is not None


def has_cuda_runtime() -> bool:
    """Return whether TVM can run CUDA. apache-tvm can only if the driver and the runtime library loaded."""
    return tvm.get_global_func("device_api.cuda", allow_missing=True) is not None


def _source_of(kernels: Any) -> str:
    return kernels.get_source() if HAS_RELAY else kernels.inspect_source("cuda")


def cuda_source(module: Any) -> str:
    return _source_of((module.imported_modules if HAS_RELAY else module.imports)[0])


class KernelBuilder(Builder):
    """Builds one thread's program, in a launch grid of one dimension."""

    index_dtype = "int32"

    def __init__(self) -> None:
        super().__init__()
        self.block, self.thread = (tir.Var(axis, "int32") for axis in _LAUNCH_AXES)
        self.definitions: set[str] = set()  # CUDA C that the kernel calls
        self.dynamic_shared_bytes = 0

    def let(self, value: Expr | int) -> Expr:
        if isinstance(value, int | tir.Var | tir.IntImm | tir.FloatImm):
            return value
        return self._bind(tir.Var("v", dtype_of(value)), value)

    def shared_arrays(self, dtype: str, sizes: Sequence[int]) -> list[Buffer]:
        """Allocate all of a kernel's shared memory, which is dynamic if it is too large to be static."""
        if (total := sum(sizes) * np.dtype(dtype).itemsize) <= STATIC_SHARED_BYTES:
            return [self.local(dtype, size, "shared") for size in sizes]
        self.dynamic_shared_bytes, whole = total, self.local(dtype, sum(sizes), "shared.dyn")
        return [self.array_at(address(whole, start), dtype) for start in itertools.accumulate([0, *sizes[:-1]])]

    def barrier(self) -> None:
        self.emit(tir.Evaluate(tir.call_intrin("int32", f"{_PREFIX}.tvm_storage_sync", "shared")))

    def device_kernel(self, blocks: int, threads: int) -> Any:
        body = _sequence([*self._declarations, self._close_scope()])
        for variable, axis, extent in zip(
            (self.thread, self.block), _LAUNCH_AXES[::-1], (threads, blocks), strict=True
        ):
            along = tir.IterVar((_int32(0), _int32(extent)), variable, _THREAD_INDEX, axis)
            body = tir.AttrStmt(along, "thread_extent", _int32(extent), body)
        parameters = [*_LAUNCH_AXES, *[f"{_PREFIX}.use_dyn_shared_memory"] * bool(self.dynamic_shared_bytes)]
        attrs = {"noalias": True, "is_global_func": True, "kernel_launch_params": parameters}
        # Left to aim at more blocks for each multiprocessor, ptxas spills a few registers.
        attrs["launch_bounds_min_blocks_per_sm"] = 1
        function = tir.PrimFunc(self._params, body).with_attr("calling_conv", _DEVICE_KERNEL_LAUNCH)
        return function.with_attr({f"{_PREFIX}.{key}": value for key, value in attrs.items()})


def launch(b: Builder, name: str, arguments: Sequence[Expr], blocks: Expr | int, threads: int, shared: int) -> None:
    """Each argument is an address or a size, and `shared` counts dynamic bytes. CUDA refuses a grid of no blocks."""

    def narrowed(x: Expr | int) -> Expr:
        return _int32(x) if isinstance(x, int) else tir.Cast("int32", x) if isinstance(x, tir.Var) else x

    with b.when(isinstance(blocks, int) or blocks > 0):
        b.emit(
            tir.Evaluate(tir.call_packed(name, *map(narrowed, (*arguments, blocks, threads, *[shared] * bool(shared)))))
        )


def copy(b: Builder, direction: str, tensor: tuple[Expr, Sequence[Expr], str], host: Expr, size: Expr) -> None:
    """Waits for the GPU, then copies "To" or "From" the host's bytes."""
    if HAS_RELAY:
        ends = (host, tensor[0]) if direction == "To" else (tensor[0], host)
        b.emit(tir.Evaluate(tir.call_extern("int32", "cudaMemcpy", *ends, size, _int32(_MEMCPY_DEFAULT))))
    else:
        b.emit(tir.Evaluate(tir.call_packed(f"runtime.TVMTensorCopy{direction}Bytes", tensor_at(*tensor), host, size)))


@contextlib.contextmanager
def _tensors_on_the_host(b: Builder) -> Iterator[None]:
    b._scopes.append([])
    yield
    body = tir.AttrStmt(_text("default"), "device_id", _int32(0), b._close_scope())
    b.emit(tir.AttrStmt(_text("default"), "device_type", _int32(_CPU), body))


def call_on_host(b: Builder, name: str, tensors: Sequence[tuple[Expr, Sequence[Expr], str]], inputs: int) -> None:
    """Call a CPU function on copies of tensors on the GPU. Those after the first `inputs` are its results."""
    sizes = [bytes_of(math.prod(shape), dtype) for _, shape, dtype in tensors]
    copies = [b._bind(_pointer("host", "void"), tir.TVMBackendAllocWorkspace(_CPU, 0, size, 1, 8)) for size in sizes]
    parts = list(zip(tensors, copies, sizes, strict=True))
    for part in parts[:inputs]:
        copy(b, "To", *part)
    with _tensors_on_the_host(b):
        b.call_with_tensors(name, [(host, shape, dtype) for (_, shape, dtype), host, _ in parts])
    for part in parts[inputs:]:
        copy(b, "From", *part)
    for host in reversed(copies):
        b.emit(tir.Evaluate(tir.TVMBackendFreeWorkspace(_CPU, 0, host)))


def _generate(kernels: Mapping[str, Any], definitions: str, target: Any, compiler: Callable[[str], bytes]) -> Any:
    name, first = next(iter(kernels.items()))
    kernels = {
        **kernels,
        name: first.with_body(tir.AttrStmt(_int32(0), "pragma_import_c", _text(definitions), first.body)),
    }
    with own_pass_context(), target, cuda_compilers.in_place_of_tvms(compiler):
        mod = tir.transform.LowerIntrin()(tir.transform.ConvertSSA()(_module(kernels, target)))
        return tvm.get_global_func("target.build.cuda")(mod, target)


def compile_kernels(kernels: Mapping[str, Any], definitions: str, target: Any) -> Any:
    """Compile a module for the host's to import. With no driver here, apache-tvm keeps its source instead."""
    capability = int(re.findall(r"\d+", str(target.attrs["arch"]))[0])
    return _generate(kernels, definitions, target, cuda_compilers.for_gpu(capability))


def kernels_source(kernels: Mapping[str, Any], definitions: str, target: Any) -> str:
    """Return the kernels' CUDA C, without compiling it."""
    return _source_of(_generate(kernels, definitions, target, str.encode))
