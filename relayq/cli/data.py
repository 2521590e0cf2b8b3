"""Reads DATA: images, or NumPy files, alone or in a folder."""

from __future__ import annotations

import argparse
import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..aliases import Json
from ..data import images
from ..errors import QuantizationError, RelayqWarning
from ..ir import Node
from ..quantizer.calibration.dataset import feeds
from . import array_files
from .array_files import ArrayFile, Sample
from .preprocessing import ImageInput

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Pick at most `most` items, evenly spaced. Data is often sorted by class, so its start is not typical."""
    return [items[index * len(items) // most] for index in range(most)] if most < len(items) else items


class Data:
    """Reads the samples of DATA any number of times, with one file in memory at a time."""

    def __init__(
        self,
        path: Path,
        inputs: Sequence[Node],
        args: argparse.Namespace,
        stored: Json = None,
        defaults: Collection[str] = (),
    ) -> None:
        """`stored` is a saved model's preprocessing, and `defaults` names the inputs that no file may give."""
        path.stat()
        everything = images.find_files(path) if path.is_dir() else [path]
        photos, arrays = (
            [x for x in everything if x.suffix.lower() in kind] for kind in (images.SUFFIXES, array_files.SUFFIXES)
        )
        if not photos and not arrays:
            raise QuantizationError(f"{path} has no images, and no .npy or .npz file.")
        self.path, self.inputs, self.files, self._defaults = path, inputs, photos or arrays, defaults
        self.ignored = len(everything) - len(self.files)
        self.image_input = ImageInput(inputs, args, stored or {}) if photos else None
        self.preprocessing = self.image_input.preprocessing if self.image_input else None
        first = inputs[0].shape[:1] if inputs else ()
        self.batch = first[0] if first and isinstance(first[0], int) else 1
        self._damaged: set[Path] = set()
        self._counts: dict[Path, int] = dict.fromkeys(photos, 1)

    def _image(self, path: Path) -> Image | None:
        try:
            return images.open_image(path)
        except (QuantizationError, OSError) as error:
            if len(self.files) == 1:
                raise
            if path not in self._damaged:
                warnings.warn(f"{error} It is left out.", RelayqWarning, stacklevel=1)
            self._damaged.add(path)
            return None

    def _count(self, path: Path) -> int:
        if path not in self._counts:
            self._counts[path] = len(ArrayFile(path, self.inputs, self._defaults))
        return self._counts[path]

    def count(self, most: int) -> int:
        """Return how many `samples` gives, unless images are damaged."""
        return min(most, sum(map(self._count, _spread(self.files, most))))

    def in_file(self, path: Path) -> Iterator[tuple[str, Sample]]:
        if not self.image_input:
            arrays = ArrayFile(path, self.inputs, self._defaults)
            yield from ((f"{path}[{number}]", arrays[number]) for number in range(len(arrays)))
        elif image := self._image(path):
            yield str(path), {self.inputs[0].name: self.image_input(image, path)}

    def named(self, files: Sequence[Path]) -> Iterator[tuple[str, Sample]]:
        for path in files:
            yield from self.in_file(path)
        if self._damaged.issuperset(files):
            raise QuantizationError(f"None of the images in {self.path} can be read, such as {files[0]}.")

    def samples(self, most: int) -> Iterator[Sample]:
        """Yield at most `most` samples, evenly spaced over the files and within them."""
        files = _spread(self.files, most)
        if self.image_input:
            yield from (sample for _, sample in self.named(files))
            return
        ends = list(itertools.accumulate(map(self._count, files)))
        # A batch's rows stay together, in case the first axis is not a batch at all.
        starts = _spread(range(0, ends[-1], self.batch), -(-most // self.batch))
        chosen = [start + row for start in starts for row in range(self.batch)][:most]
        for path, start, end in zip(files, [0, *ends], ends, strict=False):
            if numbers := [number - start for number in chosen if start <= number < end]:
                yield from map(ArrayFile(path, self.inputs, self._defaults).__getitem__, numbers)

    def as_feed(self, sample: Sample) -> Sample:
        """A model with a larger batch gets the sample in every row."""
        [feed] = feeds([sample], self.inputs)
        return {x.name: array for x, array in zip(self.inputs, feed, strict=True)}
