"""Evaluates the part of an ONNX graph that depends only on constants and static shapes.

Exporters compute pads and shapes with ordinary ops. Relax's importer fails on those, and Relay's takes minutes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ...ir import Array

# These differ from run to run.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
# Shape inference reads the values of constants only up to this size: shapes, pads and axes.
_SMALL = 64


def _static_shape(type_: onnx.TypeProto | None) -> tuple[int, ...] | None:
    if type_ is None or not type_.tensor_type.HasField("shape"):
        return None
    dims = type_.tensor_type.shape.dim
    return tuple(dim.dim_value for dim in dims) if all(dim.HasField("dim_value") for dim in dims) else None


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _names_read(graph_nodes: Sequence[onnx.NodeProto]) -> set[str]:
    names = {name for node in graph_nodes for name in node.input}
    for subgraph in (subgraph for node in graph_nodes for subgraph in _subgraphs(node)):
        names |= _names_read(subgraph.node) | {output.name for output in subgraph.output}
    return names


class _Folder:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.opsets = {entry.domain.removeprefix("ai.onnx"): entry.version for entry in model.opset_import}
        self.types = {value.name: value.type for value in model.graph.input}
        self.values: dict[str, Array] = {}
        for tensor in model.graph.initializer:
            self.define(tensor.name, numpy_helper.to_array(tensor))

    def define(self, name: str, value: Array) -> None:
        self.values[name] = value
        self.types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    def evaluate(self, node: onnx.NodeProto) -> list[Array] | None:
        feed = {name: self.values.get(name) for name in node.input if name}
        if node.op_type in ("Shape", "Size") and (shape := _static_shape(self.types.get(node.input[0]))) is not None:
            feed = {node.input[0]: np.broadcast_to(np.float32(0), shape)}
        if any(value is None for value in feed.values()) or node.op_type.startswith(_NEVER_FOLDED) or _subgraphs(node):
            return None
        reads, writes = [[helper.make_empty_tensor_value_info(name) for name in names] for names in (feed, node.output)]
        # ONNX's reference has only the later versions of these two, which agree with the earlier ones.
        opsets = {"": max(self.opsets.get("", 1), 19)} if node.op_type in _QUANTIZING else self.opsets
        try:
            results = ReferenceEvaluator(helper.make_graph([node], "fold", reads, writes), opsets).run(None, feed)
        except (NotImplementedError, RuntimeError, TypeError, ValueError):
            return None  # TVM's importer then converts the op, or says why it can't
        return list(map(np.asarray, results)) if all(hasattr(result, "dtype") for result in results) else None

    def infer(self, node: onnx.NodeProto) -> None:
        names = [name for name in node.input if name]
        if not all(name in self.types for name in names) or _subgraphs(node):
            return
        small = [name for name in names if name in self.values and self.values[name].size <= _SMALL]
        data = {name: numpy_helper.from_array(self.values[name], name) for name in small}
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opsets.get(node.domain, 1), node.domain)
            types = {name: self.types[name] for name in names}
            self.types.update(onnx.shape_inference.infer_node_outputs(schema, node, types, data))
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return


def fold_constants(model: onnx.ModelProto, inputs: list[onnx.ValueInfoProto]) -> tuple[onnx.ModelProto, list[Array]]:
    """A new model, whose inputs are declared as in `inputs`, and the scales of the weights that it dequantized."""
    folder, kept, scales = _Folder(model), [], []
    folder.types.update({value.name: value.type for value in inputs})
    results = {output.name for output in model.graph.output}
    for node in model.graph.node:
        values = None if results.intersection(node.output) else folder.evaluate(node)
        if values is None:
            folder.infer(node)
            kept.append(node)
        elif node.op_type == "DequantizeLinear":
            scales.append(folder.values[node.input[1]])
        for name, value in zip(node.output, values or (), strict=False):
            folder.define(name, value)
    needed = _names_read(kept) | results
    constants = [numpy_helper.from_array(value, name) for name, value in folder.values.items() if name in needed]
    outputs = [helper.make_value_info(out.name, folder.types.get(out.name, out.type)) for out in model.graph.output]
    graph = helper.make_graph(kept, model.graph.name or "model", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4)), scales
