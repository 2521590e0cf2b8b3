"""Checks, where an input is first quantized, that it is no NaN, and not far from its calibrated range."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .. import ops
from ..graph import Graph
from ..node import Node
from ..types import Array
from .codes import PROFILE_NAME, Check, Codes, zero_unless

# A value is far if it lies this many times the range's width beyond it.
_FAR = 3
# A sample is refused if more than this fraction of it is far, and more than a few values are.
_MAX_FRACTION, _FEW = 0.05, 3
_ON_A_CONSTANT = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum)


def _has_fixed_range(node: ops.StorageCast) -> bool:
    quantized = node.inputs[0]
    return node.out_type.is_static and isinstance(quantized, ops.Clip) and quantized.is_float


def first_quantizes(graph: Graph) -> set[Node]:
    """Return the quantize ops that no other precedes, and the first that a later input, such as a state, meets."""
    sources: dict[Node, frozenset[Node]] = {}  # the inputs whose unrounded values reach each node
    rounded, found, checked = set[Node](), set[Node](), set[Node]()
    for node in graph.nodes:
        operands = node.moved if isinstance(node, ops.Movement) else node.inputs
        own = frozenset([node] if node in graph.inputs else ()).union(*(sources[x] for x in operands))
        if not rounded.isdisjoint(node.inputs):
            rounded.add(node)
            # Past attention or a norm, a mask or a cache would cost a check in every layer.
            goes_on = isinstance(node, ops.Elementwise | ops.Movement | ops.StorageCast)
            own = frozenset(x for x in own if goes_on and x.is_float)
        if isinstance(node, ops.StorageCast):
            if _has_fixed_range(node) and (own - checked if node in rounded else own):
                found.add(node)
                checked |= own
            rounded.add(node)
        is_lost = isinstance(node, ops.StorageCast | ops.ShapeOf) or (node.is_tensor and node.dtype == "bool")
        sources[node] = frozenset() if is_lost else own
    return found


def _scaled(quantized: Node, factor: Array) -> tuple[Node, Node]:
    """Return `quantized * factor` and its source. It shares no op with `quantized`, so that none is stored."""
    if not (isinstance(quantized, _ON_A_CONSTANT) and quantized.inputs[1].is_const):
        return ops.binary(ops.Multiply, quantized, factor), quantized
    source, constant = quantized.inputs[0], quantized.inputs[1].value * factor
    if isinstance(quantized, ops.Multiply):
        return ops.binary(ops.Multiply, source, constant), source
    inner, source = _scaled(source, factor)
    return ops.binary(type(quantized), inner, constant), source


def statuses(node: ops.StorageCast, codes: Codes, length_of: Callable[[Node, int], Node]) -> Node:
    """Compute a status for each sample."""
    [clip], scale = node.inputs, node.out_type.static_scale
    # Every channel is allowed the widest one's range, since one that calibration found quiet may wake.
    span, widest = node.out_type.storage.span, max(scale.max(), np.finfo("float32").tiny)
    factor = np.maximum(scale / widest, np.finfo("float32").tiny) * 2
    scaled, source = _scaled(clip.inputs[0], factor)
    distance = ops.Abs.of(ops.subtract(scaled, factor * span / 2))
    # This counts a far value as 1, and lets NaN through.
    is_far = ops.clip(ops.subtract(distance, span * (2 * _FAR + 1)), 0, 1)
    axes = range(int(node.rank > 1), node.rank)
    count = ops.reduce(ops.Sum, is_far, axes).named(PROFILE_NAME)
    size: Node = ops.const(math.prod(x for x in node.shape[axes.start :] if isinstance(x, int)), "float32")
    for axis in (axis for axis in axes if not isinstance(node.shape[axis], int)):
        size = ops.multiply(size, ops.cast(length_of(is_far, axis), "float32"))
    most = ops.Minimum.of(ops.binary(ops.Maximum, ops.multiply(size, _MAX_FRACTION), _FEW), ops.multiply(size, 0.5))
    start = codes.origin(source.inputs[0] if isinstance(source, ops.Cast) else source)
    nan = Check("value", f"{start} NaN, which a quantized layer can't carry to the outputs. Mend the data.")
    far = Check(
        "value",
        f"{start} many values far beyond the range that the model was calibrated on, so the result would be noise. "
        "Preprocess it as the calibration data was, such as by dividing pixels by 255, or calibrate on data like it.",
    )
    is_nan, is_too_far = ops.NotEqual.of(count, count), ops.Greater.of(count, most)
    return ops.Maximum.of(zero_unless(is_nan, codes(nan)), zero_unless(is_too_far, codes(far)))
