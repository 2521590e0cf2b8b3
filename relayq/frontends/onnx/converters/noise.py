"""Converts the random ops. Each number is a hash of a key and its position, so the generator has no state."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from ....dialects.host_ops import indexing
from ....dialects.tensor import Tensor, arange, of, tensor
from ....ir import Dim, dims, ops
from .. import files
from ..registry import OnnxCall, converts

_ROUNDS = 6
_FRACTION_BITS = 23  # float32 holds so many, and the half that keeps a fraction from 0 and 1


def _low_word(x: Tensor) -> Tensor:
    return x.astype("int32").astype("int64")


def _shifted(x: Tensor, bits: int) -> Tensor:
    return of(ops.binary(ops.RightShift, x.node, bits))


def _mixed(left: Tensor, right: Tensor, keys: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Permute a pair of 32-bit words, by a Feistel network whose rounds take the middle of a square.

    No int64 overflows, which TVM leaves undefined, and no op is bitwise, which ONNX's opset 17 lacks.
    """
    for key in keys:
        left, right = _low_word(right + key + _shifted(left * left, 16)), left
    return left, right


def _fractions(call: OnnxCall, shape: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    """Return two independent tensors that are uniform between 0 and 1, and never either."""
    seed = call.get("seed", None)
    digest = hashlib.sha256(repr(call.scope.place if seed is None else seed).encode()).digest()
    keys = [int.from_bytes(digest[4 * n : 4 * n + 4], "little") for n in range(_ROUNDS)]
    first, second = tensor(0), tensor(0)
    for number in (Tensor(ops.RunNumber(())), *call.scope.iterations):
        first, second = _mixed(_low_word(first + number), second, keys)
    words = _mixed(_low_word(arange(dims.product(shape)) + first), second, keys)
    left, right = (_shifted(x + 2**31, 32 - _FRACTION_BITS).astype("float32").reshape(*shape) for x in words)
    return (left + 0.5) * 2.0**-_FRACTION_BITS, (right + 0.5) * 2.0**-_FRACTION_BITS


def _dtype(call: OnnxCall, default: str) -> str:
    code = call.get("dtype", None)
    return default if code is None else files.HELD_AS[files.type_name(code)]


def _wanted(call: OnnxCall) -> tuple[Sequence[Dim], str]:
    if call.op.endswith("Like"):
        return call[0].shape, _dtype(call, call[0].dtype)
    return call.get("shape"), _dtype(call, "float32")


@converts("RandomUniform RandomUniformLike")
def _uniform(call: OnnxCall) -> Tensor:
    (shape, dtype), low, high = _wanted(call), call.get("low", 0.0), call.get("high", 1.0)
    return _fractions(call, shape)[0].astype(dtype) * (high - low) + low


@converts("RandomNormal RandomNormalLike")
def _normal(call: OnnxCall) -> Tensor:
    """Use the Box-Muller transform."""
    shape, dtype = _wanted(call)
    first, second = _fractions(call, shape)
    radius, cosine = (first.apply(ops.Log) * -2).apply(ops.Sqrt), (second * math.pi).apply(ops.Cos)
    return (radius * cosine).astype(dtype) * call.get("scale", 1.0) + call.get("mean", 0.0)


@converts("Bernoulli")
def _bernoulli(call: OnnxCall) -> Tensor:
    chances = call[0]
    return (_fractions(call, chances.shape)[0].astype(chances.dtype) < chances).astype(_dtype(call, chances.dtype))


@converts("Multinomial")
def _multinomial(call: OnnxCall) -> Tensor:
    logits = call[0]
    weights = (logits - logits.reduce(ops.Max, [1])).apply(ops.Exp)
    ends = indexing.accumulate(ops.CumSum, weights, 1).unsqueeze(1)
    fractions, _ = _fractions(call, (logits.shape[0], call.get("sample_size", 1), 1))
    is_before = ends < fractions.astype(ends.dtype) * ends.reduce(ops.Max, [2])
    return is_before.astype("int32").reduce(ops.Sum, [2], keepdims=False).astype(_dtype(call, "int32"))
