"""Reads the quantized ops of TVM's own front ends: Relay's QNN, and Relax's quantize and dequantize.

Each becomes float arithmetic between `FakeQuantize` ops, which `qdq` then makes integer again, on relayq's kernels.
An integer tensor between two such ops is only computed if another kind of op reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..dialects.canonical import DialectCall, canonicalize
from ..ir import Array, Graph, Node, TensorType, ops
from ..ir.types import BYTE_DTYPES


@dataclass(frozen=True)
class _Rounded:
    """Integers that are `clip(round(real / scale) + zero_point, low, high)`."""

    real: Node
    scale: float
    zero_point: int
    low: float
    high: float

    def to_real(self, value: float) -> float:
        return (value - self.zero_point) * self.scale

    def within(self, low: float, high: float) -> _Rounded:
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))

    def fits(self, dtype: str) -> bool:
        limits = np.iinfo(dtype)
        return all(limits.min <= x <= limits.max for x in (self.low, self.high, self.zero_point))

    def dequantized(self) -> Node | None:
        """None if 8 bits don't hold the integers."""
        if not (self.fits("int8") or self.fits("uint8")):
            return None
        real, shift = self.real, 0 if self.fits("int8") else 128
        if self.high - self.low < 255:
            real = ops.clip(real, self.to_real(self.low), self.to_real(self.high))
        return ops.FakeQuantize((real,), scale=self.scale, zero_point=self.zero_point - shift)


def _scalars(scale: Node, zero_point: Node) -> tuple[float, int] | None:
    """If they are one for the whole tensor, and are known now."""
    is_known = all(x.is_const and x.size == 1 for x in (scale, zero_point)) and scale.value.item() > 0
    return (scale.value.item(), int(zero_point.value.item())) if is_known else None


def _along(parameter: Node, axis: int, x: Node) -> Node:
    parameter = ops.cast(parameter, "float32")
    return ops.reshape(parameter, ()) if parameter.size == 1 else ops.along(parameter, axis % x.rank, x.rank)


def _nearest(x: Node) -> Node:
    return ops.Floor.of(ops.add(x, 0.5))


class _Reader:
    def __init__(self) -> None:
        self.weight_scales: list[Array] = []
        self._rounded: dict[Node, _Rounded] = {}
        self._dequantized: dict[Node, Node | None] = {}  # of the rounded tensors
        self._accumulators: dict[Node, Node] = {}  # the same values as floats

    def _on_its_grid(self, x: Node) -> Node | None:
        if x not in self._dequantized:
            self._dequantized[x] = self._rounded[x].dequantized()
        return self._dequantized[x]

    def real(self, x: Node, scale: Node, zero_point: Node, axis: int = -1) -> Node:
        scalars, known = _scalars(scale, zero_point), self._rounded.get(x)
        if known and scalars == (known.scale, known.zero_point) and (real := self._on_its_grid(x)):
            return real
        steps = ops.subtract(self._accumulators.get(x) or ops.cast(x, "float32"), _along(zero_point, axis, x))
        real = ops.multiply(steps, _along(scale, axis, x))
        if real.is_const:
            self.weight_scales.append(scale.value.astype("float32"))
        elif scalars and x.dtype in BYTE_DTYPES:
            # Rounding them again changes nothing, and tells the next layer of their scale.
            return _Rounded(real, *scalars, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).dequantized() or real
        return real

    def stored(self, real: Node, scale: Node, zero_point: Node, dtype: str, axis: int = -1) -> Node:
        real, limits = ops.cast(real, "float32"), np.iinfo(dtype)
        steps = ops.add(_nearest(ops.divide(real, _along(scale, axis, real))), _along(zero_point, axis, real))
        # The largest int32 is no float32.
        result = ops.cast(ops.clip(steps, limits.min, min(limits.max, 2**31 - 128)), dtype)
        if not result.is_const and (scalars := _scalars(scale, zero_point)):
            self._rounded[result] = _Rounded(real, *scalars, limits.min, limits.max)
        return result

    def accumulators(self, values: Node, dtype: str) -> Node:
        self._accumulators[result := ops.cast(_nearest(values), dtype)] = values
        return result

    def follow(self, node: Node) -> None:
        """Notes what an ordinary op on integers does to the floats that they stand for."""
        data, others = node.inputs[0], node.inputs[1:]
        if (known := self._rounded.get(data)) and (new := self._after(node, known)):
            self._rounded[node] = new
        elif (values := self._accumulators.get(data)) and isinstance(node, ops.View):
            self._accumulators[node] = node.with_inputs([values, *others])
        elif values and isinstance(node, ops.Add):
            self._accumulators[node] = ops.add(values, ops.cast(others[0], "float32"))

    def _after(self, node: Node, known: _Rounded) -> _Rounded | None:
        bound = node.inputs[-1].value.item() if node.inputs[-1].is_const and not node.inputs[-1].rank else None
        match node:
            case ops.Clip():
                return known.within(int(node.a_min), int(node.a_max))
            case ops.Maximum() if bound is not None:
                return known.within(bound, np.inf)
            case ops.Minimum() if bound is not None:
                return known.within(-np.inf, bound)
            case ops.Cast() if np.dtype(node.dtype).kind in "iu" and known.fits(node.dtype):
                return known
            case ops.Movement() if len(node.moved) == 1 and (real := self._on_its_grid(node.inputs[0])):
                if isinstance(node, ops.Pad):
                    known = replace(known, low=min(known.low, node.pad_value), high=max(known.high, node.pad_value))
                    node = replace(node, inputs=(real,), pad_value=known.to_real(node.pad_value))
                return replace(known, real=node.with_inputs([real, *node.inputs[1:]]))
        return None


Converter = Callable[[_Reader, ops.Opaque], Node | None]


def _in_float(op: str, node: ops.Opaque, *operands: Node) -> Node | None:
    """Relay's float op of that name, with the attributes of `node`. None if it has no canonical form."""
    result = canonicalize(DialectCall(op, operands, node.arguments, TensorType(node.shape, "float32"), node.name))
    return result if isinstance(result, Node) else None


def _quantize(reader: _Reader, node: ops.Opaque) -> Node:
    x, scale, zero_point = node.inputs
    return reader.stored(x, scale, zero_point, node.dtype, node.arguments["axis"])


def _dequantize(reader: _Reader, node: ops.Opaque) -> Node:
    x, scale, zero_point = node.inputs
    return ops.cast(reader.real(x, scale, zero_point, node.arguments["axis"]), node.dtype)


def _requantize(reader: _Reader, node: ops.Opaque) -> Node:
    (x, scale, zero_point, new_scale, new_zero_point), axis = node.inputs, node.arguments["axis"]
    return reader.stored(reader.real(x, scale, zero_point, axis), new_scale, new_zero_point, node.dtype, axis)


def _steps(reader: _Reader, x: Node, scale: Node, zero_point: Node, axis: int) -> tuple[Node, float]:
    """`x - zero_point` times a factor, and that factor. The scale that rounded `x` saves rounding it again."""
    scalars = None if x.is_const else _scalars(scale, zero_point)
    return reader.real(x, scale if scalars else ops.const(1, "float32"), zero_point, axis), scalars[0] if scalars else 1


def _layer(reader: _Reader, node: ops.Opaque) -> Node | None:
    """Its result is the accumulators, so the scales among its operands don't enter it."""
    data, weights, data_zero, weight_zero, data_scale, weight_scale = node.inputs
    op, layout = node.op_name.replace("qnn.", "nn."), node.arguments.get("kernel_layout", "O")
    if data_zero.size > 1 or weight_zero.size not in (1, weights.shape[layout.find("O")]):
        return None
    # A zero point from a range at run time is set aside, so that the layer still multiplies bytes.
    is_set_aside = not data_zero.is_const and data.is_static and weights.is_const
    zero = ops.const(0, "int32") if is_set_aside else data_zero
    left, left_factor = _steps(reader, data, data_scale, zero, -1)
    right, right_factor = _steps(reader, weights, weight_scale, weight_zero, layout.find("O"))
    if op == "nn.batch_matmul":
        node = replace(node, arguments={"transpose_b": True})
    if (product := _in_float(op, node, left, right)) is None:
        return None
    sums = ops.multiply(product, 1 / (left_factor * right_factor))
    if is_set_aside and (of_ones := _in_float(op, node, ops.const(np.ones(data.dims), "float32"), right)):
        sums = ops.subtract(sums, ops.multiply(of_ones, _along(data_zero, 0, sums)))
    return reader.accumulators(sums, node.dtype)


def _binary(op: type[ops.Op]) -> Converter:
    def convert(reader: _Reader, node: ops.Opaque) -> Node:
        a, b, a_scale, a_zero, b_scale, b_zero, scale, zero_point = node.inputs
        left = reader.real(a, a_scale, a_zero, node.arguments["lhs_axis"])
        right = reader.real(b, b_scale, b_zero, node.arguments["rhs_axis"])
        return reader.stored(op.of(left, right), scale, zero_point, node.dtype)

    return convert


def _unary(compute: Callable[[ops.Opaque, Node], Node | None]) -> Converter:
    def convert(reader: _Reader, node: ops.Opaque) -> Node | None:
        x, scale, zero_point, new_scale, new_zero_point = node.inputs
        real = compute(node, reader.real(x, scale, zero_point))
        return real and reader.stored(real, new_scale, new_zero_point, node.dtype)

    return convert


def _like(op: str) -> Converter:
    return _unary(lambda node, x: _in_float(op, node, x))


def _concatenate(reader: _Reader, node: ops.Opaque) -> Node:
    *operands, scale, zero_point = node.inputs
    count = len(operands) // 3
    parts = [reader.real(operands[n], operands[count + n], operands[2 * count + n]) for n in range(count)]
    return reader.stored(ops.concatenate(parts, node.arguments["axis"]), scale, zero_point, node.dtype)


_CONVERTERS: dict[str, Converter] = {
    "quantize": _quantize,
    "dequantize": _dequantize,
    "qnn.quantize": _quantize,
    "qnn.dequantize": _dequantize,
    "qnn.requantize": _requantize,
    "qnn.concatenate": _concatenate,
    "qnn.add": _binary(ops.Add),
    "qnn.subtract": _binary(ops.Subtract),
    "qnn.mul": _binary(ops.Multiply),
    "qnn.hardswish": _unary(lambda _, x: ops.multiply(x, ops.multiply(ops.clip(ops.add(x, 3), 0, 6), 1 / 6))),
    **{f"qnn.{op}": _layer for op in ("conv2d", "conv2d_transpose", "dense", "batch_matmul")},
    **{f"qnn.{op}": _like(f"nn.{op}") for op in ("avg_pool2d", "leaky_relu", "softmax")},
    **{f"qnn.{op}": _like(op) for op in ("abs", "erf", "exp", "log", "rsqrt", "sigmoid", "sqrt", "tanh")},
}


def is_quantized_op(node: Node) -> bool:
    """Relax's may also convert to 8-bit floats, which stay with TVM."""
    if not (isinstance(node, ops.Opaque) and node.op_name in _CONVERTERS):
        return False
    tensors: Sequence[Node] = (node, *node.inputs)
    return all(x.is_tensor and (not x.is_float or x.dtype in ("float16", "float32")) for x in tensors)


def to_fake_quantize(graph: Graph) -> tuple[Graph, list[Array]]:
    """With the scales of the weights, which are now floats."""
    reader = _Reader()

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if isinstance(new, ops.Opaque) and is_quantized_op(new):
            return _CONVERTERS[new.op_name](reader, new) or new
        if isinstance(new, ops.BatchMatmul):
            # Its weights were not constant yet when it was read.
            product = ops.matmul(inputs[0], inputs[1], new.dtype)
            return product.named(new.name) if isinstance(product, ops.Layer) else product
        if isinstance(new, ops.Op):
            reader.follow(new)
        return new

    return graph.rewrite(visit), reader.weight_scales
