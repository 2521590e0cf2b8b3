"""Evaluates a program's dynamic dimensions for one request, and checks that it can take them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..compat import Tensor
from ..errors import QuantizationError
from ..ir import Dim, Node, Symbol, dims
from ..ir.shapes.formulas import Formulas
from ..ir.shapes.requirements import Requirement
from .variables import LAST_ONLY

Shapes: TypeAlias = tuple[tuple[int, ...], ...]


def shapes_of(tensors: Iterable[Tensor]) -> Shapes:
    return tuple(tuple(x.shape) for x in tensors)


def symbol_places(inputs: Sequence[Node]) -> dict[Symbol, tuple[int, int]]:
    """Return the first input and axis that has each symbol."""
    places = [(dim, (n, axis)) for n, x in enumerate(inputs) for axis, dim in enumerate(x.shape)]
    return {dim: place for dim, place in reversed(places) if isinstance(dim, Symbol)}


def _described(inputs: Sequence[Node], shapes: Shapes, places: Iterable[tuple[int, int]]) -> str:
    return " and ".join(
        f"dimension {axis} of input {inputs[n].name!r} is {shapes[n][axis]}" for n, axis in sorted(places)
    )


def bind(inputs: Sequence[Node], shapes: Shapes) -> dict[Symbol, int]:
    """Return the value of each symbol. Raises if the inputs disagree on one."""
    values: dict[Symbol, int] = {}
    stated = [
        (dim, n, axis) for n, x in enumerate(inputs) for axis, dim in enumerate(x.shape) if not isinstance(dim, int)
    ]
    for dim, n, axis in sorted(stated, key=lambda place: not isinstance(place[0], Symbol)):
        size = shapes[n][axis]
        wanted = values.setdefault(dim, size) if isinstance(dim, Symbol) else dims.substitute(dim, values)
        if isinstance(wanted, int) and wanted != size:
            places = [(n, axis), *map(symbol_places(inputs).__getitem__, dims.symbols(dim))]
            raise QuantizationError(
                f"Dimension {dim} is {wanted} in one input, and {size} in another: "
                f"{_described(inputs, shapes, places)}."
            )
    return values


@dataclass(frozen=True)
class RunSizes:
    inputs: Shapes
    outputs: Shapes
    arena: int
    macs: tuple[int, ...]  # of each kernel call

    @functools.cached_property
    def work(self) -> int:
        """Return a measure of work, which a run's time grows no faster than."""
        return sum(self.macs) + self.arena + sum(map(math.prod, self.inputs))


class Sizer:
    """`shapes` must have the ranks and the static dimensions of the program's inputs."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        requirements: Sequence[Requirement],
        arena: Dim,
        macs: Iterable[Dim],
        variables: Sequence[Symbol],
    ) -> None:
        self._inputs, self._outputs, self._requirements, self._variables = inputs, outputs, requirements, variables
        self._before: tuple[int, RunSizes] | None = None
        self._after: tuple[list[int], RunSizes] | None = None
        self._checked = Formulas(dim for x in requirements for dim in (x.left, x.right))
        self._sizes = Formulas([*(dim for x in outputs for dim in x.shape), arena, *macs])
        self._read = [number for number, x in enumerate(variables) if x in self._sizes.symbols]
        self._depends_on_data = any(variables[number] != LAST_ONLY for number in self._read)

    def refusal(self, shapes: Shapes, last_only: int = 0) -> str:
        """Say why the program can't take these shapes. If it can, the text is empty."""
        sides = self._checked(bind(self._inputs, shapes) | {LAST_ONLY: last_only})
        for wanted, left, right in zip(self._requirements, sides[::2], sides[1::2], strict=True):
            if not wanted.holds(left, right):
                symbols = {*dims.symbols(wanted.left), *dims.symbols(wanted.right)} - {LAST_ONLY}
                cause = _described(self._inputs, shapes, map(symbol_places(self._inputs).__getitem__, symbols))
                return f"The model can't take this request: {cause}, so {wanted.need(left, right)}."
        return ""

    def _evaluated(self, shapes: Shapes, variables: Sequence[int]) -> RunSizes:
        symbols = bind(self._inputs, shapes) | dict(zip(self._variables, variables, strict=True))
        values = iter(self._sizes(symbols))
        outputs = tuple(tuple(max(next(values), 0) for _ in x.shape) for x in self._outputs)
        return RunSizes(shapes, outputs, next(values), tuple(values))

    def __call__(self, shapes: Shapes, last_only: int = 0) -> RunSizes:
        """Return the sizes before a run, with 0 for whatever depends on data. Raise if the shapes don't fit."""
        if (last := self._before) and last[0] == last_only and last[1].inputs == shapes:
            return last[1]
        if refusal := self.refusal(shapes, last_only):
            raise QuantizationError(f"{refusal} Resize or pad the input.")
        self._before = last = (
            last_only,
            self._evaluated(shapes, [last_only * (x == LAST_ONLY) for x in self._variables]),
        )
        return last[1]

    def after(self, before: RunSizes, variables: Sequence[int]) -> RunSizes:
        """Return the sizes of a run that has left these values in the program's variables."""
        if not self._depends_on_data:
            return before
        key = [variables[number] for number in self._read]
        if not ((last := self._after) and last[0] == key and last[1].inputs == before.inputs):
            self._after = last = key, self._evaluated(before.inputs, variables)
        return last[1]
