"""Handles the dense layers that a model came with in groups, as ONNX Runtime's `MatMulNBits` are."""

from __future__ import annotations

import numpy as np

from ..compat import Module
from ..dialects import dialect
from ..formats import metadata
from ..ir import Graph, Node, ops
from ..ir.quantized import QuantizedMatmul
from .partition import op_as_users_know_it
from .prepare import name_nodes

_NOTE = "the model's own weights"


def _length(layer: QuantizedMatmul) -> int:
    smoothing = layer.input_type.smoothing
    return layer.inputs[0].dims[-1] if smoothing is None else len(smoothing)


def _record(layer: Node) -> metadata.OpRecord:
    if not isinstance(layer, QuantizedMatmul):
        macs = layer.macs if isinstance(layer, ops.Layer) else 0
        return metadata.OpRecord(layer.name, op_as_users_know_it(layer), "float32", "the model keeps it float", macs)
    precision = "/".join(dict.fromkeys([str(layer.weight_type.storage), "int8"]))
    plain = layer.plain(layer.inputs[0], ops.var("", (layer.shape[-1], _length(layer))))
    return metadata.OpRecord(
        layer.name, plain.op, precision, "", plain.macs, [layer.input_type], np.ones(()), np.zeros(()), note=_NOTE
    )


def adopt(graph: Graph) -> Module:
    """Return a quantized module, in which those layers are as they came."""
    graph = name_nodes(graph)
    return metadata.attach(dialect.write(graph), [_record(x) for x in graph.nodes if ops.is_layer(x)])


def is_adopted(mod: Module) -> bool:
    return any(record.note == _NOTE for record in metadata.read(mod))


def in_float(graph: Graph) -> Graph:
    """Give those layers float weights of the same values, so that they can be quantized otherwise."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if not isinstance(node, QuantizedMatmul):
            return ops.rebuild(node, inputs)
        type_ = node.weight_type
        real = (inputs[1].value.astype("float32") - type_.zero_point) * type_.static_scale
        rows = real.reshape(-1, real.shape[-1])[: _length(node)].T
        return ops.dense(inputs[0], ops.const(np.ascontiguousarray(rows), "float32")).named(node.name)

    return graph.rewrite(visit)
