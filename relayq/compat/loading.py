"""Opens a shared library that is held as bytes."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from . import HAS_RELAY, tvm
from .libraries import temporary_folder

_NAME, _CLOSE_ON_EXEC = "model.so", 1
# A second import of relayq must not repeat the first one's numbers.
_numbers = itertools.count(time.monotonic_ns())


def _memory_file() -> int:
    """Return the descriptor of a file that is in no folder; negative where the system has none."""
    # Python lacks `os.memfd_create` if it was built on an old glibc, as conda's is.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if os.path.isdir("/proc/self/fd") else None
    return create(_NAME.encode(), _CLOSE_ON_EXEC) if create else -1


@contextlib.contextmanager
def _path_of(library: bytes) -> Iterator[str]:
    """Give the library a path: in memory if possible, since a temporary folder may be `noexec`, read-only or full."""
    if (descriptor := _memory_file()) < 0:
        with temporary_folder() as folder:
            (folder / _NAME).write_bytes(library)
            yield str(folder / _NAME)
        return
    with open(descriptor, "wb") as file:
        file.write(library)
        file.flush()
        # The loader takes a path that it has seen for the library that it has, and descriptors are reused.
        # So each path is spelled differently, with "./" and "/" for the digits of a counter.
        detour = f"{next(_numbers):b}".replace("1", "./").replace("0", "/")
        # A debugger would take "self" for its own process.
        yield f"{os.path.realpath('/proc/self/fd')}/{detour}{descriptor}"


def open_plain(library: bytes) -> ctypes.CDLL:
    with _path_of(library) as path:
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            raise RuntimeError(str(error)) from None


def load(library: bytes) -> Any:
    """Load a TVM runtime module. It stays mapped for as long as the module, or a function from it, is held."""
    # `load_module` would go by the path's suffix, and this one has none.
    loader = tvm.get_global_func("runtime.module.loadfile_so" if HAS_RELAY else "ffi.Module.load_from_file.so")
    with _path_of(library) as path:
        return loader(path, "so")
