"""Evaluates a program's dynamic dimensions for one request, and checks that it can take them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from ..compat import Tensor
from ..errors import QuantizationError
from ..ir import Dim, Node, Symbol, dims
from ..ir.shapes.formulas import Formulas
from ..ir.shapes.requirements import Requirement
from .variables import LAST_ONLY

T = TypeVar("T")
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
    elements: int  # of the inputs and the outputs
    work: int  # A run's time grows no faster than this.


def _numbered(items: Sequence[T]) -> tuple[list[T], list[int]]:
    """Return the distinct items, and the number of each item among those."""
    numbers: dict[T, int] = {}
    places = [numbers.setdefault(item, len(numbers)) for item in items]
    return list(numbers), places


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
        stated = [(dim, n, axis) for n, x in enumerate(inputs) for axis, dim in enumerate(x.shape)]
        self._places = symbol_places(inputs)
        self._dynamic = [(n, axis) for dim, n, axis in stated if not isinstance(dim, int)]
        self._stated = Formulas(inputs[n].shape[axis] for n, axis in self._dynamic)
        # A decoder has dozens of outputs of one shape, which each token should work out only once.
        self._shapes, self._output_forms = _numbered([x.shape for x in outputs])
        self._macs, self._mac_forms = _numbered(list(macs))
        self._sizes = Formulas([*itertools.chain(*self._shapes), arena, *self._macs])
        self._read = [number for number, x in enumerate(variables) if x in self._sizes.symbols]
        self._depends_on_data = any(variables[number] != LAST_ONLY for number in self._read)

    def _bound(self, shapes: Shapes) -> dict[Symbol, int]:
        symbols = {symbol: shapes[n][axis] for symbol, (n, axis) in self._places.items()}
        is_known = self._stated.symbols <= symbols.keys()
        agree = is_known and self._stated(symbols) == [shapes[n][axis] for n, axis in self._dynamic]
        return symbols if agree else bind(self._inputs, shapes)

    def refusal(self, shapes: Shapes, last_only: int = 0) -> str:
        """Say why the program can't take these shapes. If it can, the text is empty."""
        return self._refusal(shapes, self._bound(shapes), last_only)

    def _refusal(self, shapes: Shapes, symbols: dict[Symbol, int], last_only: int) -> str:
        sides = self._checked(symbols | {LAST_ONLY: last_only})
        for wanted, left, right in zip(self._requirements, sides[::2], sides[1::2], strict=True):
            if not wanted.holds(left, right):
                named = {*dims.symbols(wanted.left), *dims.symbols(wanted.right)} - {LAST_ONLY}
                cause = _described(self._inputs, shapes, map(symbol_places(self._inputs).__getitem__, named))
                return f"The model can't take this request: {cause}, so {wanted.need(left, right)}."
        return ""

    def _evaluated(self, shapes: Shapes, symbols: dict[Symbol, int], variables: Sequence[int]) -> RunSizes:
        """`variables` has the values of those that the sizes read."""
        values = iter(
            self._sizes(symbols | {self._variables[n]: x for n, x in zip(self._read, variables, strict=True)})
        )
        distinct = [tuple(max(next(values), 0) for _ in shape) for shape in self._shapes]
        outputs, arena, macs = tuple(map(distinct.__getitem__, self._output_forms)), next(values), list(values)
        each, given = tuple(map(macs.__getitem__, self._mac_forms)), sum(map(math.prod, shapes))
        return RunSizes(shapes, outputs, arena, each, given + sum(map(math.prod, outputs)), sum(each) + arena + given)

    def __call__(self, shapes: Shapes, last_only: int = 0) -> RunSizes:
        """Return the sizes before a run, with 0 for whatever depends on data. Raise if the shapes don't fit."""
        if (last := self._before) and last[0] == last_only and last[1].inputs == shapes:
            return last[1]
        if refusal := self._refusal(shapes, symbols := self._bound(shapes), last_only):
            raise QuantizationError(f"{refusal} Resize or pad the input.")
        variables = [last_only * (self._variables[number] == LAST_ONLY) for number in self._read]
        self._before = last = last_only, self._evaluated(shapes, symbols, variables)
        return last[1]

    def after(self, before: RunSizes, variables: Sequence[int]) -> RunSizes:
        """Return the sizes of a run that has left these values in the program's variables."""
        if not self._depends_on_data:
            return before
        key = [variables[number] for number in self._read]
        if not ((last := self._after) and last[0] == key and last[1].inputs == before.inputs):
            self._after = last = key, self._evaluated(before.inputs, self._bound(before.inputs), key)
        return last[1]
