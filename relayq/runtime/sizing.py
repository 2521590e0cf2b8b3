"""Evaluates a program's dynamic dimensions for one request, and checks that it can take them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ..compat import Tensor
from ..errors import QuantizationError
from ..ir import Dim, Node, Symbol, dims
from ..ir.dims import Binary
from ..ir.shapes.formulas import Formulas, compile_formulas
from ..ir.shapes.requirements import Requirement
from .variables import LAST_ONLY

Shapes: TypeAlias = tuple[tuple[int, ...], ...]


def shapes_of(tensors: Iterable[Tensor]) -> Shapes:
    return tuple([tuple(x.shape) for x in tensors])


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


class RunSizes(NamedTuple):
    inputs: Shapes
    outputs: Shapes
    arena: int
    macs: tuple[int, ...]  # of each kernel call
    output_elements: int
    work: int  # A run's time grows no faster than this.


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
        self._inputs, self._requirements = inputs, requirements
        self._before: tuple[int, RunSizes] | None = None
        self._after: tuple[list[int], RunSizes] | None = None
        places, macs = symbol_places(inputs), tuple(macs)
        shapes = tuple(
            tuple(dim if isinstance(dim, int) else Binary("max", dim, 0) for dim in x.shape) for x in outputs
        )
        read = Formulas([*itertools.chain(*shapes), arena, *macs]).symbols
        self._read = [number for number, x in enumerate(variables) if x in read]
        self._is_last_only = [variables[number] == LAST_ONLY for number in self._read]
        self._places = list(places.values())
        self._sizes = compile_formulas([*places, *(variables[n] for n in self._read)], (shapes, arena, macs))
        # Only `bind` can judge a dimension whose symbols no input gives.
        stated = tuple(tuple(dim if places.keys() >= {*dims.symbols(dim)} else -1 for dim in x.shape) for x in inputs)
        self._checks = compile_formulas([*places, LAST_ONLY], (stated, tuple(x.violation for x in requirements)))

    def _symbols(self, shapes: Shapes) -> list[int]:
        return [shapes[n][axis] for n, axis in self._places]

    def refusal(self, shapes: Shapes, last_only: int = 0) -> str:
        """Say why the program can't take these shapes. If it can, the text is empty."""
        stated, violations = self._checks(*self._symbols(shapes), last_only)
        if stated == shapes and not any(violations):
            return ""
        symbols = bind(self._inputs, shapes) | {LAST_ONLY: last_only}
        for wanted in itertools.compress(self._requirements, violations):
            named = {*dims.symbols(wanted.left), *dims.symbols(wanted.right)} - {LAST_ONLY}
            cause = _described(self._inputs, shapes, map(symbol_places(self._inputs).__getitem__, named))
            need = wanted.need(*Formulas([wanted.left, wanted.right])(symbols))
            return f"The model can't take this request: {cause}, so {need}."
        return ""

    def _evaluated(self, shapes: Shapes, variables: Sequence[int]) -> RunSizes:
        """`variables` has the values of those that the sizes read."""
        outputs, arena, macs = self._sizes(*self._symbols(shapes), *variables)
        work = sum(macs) + arena + sum(map(math.prod, shapes))
        return RunSizes(shapes, outputs, arena, macs, sum(map(math.prod, outputs)), work)

    def __call__(self, shapes: Shapes, last_only: int = 0) -> RunSizes:
        """Return the sizes before a run, with 0 for whatever depends on data. Raise if the shapes don't fit."""
        if (last := self._before) and last[0] == last_only and last[1].inputs == shapes:
            return last[1]
        if refusal := self.refusal(shapes, last_only):
            raise QuantizationError(f"{refusal} Resize or pad the input.")
        self._before = last = last_only, self._evaluated(shapes, [last_only * x for x in self._is_last_only])
        return last[1]

    def after(self, before: RunSizes, variables: Sequence[int]) -> RunSizes:
        """Return the sizes of a run that has left these values in the program's variables."""
        if all(self._is_last_only):
            return before
        key = [variables[number] for number in self._read]
        if not ((last := self._after) and last[0] == key and last[1].inputs == before.inputs):
            self._after = last = key, self._evaluated(before.inputs, key)
        return last[1]
