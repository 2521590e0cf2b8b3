"""Evaluates a program's dynamic dimensions for one request, and checks that it can take them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..compat import Tensor
from ..errors import QuantizationError
from ..ir import Dim, Mismatch, Node, Symbol, dims
from ..ir.shapes.formulas import Formulas
from ..ir.shapes.requirements import Requirement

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

    @property
    def work(self) -> int:
        """Return a measure of work, which a run's time grows no faster than."""
        return sum(self.macs) + self.arena + sum(map(math.prod, self.inputs))


class Sizer:
    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        requirements: Sequence[Requirement],
        arena: Dim,
        macs: Iterable[Dim],
    ) -> None:
        self._inputs, self._outputs, self._requirements = inputs, outputs, requirements
        self._last: RunSizes | None = None
        self._checked = Formulas(dim for x in requirements for dim in (x.left, x.right))
        self._sizes = Formulas([*(dim for x in outputs for dim in x.shape), arena, *macs])

    def _unmet(self, unmet: Requirement, shapes: Shapes, left: int, right: int) -> Mismatch:
        symbols = {*dims.symbols(unmet.left), *dims.symbols(unmet.right)}
        cause = _described(self._inputs, shapes, map(symbol_places(self._inputs).__getitem__, symbols))
        if unmet.may_be_met_otherwise(left, right):
            return Mismatch(f"a request in which {cause}")
        need = f"a size of {left} where there is {right}" if unmet.is_order else f"{left} and {right} to be one size"
        raise QuantizationError(
            f"The model can't take this request: {cause}, so at {unmet.node!r} it needs {need}. "
            "Resize or pad the input."
        )

    def __call__(self, shapes: Shapes) -> RunSizes:
        """Return the sizes for shapes that the caller knows the program to take."""
        if isinstance(sizes := self.match(shapes), Mismatch):
            raise QuantizationError(f"The model's code can't serve {sizes.reason}. Build it for those shapes.")
        return sizes

    def match(self, shapes: Shapes) -> RunSizes | Mismatch:
        """Return the sizes, or a mismatch if only code compiled for these shapes can take them. Raise if none can.

        `shapes` must have the ranks and the static dimensions of the program's inputs.
        """
        if (last := self._last) and last.inputs == shapes:
            return last
        sides = self._checked(symbols := bind(self._inputs, shapes))
        for requirement, left, right in zip(self._requirements, sides[::2], sides[1::2], strict=True):
            if not requirement.holds(left, right):
                return self._unmet(requirement, shapes, left, right)
        values = iter(self._sizes(symbols))
        outputs = tuple(tuple(next(values) for _ in x.shape) for x in self._outputs)
        self._last = sizes = RunSizes(shapes, outputs, next(values), tuple(values))
        return sizes
