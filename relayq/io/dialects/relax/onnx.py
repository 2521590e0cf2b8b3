"""Relax's ONNX importer, made to keep the names of layers."""

from __future__ import annotations

from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from ....compat import TVM_LOCK
from ....ir.ops import LAYER_WORDS


class _NamingBuilder(relax.BlockBuilder):
    """Binds each convolution or product that an ONNX node turns into to a variable with the node's name."""

    node_name = ""

    def normalize(self, expr: Any) -> Any:
        return super().normalize(self._name_layers(expr))

    def emit(self, expr: Any, name_hint: str = "") -> Any:
        return super().emit(self._name_layers(expr), name_hint)

    def _name_layers(self, expr: Any) -> Any:
        if not self.node_name or not isinstance(expr, relax.Call):
            return expr
        call = relax.Call(expr.op, [self._name_layers(arg) for arg in expr.args], expr.attrs, expr.ty_args)
        is_layer = any(word in getattr(expr.op, "name", "") for word in LAYER_WORDS)
        return self.bind(call) if is_layer else call

    def bind(self, call: Any) -> Any:
        value = super().normalize(call)
        variable = (relax.DataflowVar if self.current_block_is_dataflow() else relax.Var)(self.node_name, value.ty)
        self.emit_normalized(relax.VarBinding(variable, value))
        return variable


class _Importer(ONNXGraphImporter):
    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        self.bb.node_name = attrs["tvm_custom"]["name"]
        result = super()._convert_operator(op_name, inputs, attrs, opset)
        is_tensor_call = isinstance(result, relax.Call) and isinstance(result.ty, relax.TensorType)
        return self.bb.bind(result) if is_tensor_call and self.bb.node_name else result


def import_onnx(model: Any, opset: int) -> Any:
    importer = _Importer({}, {}, sanitize=False)
    importer.bb = _NamingBuilder()
    with TVM_LOCK:
        return importer.from_onnx(model.graph, opset)
