"""Tries many values of the symbols, for questions about dimensions that the simplifier can't answer.

An answer only chooses between two forms of code, each of which checks what it needs. So none can make a result wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ....ir import Array, Dim, Symbol, dims

_EVERY_LENGTH, _RANDOM_LENGTHS = 2048, 6144
_OPERATORS: dict[str, Callable[[Array, Array], Array]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": lambda a, b: a // np.where(b, b, 1),
    "%": lambda a, b: a % np.where(b, b, 1),
    "max": np.maximum,
    "min": np.minimum,
}


@functools.cache
def _lengths(number: int) -> Array:
    """All symbols count up together at first. Then each is on its own, and tiny half of the time."""
    rng = np.random.default_rng(number)
    large = np.exp2(rng.uniform(0, 17, _RANDOM_LENGTHS)).astype("int64")
    own = np.where(rng.integers(2, size=_RANDOM_LENGTHS), rng.integers(4, size=_RANDOM_LENGTHS), large)
    return np.concatenate([np.arange(_EVERY_LENGTH), own])


def samples_of(given: Sequence[Dim]) -> list[Array]:
    """Return the values of each dimension, for the same values of their symbols."""
    numbers: dict[Symbol, int] = {}

    @functools.cache
    def values(dim: Dim) -> Array:
        if isinstance(dim, dims.Binary):
            return _OPERATORS[dim.op](values(dim.left), values(dim.right))
        if isinstance(dim, Symbol):
            return _lengths(numbers.setdefault(dim, len(numbers))).clip(0, dim.most)
        return np.full(_EVERY_LENGTH + _RANDOM_LENGTHS, dim, "int64")

    return list(map(values, given))
