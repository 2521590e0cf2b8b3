"""An embedding table that equals a grouped layer's weights, as a tied head's does, reads them where they lie."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

import numpy as np

from .....ir import Array, Graph, Node, ops
from .....ir.passes.groups import GroupedDense
from .....ir.weight_types import Field
from ...machine import Machine
from .panels import DOT, PAIR, VECTORS, Form, Panels


def _is_table_of(layer: GroupedDense, table: Node) -> bool:
    count, size, outputs = layer.weights.dims
    if (
        table.dtype != "int8"
        or table.rank != 2
        or table.dims[0] != outputs
        or not 0 <= count * size - table.dims[1] < size
    ):
        return False
    return np.array_equal(layer.weights.value.reshape(-1, outputs)[: table.dims[1]].T, table.value)


def _bits_of(x: Node, start: Node, width: Node, scale: Node) -> Node:
    """Return `width` bits of `x` from bit `start` up. `scale` is 2 to the power of `width`."""
    shifted = ops.RightShift.of(x, start)
    return ops.subtract(shifted, ops.multiply(ops.RightShift.of(shifted, width), scale))


def _has_scales_of(layer: GroupedDense, table: Node) -> bool:
    return (
        layer.scales is not None
        and table.dtype == "float32"
        and np.array_equal(layer.scales.value[:, 0].T, table.value)
    )


def _quotient(x: Node, power_of_two: int) -> Node:
    return ops.binary(ops.RightShift, x, power_of_two.bit_length() - 1)


def _panel_and_column(node: ops.Take, form: Form, dtype: str) -> tuple[Node, Node]:
    """Return where the rows that it looks up lie. The last panel has moved back to fit."""
    (table, indices), width = node.inputs, form.width
    wide = ops.cast(indices, "int64")
    rows = ops.cast(ops.binary(ops.Minimum, ops.binary(ops.Maximum, wide, 0), table.dims[0] - 1), dtype)
    panel = _quotient(rows, width)
    return panel, ops.subtract(rows, ops.binary(ops.Minimum, ops.multiply(panel, width), max(table.dims[0] - width, 0)))


def _looked_up_scales(node: ops.Take, panels: Panels) -> Node:
    (table, indices), width = node.inputs, panels.form.width
    (panel, column), groups = _panel_and_column(node, panels.form, "int32"), table.dims[1]
    starts = ops.add(ops.multiply(panel, groups * width), column)
    places = ops.add(ops.reshape(starts, (*indices.shape, 1)), np.arange(groups) * width)
    found = ops.take(ops.const(panels.scales.ravel()), places, 0).named(node.name)
    if found.is_float:
        return found
    # No op reinterprets bits, so tables give a bfloat16's sign and exponent, and then its significand.
    bits, fields = ops.cast(found, "int32"), np.arange(1 << 9)
    powers = np.ldexp((-1.0) ** (fields >> 8), np.clip(fields & 255, 1, 254) - 127)
    leading_bits = np.where(fields & 255, 1, 0)
    field = _quotient(bits, 128)
    fraction = ops.multiply(ops.cast(ops.subtract(bits, ops.multiply(field, 128)), "float32"), 1 / 128)
    significand = ops.add(fraction, ops.take(ops.const(leading_bits, "float32"), field, 0))
    return ops.multiply(significand, ops.take(ops.const(powers, "float32"), field, 0))


def _looked_up(node: ops.Take, panels: Panels) -> Node:
    """Gather each field of the rows' weights from the packed panels, and join the fields."""
    (table, indices), form, stored = node.inputs, panels.form, panels.weights
    kind, elements = form.weight_type, np.arange(table.dims[1])
    index_dtype = "int32" if stored.size < 2**31 else "int64"
    panel, column = _panel_and_column(node, form, index_dtype)
    vectors = _quotient(column, form.micro.lanes)
    lane = ops.subtract(column, ops.multiply(vectors, form.micro.lanes))
    starts = ops.add(ops.multiply(panel, stored.size // panels.count), ops.multiply(lane, DOT))
    starts = ops.reshape(starts, (*indices.shape, 1))

    def for_rows(by_vector: Array, dtype: str = "int32") -> Node:
        """The two vectors of a panel may keep their weights in different parts of a block."""
        if (by_vector == by_vector[0]).all():
            return ops.const(by_vector[0], dtype)
        return ops.take(ops.const(by_vector, dtype), vectors, 0)

    pair, dot = np.divmod(elements // DOT, PAIR)
    block, weight = np.divmod((pair * VECTORS + np.arange(VECTORS)[:, None]) * PAIR + dot, kind.block_weights)
    parts = []
    for fields in itertools.zip_longest(*kind.fields, fillvalue=Field(0, 0, 0, 0)):
        word, start, width, position = np.array(fields).T[:, weight]
        places = for_rows((block * kind.block_words + word) * form.word_bytes + elements % DOT, index_dtype)
        found = ops.cast(ops.take(ops.const(stored), ops.add(starts, places), 0).named(node.name), "int32")
        if kind.is_sub_byte:
            found = _bits_of(found, for_rows(start), for_rows(width), for_rows(1 << width))
            found = ops.multiply(found, for_rows(1 << position))
        parts.append(found)
    return ops.cast(ops.subtract(functools.reduce(ops.add, parts), form.bias), "int8")


def share_tables(graph: Graph, machine: Machine) -> Graph:
    layers = [node for node in graph.nodes if isinstance(node, GroupedDense)]
    lookups = (x for x in graph.nodes if isinstance(x, ops.Take) and x.axis == 0 and x.inputs[0].is_const)
    replacements: dict[Node, Node] = {}
    shared: dict[Node, GroupedDense] = {}
    for lookup, layer in itertools.product(lookups, layers):
        table, marked = lookup.inputs[0], shared.get(layer, layer)
        if _is_table_of(layer, table):
            replacements[lookup] = _looked_up(lookup, Panels(layer, Form.of(layer, machine)))
            shared[layer] = replace(marked, table=table)
        elif _has_scales_of(layer, table):
            replacements[lookup] = _looked_up_scales(lookup, Panels(layer, Form.of(layer, machine)))
            shared[layer] = replace(marked, scale_table=table)
    return graph.with_replacements(replacements | shared) if replacements else graph
