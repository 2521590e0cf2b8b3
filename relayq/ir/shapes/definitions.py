"""Holds the symbols that abbreviate an expression, such as the length that two dynamic dimensions broadcast to."""

from __future__ import annotations

import functools

from ..dims import Binary, Dim, Symbol, symbols


class Definitions(dict[Symbol, Dim]):
    """The simplifier sees only the symbols, which keeps its expressions short."""

    def expanded(self, dim: Dim) -> Dim:
        """Return `dim` with none of these symbols. It is only ever evaluated, so it is left unsimplified."""

        @functools.cache
        def expand(part: Dim) -> Dim:
            if isinstance(part, Binary):
                return Binary(part.op, expand(part.left), expand(part.right))
            return expand(self[part]) if isinstance(part, Symbol) and part in self else part

        return expand(dim) if self else dim

    def symbols(self, *given: Dim) -> set[Symbol]:
        """Return the symbols whose values are needed to evaluate the dimensions."""
        own = {symbol for dim in given for symbol in symbols(dim)}
        return set[Symbol]().union(*(self.symbols(self[x]) if x in self else {x} for x in own))
