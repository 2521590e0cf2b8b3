"""Writes files whole or not at all, and opens relayq's own."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
import secrets
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from .errors import QuantizationError
from .ir import Array

PathLike: TypeAlias = str | os.PathLike[str]
_MANIFEST = "manifest.json"
_NAME_KEPT = 48  # characters, so that a temporary name is never too long
_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, TypeError, ValueError, RuntimeError)


def check_writable(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir() or target.is_dir():
        raise QuantizationError(f"Can't write {path}: " + ("it is a folder." if target.is_dir() else "no such folder."))
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete. A symbolic link keeps pointing to it."""
    target = check_writable(path)
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or a device must stay one.
            yield (content := io.BytesIO())
            Path(path).write_bytes(content.getbuffer())
        else:
            with _renamed_to(target) as file:
                yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextlib.contextmanager
def _renamed_to(target: Path) -> Iterator[IO[bytes]]:
    partial = target.with_name(f".{target.name[:_NAME_KEPT]}.{secrets.token_hex(4)}.partial")
    old = target.stat() if target.exists() else None
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _copy_access(old, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """As far as this user may, and the file system can."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def write_archive(
    path: PathLike | io.BytesIO, kind: str, version: int, manifest: Any, members: Mapping[str, Array | bytes]
) -> None:
    """A zip file of a JSON manifest, NumPy arrays and raw bytes. In memory, it isn't worth the time to compress."""
    output: contextlib.AbstractContextManager[IO[bytes]]
    if isinstance(path, io.BytesIO):
        output, method = contextlib.nullcontext(path), zipfile.ZIP_STORED
    else:
        output, method = replacing(path), zipfile.ZIP_DEFLATED
    with output as file, zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": kind, "version": version, **manifest}, indent=1))
        for name, member in members.items():
            with archive.open(name, "w", force_zip64=True) as stream:
                stream.write(member) if isinstance(member, bytes) else np.save(stream, member, allow_pickle=False)


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self.manifest = json.loads(file.read(_MANIFEST))

    def array(self, name: str) -> Array:
        # Only reading a member to its end checks it.
        return np.load(io.BytesIO(self.read(name)), allow_pickle=False)

    def read(self, name: str) -> bytes:
        return self._file.read(name)


@contextlib.contextmanager
def read_archive(path: PathLike | io.BytesIO, kind: str, newest: int) -> Iterator[Archive]:
    """Damage that shows while the block reads members gets the same error as damage that shows at once."""
    stream = path if isinstance(path, io.BytesIO) else open(path, "rb")  # noqa: SIM115  The `with` below closes it.
    try:
        with stream, zipfile.ZipFile(stream) as file:
            archive = Archive(file)
            if archive.manifest["format"] != kind:
                raise QuantizationError(f"{path} is a {archive.manifest['format']} file, not a {kind} file.")
            if archive.manifest["version"] > newest:
                raise QuantizationError(
                    f"{path} has format version {archive.manifest['version']}, and this relayq reads up to {newest}. "
                    "Upgrade relayq."
                )
            yield archive
    except QuantizationError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        # Damage can lead to a seek before the file's start. Any other refusal by the system is not the file's fault.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise QuantizationError(f"{path} is not a {kind} file, or is damaged or cut short. Write it again.") from error
