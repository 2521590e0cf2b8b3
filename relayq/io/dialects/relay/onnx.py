"""Relay's ONNX importer, without the kernels that it compiles to learn shapes, and with weights kept constant."""

from __future__ import annotations

from typing import Any

from tvm import relay
from tvm.relay.frontend.common import infer_type
from tvm.relay.frontend.onnx import GraphProto

from ....compat import TVM_LOCK
from ....ir import Node, ops
from ....runtime.threads import start_pool
from . import reader, writer


def _stand_in(expr: Any) -> Node:
    return ops.Var((), declared=reader.read_type(infer_type(expr).checked_type))


def _matmul(a: Any, b: Any) -> Any:
    left, right = _stand_in(a), _stand_in(b)
    if not (right.is_static and left.is_float) or min(left.rank, right.rank) < 2:
        return None
    if right.rank > 2:
        return writer.expression(ops.matmul(left, right), [a, b]) if left.is_static else None
    weight = relay.const(b.data.numpy().T.copy(), right.dtype) if isinstance(b, relay.Constant) else relay.transpose(b)
    return writer.expression(ops.dense(left, ops.swap_last_axes(right)), [a, weight])


class _Importer(GraphProto):
    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        if op_name == "MatMul" and (product := _matmul(inputs[0], inputs[1])) is not None:
            return product
        is_plain_norm = op_name == "LayerNormalization" and attrs["tvm_custom"]["num_outputs"] == 1
        if is_plain_norm and attrs.get("axis", -1) == -1 and inputs[2] is not None:
            return relay.nn.layer_norm(*inputs, epsilon=attrs.get("epsilon", 1e-5))
        if op_name == "Clip" and opset >= 11 and any(inputs[bound] is None for bound in (1, 2)):
            # TVM's converter drops a bound that stands alone.
            x = inputs[0] if inputs[1] is None else relay.maximum(inputs[0], inputs[1])
            return x if inputs[2] is None else relay.minimum(x, inputs[2])
        return super()._convert_operator(op_name, inputs, attrs, opset)


def import_onnx(model: Any, opset: int) -> Any:
    start_pool()  # the importer runs kernels to fold constants
    with TVM_LOCK, _Importer(None, "float32", freeze_params=True) as importer:
        return importer.from_onnx(model.graph, opset)[0]
