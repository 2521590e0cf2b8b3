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
from ..driver import channels_of_blocks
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


def _looked_up(node: ops.Take, panels: Panels) -> Node:
    """Gather each field of the rows' weights from the packed panels, and join the fields."""
    (table, indices), form, stored = node.inputs, panels.form, panels.weights
    kind, elements = form.weight_type, np.arange(table.dims[1])
    _, slots = np.unique(channels_of_blocks(max(table.dims[0], form.width), form.width), return_index=True)
    panel, vector, lane = np.unravel_index(slots[: table.dims[0]], (panels.count, VECTORS, form.micro.lanes))
    index_dtype = "int32" if stored.size < 2**31 else "int64"
    starts = ops.take(ops.const(panel * (stored.size // panels.count) + lane * DOT, index_dtype), indices, 0)
    starts, vectors = ops.reshape(starts, (*indices.shape, 1)), ops.take(ops.const(vector, "int32"), indices, 0)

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
    for lookup, layer in itertools.product(lookups, layers):
        if _is_table_of(layer, lookup.inputs[0]):
            replacements |= {
                lookup: _looked_up(lookup, Panels(layer, Form.of(layer, machine))),
                layer: replace(layer, table=lookup.inputs[0]),
            }
    return graph.with_replacements(replacements) if replacements else graph
