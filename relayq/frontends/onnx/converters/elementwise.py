"""Converts arithmetic, comparisons, casts and activation functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ....dialects.tensor import Tensor, full, of, round_to_even, tensor, total, where
from ....ir import composites, ops
from .. import files, tvm_ops
from ..registry import MICROSOFT, OnnxCall, Runs, converts


def log1p(x: Tensor) -> Tensor:
    """Compute log(1 + x). The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    logarithm = rounded.apply(ops.Log)
    return where(abs(x) < 0.5, where(rounded.equals(1), x, logarithm * (x / (rounded - 1))), logarithm)


def expm1(x: Tensor) -> Tensor:
    power = x.apply(ops.Exp)
    return where(abs(x) < 0.5, where(power.equals(1), x, (power - 1) * (x / power.apply(ops.Log))), power - 1)


def softplus(x: Tensor) -> Tensor:
    return x.apply(ops.Relu) + log1p((-abs(x)).apply(ops.Exp))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return of((composites.gelu if approximate == "none" else composites.gelu_tanh)(x.node))


def _with_sign_of(x: Tensor, magnitude: Tensor) -> Tensor:
    return where(x < 0, -magnitude, magnitude)


def _root(x: Tensor) -> Tensor:
    return x.apply(ops.Sqrt)


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = log1p(size + size * size / (_root(size * size + 1) + 1))
    return _with_sign_of(x, where(size > 1e9, size.apply(ops.Log) + math.log(2), moderate))


def _acosh(x: Tensor) -> Tensor:
    return log1p((x - 1) + _root(x - 1) * _root(x + 1))


def _sinh(x: Tensor) -> Tensor:
    return (expm1(x) - expm1(-x)) * 0.5


def _atan(x: Tensor) -> Tensor:
    return tvm_ops.elementwise("atan", x)


def _sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, where(x < 0, tensor(-1).astype(x.dtype), x))


def _as_numbers(x: Tensor) -> Tensor:
    return x.astype("uint8") if x.dtype == "bool" else x


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).clip(0, 1)


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(x < 0, expm1(x) * alpha, x)


# Each with the defaults of its attributes, in the order that recurrent and fused ops list them.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "Relu": (lambda x: x.apply(ops.Relu), {}),
    "Sigmoid": (lambda x: x.apply(ops.Sigmoid), {}),
    "Tanh": (lambda x: x.apply(ops.Tanh), {}),
    "LeakyRelu": (lambda x, alpha: of(ops.LeakyRelu((x.node,), alpha=alpha).folded()), {"alpha": 0.01}),
    "HardSigmoid": (_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5), {}),
    "Elu": (_elu, {"alpha": 1.0}),
    "Celu": (lambda x, alpha: where(x < 0, expm1(x / alpha) * alpha, x), {"alpha": 1.0}),
    "Selu": (lambda x, alpha, gamma: _elu(x, alpha) * gamma, {"alpha": 1.6732632, "gamma": 1.050701}),
    "Softplus": (softplus, {}),
    "Softsign": (lambda x: x / (abs(x) + 1), {}),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1.0}),
    "Swish": (lambda x, alpha: x * (x * alpha).apply(ops.Sigmoid), {"alpha": 1.0}),
    "Affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "Scale": (lambda x, scale: x * scale, {"scale": 1.0}),
    "ScaledTanh": (lambda x, alpha, beta: (x * beta).apply(ops.Tanh) * alpha, {"alpha": 1.0, "beta": 1.0}),
    "ParametricSoftplus": (lambda x, alpha, beta: softplus(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
}
_RECORDS = {
    x.__name__: x for x in (ops.Abs, ops.Ceil, ops.Cos, ops.Erf, ops.Exp, ops.Floor, ops.Log, ops.Sin, ops.Sqrt)
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Neg": operator.neg,
    "Not": operator.invert,
    "Reciprocal": lambda x: 1 / x,
    "Round": round_to_even,
    "Sign": _sign,
    "IsNaN": lambda x: x.differs(x),
    "Log1p": log1p,
    "Expm1": expm1,
    "Sinh": _sinh,
    "Cosh": lambda x: (x.apply(ops.Exp) + (-x).apply(ops.Exp)) * 0.5,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
}
_UNARY_ON_TVM: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: functools.partial(tvm_ops.elementwise, name.lower()) for name in ("Tan", "Atan")},
    "Asin": lambda x: _atan(x / _root((1 - x) * (x + 1))),
    "Acos": lambda x: _atan(_root((1 - x) / (x + 1))) * 2,
    "BitwiseNot": functools.partial(tvm_ops.elementwise, "bitwise_not"),
}
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": lambda a, b: _as_numbers(a).equals(_as_numbers(b)),
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": lambda a, b: (a | b) & ~(a & b),
}


def activate(name: str, x: Tensor, parameters: Sequence[float] = ()) -> Tensor:
    """Apply an activation by its name, in any case. Defaults follow the `parameters` that are given."""
    known = {key.lower(): value for key, value in ACTIVATIONS.items()}
    if name.lower() not in known:
        raise ValueError(f"relayq lacks the activation {name}")
    function, defaults = known[name.lower()]
    return function(x, *[*parameters, *[*defaults.values()][len(parameters) :]][: len(defaults)])


@converts(" ".join(ACTIVATIONS))
def _activation(call: OnnxCall) -> Tensor:
    return activate(call.op, call[0], [call.get(*pair) for pair in ACTIVATIONS[call.op][1].items()])


@converts(" ".join(_RECORDS))
def _record(call: OnnxCall) -> Tensor:
    x, op = call[0], _RECORDS[call.op]
    if x.is_float or not issubclass(op, ops.FloatFunction):
        return x.apply(op)
    return x.astype("float64").apply(op).astype(x.dtype)


@converts(" ".join(_UNARY))
@converts(" ".join(_UNARY_ON_TVM), Runs.TVM)
def _unary(call: OnnxCall) -> Tensor:
    return (_UNARY | _UNARY_ON_TVM)[call.op](call[0])


def _aligned(call: OnnxCall) -> Tensor:
    """Before opset 7, `axis` says where the second operand's axes begin."""
    b = call[1]
    if call.get("broadcast", 0) and (axis := call.get("axis", None)) is not None:
        return b.reshape(*b.shape, *[1] * (call[0].rank - call[0].axis(axis) - b.rank))
    return b


@converts(" ".join(BINARY))
def _binary(call: OnnxCall) -> Tensor:
    return BINARY[call.op](call[0], _aligned(call))


@converts("BitwiseAnd BitwiseOr BitwiseXor", Runs.TVM)
def _bitwise(call: OnnxCall) -> Tensor:
    return tvm_ops.elementwise(call.op.lower().replace("wise", "wise_"), call[0], call[1])


@converts("BitShift", Runs.TVM)
def _shift(call: OnnxCall) -> Tensor:
    x, amount, bits = call[0], call[1], np.iinfo(call[0].dtype).bits
    direction = call.choice("direction", "LEFT", "RIGHT").lower()
    shifted = tvm_ops.elementwise(f"{direction}_shift", x, amount.clip(0, bits - 1))
    keeps_sign = direction == "right" and not x.dtype.startswith("u")
    beyond = -(x < 0).astype(x.dtype) if keeps_sign else 0
    return where((amount >= 0) & (amount < bits), shifted, beyond)


def remainder(a: Tensor, b: Tensor, has_sign_of_divisor: bool = True) -> Tensor:
    rest = tvm_ops.elementwise("mod", a, b) if a.is_float else a - a / b * b
    if not has_sign_of_divisor:
        return rest
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@converts("Mod", Runs.TVM)
def _mod(call: OnnxCall) -> Tensor:
    return remainder(call[0], call[1], not call.get("fmod", 0))


@converts("Pow")
def _pow(call: OnnxCall) -> Tensor:
    base, exponent = call[0], _aligned(call)
    if base.is_float:
        return base ** exponent.astype(base.dtype)
    return (base.astype("float64") ** exponent.astype("float64")).astype(base.dtype)


@converts("Max Min")
def _extreme(call: OnnxCall) -> Tensor:
    return functools.reduce(Tensor.at_least if call.op == "Max" else Tensor.at_most, call.tensors())


@converts("Sum Mean")
def _sum(call: OnnxCall) -> Tensor:
    return total(call.tensors()) / (len(call.inputs) if call.op == "Mean" else 1)


@converts("Where")
def _where(call: OnnxCall) -> Tensor:
    return where(call[0], call[1], call[2])


@converts("IsInf")
def _is_inf(call: OnnxCall) -> Tensor:
    x, ends = call[0], {math.inf: call.get("detect_positive", 1), -math.inf: call.get("detect_negative", 1)}
    found = [x.equals(end) for end, is_wanted in ends.items() if is_wanted]
    return functools.reduce(operator.or_, found) if found else full(x.shape, False, "bool")


@converts("Clip")
def _clip(call: OnnxCall) -> Tensor:
    x = call[0]
    given = (call.get(name, call.optional(position)) for position, name in enumerate(("min", "max"), 1))
    low, high = (None if bound is None else tensor(bound, x.dtype).reshape() for bound in given)
    if low is not None and high is not None and x.is_float and low.is_const and high.is_const:
        ends = low.value.item(), high.value.item()
        if all(map(math.isfinite, ends)):
            return x.clip(*ends)
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


@converts("PRelu")
def _prelu(call: OnnxCall) -> Tensor:
    x, slope = call[0], call[1]
    return x.apply(ops.Relu) + x.at_most(0) * (slope.along(1, x.rank) if call.opset < 7 else slope)


@converts("Gelu")
@converts("Gelu", domain=MICROSOFT)
def _gelu(call: OnnxCall) -> Tensor:
    return gelu(call[0], call.choice("approximate", "none", "tanh"))


@converts("Cast")
def _cast(call: OnnxCall) -> Tensor:
    kind = files.type_name(call.get("to"))
    if kind.endswith("int4"):
        raise ValueError(f"relayq lacks casts to {kind}")
    # What follows is computed in float32, but a cast that is asked for still rounds.
    return (call[0].astype("float32").astype(kind) if kind == "float16" else call[0]).astype(files.HELD_AS[kind])


@converts("CastLike")
def _cast_like(call: OnnxCall) -> Tensor:
    return call[0].astype(call[1].dtype)


@converts("Dropout")
def _dropout(call: OnnxCall) -> tuple[Tensor, Tensor]:
    x, ratio, training = call[0], call.optional(1), call.optional(2)
    call.get("ratio", None)
    if training is not None and training.value.item() and (ratio is None or ratio.value.item()):
        raise ValueError("it is in training mode. Export the model in evaluation mode")
    return x, full(x.shape, 1, "bool" if call.opset >= 10 else x.dtype)
