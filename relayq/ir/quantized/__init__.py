"""The quantized ops. Each stays whole, in a graph and in a module, until the compiler lowers it to ordinary ops.

Every op rounds in one way, so that each kernel can match the reference bit for bit: scale in float32, one op at a
time with no fused multiply-add; add the zero point and a half; clip; truncate. So ties round up.
"""

from .dynamic import DynamicQuantize, dynamic_parts, input_groups
from .layers import GroupedMatmul, QuantizedConv, QuantizedLayer, QuantizedMatmul, has_group_scales, quantized_layer
from .lowering import Lowerer, lower
from .rescale import Dequantize, Quantize, Requantize, Rescale
from .rotation import Hadamard

__all__ = [
    "Dequantize",
    "DynamicQuantize",
    "GroupedMatmul",
    "Hadamard",
    "Lowerer",
    "Quantize",
    "QuantizedConv",
    "QuantizedLayer",
    "QuantizedMatmul",
    "Requantize",
    "Rescale",
    "dynamic_parts",
    "has_group_scales",
    "input_groups",
    "lower",
    "quantized_layer",
]
