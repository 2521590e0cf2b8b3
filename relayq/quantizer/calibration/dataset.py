"""Turns a dataset, as people have it, into feeds of exactly the model's shapes and dtypes."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...aliases import Untyped
from ...data.arrays import by_input, fits, to_input_dtype, to_numpy, wrong_shape
from ...errors import QuantizationError
from ...ir import Array, Node

Feed = list[Array]


def checked(value: object, variable: Node, description: str) -> Array:
    """Return `value` with the model's dtype and rank, and a batch of any size."""
    array = to_input_dtype(to_numpy(value, description), variable, description)
    if variable.is_float and not np.isfinite(array).all():
        raise QuantizationError(f"{description} holds NaN or infinity. Fix it or leave it out.")
    batched = array[None] if array.ndim == variable.rank - 1 else array
    # Only a dynamic axis beside the batch may be empty, as a decoder's first past is.
    if batched.shape[:1] == (0,) or not fits(
        (*variable.dims[:1], *batched.shape[1:]) if batched.ndim else (), variable
    ):
        raise wrong_shape(array, variable, description)
    return batched


def samples_of(dataset: Untyped) -> Iterable[object]:
    if isinstance(dataset, Mapping):
        return [dataset]
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError(
            f"`dataset` takes samples, not the path {dataset!r}. Load them, or use `relayq.Statistics.load`."
        )
    if hasattr(dataset, "shape"):
        return np.atleast_1d(to_numpy(dataset, "The dataset"))
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        hint = " Call it first." if callable(dataset) else ""
        raise TypeError(f"`dataset` must be an iterable of samples, but it is a {type(dataset).__name__}.{hint}")
    return dataset


def _with_empty_cache(sample: object, inputs: Sequence[Node]) -> object:
    """A decoder's sample may leave out its whole KV cache, if that has Optimum's names and layout."""
    pasts = [x for x in inputs if x.name.startswith("past_key_values.")]
    can_be_empty = all(
        x.rank == 4 and [isinstance(dim, int) for dim in x.shape[1:]] == [True, False, True] for x in pasts
    )
    if not (isinstance(sample, Mapping) and pasts and can_be_empty and inputs[0].name in sample):
        return sample
    if any(x.name in sample for x in pasts):
        return sample
    first = to_numpy(sample[inputs[0].name], f"Input {inputs[0].name!r}")
    batch = len(first) if first.ndim == inputs[0].rank > 0 else 1
    return {**sample, **{x.name: np.zeros((batch, x.dims[1], 0, x.dims[3]), x.dtype) for x in pasts}}


def feeds(dataset: object, inputs: Sequence[Node], defaults: Collection[str] = ()) -> Iterator[Feed]:
    """Yield the dataset's feeds. Batches of another size are regrouped, and a last short one repeats its rows."""
    if not all(variable.is_tensor for variable in inputs):
        raise QuantizationError("A dataset can feed only tensors, but the model has another kind of input.")
    waiting: list[Feed] = []
    batch, number = 1, -1
    for number, sample in enumerate(samples_of(dataset)):
        pairs = zip(
            by_input(_with_empty_cache(sample, inputs), inputs, f"Sample {number}", defaults), inputs, strict=True
        )
        arrays = [checked(value, x, f"Input {x.name!r} of sample {number}") for value, x in pairs]
        misfits = [(array, x) for array, x in zip(arrays, inputs, strict=True) if not fits(array.shape, x)]
        if not misfits:
            yield arrays
            continue
        rows, batch = len(misfits[0][0]), misfits[0][1].dims[0]
        for array, x in misfits:
            if (len(array), x.dims[0]) != (rows, batch):
                raise wrong_shape(array, x, f"Input {x.name!r} of sample {number}")
        batched = [not fits(array.shape, x) for array, x in zip(arrays, inputs, strict=True)]
        # Rows may wait for the next sample, for which a loader may fill the same buffer.
        arrays = [array.copy() for array in arrays]
        for row in range(rows):
            waiting.append([array[row] if split else array for array, split in zip(arrays, batched, strict=True)])
            if len(waiting) == batch:
                yield _stacked(waiting, batch, inputs)
                waiting = []
    if waiting:
        yield _stacked(waiting, batch, inputs)
    if number < 0:
        raise QuantizationError(
            "The dataset is empty. If it is a generator or an iterator, it may be used up: make a new one. "
            "To quantize with no data, pass dataset=None."
        )


def _stacked(rows: Sequence[Feed], batch: int, inputs: Sequence[Node]) -> Feed:
    columns = zip(*(rows[index % len(rows)] for index in range(batch)), strict=True)
    return [
        np.stack(column) if column[0].ndim < x.rank else column[0] for column, x in zip(columns, inputs, strict=True)
    ]


class Spool:
    """Stores feeds in a file, so that a source that is readable only once can be read again."""

    def __init__(self, source: Iterable[Feed]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  Closed by `close`.
        self._count = self._width = 0
        for feed in source:
            self._count, self._width = self._count + 1, len(feed)
            for array in feed:
                np.save(self._file, array)

    def __iter__(self) -> Iterator[Feed]:
        self._file.seek(0)
        for _ in range(self._count):
            yield [np.load(self._file) for _ in range(self._width)]

    def close(self) -> None:
        self._file.close()
