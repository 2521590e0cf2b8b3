"""Dense layers in groups, as ONNX Runtime's `MatMulNBits`, which rounds its own input by the same groups."""

from __future__ import annotations

import numpy as np

from ...ir import Array, Node
from ...ir.passes.groups import recognize
from ...ir.weight_types import weight_type
from .assembly import Call, Value, call, floats, integers
from .tokens import to_be_rounded

_SHORTEST_BLOCK, _INT8_INPUTS = 16, 4


def _packed(levels: Array, bits: int) -> Array:
    unsigned = (levels.astype("int16") + (1 << bits - 1)).astype("uint8")
    return weight_type(bits).pack(unsigned)


def write(node: Node) -> Value | None:
    """None for any other node."""
    if not (layer := recognize(node)) or layer.weights.dims[1] < _SHORTEST_BLOCK:
        return None
    if not (x := to_be_rounded(layer.inputs[0], layer.inputs[1])):
        return None
    (count, size, outputs), bits = layer.weights.dims, 4 if layer.bits <= 4 else 8
    scales = layer.scales.value[:, 0].T if layer.scales else np.ones((outputs, count))
    zero_points = [_packed(layer.zero_points.value[:, 0].T, bits).ravel()] if layer.zero_points else []
    weights = _packed(layer.weights.value.transpose(2, 0, 1), bits)
    operands: list[Value] = [
        call("Reshape", x, integers([-1, count * size])),
        weights,
        floats(scales).ravel(),
        *zero_points,
    ]
    attrs = {"K": count * size, "N": outputs, "bits": bits, "block_size": size, "accuracy_level": _INT8_INPUTS}
    return Call("MatMulNBits", operands, attrs, layer.name, "com.microsoft")
