"""Evaluates many dimensions at once, quickly enough to do so for each request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ...compat import arith
from ..dims import Binary, Dim, Symbol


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
