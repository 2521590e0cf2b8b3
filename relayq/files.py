"""Writes files whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from .errors import QuantizationError

PathLike: TypeAlias = str | os.PathLike[str]
_NAME_KEPT = 48  # characters, so that a temporary name is never too long


def check_writable(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir() or target.is_dir():
        raise QuantizationError(f"Can't write {path}: " + ("it is a folder." if target.is_dir() else "no such folder."))
    return target


@contextlib.contextmanager
def replacing(path: PathLike, is_executable: bool = False) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` once it is complete. A symbolic link keeps pointing to it."""
    target = check_writable(path)
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or a device must stay one.
            yield (content := io.BytesIO())
            Path(path).write_bytes(content.getbuffer())
        else:
            with _renamed_to(target, 0o777 if is_executable else 0o666) as file:
                yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextlib.contextmanager
def _renamed_to(target: Path, mode: int) -> Iterator[IO[bytes]]:
    partial = target.with_name(f".{target.name[:_NAME_KEPT]}.{secrets.token_hex(4)}.partial")
    old = target.stat() if target.exists() else None
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if old else mode)) as file:
            if old:
                _copy_access(old, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """Copy the old file's owner and mode, as far as this user may and the file system can."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
