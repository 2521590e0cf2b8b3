"""Measures a classifier's accuracy on labelled data, with confidence intervals."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..api.model import Model
from ..errors import QuantizationError
from ..ir import Array
from .array_files import Sample
from .data import Data
from .labels.classes import labels_of
from .output import progress

_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class Estimate:
    """Holds a percentage and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, sign: str) -> str:
        return f"{self.value:{sign}.2f} ({self.low:{sign}.2f} to {self.high:{sign}.2f})"


def accuracy(hits: Array) -> Estimate:
    """Return the percentage of hits, with Wilson's interval."""
    count, mean = len(hits), float(hits.mean())
    middle = count * mean + _Z**2 / 2
    spread = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4)
    return Estimate(100 * mean, *(100 * min(max((middle + x) / (count + _Z**2), 0), 1) for x in (-spread, spread)))


def change(before: Array, after: Array) -> Estimate:
    """Return the change in accuracy, with Agresti and Min's interval, which only disagreements widen."""
    count, gained, lost = len(before), int((after & ~before).sum()), int((before & ~after).sum())
    spread = _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / (count + 2))
    ends = (100 * min(max((gained - lost + x) / (count + 2), -1), 1) for x in (-spread, spread))
    return Estimate(100 * (gained - lost) / count, *ends)


def _scores(model: Model, data: Data, sample: Sample) -> Array:
    """Return the scores by row and class, without the rows that only fill a batch."""
    output, rows = model.run(data.as_feed(sample))[0], len(np.atleast_1d(next(iter(sample.values()))))
    if output.ndim < 2 or len(output) < rows or not 1 < output[0].size == max(output.shape[1:]):
        raise QuantizationError(
            f"Accuracy needs a classifier, whose first output has a score for each class, but its shape is "
            f"{output.shape}. For another kind of model, use --min-sqnr, or `metric` in Python."
        )
    return output[:rows].reshape(rows, -1)


def ranks(model: Model, data: Data, source: Path | None, description: str) -> Array:
    """Count for each sample the classes that rank above the right one. Ties go to the first, as in `argmax`."""
    classes = _scores(model, data, next(data.named(data.files))[1]).shape[1]
    found, files = list[Array](), list(zip(data.files, labels_of(data, classes, source), strict=True))
    for path, labels in files:
        if len(wrong := np.extract((labels < 0) | (labels >= classes), labels)):
            raise QuantizationError(f"{path} has the label {wrong[0]}, but the model's classes are 0 to {classes - 1}.")
    for path, labels in progress(files, description):
        if parts := [_scores(model, data, sample) for _, sample in data.in_file(path)]:
            scores = np.concatenate(parts).astype("float64")
            if np.shape(labels) not in ((), (len(scores),)):
                raise QuantizationError(f"{path} has {len(scores)} samples, but {np.size(labels)} labels.")
            places = (np.argsort(-scores, kind="stable") == np.reshape(labels, (-1, 1))).argmax(1)
            found.append(np.where(np.isnan(scores).any(1), np.iinfo("int64").max, places))
    return np.concatenate(found)
