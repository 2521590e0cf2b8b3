"""Reads the samples in a .npy or .npz file."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..data.arrays import by_input, fits, refuse_defaults
from ..errors import QuantizationError
from ..ir import Array, Node
from ..quantizer.calibration.dataset import checked

SUFFIXES = (".npy", ".npz")
Sample = dict[str, Array]


def _numbers_in(archive: np.lib.npyio.NpzFile, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """Yield the arrays of numbers. Text is left out, and so are objects, which only unpickling would read."""
    for name in names:
        try:
            array = archive[name]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
        else:
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                yield name, array


def _members(
    archive: np.lib.npyio.NpzFile, inputs: Sequence[Node], path: Path
) -> Mapping[str, Array] | tuple[Array, ...]:
    wanted = [x.name for x in inputs]
    is_named = set(wanted) <= set(archive.files)
    found = dict(_numbers_in(archive, wanted if is_named else archive.files))
    if others := [name for name in (wanted if found else archive.files) if name in archive.files and name not in found]:
        raise QuantizationError(
            f"{others[0]!r} in {path} holds text or Python objects. Save it as an array of numbers, of one shape."
        )
    is_positional = not is_named and (len(found) == len(inputs) == 1 or "arr_0" in found)
    return tuple(found.values()) if is_positional else found


def _arrays(path: Path, inputs: Sequence[Node], defaults: Collection[str]) -> list[Array]:
    try:
        content = np.load(path, "r")
        if not isinstance(content, np.ndarray):
            with content as archive:
                refuse_defaults(archive.files, defaults, str(path))
                content = _members(archive, inputs, path)
    except QuantizationError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise QuantizationError(f"{path} is not a NumPy file of numbers, or is damaged or cut short.") from None
    return by_input(content, inputs, str(path))


def _stack(array: Array, variable: Node) -> Array:
    """Arrange the samples along the first axis. A sample is a row of a batch, or all that the model takes."""
    if array.ndim < variable.rank or not array.ndim:
        return array[None]
    if array.ndim == variable.rank + 1 > 1 and not fits(array.shape[1:], variable):
        rows = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
        return rows if fits((variable.dims[0], *rows.shape[1:]), variable) else array
    return array


class ArrayFile:
    """An array holds one sample, a batch of them, or a stack of batches of any size."""

    def __init__(self, path: Path, inputs: Sequence[Node], defaults: Collection[str] = ()) -> None:
        self._path, self._inputs = path, inputs
        pairs = list(zip(_arrays(path, inputs, defaults), inputs, strict=True))
        has_batch = any(x.rank > 1 for x in inputs) and len({array.shape[:1] for array, _ in pairs}) == 1
        is_whole = not has_batch and all(fits(array.shape, x) for array, x in pairs)
        self._columns = [array[None] if is_whole else _stack(array, x) for array, x in pairs]
        counts = set(map(len, self._columns))
        if len(counts) > 1 or counts == {0}:
            raise QuantizationError(
                f"{path} must hold as many samples of each input, and some, but it has {sorted(counts)}."
            )

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, number: int) -> Sample:
        return {
            x.name: checked(column[number], x, f"Input {x.name!r} of sample {number} in {self._path}")
            for column, x in zip(self._columns, self._inputs, strict=True)
        }
