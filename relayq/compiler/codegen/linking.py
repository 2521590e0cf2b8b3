"""Compiles a large program for this machine in parts, on every core, and links them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from ...compat import Library, PrimFunc, Target, libraries, loading
from ...compat.code import Code
from ...runtime.cores import default_threads
from ...runtime.workers import Workers

# Each part starts LLVM anew, and the linker takes about as long as a few kernels do.
_KERNELS_IN_A_PART = 8
_BYTES_PER_KERNEL = 1 << 16  # several times what one takes


def _object_code(code: Code, entries: Mapping[str, PrimFunc], kernels: int) -> bytes:
    with libraries.folder_with_space(_BYTES_PER_KERNEL * kernels) as folder:
        return libraries.write_object(code.compile(entries), folder / "part.o").read_bytes()


class Parts(Workers):
    """Compiles the kernels that it is given while the rest are still being written."""

    def __init__(self, target: Target) -> None:
        super().__init__(default_threads())
        self._target, self._jobs = target, list[Future[bytes]]()
        self._waiting, self._started = dict[str, PrimFunc](), set[str]()

    def add(self, name: str, kernel: PrimFunc) -> None:
        self._waiting[name] = kernel
        if len(self._waiting) >= _KERNELS_IN_A_PART:
            self._start_waiting()

    def _start_waiting(self) -> None:
        part, self._waiting = Code(self._waiting, {}, self._target), {}
        self._started.update(part.kernels)
        self._jobs.append(self.start(functools.partial(_object_code, part, {}, len(part.kernels))))

    @contextlib.contextmanager
    def object_files(self, code: Code, entries: Mapping[str, PrimFunc]) -> Iterator[list[Path]]:
        """Compile all of `code`, and yield its object files, in a temporary folder."""
        for name in [name for name in code.kernels if name not in self._started and name not in self._waiting]:
            self.add(name, code.kernels[name])
        if self._waiting:
            self._start_waiting()
        # The entries call the functions that TVM supplies.
        first = _object_code(replace(code, kernels={}, host=self._target), entries, len(code.kernels))
        contents = [first, *(job.result() for job in self._jobs)]
        with libraries.folder_with_space(0) as folder:
            paths = [folder / f"{number}.o" for number in range(len(contents))]
            for path, content in zip(paths, contents, strict=True):
                path.write_bytes(content)
            yield paths

    def linked(
        self, code: Code, entries: Mapping[str, PrimFunc], linker: libraries.Linker
    ) -> tuple[Library, bytes] | None:
        """Return the module and its shared library, or None if `code` should be compiled whole."""
        # Unlike saving, building must work with a broken linker, or a temporary folder that is full.
        with contextlib.suppress(OSError, libraries.LinkError):
            if self._jobs:
                with self.object_files(code, entries) as objects:
                    library = libraries.link(objects, linker, objects[0].parent)
                with contextlib.suppress(RuntimeError):
                    return loading.load(library), library
        return None
