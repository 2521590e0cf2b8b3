"""Defines ops on single elements, with NumPy's broadcasting.

NaN passes through maxima, minima and clips. A cast to an integer truncates. An integer divided by zero is zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..dims import broadcast
from ..node import Interval, Node, Op, const, interval_product, interval_union
from ..types import Array, TensorType, Type

Operand: TypeAlias = Node | Array | float


def common_dtype(op: Node, operands: Sequence[Node]) -> str:
    if len({x.dtype for x in operands}) > 1:
        raise TypeError(f"the operands mix {', '.join(x.dtype for x in operands)}")
    return operands[0].dtype


class Elementwise(Op):
    """Computes each element alone. Its reference is NumPy's function of the same name, unless it has its own."""

    # Whether every kernel gives the reference's last bit.
    is_exact: ClassVar[bool] = True

    def infer_dtype(self) -> str:
        return common_dtype(self, self.inputs)

    def infer_type(self) -> Type:
        return TensorType(broadcast(*(x.shape for x in self.inputs)), self.infer_dtype())

    def reference(self, args: Sequence[Array]) -> ArrayLike:
        return getattr(np, self.op)(*args)

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node:
        return self.with_inputs(inputs)


class FloatFunction(Elementwise):
    """Ops of this kind take only floats."""


class Transcendental(FloatFunction):
    is_exact = False


class Predicate(Elementwise):
    def infer_dtype(self) -> str:
        common_dtype(self, self.inputs)
        return "bool"


class Logical(Predicate):
    """Ops of this kind take only bools."""


# fmt: off
class Negative(Elementwise, op="negative"): ...
class Abs(Elementwise, op="abs"): ...
class Sqrt(FloatFunction, op="sqrt"): ...
class Floor(FloatFunction, op="floor"): ...
class Ceil(FloatFunction, op="ceil"): ...
class Log(Transcendental, op="log"): ...
class Sin(Transcendental, op="sin"): ...
class Cos(Transcendental, op="cos"): ...
class Tanh(Transcendental, op="tanh"): ...
class Equal(Predicate, op="equal"): ...
class NotEqual(Predicate, op="not_equal"): ...
class Less(Predicate, op="less"): ...
class LessEqual(Predicate, op="less_equal"): ...
class Greater(Predicate, op="greater"): ...
class GreaterEqual(Predicate, op="greater_equal"): ...
class LogicalAnd(Logical, op="logical_and"): ...
class LogicalOr(Logical, op="logical_or"): ...
class LogicalNot(Logical, op="logical_not"): ...
# fmt: on


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Exp(Transcendental, op="exp"):
    in_softmax: bool = False  # where no operand is positive, and a denormal result is as good as zero


class Rsqrt(Transcendental, op="rsqrt"):
    def reference(self, args: Sequence[Array]) -> Array:
        return 1 / np.sqrt(args[0])


class Erf(Transcendental, op="erf"):
    def reference(self, args: Sequence[Array]) -> Array:
        return np.vectorize(math.erf, otypes=[float])(args[0])


class Sigmoid(Transcendental, op="sigmoid"):
    def reference(self, args: Sequence[Array]) -> Array:
        return 1 / (1 + np.exp(-args[0]))

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return 0, 1


class Power(Transcendental, op="power"):
    def reference(self, args: Sequence[Array]) -> Array:
        # NumPy 2's `power` takes a square root for 0.5, which differs at minus infinity.
        return np.float_power(args[0], args[1])


class Add(Elementwise, op="add"):
    def bounds(self, args: Sequence[Interval]) -> Interval:
        a, b = args
        return a[0] + b[0], a[1] + b[1]


class Subtract(Elementwise, op="subtract"):
    def bounds(self, args: Sequence[Interval]) -> Interval:
        a, b = args
        return a[0] - b[1], a[1] - b[0]


class Multiply(Elementwise, op="multiply"):
    def bounds(self, args: Sequence[Interval]) -> Interval:
        return interval_product(*args)


def quotient(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


class Divide(Elementwise, op="divide"):
    def reference(self, args: Sequence[Array]) -> Array:
        return quotient(*args)

    def bounds(self, args: Sequence[Interval]) -> Interval | None:
        a, b = args
        return interval_product(a, (1 / b[1], 1 / b[0])) if b[0] > 0 else None


class RightShift(Elementwise, op="right_shift"):
    def bounds(self, args: Sequence[Interval]) -> Interval | None:
        a, b = args
        return (math.floor(a[0] / 2 ** b[0]), math.floor(a[1] / 2 ** b[0])) if b[0] == b[1] else None


class Maximum(Elementwise, op="maximum"):
    def bounds(self, args: Sequence[Interval]) -> Interval:
        a, b = args
        return max(a[0], b[0]), max(a[1], b[1])


class Minimum(Elementwise, op="minimum"):
    def bounds(self, args: Sequence[Interval]) -> Interval:
        a, b = args
        return min(a[0], b[0]), min(a[1], b[1])


class Relu(Elementwise, op="nn.relu"):
    def reference(self, args: Sequence[Array]) -> Array:
        return np.maximum(args[0], 0)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return max(args[0][0], 0), max(args[0][1], 0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeakyRelu(Elementwise, op="nn.leaky_relu"):
    alpha: float

    def reference(self, args: Sequence[Array]) -> Array:
        [x] = args
        return np.where(x > 0, x, x * x.dtype.type(self.alpha))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Clip(Elementwise, op="clip"):
    a_min: float
    a_max: float

    def reference(self, args: Sequence[Array]) -> Array:
        [x] = args
        return np.clip(x, x.dtype.type(self.a_min), x.dtype.type(self.a_max))

    def bounds(self, args: Sequence[Interval]) -> Interval:
        low, high = (min(max(end, self.a_min), self.a_max) for end in args[0])
        return low, high


def truncated(interval: Interval) -> Interval:
    return (math.trunc(interval[0]), math.trunc(interval[1])) if all(map(math.isfinite, interval)) else interval


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cast(Elementwise, op="cast"):
    out_dtype: str

    def infer_dtype(self) -> str:
        return self.out_dtype

    def reference(self, args: Sequence[Array]) -> Array:
        return args[0].astype(self.out_dtype)

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return (0, 1) if self.dtype == "bool" else args[0] if self.is_float else truncated(args[0])


class Where(Elementwise, op="where"):
    def infer_dtype(self) -> str:
        return common_dtype(self, self.inputs[1:])

    def bounds(self, args: Sequence[Interval]) -> Interval:
        return interval_union(args[1:])


def binary(op: type[Op], a: Operand, b: Operand) -> Node:
    """A number or an array takes the dtype of the node beside it."""
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Node))
    return op.of(*(x if isinstance(x, Node) else const(x, dtype) for x in (a, b)))


def _is_all(x: Operand, value: float, beside: Node) -> bool:
    """Return whether `x` is `value` throughout, and would not grow `beside` by broadcasting."""
    if isinstance(x, Node) or not np.all(np.asarray(x) == value) or np.ndim(x) > beside.rank:
        return False
    return all(size in (1, dim) for size, dim in zip(np.shape(x)[::-1], beside.shape[::-1], strict=False))


def add(a: Node, b: Operand) -> Node:
    return a if _is_all(b, 0, a) else binary(Add, a, b)


def subtract(a: Node, b: Operand) -> Node:
    return a if _is_all(b, 0, a) else binary(Subtract, a, b)


def multiply(a: Node, b: Operand) -> Node:
    return a if _is_all(b, 1, a) else binary(Multiply, a, b)


def divide(a: Operand, b: Operand) -> Node:
    return binary(Divide, a, b)


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Cast((x,), out_dtype=dtype).folded()


def clip(x: Node, low: float, high: float) -> Node:
    return Clip((x,), a_min=float(low), a_max=float(high)).folded()
