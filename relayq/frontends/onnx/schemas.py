"""Asks the `onnx` package for an op's defaults, function body and reference implementation."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper

from ...aliases import Untyped
from ...dialects.tensor import Tensor
from ...ir import Array
from .registry import Value


@functools.cache
def find(op: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None


def defaults(schema: onnx.defs.OpSchema | None) -> dict[str, AttributeProto]:
    attributes = schema.attributes.items() if schema else ()
    return {name: attribute.default_value for name, attribute in attributes if attribute.default_value.type}


def _type(value: Value) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), shape)


def function_body(schema: Untyped, node: NodeProto, opset: int, inputs: Sequence[Value]) -> FunctionProto | None:
    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        version, types = nearest(schema.context_dependent_function_opset_versions), map(_type, inputs)
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [x.SerializeToString() for x in types]
        )
    else:
        body = schema.has_function and schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    return FunctionProto.FromString(body) if body else None


def evaluate(node: NodeProto, opset: int, inputs: Sequence[Tensor | None]) -> list[Array] | None:
    """Evaluate a node on constants by ONNX's reference, or return None if that lacks the op."""
    from onnx.reference import ReferenceEvaluator

    feed = {name: x.value for name, x in zip(node.input, inputs, strict=True) if x is not None}
    reads, writes = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (feed, node.output))
    try:
        evaluator = ReferenceEvaluator(helper.make_graph([node], "constant", reads, writes), {node.domain: opset})
        return list(map(np.asarray, evaluator.run(None, feed)))
    except (RuntimeError, ImportError):
        return None
