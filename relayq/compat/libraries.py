"""Turns a runtime module into the bytes of a shared library."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from . import HAS_RELAY, llvm
from .install import RELAX_RELEASE, RELAY_RELEASE

# What compilers' names call a system, where that differs from LLVM's word.
_IN_COMPILER_NAMES = {"windows": "mingw", "macos": "darwin"}
_SPARE_BYTES = 1 << 16
_STAND_INS = """
// The one function of TVM's that its code calls by name. Where TVM is loaded, its own comes first.
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int count) {}
#if defined(__aarch64__) && defined(__linux__)
// libgcc's atomics call this, and only glibc has it.
unsigned long getauxval(unsigned long kind);
__attribute__((visibility("hidden"))) unsigned long __getauxval(unsigned long kind) { return getauxval(kind); }
#endif
#if defined(__i386__) && defined(__linux__)
// The stack protector calls this, which is in the static part of libc.
void __stack_chk_fail(void);
__attribute__((visibility("hidden"))) void __stack_chk_fail_local(void) { __stack_chk_fail(); }
#endif
"""
# Before glibc 2.34, threads have a library of their own.
GLIBC_FILES, MUSL_FILES = ("libm.so.6", "libpthread.so.0", "libc.so.6"), ("libc.so",)
# Some distributions turn on checked functions, which musl lacks, or relocations that glibc reads from 2.36.
_FOR_ANY_LIBC = ("-nodefaultlibs", "-U_FORTIFY_SOURCE", "-Wl,-z,nopack-relative-relocs")


@dataclass(frozen=True)
class Linker:
    """Holds a C compiler, and for Linux the files of libc that its libraries are to ask the loader for."""

    command: str
    libc_files: tuple[str, ...] | None


def tvm_release() -> str:
    """A library runs on the release that built it."""
    return RELAY_RELEASE if HAS_RELAY else RELAX_RELEASE


def find_linker(foreign_triple: str = "", system: str = "") -> str | None:
    """Return a C compiler for this machine, or for `foreign_triple`, which names `system`. CC overrides the search."""
    architecture = foreign_triple.partition("-")[0]
    if is_32_bit_arm := llvm.family(architecture) == "arm":
        architecture = "arm"
    usual = f"{architecture}-linux-{foreign_triple.rpartition('-')[2] if is_32_bit_arm else 'gnu'}-gcc"
    names = [f"{foreign_triple}-gcc", usual] if foreign_triple else ["cc", "gcc", "clang"]
    given = os.environ.get("CC", "")
    usable = [given, *names] if given and (architecture in given or "clang" in given) else names
    if system not in ("", "linux"):
        usable = [name for name in usable if _IN_COMPILER_NAMES.get(system, system) in Path(name).name]
    return next(filter(None, map(shutil.which, usable)), None)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(tempfile.tempdir)):
            raise
        problem = f"{error.strerror}. A model's code passes through the temporary folder; TMPDIR chooses another"
        raise OSError(error.errno, problem, tempfile.tempdir) from None


def _source_bytes(module: Any) -> int:
    """Return the size of a module's LLVM IR and device code, which bounds that of its object files."""
    if HAS_RELAY:
        return sum(len(part.get_source()) for part in (module, *module.imported_modules))
    return sum(len(part.inspect_source()) for part in (module, *module.imports))


@contextlib.contextmanager
def folder_with_space(size: int) -> Iterator[Path]:
    with temporary_folder() as folder:
        # LLVM ends the process if a write fails, so test the space first, with bytes that no file system compresses.
        (trial := folder / "probe").write_bytes(os.urandom(size + _SPARE_BYTES))
        trial.unlink()
        yield folder


def write_object(module: Any, path: Path) -> Path:
    (module.save if HAS_RELAY else module.write_to_file)(str(path), "o")
    return path


class LinkError(QuantizationError):
    pass


def _run(command: Sequence[str], folder: Path) -> str:
    if (result := subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")).returncode:
        raise LinkError(f"{command[0]} couldn't link the model: {' '.join(result.stderr.split())[:300]}")
    return result.stdout.strip()


@functools.cache
def _empty_library_and_libgcc(command: str) -> tuple[bytes, str]:
    """Return the bytes of a library that defines nothing, and the path of the compiler's static helper functions."""
    with temporary_folder() as folder:
        _run([command, "-shared", "-nostdlib", "-xc", os.devnull, "-o", "empty.so"], folder)
        return (folder / "empty.so").read_bytes(), _run([command, "-print-libgcc-file-name"], folder)


def _system_options(linker: Linker, folder: Path) -> list[str]:
    """Linking with this machine's libc would record its symbols' versions, and an older glibc would refuse those.

    So empty files take the place of its libraries, and the loader binds each name to whichever libc is there.
    """
    (source := folder / "stand_ins.c").write_text(_STAND_INS)
    common = ["-s", "-xc", str(source), "-xnone"]
    if (names := linker.libc_files) is None:
        return [*common, "-lm"]
    empty, libgcc = _empty_library_and_libgcc(linker.command)
    (stubs := folder / "stubs").mkdir()
    for name in names:
        (stubs / name).write_bytes(empty)
    return [*common, *_FOR_ANY_LIBC, libgcc, f"-L{stubs}", "-Wl,--no-as-needed", *(f"-l:{name}" for name in names)]


def link(files: Sequence[Path], linker: Linker, folder: Path, options: Sequence[str] = ()) -> bytes:
    """Link objects and C sources in `folder`, and return the shared library."""
    named = [word for file in files for word in ("-xc" if file.suffix == ".c" else "-xnone", str(file))]
    system = _system_options(linker, folder)
    _run([linker.command, "-shared", "-fPIC", "-o", "model.so", *named, *system, *options], folder)
    return (folder / "model.so").read_bytes()


def compile_c(sources: Sequence[Path], compiler: Linker, options: Sequence[str]) -> bytes:
    with folder_with_space(_SPARE_BYTES) as folder:
        return link(sources, compiler, folder, options)


def export(module: Any, linker: Linker | None) -> bytes:
    """Return a shared library, or with no linker a tar file of objects, which TVM links when it loads them."""
    with folder_with_space(_source_bytes(module)) as folder:
        path = folder / ("model.so" if linker else "model.tar")
        linking = {"cc": linker.command, "options": _system_options(linker, folder)} if linker else {}
        try:
            module.export_library(str(path), workspace_dir=str(folder), **linking)
        except RuntimeError as error:
            raise LinkError(f"The model couldn't be linked: {' '.join(str(error).split())[:300]}") from None
        return path.read_bytes()
