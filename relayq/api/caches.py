"""Describes what a session keeps from one run to the next: a KV cache that grows, or a state that is replaced."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import QuantizationError, suggestion
from ..ir import Array, Node, Symbol
from ..ir.shapes.formulas import Formulas
from ..ir.types import symbols_of


@dataclass(frozen=True)
class Cache:
    output: int
    input: int
    axis: int | None  # along which it starts empty. With none, it starts as zeros.
    grows: bool  # whether each run appends to it along that axis

    def first(self, inputs: Sequence[Node], fed: Mapping[int, Array]) -> Array:
        """Return its first value. Its dynamic dimensions follow the inputs that have them, or the batch."""
        known = {dim: size for n, array in fed.items() for dim, size in zip(inputs[n].shape, array.shape, strict=True)}
        x, batch = inputs[self.input], next((len(array) for array in fed.values() if array.ndim), 1)
        shape = (dim if isinstance(dim, int) else known.get(dim, batch) for dim in x.shape)
        return np.zeros([0 if axis == self.axis else size for axis, size in enumerate(shape)], x.dtype)

    def batch_axis(self, inputs: Sequence[Node]) -> int:
        dynamic = (axis for axis, dim in enumerate(inputs[self.input].shape) if not isinstance(dim, int))
        return next((axis for axis in dynamic if axis != self.axis), 0)


def _number(name: object, names: Sequence[str], role: str, others: Mapping[object, int]) -> int:
    if (number := names.index(name) if name in names else others.get(name)) is None:
        raise QuantizationError(
            f"`cache` maps each output to an input, and the model has no {role} {name!r}.{suggestion(str(name), names)}"
        )
    return number


def _changing_axis(past: Node, present: Node, inputs: Sequence[Node]) -> tuple[int | None, bool]:
    """Return the last dynamic axis that a run makes longer, or else changes, and whether it does make it longer."""
    given = {symbol: 3 for x in inputs for symbol in symbols_of(x.type)}
    # A length that depends on data counts as 1, and so does a condition, which is true once there is a past.
    sizes = Formulas([*past.shape, *present.shape])(collections.defaultdict[Symbol, int](lambda: 1, given))
    growth = {n: sizes[past.rank + n] - sizes[n] for n, dim in enumerate(past.shape) if not isinstance(dim, int)}
    axis = max((n for n in growth if growth[n]), key=lambda n: (growth[n] > 0, n), default=None)
    return axis, axis is not None and growth[axis] > 0


def caches_of(given: object, inputs: Sequence[Node], outputs: Sequence[Node], names: Sequence[str]) -> list[Cache]:
    if not isinstance(given, Mapping) or not given:
        raise QuantizationError('`cache` must map outputs to inputs, as in {"present.0.key": "past_key_values.0.key"}.')
    caches, numbered = [], dict[object, int]((key, n) for n in range(len(names)) for key in (n, f"output{n}"))
    for present, past in given.items():
        new, old = _number(present, names, "output", numbered), _number(past, [x.name for x in inputs], "input", {})
        x, y = inputs[old], outputs[new]
        if (x.dtype, x.rank) != (y.dtype, y.rank):
            raise QuantizationError(
                f"The input {past!r} is {x.type}, and the output {present!r} is {y.type}. "
                "A KV cache or a state needs one dtype and rank."
            )
        caches.append(Cache(new, old, *_changing_axis(x, y, inputs)))
    if len({x.input for x in caches}) < len(caches) or len({x.output for x in caches}) < len(caches):
        raise QuantizationError("`cache` names an input or an output twice.")
    return caches
