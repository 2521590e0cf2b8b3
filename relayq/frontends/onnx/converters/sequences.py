"""Converts sequences and optionals, whose lengths and positions are known as the model is read."""

from __future__ import annotations

from ....dialects.tensor import Tensor, concatenate, stack, tensor
from ..registry import OnnxCall, Runs, Value, converts
from .shapes import cut, lengths


def _sequence(call: OnnxCall) -> list[Tensor]:
    if not isinstance(value := call.value(0), list):
        raise TypeError("operand 0 is not a sequence")
    return list(value)


def _position(call: OnnxCall, operand: int, default: int) -> int:
    return default if (given := call.optional(operand)) is None else given.value.item()


@converts("SequenceConstruct SequenceEmpty", Runs.INT8)
def _construct(call: OnnxCall) -> list[Tensor]:
    call.get("dtype", None)
    return call.tensors()


@converts("SequenceAt", Runs.INT8)
def _at(call: OnnxCall) -> Tensor:
    return _sequence(call)[call[1].value.item()]


@converts("SequenceInsert", Runs.INT8)
def _insert(call: OnnxCall) -> list[Tensor]:
    (items := _sequence(call)).insert(_position(call, 2, len(items)), call[1])
    return items


@converts("SequenceErase", Runs.INT8)
def _erase(call: OnnxCall) -> list[Tensor]:
    (items := _sequence(call)).pop(_position(call, 1, -1))
    return items


@converts("SequenceLength")
def _length(call: OnnxCall) -> Tensor:
    return tensor(len(_sequence(call)))


@converts("ConcatFromSequence", Runs.INT8)
def _concat(call: OnnxCall) -> Tensor:
    return (stack if call.get("new_axis", 0) else concatenate)(_sequence(call), call.get("axis"))


@converts("SplitToSequence", Runs.INT8)
def _split(call: OnnxCall) -> list[Tensor]:
    x, given, keeps_axis = call[0], call.optional(1), call.get("keepdims", 1)
    axis = x.axis(call.get("axis", 0))
    if given is None and not keeps_axis:
        return [x.index(axis, position) for position in range(x.fixed(axis))]
    if given is not None and given.rank:
        return cut(x, axis, list(lengths(given.astype("int64"))))
    each, whole = 1 if given is None else given.value.item(), x.fixed(axis)
    return cut(x, axis, [min(each, whole - start) for start in range(0, whole, each)])


@converts("Optional OptionalGetElement", Runs.INT8)
def _optional(call: OnnxCall) -> Value:
    call.get("type", None)
    return call.value(0)


@converts("OptionalHasElement")
def _has_element(call: OnnxCall) -> Tensor:
    return tensor(call.value(0) is not None, "bool")
