"""Lets an embedding table that equals a grouped layer's weights, as a tied head's does, read them where they lie."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from .....ir import Graph, Node, ops
from .....ir.passes.groups import GroupedDense
from ...isa import MicroKernel
from .panels import QUAD, Form, Panels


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


def _looked_up(node: ops.Take, panels: Panels) -> Node:
    (table, indices), form, stored = node.inputs, panels.form, panels.weights
    outputs, elements = np.arange(table.dims[0]), np.arange(table.dims[1])
    rows = ops.take(ops.const(outputs // form.width * stored[0].size + outputs % form.width * QUAD), indices, 0)
    places = ops.add(ops.reshape(rows, (*indices.shape, 1)), elements // QUAD * (QUAD * form.width) + elements % QUAD)
    found = ops.take(ops.const(stored.ravel()), places, 0).named(node.name)
    return ops.cast(ops.subtract(ops.cast(found, "int32"), form.bias), "int8")


def share_tables(graph: Graph, micro: MicroKernel) -> Graph:
    layers = [node for node in graph.nodes if isinstance(node, GroupedDense)]
    lookups = (x for x in graph.nodes if isinstance(x, ops.Take) and x.axis == 0 and x.inputs[0].is_const)
    replacements: dict[Node, Node] = {}
    for lookup, layer in itertools.product(lookups, layers):
        if _is_table_of(layer, lookup.inputs[0]) and (form := Form.of(layer, micro)).bits == 8:
            replacements |= {
                lookup: _looked_up(lookup, Panels(layer, form)),
                layer: replace(layer, table=lookup.inputs[0]),
            }
    return graph.with_replacements(replacements) if replacements else graph
