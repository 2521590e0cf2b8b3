"""Stores a decoder's KV cache as int8, and lets attention read it in that form.

Each key and each value has a scale of its own, so no calibration can go stale at a far position. A row of the cache is
its elements and then one more byte, which picks the scale from a table.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...errors import QuantizationError
from ...ir import Graph, Node, ops
from .attention import Attention

_LARGEST = 127
_STEPS_IN_AN_OCTAVE = 4
# A row's last byte is its place in this, less 128. The last scale marks a row that has NaN or is too large.
SCALES = np.append(2.0 ** (np.arange(-128, _LARGEST) / _STEPS_IN_AN_OCTAVE), np.nan).astype("float32")


def _scales_of(codes: Node) -> Node:
    return ops.take(ops.const(SCALES), ops.add(ops.cast(codes, "int32"), 128), 0)


def _nearest(x: Node) -> Node:
    """Round floats of up to 127 in magnitude to int8."""
    return ops.cast(ops.subtract(ops.cast(ops.clip(ops.add(x, 128.5), 1, 255), "int32"), 128), "int8")


def _encoded(x: Node) -> Node:
    least = ops.multiply(ops.reduce(ops.Max, ops.Abs.of(x), [x.rank - 1]), 1 / _LARGEST)
    steps = ops.multiply(ops.Log.of(ops.binary(ops.Maximum, least, SCALES[0])), _STEPS_IN_AN_OCTAVE / math.log(2))
    # Half a step more rounds the scale up, so that no element is clipped.
    fits = ops.binary(ops.Less, least, SCALES[-3])
    codes = _nearest(ops.Where.of(fits, ops.add(steps, 0.5), ops.const(_LARGEST, "float32")))
    return ops.concatenate([_nearest(ops.divide(x, _scales_of(codes))), codes], -1)


def _decoded(rows: Node) -> Node:
    size = rows.dims[-1] - 1
    elements, codes = (ops.slice_axis(rows, -1, part) for part in (range(size), range(size, size + 1)))
    return ops.multiply(ops.cast(elements, "float32"), _scales_of(codes))


def _appends_to_an_input(node: Node, graph: Graph) -> bool:
    if not (isinstance(node, ops.Concatenate) and len(node.inputs) == 2 and (past := node.inputs[0]) in graph.inputs):
        return False
    has_rows = node.axis < node.rank - 1 and isinstance(past.shape[-1], int)
    return has_rows and past.dtype == "float32" and not isinstance(past.shape[node.axis], int)


def with_byte_caches(graph: Graph) -> Graph:
    """Make int8 each output that appends to an input, and that input."""
    presents = [x for x in graph.outputs if _appends_to_an_input(x, graph)]
    if not presents:
        raise QuantizationError(
            'cache_dtype="int8" needs a float32 KV cache: outputs that each append to an input along a dynamic axis. '
            "The model has none outside its branches, so leave the option out."
        )
    given = (x.inputs[0] for x in presents)
    pasts: dict[Node, Node] = {x: ops.var(x.name, (*x.shape[:-1], x.dims[-1] + 1), "int8") for x in given}
    rows: dict[Node, Node] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node, ops.Concatenate) and node in presents:
            rows[node] = ops.concatenate([pasts[node.inputs[0]], _encoded(inputs[1])], node.axis).named(node.name)
            return _decoded(rows[node])
        return ops.rebuild(node, inputs)

    new = graph.rewrite(visit, replacing={old: _decoded(past) for old, past in pasts.items()})
    outputs = tuple(rows.get(old, x) for old, x in zip(graph.outputs, new.outputs, strict=True))
    return replace(new, inputs=tuple(pasts.get(x, x) for x in graph.inputs), outputs=outputs)


def _stored(x: Node) -> tuple[Node, Node] | None:
    """Return the elements and the codes that `x` was decoded from, if it was."""
    match x:
        case ops.Multiply(
            inputs=(ops.Cast(inputs=(elements,)), ops.Take(inputs=(table, ops.Add(inputs=(wide, shift)))))
        ):
            is_table = table.is_const and np.array_equal(table.value, SCALES, equal_nan=True)
            if is_table and isinstance(wide, ops.Cast) and shift.is_const and (shift.value == 128).all():
                codes = wide.inputs[0]
                is_row = codes.shape == (*elements.shape[:-1], 1) and elements.dtype == codes.dtype == "int8"
                return (elements, codes) if is_row else None
    return None


def read_byte_caches(graph: Graph) -> Graph:
    """Give attention the cache's bytes, so that no run decodes the whole cache to memory."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not isinstance(new, Attention):
            return new
        query, key, value, *others = inputs
        if not ((keys := _stored(ops.swap_last_axes(key))) and (values := _stored(value))):
            return new
        operands = query, ops.swap_last_axes(keys[0]), values[0], *others, ops.swap_last_axes(keys[1]), values[1]
        return replace(new, inputs=operands, row_scales=ops.const(SCALES))

    return graph.rewrite(visit)
