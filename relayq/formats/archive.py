"""Reads and writes the zip files that hold models and statistics."""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import IO

import numpy as np

from ..aliases import Array, Json
from ..errors import QuantizationError
from ..files import PathLike, replacing
from ..runtime.memory import ALIGNMENT, aligned_zeros, mapped_file

_MANIFEST, _PIECE = "manifest.json", 1 << 20
# The bytes before a member's name, and in the extra field of its sizes.
_LOCAL_HEADER, _ZIP64_FIELD = 30, 20
_PADDING_FIELD, _PADDING_ID = struct.Struct("<HHH"), 0xD935
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    struct.error,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
)


def is_zip_file(path: PathLike) -> bool:
    """Go by the first bytes alone, so that a zip file that is cut short gets the right error."""
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def _aligned_entry(name: str, position: int) -> zipfile.ZipInfo:
    """Return an entry at `position` whose data is aligned. Like Android's zipalign, it pads an extra field."""
    entry = zipfile.ZipInfo(name)
    padding = -(position + _LOCAL_HEADER + len(name) + _ZIP64_FIELD + _PADDING_FIELD.size) % ALIGNMENT
    entry.extra = _PADDING_FIELD.pack(_PADDING_ID, padding + 2, ALIGNMENT) + bytes(padding)
    return entry


def write_archive(
    path: PathLike | io.BytesIO,
    kind: str,
    version: int,
    manifest: Json,
    members: Mapping[str, Array | bytes],
    mappable: Collection[str] = (),
) -> None:
    """Write a zip file of a JSON manifest, NumPy arrays and raw bytes. One in memory is not compressed."""
    output: contextlib.AbstractContextManager[IO[bytes]]
    if isinstance(path, io.BytesIO):
        output, method = contextlib.nullcontext(path), zipfile.ZIP_STORED
    else:
        output, method = replacing(path), zipfile.ZIP_DEFLATED
    with output as file, zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": kind, "version": version, **manifest}, indent=1))
        for name, member in members.items():
            entry = _aligned_entry(name, file.tell()) if name in mappable else name
            with archive.open(entry, "w", force_zip64=True) as stream:
                if name.endswith(".npy"):
                    np.save(stream, member, allow_pickle=False)
                else:
                    stream.write(member if isinstance(member, bytes) else member.data)


class Archive:
    def __init__(self, file: zipfile.ZipFile, stream: IO[bytes]) -> None:
        self._file, self._stream = file, stream
        self.manifest = json.loads(file.read(_MANIFEST))

    def array(self, name: str) -> Array:
        # Only reading a member to its end checks it.
        return np.load(io.BytesIO(self.read(name)), allow_pickle=False)

    def read(self, name: str) -> bytes:
        return self._file.read(name)

    def _pieces(self, name: str) -> Iterator[bytes]:
        with self._file.open(name) as member:
            yield from iter(functools.partial(member.read, _PIECE), b"")

    def has(self, name: str) -> bool:
        return name in self._file.namelist()

    def size(self, name: str) -> int:
        return self._file.getinfo(name).file_size

    def copied(self, name: str, spare: int = 0) -> Array:
        """Return the member's bytes, aligned, and then `spare` zeros."""
        target, done = aligned_zeros(self.size(name) + spare), 0
        for piece in self._pieces(name):
            target[done : (done := done + len(piece))] = np.frombuffer(piece, "uint8")
        return target

    def mapped(self, name: str, spare: int = 0) -> Array:
        """Return what `copied` does, but mapped from the file, if the member was written as mappable."""
        entry = self._file.getinfo(name)
        self._stream.seek(entry.header_offset + _LOCAL_HEADER - 4)
        start = entry.header_offset + _LOCAL_HEADER + sum(struct.unpack("<HH", self._stream.read(4)))
        if entry.compress_type != zipfile.ZIP_STORED or start % ALIGNMENT or not entry.file_size:
            return self.copied(name, spare)
        collections.deque(self._pieces(name), 0)  # which checks it
        return mapped_file(self._stream.fileno(), start, entry.file_size, spare)


@contextlib.contextmanager
def read_archive(path: PathLike | io.BytesIO, kind: str, newest: int) -> Iterator[Archive]:
    """Damage that shows while the block reads members gets the same error as damage that shows at once."""
    stream = path if isinstance(path, io.BytesIO) else open(path, "rb")  # noqa: SIM115  The `with` below closes it.
    try:
        with stream, zipfile.ZipFile(stream) as file:
            archive = Archive(file, stream)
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
