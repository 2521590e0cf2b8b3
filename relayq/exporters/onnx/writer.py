"""Writes each quantized op in QDQ form, as the runtimes' optimizers expect it.

One that has no such form is written as the ordinary ops that define it, which give the same results more slowly.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeGuard

import numpy as np
from onnx import ModelProto

from ...dialects.dynamic_ops import with_shape_ops
from ...errors import Unsupported
from ...formats.metadata import OpRecord
from ...formats.quantized import with_whole_ops
from ...ir import Array, Graph, Mismatch, Node, ops
from ...ir.loops import While
from ...ir.quantization import QuantType
from ...ir.quantized import Dequantize, QuantizedConv, QuantizedLayer, Requantize, Rescale
from ...ir.types import BYTE_DTYPES
from . import activations, dynamic, layers, plain, qdq, residuals
from .assembly import Body, Call, Later, Value, assemble, call, cast, floats, last_state

Bounds: TypeAlias = tuple[Array | float, Array | float]
_ANYTHING = -math.inf, math.inf
# New data goes beyond the calibrated range of a convolution's results, and clipping costs more than a coarser scale.
_MARGIN = 4 / 3
# relayq doesn't round those results, so each may add only its part of this much noise, or else it runs in float.
# Most add far less than their part.
_EXTRA_NOISE = 10 ** (-22 / 10)
_USUAL_SENSITIVITY, _DEVIATIONS_IN_A_SPAN = 0.1, 6


def _clipped(x: Value, bounds: Bounds) -> Value:
    low, high = bounds
    if np.ndim(low) or np.ndim(high):
        return call("Min", call("Max", x, floats(low)), floats(high))
    if (low, high) == _ANYTHING:
        return x
    return call("Relu", x) if (low, high) == (0, math.inf) else call("Clip", x, floats(low), floats(high))


def _digest(layer: Node) -> bytes:
    return hashlib.sha256(layer.inputs[1].value.tobytes()).digest()


def _unpadded(op: QuantizedLayer) -> tuple[Node, tuple[int, ...]]:
    """Returns a layer's data, and all the padding of real zeros around that."""
    data = op.inputs[0]
    if not isinstance(op, QuantizedConv):
        return data, ()
    is_padded = isinstance(data, ops.Pad) and data.pad_value == op.input_type.zero_point
    if is_padded and isinstance(data, ops.Pad) and not any(map(any, data.pad_width[:2])):
        return data.inputs[0], tuple((np.transpose(data.pad_width[2:]).ravel() + op.padding).tolist())
    return data, op.padding


class _Writer:
    def __init__(self, graph: Graph, records: Mapping[str, OpRecord], is_symmetric: bool) -> None:
        self.graph, self.records, self.is_symmetric = graph, records, is_symmetric
        self.types = qdq.tensor_types(graph)
        self.unrounded = qdq.int16_types(graph)
        self._extra_roundings = sum(x.accumulator_range is not None and not x.reason for x in records.values())
        self._by_token = functools.cache(dynamic.by_token)
        self._static_inputs: dict[tuple[Node, bytes], Value] = {}
        self._depths = residuals.depths(graph)
        self._uses = Counter(map(_digest, filter(self._is_layer, graph.nodes)))

    def _is_layer(self, node: Node) -> TypeGuard[QuantizedLayer]:
        """Tells whether it is a layer whose weights DequantizeLinear can hold."""
        if not isinstance(node, QuantizedLayer) or node.input_type.group_size:
            return False
        has_data = node.inputs[0] in self.types or node.inputs[0].dtype not in BYTE_DTYPES
        return has_data and node.layer.has_matrices and node.inputs[1].dtype == "int8"

    def _in_file(self, node: Node) -> QuantType:
        return (qdq.symmetric if self.is_symmetric else qdq.unsigned)(self.types[node])

    def _moved(self, node: ops.Movement) -> Value:
        type_ = self.types[node]
        data = [floats(qdq.real(x.value.astype(int), type_)) if x.is_const else self._real(x) for x in node.moved]
        return plain.moved(node, data, np.float32(qdq.real(node.pad_value, type_) if isinstance(node, ops.Pad) else 0))

    def _requantized(self, node: Requantize) -> Value:
        type_, in_file = self.types[node], self._in_file(node)
        ends, half = qdq.ends(in_file), in_file.static_scale / 2
        low, high = (qdq.real(node.level_of(x) + node.out_type.storage.low, type_) for x in (node.low, node.high))
        low, high = (x.flat[0] if x.min() == x.max() else x for x in map(np.asarray, (low, high)))
        # Rounding does as much as a clip at the type's ends.
        own = low if np.max(low) > ends[0] + half else -math.inf, high if np.min(high) < ends[1] - half else math.inf
        is_clipped = np.isfinite(own[0]).any() or np.isfinite(own[1]).any()
        factor, shift = (
            type_.static_scale / node.out_type.static_scale,
            qdq.real(node.out_type.static_zero_point, type_),
        )
        in_files_units = replace(node, scales=tuple(x * factor for x in node.scales), bias=node.bias * factor + shift)
        bounds = np.maximum(low, ends[0]), np.minimum(high, ends[1])
        return _clipped(self._sum(in_files_units, bounds, is_rounded_next=not is_clipped), own)

    def _stored(self, node: Node) -> Value:
        """Returns the integers that the file has for an 8-bit tensor."""
        assert isinstance(node, Requantize | ops.Movement)
        real = self._requantized(node) if isinstance(node, Requantize) else self._moved(node)
        return qdq.quantize(real, self._in_file(node))

    def _unrounded(self, node: Node) -> Value:
        """Returns the real values of an int16 tensor. No runtime would gain from rounding them."""
        if isinstance(node, ops.Movement):
            fill = qdq.real(node.pad_value, self.unrounded[node]).flat[0] if isinstance(node, ops.Pad) else 0
            return plain.moved(node, [Later(self._unrounded, x) for x in node.moved], np.float32(fill))
        assert isinstance(node, Requantize)
        return _clipped(self._sum(node, None), (node.low, node.high))

    def _real(self, node: Node, factor: float = 1) -> Value:
        type_ = self._in_file(node)
        return qdq.dequantize(Later(self._stored, node), type_.with_scale(type_.static_scale * np.asarray(factor)))

    def _made_static(self, op: QuantizedLayer, product: layers.Product, ends: Array, mean: Array | None) -> Value:
        """Gives a dynamic layer one calibrated scale for its input, whose channels lie between `ends`."""
        data, padding, center = op.inputs[0], tuple[int, ...](), np.zeros(1)
        if isinstance(op, QuantizedConv):
            # Its input is usually a pooled image, of which each sample shows little.
            padding, ends = op.padding, _MARGIN * ends
        else:
            # A symmetric type wastes half its steps on a channel of one sign. The bias makes up for the shift.
            center = np.broadcast_to(floats(ends.mean(0)), product.weights.shape[1])
            product = replace(product, bias=product.bias + product.factors * (product.weights @ center))
        if (key := (data, ends.tobytes())) not in self._static_inputs:
            centered = call("Sub", data, center) if center.any() else data
            self._static_inputs[key] = qdq.rounded(centered, qdq.up_to(np.abs(ends - center).max()))
        product = product.without_saturation(None if mean is None else mean - center)
        return product.quantized(self._static_inputs[key], 1, padding, has_float_bias=True)

    def _product(self, op: QuantizedLayer, factors: Array, bias: Array) -> Value:
        """Returns `factors` times the layer's result, plus `bias`."""
        data, input_type, record = op.inputs[0], op.input_type, self.records.get(op.name)
        product = layers.Product(op.layer, op.inputs[1].value, factors, bias)
        if self.is_symmetric and record and record.input_range is not None and input_type.storage.dtype in BYTE_DTYPES:
            return self._made_static(op, product, record.input_range, record.input_mean)
        # Runtimes have no fast kernel for 16 bits, nor for a convolution into 32, and TensorRT no dynamic quantization.
        is_dynamic_in_float = not input_type.is_static and (self.is_symmetric or isinstance(op, QuantizedConv))
        is_float = is_dynamic_in_float or input_type.storage.dtype not in BYTE_DTYPES
        if not self.is_symmetric and self._uses[_digest(op)] > 1:
            # These can't saturate either, and ONNX Runtime's `x64quantprecision` fails on shared int8 weights.
            product = replace(product, has_unsigned_weights=True)
        elif not is_float:
            product = product.without_saturation(record.input_mean if record else None)
        if data in self.unrounded:
            return product.in_float(Later(self._unrounded, data), self.unrounded[data].static_scale)
        if is_float:
            real = ops.subtract(ops.cast(data, "float32"), 0 if data.is_float else input_type.static_zero_point)
            return product.biased(product.unbiased(real)) if self.is_symmetric else product.in_float(real, np.ones(()))
        if not input_type.is_static:
            # ONNX Runtime and OpenVINO both fuse this form, and only the first has a fast MatMulInteger.
            peak, tokens = self._by_token(data, input_type.zero_point is None)
            return product.biased(call("Mul", product.unbiased(tokens), peak))
        data, padding = _unpadded(op)
        # TensorRT takes only a float bias, and ONNX Runtime fuses only one of integers.
        return product.quantized(self._real(data), float(self.types[data].static_scale), padding, self.is_symmetric)

    def _result(self, op: QuantizedLayer, factors: Array, bias: Array, bounds: Bounds = _ANYTHING) -> Value:
        """A convolution runs in int8 only if its result is rounded. Beyond `bounds`, its values don't matter."""
        x = self._product(op, factors, bias)
        if self.is_symmetric or not self._is_int8_conv(op):
            return x
        seen: Sequence[Array | float] = _ANYTHING
        if (record := self.records.get(op.name)) and record.accumulator_range is not None:
            ends = np.sort(_MARGIN * record.accumulator_range * factors + bias, 0)
            seen = [layers.along_channels(end, op.layer) for end in ends]
        lows, highs = np.clip(seen[0], *bounds), np.clip(seen[1], *bounds)
        if not np.isfinite([lows.min(), highs.max()]).all():
            return x
        type_ = qdq.covering(lows.min(), highs.max())
        return qdq.rounded(x, type_) if self._can_afford(op, type_, np.subtract(seen[1], seen[0])) else x

    def _can_afford(self, op: QuantizedLayer, type_: QuantType, spans: Array) -> bool:
        """Tells whether rounding a result, whose channels have those spans, stays within its part of the budget."""
        record, scale = self.records.get(op.name), type_.static_scale
        gain = _USUAL_SENSITIVITY if record is None or record.sensitivity is None else record.sensitivity
        noise = np.mean(np.square(scale / np.maximum(spans / _DEVIATIONS_IN_A_SPAN, scale))) / 12
        return bool(gain * noise <= _EXTRA_NOISE / max(self._extra_roundings, 1))

    def _is_int8_conv(self, node: Node) -> bool:
        return isinstance(node, QuantizedConv) and node.inputs[0] in self.types

    def _own_scales(self, op: QuantizedLayer) -> Array:
        scale = record.weight_scale if (record := self.records.get(op.name)) else None
        scales = None if scale is None else layers.by_channel(scale, op.layer)
        return np.ones(op.inputs[1].dims[0]) if scales is None else scales

    def _shared(self, op: Node) -> Value:
        """Returns the result of a layer that several ops read."""
        assert isinstance(op, QuantizedLayer)
        return self._result(op, scales := self._own_scales(op), np.zeros_like(scales))

    def _reach(self, node: Node, factor: Array) -> Bounds:
        if node not in self.types:
            return _ANYTHING
        low, high = (end / self.types[node].static_scale * factor for end in qdq.ends(self.types[node]))
        return np.minimum(low, high), np.maximum(low, high)

    def _bytes(self, node: Node, factor: Array, stays_rounded: bool) -> Value:
        ratio = np.asarray(factor / self.types[node].static_scale)
        if np.allclose(ratio, 1, 1e-6, 0):
            return self._real(node)
        if self.is_symmetric or not (ratio > 0).all():
            return plain.scaled(self._real(node), ratio)
        if np.allclose(ratio, ratio.flat[0], 1e-6, 0):
            return self._real(node, ratio.flat[0])
        is_by_channel = node.rank > 2 and ratio.shape[1 - node.rank :] == (ratio.size, *[1] * (node.rank - 2))
        if not (stays_rounded and is_by_channel):
            return plain.scaled(self._real(node), ratio)
        low, high = self._reach(node, factor)
        rescaled = layers.rescaled(self._real(node), node.rank, ratio.ravel())
        return qdq.rounded(rescaled, qdq.covering(np.min(low), np.max(high)))

    def _residual(self, node: Node, factor: Array, x: Value) -> Value:
        """Rounds `x`, which is `factor` times the node, unless it is rounded already or has no known range."""
        record = self.records.get(node.name) if self._is_layer(node) else None
        ends: Bounds | None
        if node in self.types:
            ends = self._reach(node, np.ones(()))
        elif record and record.accumulator_range is not None and self._is_layer(node):
            low, high = (layers.along_channels(_MARGIN * end, node.layer) for end in record.accumulator_range)
            ends = low, high
        else:
            ends = residuals.range_from_readers(self.graph, node)
        if ends is None or (isinstance(x, Call) and x.op == "DequantizeLinear"):
            return x
        peak = max(np.abs(end * factor).max() for end in ends)
        return qdq.rounded(x, qdq.up_to(peak)) if peak else x

    def _terms(self, op: Rescale) -> tuple[dict[Node, Array], Array]:
        """Returns the factor of each operand, less the zero point that the file gives it, and the offset."""
        terms, offset = dict[Node, Array](), op.bias
        for x, centered, factor, zero_point in zip(op.inputs, op.centered(), op.scales, op.zero_points, strict=True):
            if x in self.types:
                offset = offset + factor * (self.types[x].static_zero_point - zero_point)
            elif x in self.unrounded:
                offset = offset + factor * (self.unrounded[x].static_zero_point - zero_point)
                factor = factor / self.unrounded[x].static_scale
            elif not self._is_layer(x):
                x = ops.cast(centered, "float32")
            terms[x] = np.asarray(terms.get(x, 0) + factor)
        return terms, np.asarray(offset)

    def _sum(self, op: Rescale, bounds: Bounds | None, is_rounded_next: bool = False) -> Value:
        """Returns the op's real values before their clip. Beyond `bounds`, they don't matter.

        With no bounds, they need more than 8 bits, so no convolution's result is rounded.
        """
        (terms, offset), parts = self._terms(op), []
        stays_rounded = is_rounded_next and len(terms) == 2 and any(map(self._is_int8_conv, terms))
        # TensorRT's documentation asks for a pair on what is added to a convolution's result, and none on that result.
        in_order = sorted(terms, key=lambda x: (not self._is_layer(x), -self._depths.get(x, 0) * self.is_symmetric))
        has_residuals = self.is_symmetric and bounds is not None and self._is_int8_conv(in_order[0])
        for node in in_order:
            factor = terms[node]
            if node in self.types:
                parts.append(self._bytes(node, factor, stays_rounded))
            elif not self._is_layer(node):
                parts.append(plain.scaled(Later(self._unrounded, node) if node in self.unrounded else node, factor))
            elif (factors := layers.by_channel(factor, node.layer)) is None or not self.graph.has_one_use(node):
                scales = layers.along_channels(self._own_scales(node), node.layer)
                parts.append(plain.scaled(Later(self._shared, node), factor / scales))
            else:
                bias = layers.by_channel(offset, node.layer)
                bias, offset = (np.zeros_like(factors), offset) if bias is None else (bias, np.zeros(()))
                others = [(offset, offset), *(self._reach(*x) for x in terms.items() if x[0] is not node)]
                if bounds is None or (is_rounded_next and len(others) == 1 and not offset.any()):
                    parts.append(self._product(node, factors, bias))
                else:
                    own = bounds[0] - sum(x[1] for x in others), bounds[1] - sum(x[0] for x in others)
                    parts.append(self._result(node, factors, bias, own))
            if has_residuals and node is not in_order[0]:
                parts[-1] = self._residual(node, factor, parts[-1])
        total = functools.reduce(functools.partial(call, "Add"), parts)
        is_needed = offset.any() or max(x.rank for x in terms) < op.rank
        return call("Add", total, floats(offset)) if is_needed else total

    def _integers(self, node: Node) -> Value:
        """Returns a quantized tensor as relayq has it, for an op that is written as it stands."""
        type_ = self.types.get(node) or self.unrounded[node]
        real = self._real(node) if node in self.types else Later(self._unrounded, node)
        centered, zero_point = call("Div", real, floats(type_.static_scale)), type_.static_zero_point
        limits = map(floats, (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max))
        return cast(call("Clip", call("Add", call("Round", centered), floats(zero_point)), *limits), node.dtype)

    def _body(self, loop: While) -> Body:
        if isinstance(read := with_shape_ops(loop.body), Mismatch):
            raise Unsupported(read.reason)
        graph, prefix = dynamic.with_plain_inputs(with_whole_ops(read)), f"{read.origin and read.origin.function}/"
        records = {name.removeprefix(prefix): x for name, x in self.records.items() if name.startswith(prefix)}
        return Body(graph, _Writer(graph, {**self.records, **records}, self.is_symmetric).write)

    def write(self, node: Node) -> Value:
        """Returns the value of any node but an input."""
        match node:
            case _ if node in self.types or node in self.unrounded:
                return self._integers(node)
            case While():
                return call("Loop", *node.inputs, name=node.name, body=self._body(node))
            case ops.TupleGetItem() if isinstance(node.inputs[0], While):
                return last_state(node.inputs[0], node.index) if node.index else np.array(False)
            case Dequantize():
                return _clipped(self._sum(node, (node.low, node.high)), (node.low, node.high))
            case QuantizedLayer() if self._is_layer(node) and node.inputs[0].dtype == "int16":
                ones = np.ones(node.inputs[1].dims[0])
                return cast(call("Round", self._product(node, ones, 0 * ones)), node.dtype)
            # TensorRT lacks that op.
            case QuantizedLayer() if node.input_type.group_size and not self.is_symmetric:
                return dynamic.in_groups(node)
            # Writing an op may make new nodes, which need no more than their own ONNX op.
            case ops.Multiply() if node.dtype == "float32" and node in self.graph.users:
                return activations.multiple(self.graph, node) or plain.write(node)
            case ops.Clip() if node.dtype == "float32" and node in self.graph.users:
                return activations.hard_sigmoid(self.graph, node) or plain.write(node)
        return plain.write(node)


def write_model(graph: Graph, names: Sequence[str], records: Sequence[OpRecord], is_symmetric: bool) -> ModelProto:
    """Raises Unsupported, naming the op, for one that has no ONNX form."""
    graph = dynamic.with_plain_inputs(graph)
    writer = _Writer(graph, {record.name: record for record in records}, is_symmetric)
    return assemble(graph.inputs, dict(zip(names, graph.outputs, strict=True)), writer.write)
