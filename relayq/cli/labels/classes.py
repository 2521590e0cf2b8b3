"""Finds the class of each sample in DATA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from ...errors import QuantizationError
from ...ir import Array
from ..data import Data
from .class_lists import ClassList
from .file_lists import FileList
from .tables import normalized, readings

_ADVICE = (
    "Put each class in a subfolder, or give --labels FILE, with a file's name and its class's number on each line."
)
_ARRAYS = ("labels", "label", "targets", "target", "y")


def _in_file(data: Data, files: Sequence[PurePosixPath], classes: int, source: Path) -> list[int]:
    tables, has_folders = readings(source), all(len(file.parts) > 1 for file in files)
    by_file = FileList(tables, files, source)
    if by_file.has_suffixes or (by_file.rows and not has_folders):
        return by_file.labels()
    if not has_folders:
        raise QuantizationError(f"{source} names none of the files in {data.path}. {_ADVICE}")
    by_class = ClassList(tables, {file.parts[0] for file in files}, source)
    # A class's name or number may be a file's name without its suffix too.
    if by_file.rows and not by_class.names_each_folder_once:
        return by_file.labels()
    numbers = by_class.numbers(classes)
    return [numbers[file.parts[0]] for file in files]


def _by_folder(data: Data, files: Sequence[PurePosixPath], classes: int) -> list[int]:
    if loose := [file for file in files if len(file.parts) < 2]:
        raise QuantizationError(f"{data.path / loose[0]} has no label. {_ADVICE}")
    folders = {file.parts[0] for file in files}
    if all(map(str.isdecimal, folders)):
        return [int(file.parts[0]) for file in files]
    if len(folders) != classes:
        raise QuantizationError(
            f"{data.path} has {len(folders)} classes, but the model has {classes}, so their order doesn't number them. "
            "Give --labels FILE, with the name of each of the model's classes on a line."
        )
    numbers = {name: number for number, name in enumerate(sorted(folders))}
    return [numbers[file.parts[0]] for file in files]


def _in_archive(path: Path) -> Array:
    with np.load(path) as archive:
        labels = next((archive[name] for name in _ARRAYS if name in archive.files), None)
    if labels is None or labels.dtype.kind not in "biuf" or (labels % 1).any():
        raise QuantizationError(
            f"{path} has no array `labels` of whole numbers. Add one, with a class for each sample."
        )
    return labels.astype("int64").ravel()


def labels_of(data: Data, classes: int, source: Path | None) -> Iterator[int | Array]:
    """Yield for each file the label of all its samples, or an array with one for each."""
    root = data.path if data.path.is_dir() else data.path.parent
    files = [PurePosixPath(file.relative_to(root).as_posix()) for file in data.files]
    if source:
        return iter(_in_file(data, [PurePosixPath(normalized(str(file))) for file in files], classes, source))
    if all(file.suffix.lower() == ".npz" for file in files):
        return map(_in_archive, data.files)
    return iter(_by_folder(data, files, classes))
