"""Evaluates many dimensions at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from ...aliases import Untyped
from ...compat import arith
from ..dims import Binary, Dim, Symbol

Formula: TypeAlias = "Dim | tuple[Formula, ...]"


class Formulas:
    """Evaluates a list of dimensions, and computes their common subexpressions once."""

    def __init__(self, dims: Iterable[Dim]) -> None:
        self._slots: dict[Dim, int] = {}
        self._operations: list[tuple[int, Callable[[int, int], int], int, int]] = []
        self._results = list(map(self._slot, dims))
        self._numbers = [dim if isinstance(dim, int) else 0 for dim in self._slots]
        self._symbols = [(slot, dim) for dim, slot in self._slots.items() if isinstance(dim, Symbol)]
        self.symbols = {symbol for _, symbol in self._symbols}

    def _slot(self, dim: Dim) -> int:
        if isinstance(dim, Binary) and dim not in self._slots:
            left, right = self._slot(dim.left), self._slot(dim.right)
            self._operations.append((len(self._slots), arith.OPERATORS[dim.op].on_numbers, left, right))
        return self._slots.setdefault(dim, len(self._slots))

    def __call__(self, symbols: Mapping[Symbol, int]) -> list[int]:
        values = self._numbers.copy()
        for slot, symbol in self._symbols:
            values[slot] = symbols[symbol]
        for slot, operator, left, right in self._operations:
            values[slot] = operator(values[left], values[right])
        return [values[slot] for slot in self._results]


def compile_formulas(symbols: Sequence[Symbol], results: Formula) -> Callable[..., Untyped]:
    """Return a function from the values of `symbols` to those of `results`, in tuples that nest as they do.

    A model has just emptied the caches, so straight code is faster than a walk over objects. It holds
    only numbers, and no name from a model.
    """
    names: dict[Dim, str] = {symbol: f"s{number}" for number, symbol in enumerate(symbols)}
    lines = [f"def formulas({', '.join(f's{number}' for number in range(len(symbols)))}):"]

    def name(x: Formula) -> str:
        if isinstance(x, tuple):
            return f"({''.join(f'{name(part)}, ' for part in x)})"
        if isinstance(x, Binary) and x not in names:
            value = arith.OPERATORS[x.op].in_python.format(name(x.left), name(x.right))
            names[x] = f"v{len(lines)}"
            lines.append(f"    {names[x]} = {value}")
        return f"({x:d})" if isinstance(x, int) else names[x]

    lines.append(f"    return {name(results)}")
    exec("\n".join(lines), scope := dict[str, Untyped]())
    return scope["formulas"]
