"""Defines dimensions: numbers, or expressions of symbols that are known only at run time, which TVM simplifies."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TypeAlias, cast, overload

from ..compat import arith

ANONYMOUS = "?"
_IMAGE_SIDE, _WAVEFORM_LENGTH = 224, 48_000
_numbers = itertools.count(1)
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}
_COMMUTATIVE = ("+", "*", "max", "min")


class Expression:
    """Arithmetic on these gives simplified results, which are numbers wherever the symbols cancel."""

    def _with(self, op: str, other: Dim) -> Dim:
        # An importer's tensors do their own arithmetic with dimensions.
        return combine(op, self, other) if isinstance(other, Integral | Expression) else NotImplemented

    def __add__(self, other: Dim) -> Dim:
        return self._with("+", other)

    def __sub__(self, other: Dim) -> Dim:
        return self._with("-", other)

    def __rsub__(self, other: Dim) -> Dim:
        return combine("-", other, self)

    def __mul__(self, other: Dim) -> Dim:
        return self._with("*", other)

    def __floordiv__(self, other: Dim) -> Dim:
        return combine("//", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return combine("//", other, self)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class Symbol(Expression):
    """Represents a dynamic dimension. One with no name, such as one that depends on data, equals no other."""

    name: str = field(default_factory=lambda: f"{ANONYMOUS}{next(_numbers)}")
    most: int | None = None

    def __repr__(self) -> str:
        return self.name if self.most is None else f"{self.name}<={self.most}"


@dataclass(frozen=True)
class Binary(Expression):
    op: str  # a key of `arith.OPERATORS`
    left: Dim
    right: Dim

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.op, self.left, self.right))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if (own := _PRECEDENCE.get(self.op)) is None:
            return f"{self.op}({self.left}, {self.right})"

        def side(dim: Dim, least: int) -> str:
            return f"({dim})" if isinstance(dim, Binary) and _PRECEDENCE.get(dim.op, least) < least else str(dim)

        return f"{side(self.left, own)} {self.op} {side(self.right, own + 1)}"


Dim: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Dim, ...]


def symbols(dim: Dim) -> list[Symbol]:
    if isinstance(dim, Binary):
        return list(dict.fromkeys([*symbols(dim.left), *symbols(dim.right)]))
    return [dim] if isinstance(dim, Symbol) else []


def to_tvm(dim: Dim, variables: dict[Symbol, arith.Expr]) -> arith.Expr:
    """Symbols that `variables` lacks are added to it."""
    if isinstance(dim, Binary):
        return arith.node(dim.op, to_tvm(dim.left, variables), to_tvm(dim.right, variables))
    if isinstance(dim, Symbol):
        return variables.setdefault(dim, arith.variable(dim.name))
    return arith.number(dim)


def from_tvm(expr: arith.Expr, known: dict[arith.Expr, Dim]) -> Dim:
    """Variables that `known` lacks are added to it. TVM's may share a name, and still differ."""
    match arith.parse(expr):
        case int(number):
            return number
        case str(name):
            if expr not in known:
                is_free = not name.startswith(ANONYMOUS) and all(getattr(x, "name", "") != name for x in known.values())
                known[expr] = Symbol(name) if is_free else Symbol()
            return known[expr]
        case op, left, right:
            return _ordered(op, from_tvm(left, known), from_tvm(right, known))
    return Symbol()


def variables_for(shapes: Iterable[Shape]) -> dict[Dim, arith.Expr]:
    """Return a TVM variable for each dynamic dimension, even an expression, since a kernel can't solve for one."""
    distinct = dict.fromkeys(dim for shape in shapes for dim in shape if not isinstance(dim, int))
    return {dim: arith.variable(f"size{number}") for number, dim in enumerate(distinct)}


def _ordered(op: str, left: Dim, right: Dim) -> Dim:
    """Sort the operands of a commutative op, which TVM leaves in the order that it met them."""

    def chain(dim: Dim) -> list[Dim]:
        return [*chain(dim.left), *chain(dim.right)] if isinstance(dim, Binary) and dim.op == op else [dim]

    if op not in _COMMUTATIVE:
        return Binary(op, left, right)
    operands = sorted([*chain(left), *chain(right)], key=lambda dim: (isinstance(dim, int), str(dim)))
    return chained(op, operands)


def _bounded(dim: Dim) -> tuple[arith.Expr, arith.Bounds]:
    variables: dict[Symbol, arith.Expr] = {}
    return to_tvm(dim, variables), {variable: symbol.most for symbol, variable in variables.items()}


@functools.lru_cache(4096)
def combine(op: str, left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return arith.OPERATORS[op].on_numbers(left, right)
    expr, bounds = _bounded(dim := Binary(op, left, right))
    return from_tvm(arith.simplify(expr, bounds), dict(zip(bounds, symbols(dim), strict=True)))


def chained(op: str, dims: Iterable[Dim]) -> Dim:
    """Join dimensions without simplifying, for a result that is only ever evaluated."""
    return functools.reduce(functools.partial(Binary, op), dims)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


@functools.lru_cache(4096)
def _terms(dim: Dim) -> Mapping[Shape, int]:
    """Return the coefficient of each product of factors, once all is multiplied out, which TVM doesn't do."""
    if isinstance(dim, int):
        return {(): dim} if dim else {}
    if not isinstance(dim, Binary) or dim.op not in ("+", "-", "*"):
        return {(dim,): 1}
    left, right, total = _terms(dim.left), _terms(dim.right), Counter[Shape]()
    if dim.op == "*":
        for (a, m), (b, n) in itertools.product(left.items(), right.items()):
            total[tuple(sorted(a + b, key=str))] += m * n
    else:
        total.update(left)
        (total.update if dim.op == "+" else total.subtract)(right)
    return {term: count for term, count in total.items() if count}


def are_equal(a: Dim, b: Dim) -> bool:
    """Return whether two dimensions are equal for every value of their symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return a == b or _terms(a) == _terms(b) or a - b == 0


def known_factor(dim: Dim) -> int:
    """Return the largest number that is sure to divide `dim`. For 0, that is 0."""
    return abs(dim) if isinstance(dim, int) else math.gcd(*_terms(dim).values())


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Return `a / b` if `b` divides `a` for every value of their symbols, and None otherwise."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and not a % b else None

    def leading(dim: Dim) -> tuple[Shape, int]:
        return max(_terms(dim).items(), key=lambda term: (len(term[0]), list(map(str, term[0]))))

    if not _terms(b):
        return None
    (divisor, factor), result = leading(b), cast(Dim, 0)
    while _terms(a):
        term, count = leading(a)
        if count % factor or not Counter(divisor) <= Counter(term):
            return None
        part = product((Counter(term) - Counter(divisor)).elements()) * (count // factor)
        result, a = result + part, Binary("-", a, Binary("*", part, b))
    return result


def quotient(a: Dim, b: Dim) -> Dim:
    """Divide and round down. Dynamic dimensions that both have cancel, since they may be 0."""
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    above, below = factors(a), []
    for factor in factors(b):
        above.remove(factor) if factor in above else below.append(factor)
    return product(above) // product(below)


def one_if_less(a: Dim, b: Dim) -> Dim:
    """Return a dimension that is 1 if `a < b`, and 0 otherwise."""
    verdict = is_less(a, b)
    return combine("min", combine("max", b - a, 0), 1) if verdict is None else int(verdict)


def choose(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    """Return `then` if `condition` is 1, and `otherwise` if it is 0."""
    return then if are_equal(then, otherwise) else condition * then + (1 - condition) * otherwise


def _value_at(dim: Dim, size: int) -> int:
    if isinstance(dim, Binary):
        return arith.OPERATORS[dim.op].on_numbers(_value_at(dim.left, size), _value_at(dim.right, size))
    return dim if isinstance(dim, int) else size


def usual_size(dims: Iterable[Dim]) -> int:
    """Return a likely value for the symbols of `dims`: an image's side, or a waveform's length if that leaves none."""
    return _IMAGE_SIDE if all(_value_at(dim, _IMAGE_SIDE) > 0 for dim in dims) else _WAVEFORM_LENGTH


def estimate(dim: Dim, size: int | None = None) -> int:
    """Evaluate `dim` with `size` for each symbol, to guide a choice that is right for any value."""
    return _value_at(dim, size or usual_size([dim]))


def upper_bound(dim: Dim) -> int | None:
    return dim if isinstance(dim, int) else arith.upper_bound(*_bounded(dim))


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, Binary):
        return combine(dim.op, substitute(dim.left, values), substitute(dim.right, values))
    return values.get(dim, dim) if isinstance(dim, Symbol) else dim


def broadcast(*shapes: Shape) -> Shape:
    if all(shape in (shapes[0], ()) for shape in shapes):
        return shapes[0]
    result: list[Dim] = []
    for position in range(-max(map(len, shapes)), 0):
        dims = [shape[position] for shape in shapes if len(shape) >= -position and shape[position] != 1] or [1]
        known = {dim for dim in dims if isinstance(dim, int)}
        if len(known) > 1:
            raise ValueError(f"shapes {shapes} don't broadcast")
        # Of two different expressions, either may turn out to be 1.
        result.append(known.pop() if known else dims[0] if all(are_equal(dims[0], dim) for dim in dims) else Symbol())
    return tuple(result)


def require_equal(a: Dim, b: Dim, what: str) -> None:
    """Raise if two static dimensions differ. Dynamic ones are checked at run time."""
    if isinstance(a, int) and isinstance(b, int) and a != b:
        raise ValueError(f"{what} differ: {a} and {b}")


def is_less(a: Dim, b: Dim) -> bool | None:
    """Return whether `a < b`, or None if that depends on the symbols' values."""
    excess, shortfall = upper_bound(a - b), upper_bound(b - a)
    return True if excess is not None and excess < 0 else False if shortfall is not None and shortfall <= 0 else None


def factors(dim: Dim) -> list[Dim]:
    return [*factors(dim.left), *factors(dim.right)] if isinstance(dim, Binary) and dim.op == "*" else [dim]


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Dim, b: Dim) -> Dim: ...
def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + (b - 1)) // b


def is_multiple(dim: Dim, size: int) -> bool:
    """Return whether `size` divides `dim` for every value of its symbols."""
    return known_factor(dim) % size == 0
