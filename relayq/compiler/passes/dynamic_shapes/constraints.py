"""Collects a graph's constraints on its dynamic dimensions, and solves them for as many symbols as it can."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from ....ir import Dim, Node, Shape, Symbol, dims, ops
from ....ir.node import OUTSIDE, Branch
from ....ir.shapes.definitions import Definitions
from ....ir.shapes.requirements import Relation, Requirement
from .nodes import is_taken, stretch
from .sampling import samples_of


def _unclamped(dim: Dim) -> Dim:
    """Return the length of a range, if that isn't empty."""
    return dim.left if isinstance(dim, dims.Binary) and (dim.op, dim.right) == ("max", 0) else dim


def _simplest_first(lengths: Sequence[Dim]) -> list[Dim]:
    return sorted(lengths, key=lambda dim: (not isinstance(dim, int), len(str(dim))))


class Constraints:
    """What is solved in a branch holds only there. `branch` is that of the node that is being resolved."""

    def __init__(self) -> None:
        self.branch, self.definitions = OUTSIDE, Definitions()
        self.equations: list[tuple[Branch, Symbol, Dim]] = []
        self.for_equations: list[Requirement] = []  # without which those don't hold
        self.requirements: list[Requirement] = []  # the others
        self._solutions: dict[Branch, dict[Symbol, Dim]] = {}
        self._symbols: dict[Hashable, Symbol] = {}  # every pass gets the same ones
        self._ages: dict[Symbol, int] = {}  # of those that come from data, in the order that a run finds them
        self._maxima: dict[Dim, Dim] = {}  # what importers mean by these
        self._broadcast: dict[Dim, frozenset[Dim]] = {}  # the lengths that broadcast to each such symbol

    def from_data(self, key: Hashable, most: int | None = None) -> Symbol:
        """Return a symbol whose value the program finds as it runs."""
        symbol = self._symbols.setdefault(key, Symbol(most=most))
        self._ages.setdefault(symbol, len(self._ages) + 1)
        return symbol

    def abbreviated(self, dim: Dim) -> Symbol:
        self.definitions[symbol := self._symbols.setdefault(dim, Symbol())] = dim
        return symbol

    def latest(self, dim: Dim, branch: Branch | None = None) -> Dim:
        """Rewrite `dim` in the symbols that have not been solved for."""
        if (branch := self.branch if branch is None else branch) not in self._solutions:
            solved: dict[Symbol, Dim] = {}
            for within, symbol, value in self.equations:
                if within <= branch:
                    solved = {symbol: value} | {key: dims.substitute(x, {symbol: value}) for key, x in solved.items()}
            self._solutions[branch] = solved
        return dims.substitute(dim, self._solutions[branch])

    def _requirement(self, left: Dim, relation: Relation, right: Dim, node: Node) -> Requirement:
        if self.branch:
            left, right = (dims.Binary("*", is_taken(self.branch), side) for side in (left, right))
        return Requirement(left, relation, right, node.name or node.op_name.rpartition(".")[2])

    def require(self, left: Dim, relation: Relation, right: Dim, node: Node) -> None:
        left, right = self.latest(left), self.latest(right)
        if not (dims.are_equal(left, right) or (relation == "at most" and dims.is_less(right, left) is False)):
            self.requirements.append(self._requirement(left, relation, right, node))

    def _age(self, dim: Dim) -> int:
        return max((self._ages.get(symbol, 0) for symbol in self.definitions.symbols(dim)), default=0)

    def _can_stand_for(self, value: Dim, symbol: Symbol) -> bool:
        """The value must be known no later than the symbol is, and can't be negative."""
        needed = dims.symbols(value) if symbol in self.definitions else self.definitions.symbols(value)
        return symbol not in needed and self._age(value) <= self._age(symbol) and dims.is_less(value, 0) is False

    def _solved(self, a: Dim, b: Dim) -> tuple[Symbol, Dim] | None:
        """Solve `a == b` for one symbol: an abbreviation if possible, or else the last to be known."""
        symbols = (*dims.symbols(b), *dims.symbols(a))
        for symbol in sorted(symbols, key=lambda x: (-self._age(x), -len(self._broadcast.get(x, ())))):
            for value in (symbol - b + a, symbol - a + b):
                if self._can_stand_for(value, symbol):
                    return symbol, value
        return None

    def _equate(self, symbol: Symbol, value: Dim, *requirements: Requirement) -> None:
        self.for_equations += requirements
        self.equations.append((self.branch, symbol, value))
        self._solutions.clear()

    def equal(self, a: Dim, b: Dim, node: Node) -> Dim:
        """Require two dimensions to be equal, and return the simpler."""
        a, b = _simplest_first([a, b])
        now = self.latest(a), self.latest(b)
        if dims.are_equal(*now):
            return a
        plain = _unclamped(now[0]), _unclamped(now[1])
        if solved := self._solved(*plain):
            self._equate(*solved, *(self._requirement(left, "equal", right, node) for left, right in (now, plain)))
        else:
            self.require(a, "equal", b, node)
        return a

    def same_size(self, old: Shape, new: Shape, node: Node) -> None:
        """A reshape that trades one symbol for another says that they are equal.

        So does one that trades each result of a broadcast for a length that went into it.
        """
        count = len(self.requirements)
        self.require(dims.product(old), "equal", dims.product(new), node)
        if len(self.requirements) == count:
            return
        before, after = ([x for dim in shape for x in dims.factors(self.latest(dim))] for shape in (old, new))
        for factor in [*before]:
            if factor in after and not isinstance(factor, int):
                before.remove(factor)
                after.remove(factor)
        gone, come = ([x for x in side if not isinstance(x, int)] for side in (before, after))
        numbers = {dims.product(x for x in side if isinstance(x, int)) for side in (before, after)}
        if len(gone) != len(come) or len(numbers) > 1 or 0 in numbers:
            return
        pairs = [(self._members(a), self._members(b)) for a, b in zip(gone, come, strict=True)]
        if len(gone) == 1 or all(a > b for a, b in pairs) or all(a < b for a, b in pairs):
            self.for_equations.append(self.requirements.pop())
            for a, b in zip(gone, come, strict=True):
                self.equal(a, b, node)

    def _members(self, dim: Dim) -> frozenset[Dim]:
        return frozenset(map(self.latest, self._broadcast.get(dim, [dim])))

    def _may_stretch(self, dim: Dim, others: Sequence[Dim]) -> bool:
        """Return whether `dim` can be 1 while one of the others is not."""
        own, *rest = samples_of([self.definitions.expanded(x) for x in (dim, *others)])
        return any(((own == 1) & (other != 1) & (other >= 0)).any() for other in rest)

    def common(self, lengths: Sequence[Dim], node: Node) -> Dim:
        """Return the length that these broadcast to."""
        distinct: list[Dim] = []
        for length in _simplest_first([x for x in map(self.latest, lengths) if x != 1]):
            distinct += [length] * (not any(dims.are_equal(length, x) for x in distinct))
        if len(distinct) < 2:
            return distinct[0] if distinct else 1
        if fixed := [x for x in distinct if not self._may_stretch(x, distinct)]:
            return functools.reduce(functools.partial(self.equal, node=node), fixed)
        members = frozenset[Dim]().union(*map(self._members, distinct))
        ordered = sorted(members, key=str)
        longest = dims.chained("max", ordered)
        is_filled = dims.chained("min", [*ordered, 1])
        self._broadcast[symbol := self.abbreviated(dims.Binary("*", longest, is_filled))] = members
        return self.latest(symbol)

    def note_broadcast(self, dim: Dim, own: Dim, node: Node) -> None:
        """An importer writes the length that `own` and others broadcast to as their maximum, which `dim` may be."""

        def terms(x: Dim) -> list[Dim]:
            return [*terms(x.left), *terms(x.right)] if isinstance(x, dims.Binary) and x.op == "max" else [x]

        if len(parts := terms(dim)) > 1 and own in parts and not any(isinstance(x, int) for x in parts):
            self._maxima[dim] = self.common(parts, node)

    def as_length(self, dim: Dim) -> Dim:
        """Return the latest form of a value that the graph computes for a shape."""

        def meant(x: Dim) -> Dim:
            if x in self._maxima or not (self._maxima and isinstance(x, dims.Binary)):
                return self._maxima.get(x, x)
            return dims.combine(x.op, meant(x.left), meant(x.right))

        return self.latest(meant(self.latest(dim)))

    def fitted(self, x: Node, shape: Sequence[Dim], node: Node) -> Node:
        """Give the dynamic axes of `x` the lengths in `shape` that they broadcast to."""
        renamed, stretched = list(x.shape), list(x.shape)
        for axis, (own, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            if own == 1 or dims.are_equal(now := self.latest(own), self.latest(wanted)):
                renamed[axis] = stretched[axis] = 1 if own == 1 else wanted
            elif self._may_stretch(now, [self.latest(wanted)]):
                self.require(own, "broadcasts to", wanted, node)
                stretched[axis] = wanted
            else:
                self.equal(own, wanted, node)
                renamed[axis] = stretched[axis] = wanted
        return stretch(ops.broadcast_to(x, renamed), stretched)

    def broadcast(self, operands: list[Node], axes: Sequence[int], node: Node) -> None:
        """Give `operands` one dimension, or 1, along each of `axes`, which are counted from the back."""
        common = {axis: self.common([x.shape[axis] for x in operands if x.rank >= -axis], node) for axis in axes}
        for number, x in enumerate(operands):
            shape = [common.get(axis, dim) for axis, dim in enumerate(x.shape, -x.rank)]
            operands[number] = self.fitted(x, shape, node)

    def alike(self, operands: list[Node], axes: Sequence[Sequence[int]], node: Node) -> None:
        """Give `operands` one dimension along each of `axes`, which has an axis for each of them."""
        for chosen in axes:
            lengths = [x.shape[axis] for x, axis in zip(operands, chosen, strict=True)]
            common = functools.reduce(functools.partial(self.equal, node=node), lengths)
            for number, axis in enumerate(chosen):
                shape = list(operands[number].shape)
                shape[axis] = common
                operands[number] = ops.broadcast_to(operands[number], shape)
