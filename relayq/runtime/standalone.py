"""Runs a saved model's code with no TVM in the process, on the threads of `pool.c`."""

from __future__ import annotations

import _ctypes
import array
import contextlib
import ctypes
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..compat import HAS_RELAY, Tensor, libraries, loading
from ..ir import Array
from .adaptive_threads import AdaptiveThreads
from .executables import OnThisCpu
from .memory import address_of
from .program import ENTRY, Program
from .threads import spin_count

T = TypeVar("T")
POOL_SOURCE = Path(__file__).with_name("pool.c")
POOL_OPTIONS = ("-O2", "-pthread", f"-DRELAY={int(HAS_RELAY)}")
_SLOTS = ("BackendParallelLaunch", "BackendAllocWorkspace", "BackendFreeWorkspace", "APISetLastError")
_CPU, _NO_MEMORY = 1, 1
# DLPack's.
_TENSOR = np.dtype(
    [
        ("data", np.uintp),
        *((name, "int32") for name in ("device", "device_number", "rank")),
        *(("kind", "uint8"), ("bits", "uint8"), ("lanes", "uint16")),
        *(("shape", np.uintp), ("strides", np.uintp), ("offset", "uint64")),
    ],
    align=True,
)
# A request's tensors are filled in as words of a pointer's size, which is quicker than through NumPy's records.
_words = functools.partial(array.array, "L")
_WORDS, _SHAPE_WORD = (x // _words().itemsize for x in (_TENSOR.itemsize, _TENSOR.fields["shape"][1]))  # type: ignore[index]


@functools.cache
def pool_library(compiler: libraries.Linker) -> bytes:
    return libraries.compile_c([POOL_SOURCE], compiler, POOL_OPTIONS)


def needs_tvm(code: bytes) -> bool:
    """Return whether an object file or a library asks more of its runtime than `pool.c` has, as a sort does."""
    return any(name.decode() not in _SLOTS for name in re.findall(rb"__TVM([A-Z][A-Za-z]+)", code))


def entry_symbol(is_relay: bool) -> str:
    return ENTRY if is_relay else f"__tvm_ffi_{ENTRY}"


def dlpack_type(dtype: str, is_relay: bool) -> tuple[int, int]:
    """Return DLPack's type code and bits for a dtype."""
    if dtype == "bool":
        return (1, 1) if is_relay else (6, 8)
    return "iuf".index(np.dtype(dtype).kind), 8 * np.dtype(dtype).itemsize


def _release(owner: object, function: Callable[..., object], handle: int) -> None:
    """Call `function` when `owner` is freed, but not at exit, when another thread may still be running it."""
    weakref.finalize(owner, function, handle).atexit = False


class _Pool:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.handle, self.threads = library.relayq_pool_create(spin_count()), 1
        _release(self, library.relayq_pool_destroy, self.handle)


class _Pools(threading.local):
    """Gives each calling thread one pool for all its models, as TVM does."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library, self.own = library, _Pool(library)


@functools.cache
def _pools(content: bytes) -> _Pools:
    library, pointer, number = loading.open_plain(content), ctypes.c_void_p, ctypes.c_int
    library.relayq_pool_create.restype = pointer
    library.relayq_pool_destroy.argtypes = [pointer]
    library.relayq_pool_run.argtypes = [pointer, number, pointer, pointer, number, ctypes.c_int64, ctypes.c_int64]
    return _Pools(library)


class Standalone:
    """Stands in for TVM's runtime module. It stays mapped for as long as it is held."""

    def __init__(self, library: bytes, pool: bytes, is_relay: bool) -> None:
        self.pools, self.is_relay, code = _pools(pool), is_relay, loading.open_plain(library)
        _release(self, _ctypes.dlclose, code._handle)
        self.entry = ctypes.cast(code[entry_symbol(is_relay)], ctypes.c_void_p).value
        for slot in _SLOTS:
            # The code has only those that it uses.
            with contextlib.suppress(ValueError):
                there, here = (ctypes.c_void_p.in_dll(x, f"__TVM{slot}") for x in (code, self.pools.library))
                there.value = here.value


class OnOwnThreads(OnThisCpu):
    _takes_read_only = True

    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program, threads)
        self._code: Standalone = program.module
        self._adaptive = AdaptiveThreads(threads, functools.partial(_with_threads, self._code.pools))
        ports = [*((x.rank, x.dtype) for x in (*program.inputs, *program.outputs)), (1, "uint8"), (1, "uint8")]
        fields = [(0, _CPU, 0, rank, *dlpack_type(dtype, self._code.is_relay), 1, 0, 0, 0) for rank, dtype in ports]
        self._tensors = _words(np.array(fields, _TENSOR).tobytes())
        self._starts = list(itertools.accumulate((8 * rank for rank, _ in ports[:-1]), initial=0))
        self._constants_address = address_of(program.constants)

    def _arguments(self, inputs: Sequence[Array], outputs: Sequence[Array], arena: Array) -> list[Tensor]:
        """Return the tensors, and the array of their shapes, which must outlive them."""
        arrays, tensors = (*inputs, *outputs), self._tensors[:]
        shapes = array.array("q", [dim for x in (*arrays, self.program.constants, arena) for dim in x.shape])
        first = shapes.buffer_info()[0]
        tensors[::_WORDS] = _words([*map(address_of, arrays), self._constants_address, address_of(arena)])
        tensors[_SHAPE_WORD::_WORDS] = _words([first + start for start in self._starts])
        return [tensors, shapes]

    def _with_inputs(self, arguments: list[Tensor], inputs: Sequence[Array]) -> list[Tensor]:
        tensors = arguments[0][:]
        for number, x in enumerate(inputs):
            tensors[number * _WORDS] = address_of(x)
        return [tensors, arguments[1]]

    def _call(self, arguments: Sequence[Tensor], first: int, last: int) -> None:
        pools = self._code.pools
        pool, call = pools.own, (self._code.entry, arguments[0].buffer_info()[0], len(self._starts), first, last)
        if (status := pools.library.relayq_pool_run(pool.handle, pool.threads, *call)) == _NO_MEMORY:
            raise MemoryError("There is not enough memory for this request.")
        if status:
            raise RuntimeError("A kernel that TVM supplied refused its operands.")


def _with_threads(pools: _Pools, count: int, function: Callable[[], T]) -> T:
    pools.own.threads = count
    return function()
