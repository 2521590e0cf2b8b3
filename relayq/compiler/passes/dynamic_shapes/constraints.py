"""Collects a graph's constraints on its dynamic dimensions, and solves them for as many symbols as it can."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir import Dim, Node, Shape, Symbol, dims, ops
from ....ir.shapes.requirements import Relation, Requirement


def _unclamped(dim: Dim) -> Dim:
    """Return the length of a range, if that isn't empty."""
    return dim.left if isinstance(dim, dims.Binary) and (dim.op, dim.right) == ("max", 0) else dim


def _solved(a: Dim, b: Dim) -> tuple[Symbol, Dim] | None:
    """Solve `a == b` for one symbol, if its value can't be negative."""
    a, b = _unclamped(a), _unclamped(b)
    for symbol in (*dims.symbols(b), *dims.symbols(a)):
        for value in (symbol - b + a, symbol - a + b):
            if symbol not in dims.symbols(value) and dims.is_less(value, 0) is False:
                return symbol, value
    return None


class Constraints:
    def __init__(self) -> None:
        self.equations: dict[Symbol, Dim] = {}
        self.for_equations: list[Requirement] = []  # without which those don't hold
        self.requirements: list[Requirement] = []  # the others

    def latest(self, dim: Dim) -> Dim:
        """Rewrite `dim` in the symbols that have not been solved for."""
        return dims.substitute(dim, self.equations)

    def require(self, left: Dim, relation: Relation, right: Dim, node: Node) -> None:
        left, right = self.latest(left), self.latest(right)
        wanted = Requirement(left, relation, right, node.name or node.op_name.rpartition(".")[2])
        if not (dims.are_equal(left, right) or (wanted.is_order and dims.is_less(right, left) is False)):
            self.requirements.append(wanted)

    def common(self, a: Dim, b: Dim, relation: Relation, node: Node) -> Dim:
        """Require two dimensions to be equal, and return the simpler."""
        a, b = sorted((a, b), key=lambda dim: (not isinstance(dim, int), len(str(dim))))
        now = self.latest(a), self.latest(b)
        if dims.are_equal(*now):
            return a
        self.require(a, relation, b, node)
        if solved := _solved(*now):
            wanted = self.requirements.pop()
            if (wanted.left, wanted.right) != tuple(map(_unclamped, now)):
                self.for_equations.append(wanted)
                wanted = Requirement(solved[0], "equal", solved[1], wanted.node, is_certain=False)
            self._equate(*solved, wanted)
        return a

    def _equate(self, symbol: Symbol, value: Dim, requirement: Requirement) -> None:
        self.for_equations.append(requirement)
        self.equations.update({key: dims.substitute(x, {symbol: value}) for key, x in self.equations.items()})
        self.equations[symbol] = value

    def same_size(self, old: Shape, new: Shape, node: Node) -> None:
        """A reshape that trades symbols for others, one for one, is taken to mean the same sizes."""
        count = len(self.requirements)
        self.require(dims.product(old), "equal", dims.product(new), node)
        before, after = ([x for dim in shape for x in dims.factors(self.latest(dim))] for shape in (old, new))
        gone, come = (
            [x for x in own if isinstance(x, Symbol) and x not in others]
            for own, others in ((before, after), (after, before))
        )
        if len(self.requirements) > count and 0 < len(gone) == len({*gone}) == len(come):
            self.for_equations.append(sizes := self.requirements.pop())
            for symbol, value in zip(gone, come, strict=True):
                self._equate(symbol, value, Requirement(symbol, "equal", value, sizes.node, is_certain=False))

    def alike(self, operands: list[Node], axes: Sequence[Sequence[int]], relation: Relation, node: Node) -> None:
        """Gives `operands` one dimension along each of `axes`, which has an axis for each, counted from the back."""
        for chosen in axes:
            places = [(n, axis) for n, axis in enumerate(chosen) if operands[n].rank >= -axis]
            places = [(n, axis) for n, axis in places if relation == "equal" or operands[n].shape[axis] != 1]
            lengths = [operands[n].shape[axis] for n, axis in places]
            common = lengths[0] if lengths else 1
            for length in lengths[1:]:
                common = self.common(common, length, relation, node)
            for n, axis in places:
                shape = list(operands[n].shape)
                shape[axis] = common
                operands[n] = ops.broadcast_to(operands[n], shape)
